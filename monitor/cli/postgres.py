"""`rollwatch postgres`: add the triggers that let watched clients see their own writes."""

import argparse
import sys

from monitor.errors import UserError
from monitor.model.text import printable
from monitor.postgres import scripts

_OLDEST_SERVER = 140000
# Whoever waits for a table's lock holds up the application's statements behind it.
_LOCK_TIMEOUT = "3s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True, metavar="COMMAND")
    purposes = {
        "install": ("watch tables, in which a lost attempt must leave nothing", "to watch"),
        "uninstall": ("take everything out again", "to stop watching, if not all"),
    }
    for name, (purpose, which) in purposes.items():
        child = commands.add_parser(name, help=purpose, description=purpose)
        child.add_argument(
            "url", nargs="?", default="", metavar="URL", help="default: the PG* variables of libpq"
        )
        child.add_argument(
            "--table",
            action="append",
            default=[],
            required=name == "install",
            metavar="[SCHEMA.]NAME",
            help=f"a table {which}; can be repeated",
        )
        if name == "install":
            child.add_argument(
                "--ignore-column",
                action="append",
                default=[],
                metavar="[TABLE.]NAME",
                help="a column that need not be put back, such as updated_at; can be repeated",
            )
        child.add_argument("--print", action="store_true", help="only print the SQL")


def run(args: argparse.Namespace) -> int:
    names = ", ".join(map(printable, args.table))
    if args.action == "install":
        script, done = scripts.install(args.table, args.ignore_column), f"Watching {names}"
    else:
        script, done = scripts.uninstall(args.table), f"No longer watching {names or 'any table'}"
    if args.print:
        sys.stdout.write(script)
    else:
        print(f"{done} in {printable(_execute(args.url, script))}.")
    return 0


def _execute(url: str, script: str) -> str:
    """Runs it in one transaction, and returns the database's namespace."""
    try:
        import psycopg
    except ImportError:
        raise UserError(
            "this needs psycopg: install it, or pipe the output of --print to psql"
        ) from None
    from monitor.sdk.integrations.postgres.catalog import NAMESPACE

    def warn(notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            print(f"rollwatch postgres: {printable(notice.message_primary or '')}", file=sys.stderr)

    try:
        with psycopg.connect(**_parameters(url)) as connection:  # type: ignore[arg-type]
            if connection.info.server_version < _OLDEST_SERVER:
                raise UserError("this needs PostgreSQL 14 or later")
            connection.add_notice_handler(warn)
            connection.execute(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")
            connection.execute(script)
            [(namespace,)] = connection.execute(f"SELECT {NAMESPACE}")
            return str(namespace)
    except psycopg.errors.LockNotAvailable:
        raise UserError("a transaction holds one of the tables, so nothing was changed") from None
    except psycopg.Error as error:
        raise UserError(error.diag.message_primary or " ".join(str(error).split())) from None


def _parameters(url: str) -> dict[str, object]:
    """libpq's own complaints quote the address, and so the password."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    scheme, separator, rest = url.partition("://")
    if separator and scheme.startswith("postgres"):
        url = f"{scheme.partition('+')[0]}://{rest}"  # SQLAlchemy's URLs name a driver
    try:
        given = conninfo_to_dict(url)
    except ProgrammingError:
        given = None
    # An unescaped "@" or "/" in a password makes a part of it the host or the database.
    if given is None or any("@" in str(given.get(name, "")) for name in ("host", "port", "dbname")):
        raise UserError(
            "cannot read the URL: write postgresql://user:password@host/database, with any @, / "
            "or % in the password escaped as %40, %2F or %25"
        )
    return {"connect_timeout": 10, "client_encoding": "utf8"} | given
