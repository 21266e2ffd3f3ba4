"""The drivers of PostgreSQL, and so what is built on them: docs/postgres.md."""

from monitor.sdk.integrations import Integration

SQLSTATE = "RW001"
"""Of the notices that the triggers send."""

INTEGRATIONS = (
    Integration("psycopg", "psycopg", "psycopg_hooks", ("3.2", "3.4")),
    Integration("asyncpg", "asyncpg", "asyncpg_hooks", ("0.30", "0.33")),
)
