"""What is not in memory: unloaded namespaces, archived history, and tombstones."""
