"""Which tables a database watches, and the notices in which it tells a client."""

from typing import Literal

from msgspec import Raw, Struct, json

NAMESPACE = (
    "'postgres/' || current_database() || '/' "
    "|| to_hex((pg_catalog.pg_control_system()).system_identifier)"
)
"""The same through any address, pooler or replica, and another for a restored dump."""

# It needs no privilege and cannot fail. Its answer is a notice, which every driver hands over.
DESCRIBE = f"""DO $$ DECLARE replayed timestamptz; BEGIN
IF to_regnamespace('rollwatch') IS NULL THEN RETURN; END IF;
IF pg_is_in_recovery() THEN
  replayed := clock_timestamp();
  BEGIN
    IF (pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()
        AND EXISTS (SELECT FROM pg_stat_wal_receiver)) IS NOT TRUE THEN
      replayed := coalesce(pg_last_xact_replay_timestamp(), pg_postmaster_start_time());
    END IF;
  EXCEPTION WHEN OTHERS THEN -- a hosted server may lack these functions
  END;
END IF;
RAISE INFO USING ERRCODE = 'RW001', MESSAGE = json_build_object(
  'kind', 'time', 'time', (date_part('epoch', clock_timestamp()) * 1e6)::bigint,
  'replayed', (date_part('epoch', replayed) * 1e6)::bigint);
RAISE INFO USING ERRCODE = 'RW001', MESSAGE = (
  WITH RECURSIVE watched AS (
    SELECT tgrelid AS relation, convert_from(rtrim(tgargs, '\\x00'::bytea),
        current_setting('server_encoding'))::json AS choice
    FROM pg_trigger WHERE tgname = 'rollwatch_update'
  ), above AS (
    SELECT relation, choice ->> 'name' AS name FROM watched
    UNION
    SELECT ev_class, name FROM above
    JOIN pg_depend ON refobjid = relation AND refclassid = 'pg_class'::regclass
        AND classid = 'pg_rewrite'::regclass
    JOIN pg_rewrite ON pg_rewrite.oid = objid
  )
  SELECT json_build_object(
    'kind', 'catalog', 'namespace', {NAMESPACE},
    'pins_snapshot', current_setting('default_transaction_isolation') !~ 'committed',
    'tables', ARRAY(
      SELECT json_build_object(
        'choice', choice, 'schema', nspname, 'name', relname,
        'has_namesake', EXISTS (
          SELECT FROM pg_class twin WHERE twin.relname = class.relname AND twin.oid <> class.oid),
        'columns', (
          SELECT json_object_agg(attname, CASE typtype WHEN 'e' THEN 'enum' ELSE typname END
                                 ORDER BY attnum)
          FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
          WHERE attrelid = class.oid AND attnum > 0))
      FROM watched JOIN pg_class class ON class.oid = relation
      JOIN pg_namespace space ON space.oid = relnamespace WHERE NOT relispartition),
    'views', ARRAY(
      SELECT ARRAY[relname::text, name] FROM above JOIN pg_class ON oid = relation
      WHERE relkind = 'v' OR relispartition)));
EXCEPTION WHEN OTHERS THEN
RAISE INFO USING ERRCODE = 'RW001', MESSAGE = json_build_object(
  'kind', 'refusal', 'sqlstate', SQLSTATE);
END $$"""


class Choice(Struct, frozen=True):
    """What `rollwatch postgres install` settled for a table."""

    name: str
    key: tuple[str, ...]
    ignored: tuple[str, ...]


class Table(Struct, eq=False):
    choice: Choice
    schema: str
    name: str
    has_namesake: bool  # so its bare name may mean another relation
    columns: dict[str, str]  # the name of each one's type, in the table's order


class Notice(Struct):
    kind: Literal["rows", "withheld", "kept", "catalog", "time", "refusal"]
    time: int = 0  # microseconds on the server's clock
    replayed: int | None = None  # how far a replica has come; now, if it has all that was sent
    number: int = 0  # among those of its transaction that came from inside a function
    table: Choice = Choice("", (), ())
    old: list[dict[str, Raw]] = []
    new: list[dict[str, Raw]] = []
    adopted: list[dict[str, Raw]] = []
    sqlstate: str = ""
    namespace: str = ""
    pins_snapshot: bool = False  # by default, a transaction reads one snapshot throughout
    tables: list[Table] = []
    views: list[tuple[str, str]] = []  # and partitions, each with a table that it shows


decode_notice = json.Decoder(Notice).decode
