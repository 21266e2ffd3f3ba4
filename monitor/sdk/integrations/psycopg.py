"""psycopg, and so what is built on it. The work is in `postgres/`."""

from monitor.sdk.integrations import Integration, attach_in

INTEGRATION = Integration(
    "psycopg",
    versions=("3.2", "3.4"),
    tells="Reads and writes of the chosen PostgreSQL tables",
    on_import={"psycopg": attach_in("postgres.psycopg_hooks")},
)
