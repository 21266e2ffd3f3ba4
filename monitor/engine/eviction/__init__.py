"""What the engine evicts, for its age or for room, without inventing damage."""
