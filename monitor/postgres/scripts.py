"""The SQL that installs the triggers and takes them out. It looks the tables up as it runs."""

from collections.abc import Iterable, Sequence
from importlib.resources import files

_DROP_TRIGGERS = """\
DECLARE
    found record;
BEGIN
    FOR found IN
        SELECT tgname, tgrelid::regclass AS relation
        FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
        WHERE pronamespace = to_regnamespace('rollwatch') AND tgparentid = 0
            AND coalesce(pg_partition_root(tgrelid), tgrelid) IN (
                SELECT rollwatch.find_table(each) FROM unnest({tables}) each)
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', found.tgname, found.relation);
    END LOOP;
END"""


def install(tables: Sequence[str], ignored: Sequence[str]) -> str:
    functions = files(__package__).joinpath("install.sql").read_text(encoding="utf-8")
    return f"{functions}\nCALL rollwatch.watch({_array(tables)}, {_array(ignored)});\n"


def uninstall(tables: Sequence[str]) -> str:
    """With no table, everything goes: the triggers depend on the schema's functions."""
    if not tables:
        return "DROP SCHEMA IF EXISTS rollwatch CASCADE;\n"
    return f"DO {_literal(_DROP_TRIGGERS.format(tables=_array(tables)))};\n"


def _array(texts: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(_literal, texts))}]::text[]"


def _literal(text: str) -> str:
    """An escape string reads the same whatever `standard_conforming_strings` says."""
    quoted = text.replace("\\", "\\\\").replace("'", "''")
    return f"E'{quoted}'" if "\\" in text else f"'{quoted}'"
