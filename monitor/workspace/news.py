"""What a hook has to tell the person and the model.

Only what is certain is put to a model as something to do.
"""

import os
import time
from collections import defaultdict

from monitor.workspace import wording
from monitor.workspace.agents import COPILOT, Payload
from monitor.workspace.journal import Journal, LostWork, Turn
from monitor.workspace.turns import NOBODY

_STILL_LOST = "is_alerted AND NOT is_back"
# A subagent that has finished makes no more calls, so its chat is told.
_OWN_WORK = """
    (is_alerted OR is_allowed) AND NOT is_back AND NOT is_victim_told AND EXISTS (
        SELECT 1 FROM versions JOIN turns ON turn = turns.id WHERE versions.id = version AND
        (run = ?1 OR run IN (SELECT run FROM parties WHERE chat = ?1 AND NOT is_running)))
"""


class Reply:
    def __init__(self) -> None:
        self.to_person: list[str] = []
        self.to_model: list[str] = []
        self.questions: list[str] = []
        self.is_refused = False

    def tell_person(self, payload: Payload, message: str) -> None:
        self.to_person.append(f"rollwatch: {message}")
        if payload.agent is COPILOT:  # Copilot shows the person nothing from a hook.
            self.to_model.append(
                f"rollwatch: pass this on to the user, and do not act on it: {message}"
            )


def tell(
    journal: Journal, payload: Payload, turn: Turn | None, ended: list[Turn], reply: Reply
) -> None:
    """Adds the untold news to the reply, whichever chat's hook was the first to see it."""
    for eraser in ended:
        if lost := journal.losses(f"{_STILL_LOST} AND eraser = ?", eraser.id):
            _tell_of(journal, payload, lost, reply)
        stashed = journal.losses("eraser = ? AND is_allowed AND NOT is_back", eraser.id)
        if stashed and (pop := wording.pop_for(journal, stashed)):
            reply.to_person.append(f"rollwatch: {_work(journal, stashed)} is still stashed: {pop}")
    if payload.reaches_model or payload.agent is not COPILOT:
        own = turn.id if turn and payload.reaches_model else None
        erasers = "eraser = ? OR eraser IN (SELECT id FROM turns WHERE run = ?)"
        untold = journal.losses(f"{_STILL_LOST} AND NOT is_told AND ({erasers})", own, NOBODY)
        for lost in _by_eraser(untold):
            _tell_of(journal, payload, lost, reply)
    for lost in _by_eraser(journal.losses(_OWN_WORK, payload.run)) if payload.reaches_model else ():
        _tell_victim(journal, lost, reply)


def _by_eraser(losses: list[LostWork]) -> list[list[LostWork]]:
    groups = defaultdict(list)
    for loss in losses:
        groups[loss.eraser, loss.is_allowed and loss.entry].append(loss)
    return list(groups.values())


def _work(journal: Journal, losses: list[LostWork]) -> str:
    whose = wording.whose(journal, wording.authors_of(journal, losses))
    return f"{whose} in {wording.files(loss.path for loss in losses)}"


def _set_flag(journal: Journal, losses: list[LostWork], column: str) -> None:
    for loss in losses:
        journal.sql(f"UPDATE losses SET {column} = 1 WHERE id = ?", (loss.id,))


def _tell_of(journal: Journal, payload: Payload, losses: list[LostWork], reply: Reply) -> None:
    _set_flag(journal, losses, "is_told")
    eraser = journal.turn(losses[0].eraser)
    if eraser is None or (alert := _alert_id(journal, eraser)) is None:
        return  # The policy has muted the alert.
    work, remedy = _work(journal, losses), wording.remedy(journal, losses, "recover", alert)
    if eraser.gap:
        what = f"{work} is gone, after a change by {wording.by_whom(journal, losses)}"
        reply.tell_person(payload, f"{what}. If that was not meant, this puts it back: {remedy}")
        return
    if eraser.state == "open":
        what = f"this turn erased {work}. Unless it is back by the end of the turn, it is lost"
    else:
        what = f"the last turn erased {work}, which is still missing"
    reply.to_person.append(message := f"rollwatch: {what}. To put it back: {remedy}")
    reply.to_model.append(message)


def _tell_victim(journal: Journal, losses: list[LostWork], reply: Reply) -> None:
    _set_flag(journal, losses, "is_victim_told")
    eraser, names = journal.turn(losses[0].eraser), wording.files(loss.path for loss in losses)
    what = f"your changes to {names} are gone, after a change by {wording.by_whom(journal, losses)}"
    if losses[0].is_allowed:
        advice = "The user allowed that. Do not rely on them, and ask before you redo them"
    elif eraser is None or eraser.gap or (alert := _alert_id(journal, eraser)) is None:
        advice = "That may have been meant. Do not rely on them, and ask before you redo them"
    elif eraser.state == "open" and losses[0].stash:
        advice = "They are in its stash, which it may yet pop. Do not redo them"
    else:
        remedy = wording.remedy(journal, losses, "recover", alert)
        advice = f"Do not redo them. To put them back: {remedy}"
    reply.to_model.append(f"rollwatch: {what}. {advice}")


def _alert_id(journal: Journal, eraser: Turn) -> str | None:
    from monitor.engine.engine import Engine
    from monitor.workspace.verdicts import history, if_all_commit, remember

    engine = Engine()
    if os.environ.get("ROLLWATCH_CONFIG"):  # The settings are loaded only for their policy.
        from monitor.settings import load_settings

        engine = Engine(policy=load_settings().policy)
    seen = history(journal, [eraser._replace(horizon=eraser.began)])
    alerts = engine.preview([*seen, *if_all_commit(journal, seen)], time.time())
    alerts = [each for each in alerts if (each.culprit_run, each.culprit) == eraser[1:3]]
    remember(journal, alerts)
    return alerts[-1].id if alerts else None
