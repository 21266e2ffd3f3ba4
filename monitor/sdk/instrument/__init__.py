"""Watches a process that was not written to be watched: docs/integrations.md.

This package is loaded before the application's first line, so its modules import little at the top.
"""
