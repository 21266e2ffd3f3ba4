"""What this process knows of the database behind each address."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from monitor.model.text import printable
from monitor.sdk.instrument.seen import seen
from monitor.sdk.integrations.base import the_watch
from monitor.sdk.integrations.postgres.clock import ServerClock, now

if TYPE_CHECKING:
    from monitor.sdk.integrations.postgres.catalog import Notice
    from monitor.sdk.integrations.postgres.database import Database
    from monitor.sdk.integrations.postgres.statements import Analyser

_REFRESH = 30_000_000  # microseconds until the watched tables are asked for again
_REPLICAS_REFRESH = 1_000_000  # the answer also bounds how old a replica's rows may be


@dataclass(frozen=True, slots=True)
class Watched:
    database: "Database"
    analyser: "Analyser"
    notice: "Notice"
    text: str  # of that notice


class Server:
    def __init__(self, database: str) -> None:
        self._database = database
        self.clock = ServerClock()
        self.watched: Watched | None = None
        self.replayed: int | None = None  # a replica has all that was committed up to this time
        self.due = 0

    def postpone(self) -> None:
        self.due = now() + (_REFRESH if self.replayed is None else _REPLICAS_REFRESH)

    def update(self, watched: Watched | None) -> None:
        """The summary names the tables, since a database with none chosen would only look clean."""
        self.watched = watched if watched is not None and watched.notice.tables else None
        names = sorted(each.choice.name for each in watched.notice.tables) if watched else []
        chosen = ", ".join(names) if len(names) <= 3 else f"{len(names)} tables"
        chosen = chosen or "no table: see `rollwatch postgres install`"
        seen.attached[f"database {printable(self._database)}"] = f"(watching {printable(chosen)})"


_servers: dict[Hashable, Server] = {}


def server_at(route: Hashable, database: str) -> Server:
    address = route, database
    return _servers.get(address) or _servers.setdefault(address, Server(database))


def watch(server: Server, notice: "Notice", text: str) -> Watched:
    """Only now does the process pay for the SDK's core."""
    from monitor.sdk.integrations.postgres.database import Database
    from monitor.sdk.integrations.postgres.statements import Analyser

    if server.watched is not None and server.watched.text == text:
        return server.watched
    database = the_watch().use(Database(notice.namespace, server.clock))
    return Watched(database, Analyser(notice.tables, notice.views), notice, text)
