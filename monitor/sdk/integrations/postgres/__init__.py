"""The drivers of PostgreSQL, and so what is built on them: docs/integrations.md."""

SQLSTATE = "RW001"
"""Of the notices that the triggers send."""
