"""`rollwatch demo --web`: the console, fed by the fleet instead of by Kafka."""

import asyncio
from collections.abc import Callable, Iterator

from monitor.demo.fleet import Outcome
from monitor.incidents.log import IncidentLog
from monitor.present.html.page import Status
from monitor.present.terminal import counted
from monitor.server.api import IncidentApi
from monitor.server.console.desk import IncidentDesk
from monitor.server.console.follower import Follower
from monitor.server.console.routes import Console
from monitor.server.console.store import AlertStore
from monitor.server.console.tracing import RecordedEvents, Traces
from monitor.server.server import build_app, serve
from monitor.settings import Settings


class DemoConsole:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._say = say
        self._store = AlertStore(settings.console_memory)
        self._recording = RecordedEvents()
        self._runs = 0
        self._finished = False

    def _health(self) -> Status:
        headline = f"The demo fleet {'has finished' if self._finished else 'is running'}"
        return Status("good", headline, f"{counted(self._runs, 'run')} judged in this process.")

    async def show(self, outcomes: Iterator[Outcome]) -> None:
        """Serves until it is interrupted, or the fleet fails."""
        with Traces(self._recording) as traces:
            desk = IncidentDesk(self._store, IncidentLog(), traces)
            with Follower(desk):
                await self._serve(desk, outcomes)

    async def _serve(self, desk: IncidentDesk, outcomes: Iterator[Outcome]) -> None:
        token = self._settings.token
        console = Console(desk, self._health, signed_in=token is not None)
        app = build_app(token, console, IncidentApi(desk, self._health))
        async with serve(app, self._settings.serve_listen) as server:
            where = f"The console is at {server.url}/ until you press Ctrl-C."
            self._say(f"{where}\n")
            while not server.stop.is_set():
                outcome = await asyncio.to_thread(next, outcomes, None)
                if outcome is None:
                    self._finished = True
                    self._say(where)
                    await server.stop.wait()
                    return
                self._runs += 1
                self._recording.events.extend(outcome.events)
                for alert in outcome.alerts:
                    self._store.add(alert)
