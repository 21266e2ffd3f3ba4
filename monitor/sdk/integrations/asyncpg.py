"""asyncpg, and so what is built on it. The work is in `postgres/`."""

from monitor.sdk.integrations import Integration, attach_in

INTEGRATION = Integration(
    "asyncpg",
    versions=("0.30", "0.33"),
    tells="Reads and writes of the chosen PostgreSQL tables",
    on_import={"asyncpg": attach_in("postgres.asyncpg_hooks")},
)
