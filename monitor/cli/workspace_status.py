"""`rollwatch workspace status` and `dismiss`."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from monitor.cli import terminal
from monitor.cli.check import CLEAN, DAMAGE, UNVERIFIED
from monitor.cli.terminal import say
from monitor.cli.workspace_setup import watched
from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.model.text import printable
from monitor.present.terminal import counted
from monitor.settings import load_settings
from monitor.workspace import installed, installing, verdicts, wording
from monitor.workspace.diffs import diff
from monitor.workspace.directory import look
from monitor.workspace.forwarding import claim_sending, start_sender
from monitor.workspace.journal import Journal, LostWork
from monitor.workspace.turns import NOBODY

_FILES_SHOWN, _LINES_SHOWN = 5, 12


def _judged(journal: Journal, args: argparse.Namespace) -> tuple[list[Alert], Engine]:
    look(journal)
    settings = load_settings(args)
    engine = Engine(settings.timing, settings.policy)
    seen = verdicts.events(journal, "TRUE")
    alerts = list(judge([*seen, *verdicts.if_all_commit(journal, seen)], time.time(), engine))
    verdicts.remember(journal, alerts)
    return alerts, engine


def culprit_of(journal: Journal, args: argparse.Namespace) -> tuple[str | None, str | None]:
    """Looks at the directory, and finds the run and the branch that the alert blames."""
    _judged(journal, args)
    row = journal.sql("SELECT run, branch FROM alerts WHERE id = ?", (printable(args.alert),))
    for run, branch in row:
        return run, branch
    raise UserError(f"{journal.root} has no alert {args.alert}: `status` there lists its alerts")


def status(args: argparse.Namespace) -> int:
    directory, show = watched(args), terminal.alert_printer(args.format)
    with directory.journal() as journal:
        found, engine = _judged(journal, args)
        dismissed = {each for (each,) in journal.sql("SELECT id FROM alerts WHERE is_dismissed")}
        about = {alert.id: verdicts.losses_of(journal, alert) for alert in found}
        are_back = {name for name, each in about.items() if each and all(e.is_back for e in each)}
        alerts = [each for each in found if args.all or each.id not in dismissed | are_back]
        texts = [list(_in_words(journal, e, about[e.id])) * (args.format == "text") for e in alerts]
        has_acted = journal.value("SELECT 1 FROM turns")
        blind_spots = list(_blind_spots(journal))
        trouble, must_send = journal.state.get("sender_error"), claim_sending(journal)
    if must_send:
        start_sender(directory)
    for alert, lines in zip(alerts, texts, strict=True):
        if lines:
            print(*lines, "", sep="\n")
        else:
            show(alert)
    verdict = counted(len(alerts), "alert") if alerts else "no work is missing"
    verdict = verdict if alerts or has_acted else "no agent has reported yet, so nothing to verify"
    line = f"{directory.root}: {verdict}."
    if len(found) > len(alerts):
        line += f" Left out {len(found) - len(alerts):,} recovered or dismissed (see --all)."
    if muted := sum(engine.stats.muted.values()):
        line += f" Muted {muted:,}."
    for each in (line, *blind_spots):
        say(printable(each))
    if trouble:
        say(f"Events are waiting for Kafka: {trouble}")
    if args.html:
        _write_report(args.html, alerts, directory.root, engine)
    classes = Counter(alert.event_class for alert in alerts)
    if classes["byzantine_rollback"]:
        return DAMAGE
    return UNVERIFIED if classes["unverified_rollback"] or blind_spots or not has_acted else CLEAN


def _blind_spots(journal: Journal) -> Iterator[str]:
    for agent, program in installing.missing_programs(journal.root):
        remedy = f"rollwatch workspace install {agent}"
        yield f"Not watched: the hook cannot start, as {program} is gone. Run: {remedy}"
    for agent, path in installed.missing_hooks(journal).items():
        yield (
            f"Not watched: the hooks in {path} are gone. Run `rollwatch workspace install {agent} "
            f"--user`, which `git clean` cannot undo, or `uninstall {agent}` if that was meant."
        )


def _in_words(journal: Journal, alert: Alert, losses: list[LostWork]) -> Iterator[str]:
    """Nothing for an alert about one of the SDK's branches that is not about erased work."""
    culprits = journal.turns("run = ? AND branch = ?", alert.culprit_run, alert.culprit)
    gap = culprits[-1].gap if culprits else None
    dismissal = wording.command("dismiss", alert.id)
    if not losses:
        if alert.culprit_run == NOBODY and gap:
            yield from (printable(f"Unverified: {gap}."), f"  Once you have seen this: {dismissal}")
        return
    shown = [each for each in losses if not each.is_back] or losses
    state = "Back again" if shown[0].is_back else "Perhaps lost" if gap else "Lost"
    whose = wording.whose(journal, wording.authors_of(journal, shown))
    yield f"{state}: {whose} in {wording.files(each.path for each in shown)}"
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(shown[-1].seq / 1e6))
    yield f"  Taken out by {wording.by_whom(journal, shown)} at {when}."
    if gap:
        yield printable(f"  This is unverified: {gap}.")
    for loss in shown[:_FILES_SHOWN]:
        if version := journal.version(loss.version):
            lines = list(diff(journal, loss.path, loss.base, version.content, context=0))
            yield from (f"    {line}" for line in lines[1 : _LINES_SHOWN + 1])
            if (more := len(lines) - _LINES_SHOWN - 1) > 0:
                yield f"    … and {counted(more, 'more line')}"
    if not shown[0].is_back:
        yield f"  To put it back: {wording.remedy(journal, shown, 'recover', alert.id)}"
        yield f"  If it is not wanted: {dismissal}"


def _write_report(path: Path, alerts: list[Alert], root: str, engine: Engine) -> None:
    from monitor.present.html.report import render_report

    stats = engine.stats
    page = render_report(alerts, source=root, events=stats.events, branches=stats.branches)
    path.write_text(page, encoding="utf-8", errors="replace")


def dismiss(args: argparse.Namespace) -> int:
    with watched(args).journal() as journal:
        culprit_of(journal, args)
        journal.sql("UPDATE alerts SET is_dismissed = 1 WHERE id = ?", (args.alert,))
    return 0
