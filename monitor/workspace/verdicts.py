"""Selects the journal's events that the engine needs for a verdict."""

import json
import time
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from monitor.model.alert import Alert
from monitor.model.event import Event, Op
from monitor.workspace.journal import Journal, LostWork, Turn, key_of
from monitor.workspace.turns import is_alive

_BOUNDARIES = "('fork', 'commit', 'abort')"
_decode = msgspec.json.Decoder(Event).decode


def events(journal: Journal, condition: str, *values: object) -> list[Event]:
    start = f'{{"namespace": {json.dumps(journal.state["namespace"])}, '
    rows = journal.sql(f"SELECT json FROM events WHERE {condition} ORDER BY seq", values)
    return [_decode(start + text[1:]) for (text,) in rows]


def history(journal: Journal, turns: Collection[Turn]) -> list[Event]:
    """The events that bear on these turns' verdicts."""
    if not turns:
        return []
    ids = ", ".join(str(turn.id) for turn in turns)
    own = f"SELECT key FROM events WHERE turn IN ({ids}) AND op NOT IN {_BOUNDARIES}"
    acts = f"seq >= {min(turn.horizon for turn in turns)} AND op NOT IN {_BOUNDARIES}"
    if not journal.value(f"SELECT 1 FROM ({own}) WHERE key IS NULL"):  # no scan, and no restore
        acts += f" AND (key IS NULL OR key IN ({own}))"
    actors = [
        journal.turn(each)
        for (each,) in journal.sql(f"SELECT DISTINCT turn FROM events WHERE {acts}")
    ]
    cast = {each.id for turn in (*turns, *actors) for each in journal.lineage(turn)}
    boundaries = f"op IN {_BOUNDARIES} AND turn IN ({', '.join(map(str, cast))})"
    return events(journal, f"({acts}) OR ({boundaries})")


def supposed(journal: Journal, turn: Turn | None, op: Op, **fields: Any) -> Event:
    """Makes an event that has not happened, to ask the engine what would follow from it."""
    run, branch = (turn.run, turn.branch) if turn else (None, None)
    if turn is not None and op in ("commit", "abort"):
        fields["gap"] = turn.gap
    seq = journal.next_seq()
    return Event(journal.state["namespace"], op, run, branch, seq, ts=seq / 1e6, **fields)


def going_on(journal: Journal, seen: list[Event]) -> list[Turn]:
    """The open turns among these events, newest first, except those whose process has died."""
    names = {(event.run, event.branch) for event in seen if event.op == "fork"}
    return [
        turn
        for turn in journal.turns("state = 'open' ORDER BY id DESC")
        if (turn.run, turn.branch) in names and (turn.pid is None or is_alive(turn.pid))
    ]


def if_all_commit(journal: Journal, seen: list[Event]) -> list[Event]:
    """Supposed commits of the open turns, so that no alert has to wait for a turn's end."""
    return [supposed(journal, turn, "commit") for turn in going_on(journal, seen)]


def remember(journal: Journal, alerts: Iterable[Alert]) -> None:
    """Stores the alerts' ids, so that `recover` knows each id that anyone was shown."""
    for alert in alerts:
        row = (alert.id, alert.culprit_run, alert.culprit, time.time())
        journal.sql(
            "INSERT INTO alerts VALUES (?1, ?2, ?3, ?4, 0) "
            "ON CONFLICT (id) DO UPDATE SET seen_at = ?4",
            row,
        )


def losses_by(journal: Journal, run: str | None, branch: str | None) -> list[LostWork]:
    erasers = "SELECT id FROM turns WHERE run = ? AND branch = ?"
    return journal.losses(f"is_alerted AND eraser IN ({erasers})", run, branch)


def losses_of(journal: Journal, alert: Alert) -> list[LostWork]:
    """The erased work that the alert is about, if it is about any."""
    losses = losses_by(journal, alert.culprit_run, alert.culprit)
    if alert.victim is not None:
        losses = [loss for loss in losses if _victim(journal, loss) == alert.victim_run]
    elif alert.event_class == "byzantine_rollback":
        losses = [loss for loss in losses if _victim(journal, loss) is None] or losses
    return losses if {key_of(loss.path) for loss in losses}.issuperset(alert.keys) else []


def _victim(journal: Journal, loss: LostWork) -> str | None:
    version = journal.version(loss.version)
    turn = version and journal.turn(version.turn)
    return turn.run if turn else None
