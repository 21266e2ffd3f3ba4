"""`rollwatch incidents`: list, acknowledge, resolve and reopen."""

import argparse
import getpass
import sys
import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, get_args

from monitor.cli.terminal import say
from monitor.cli.trace import (
    MAX_EVENTS,
    ReadingProgress,
    add_format_option,
    looked,
    positive,
    prepare_stdout,
)
from monitor.codec.jsonl import to_json
from monitor.errors import UserError
from monitor.incidents.accept import acceptances
from monitor.incidents.alerts import AlertRecord, alerts_of, decoded, records_by_incident
from monitor.incidents.discard import discards
from monitor.incidents.log import KafkaIncidentLog
from monitor.incidents.plan import Plan, gravity_of, make_plan
from monitor.incidents.plan_json import batch_to_dict, incident_to_dict
from monitor.incidents.state import (
    VERBS,
    Change,
    State,
    check_words,
    gravity,
    is_proven,
    new_change,
    standing,
)
from monitor.incidents.worse_news import worse_news
from monitor.model.alert import Alert, Retry
from monitor.model.text import printable
from monitor.present.formats.common import rfc3339
from monitor.present.plan import batch_summary, checklist, summary_under, what_is_left
from monitor.present.terminal import counted
from monitor.server.console.search import Filter, check_matching
from monitor.server.console.store import AlertStore, StoredAlert
from monitor.settings import Settings, add_options, load_settings
from monitor.trace.kafka import Tracer
from monitor.trace.result import Trace
from monitor.transport.producer import EventProducer

_MOST_SHOWN = 100  # of each state, as text, unless more are asked for
_MAX_TRACED = 5000  # of a list, the latest
_MAX_LIST_EVENTS = 200_000  # of each namespace, so that a list takes seconds
_NEVER = ", where a retry is NOT safe"
_REPAIR_UNTRACED = "A retry is NOT safe. Trace it first: a repair may not be enough."

_Kind = tuple[State, str, Retry]  # with the rule and the advice of an incident's gravest alert


class _Incident(NamedTuple):
    id: str
    alerts: list[StoredAlert]
    plan: Plan


class _Found(NamedTuple):
    incidents: list[_Incident]  # the newest first, or past a limit the most urgent
    past_limit: Counter[_Kind]
    left_out: int  # for their state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("verb", nargs="?", choices=VERBS, help="with none, it lists them")
    parser.add_argument("incident", nargs="?", metavar="ID", type=str.strip)
    parser.add_argument(
        "--matching", metavar="TEXT", help="in place of an ID: all that this search finds"
    )
    parser.add_argument("--yes", action="store_true", help="with --matching: do not ask first")
    parser.add_argument("--all", action="store_true", help="list the resolved ones too")
    parser.add_argument(
        "--limit",
        metavar="N",
        type=positive,
        help="list and trace the gravest N of each state (default: all, but as text only "
        f"{_MOST_SHOWN}, untraced, when there are more)",
    )
    parser.add_argument("--note", metavar="TEXT", default="", help="what was done, or is being")
    parser.add_argument("--by", metavar="NAME", help="who says so (default: your login)")
    parser.add_argument(
        "--accept",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAMESPACE", "KEY"),
        help="with resolve: this leftover may stay, and its readers stop alerting; can be repeated",
    )
    parser.add_argument(
        "--accept-all", action="store_true", help="with resolve: accept every leftover"
    )
    parser.add_argument(
        "--discarded",
        action="store_true",
        help="with resolve: the results of the plan's branches to discard have been thrown away",
    )
    parser.add_argument(
        "--no-trace", action="store_true", help="do not look for what is unrepaired"
    )
    add_format_option(parser)
    names = ("kafka", "events_topic", "alerts_topic", "replication", "connect_timeout", "policy")
    add_options(parser, *names)


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    prepare_stdout(args.format)
    _check_usage(args)
    with KafkaIncidentLog(settings) as log:  # which is read while the alerts are
        try:
            if args.verb is None:
                _list(args, settings, log)
            elif args.matching is None:
                _change_one(args, settings, log)
            else:
                return _change_all(args, settings, log)
        except ValueError as error:
            raise UserError(str(error)) from None
    return 0


def _check_usage(args: argparse.Namespace) -> None:
    is_batch = args.matching is not None
    if args.verb and not args.incident and not is_batch:
        raise UserError(f"{args.verb} needs an incident's ID; `rollwatch incidents` lists them")
    if is_batch and (args.incident or args.verb == "reopen"):
        raise UserError("--matching is for the list, ack and resolve, in place of an ID")
    if (args.accept or args.accept_all) and (args.verb != "resolve" or args.no_trace or is_batch):
        raise UserError("only resolve can accept a leftover, and not with --no-trace or --matching")
    if args.limit and args.verb:
        raise UserError("--limit is for the list")
    if args.discarded and (args.verb != "resolve" or args.no_trace or is_batch):
        raise UserError("--discarded is for resolve, and not with --no-trace or --matching")


def _list(args: argparse.Namespace, settings: Settings, log: KafkaIncidentLog) -> None:
    limit = args.limit or (_MOST_SHOWN if args.format == "text" else None)
    found = _find(args, settings, log, () if args.all else ("resolved",), limit)
    for incident in reversed(found.incidents):  # so that the most urgent stay on the screen
        _show(incident, log, args.format)
    summary = counted(len(found.incidents) + found.past_limit.total(), "incident").capitalize()
    if found.past_limit:
        summary += f", of which these are the gravest {limit:,} of each state"
        summary += "" if args.limit else ", untraced"
    say(summary + (f". --all also lists {found.left_out:,} resolved." if found.left_out else "."))
    if found.past_limit:
        say("Not shown:")
        for (state, rule, retry), count in found.past_limit.items():
            say(f"  {count:,} {state}: {printable(rule)}" + (_NEVER if retry == "never" else ""))
        say("--matching RULE finds them, and --limit N lists and traces N of each state.")


def _find(
    args: argparse.Namespace,
    settings: Settings,
    log: KafkaIncidentLog,
    left_out: tuple[State, ...],
    limit: int | None = None,
) -> _Found:
    wanted = None if args.matching is None else Filter(text=check_matching(args.matching))
    records = records_by_incident(settings)
    log.wait_until_read()
    if wanted is not None:
        store = _store_of(decoded(chain.from_iterable(records.values())))
        everything = store.newest_first()
        matches = {alert.incident for alert in wanted.among(everything)(everything)}
        records = {name: own for name, own in records.items() if name in matches}
    states = {name: _state(log.changes(name), own) for name, own in records.items()}
    kept = {name: state for name, state in states.items() if state not in left_out}
    listed, past_limit = _most_urgent(kept, records, limit)
    if wanted is None:
        store = _store_of(decoded(chain.from_iterable(map(records.__getitem__, listed))))
    found = {name: stored for name in listed if (stored := store.incident(name)[0])}
    if not past_limit:
        found = dict(sorted(found.items(), key=lambda each: each[1][-1].detected_at, reverse=True))
    # In a storm, tracing even a few means judging every other incident of their namespaces.
    is_storm = past_limit and args.limit is None
    traces = {} if args.no_trace or is_storm else _traces(settings, found)
    incidents = [_Incident(n, each, make_plan(each, traces.get(n))) for n, each in found.items()]
    return _Found(incidents, past_limit, len(states) - len(kept))


def _most_urgent(
    states: dict[str, State], records: dict[str, list[AlertRecord]], limit: int | None
) -> tuple[list[str], Counter[_Kind]]:
    """The gravest of each state, and a count of the rest. Among equals, the order is kept.

    Each state has a limit of its own, so that an acknowledged storm hides nothing that is open.
    """
    worst = {name: max((each.head for each in records[name]), key=gravity) for name in states}
    ranked = sorted(states, key=lambda name: gravity(worst[name]), reverse=True)
    listed, rest = list[str](), Counter[_Kind]()
    for state in get_args(State):
        names = [name for name in ranked if states[name] == state]
        listed += (shown := names[:limit])
        rest.update((state, worst[name].rule, worst[name].retry) for name in names[len(shown) :])
    return listed, rest


def _state(changes: list[Change], records: list[AlertRecord]) -> State:
    """Only an alert that the last change does not name can overturn it, so few need decoding."""
    has_news = changes and not {each.head.id for each in records} <= {*changes[-1].alert_ids}
    return standing(changes, decoded(records) if has_news else ()).state


def _store_of(alerts: Iterable[Alert]) -> AlertStore:
    """It keeps them compressed, since there can be millions."""
    store = AlertStore(sys.maxsize)
    for alert in alerts:
        store.add(alert)
    return store


def _traces(
    settings: Settings, incidents: dict[str, list[StoredAlert]], is_for_checklist: bool = False
) -> dict[str, Trace]:
    """A row only counts what is left to do, so it needs less than a checklist does."""
    max_events = MAX_EVENTS if is_for_checklist else _MAX_LIST_EVENTS
    proven = [each for each in incidents.items() if any(map(is_proven, each[1]))][:_MAX_TRACED]
    whole = {name: [each.alert for each in stored] for name, stored in proven}
    try:
        tracer = Tracer(settings, max_events, MAX_EVENTS, finds_good_values=is_for_checklist)
        return tracer.update(whole, ReadingProgress()) if proven else {}
    except UserError as error:
        say(f"Cannot tell what is still unrepaired: {printable(str(error))}")
        return {}


def _change_all(args: argparse.Namespace, settings: Settings, log: KafkaIncidentLog) -> int:
    by, state = _author(args), VERBS[args.verb]
    incidents = _find(args, settings, log, ("resolved", state)).incidents
    plans = [each.plan for each in incidents]
    count = counted(len(plans), "incident")
    if plans:
        say(f"{count} would be {state}. The worst advice: {max(plans, key=gravity_of).advice}")
        say(batch_summary(plans))
    agreed = bool(plans) and (args.yes or _ask(f"Mark {count} {state}?"))
    if agreed:
        log.record(*(_change(args, each, by, []) for each in incidents))
        say(f"{count} {state}.")
    else:
        say(
            "Nothing was changed." if plans else f"No incident that matches is left to {args.verb}."
        )
    if args.format == "json":
        print(to_json(batch_to_dict(plans, state, agreed)))
    return 1 if plans and not agreed else 0


def _ask(question: str) -> bool:
    if not sys.stdin.isatty():
        say("There is no terminal to ask on. Add --yes to go ahead.")
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _change_one(args: argparse.Namespace, settings: Settings, log: KafkaIncidentLog) -> None:
    by, alerts = _author(args), alerts_of(settings, args.incident)
    log.wait_until_read()
    stored, _ = _store_of(alerts).incident(args.incident)
    accepted: list[tuple[str, str]] = []
    trace = None
    if args.accept or args.accept_all or args.discarded:
        trace, accepted = _vouch(args, settings, alerts, by)
    elif not args.no_trace:
        traces = _traces(settings, {args.incident: stored}, is_for_checklist=args.verb == "resolve")
        trace = traces.get(args.incident)
    incident = _Incident(args.incident, stored, make_plan(alerts, trace))
    if trace and args.verb == "resolve":
        say(checklist(incident.plan) + looked(trace))
    log.record(_change(args, incident, by, accepted))
    _show(incident, log, args.format)


def _vouch(
    args: argparse.Namespace, settings: Settings, alerts: list[Alert], by: str
) -> tuple[Trace, list[tuple[str, str]]]:
    """Publishes what was accepted or discarded. Returns the new trace, and the accepted keys."""
    tracer = Tracer(settings, MAX_EVENTS)
    trace = tracer.trace(alerts, ReadingProgress())
    places = [(namespace, key) for namespace, key in args.accept]
    if args.accept_all:
        places += [(each.namespace, each.key) for each in trace.keys if each.acceptable]
    events = acceptances(trace, places, by)
    if args.discarded:
        events += discards(make_plan(alerts, trace), by)
    if events:
        with EventProducer(settings) as producer:
            producer.publish(events)
        trace = tracer.trace(alerts, ReadingProgress())
    return trace, list(dict.fromkeys(places))


def _change(
    args: argparse.Namespace, incident: _Incident, by: str, accepted: list[tuple[str, str]]
) -> Change:
    """Its author has been shown the plan, so what that holds is no news when a server finds it."""
    now, alerts = time.time(), [each.alert for each in incident.alerts]
    seen = [*alerts, *worse_news(incident.plan, alerts, now)]
    state = VERBS[args.verb]
    return new_change(incident.id, state, seen, at=now, by=by, note=args.note, accepted=accepted)


def _author(args: argparse.Namespace) -> str:
    try:
        by: str = getpass.getuser() if args.by is None else args.by
    except (KeyError, OSError):  # a container's user may have no name
        raise UserError("say who you are, with --by NAME") from None
    check_words(by, args.note)
    return by


def _show(incident: _Incident, log: KafkaIncidentLog, format_name: str) -> None:
    alert, plan = max(incident.alerts, key=gravity).alert, incident.plan
    row = incident_to_dict(incident.id, log.changes(incident.id), incident.alerts, plan)
    if format_name == "json":
        headline = {
            "run": alert.culprit_run,
            "namespace": alert.namespace,
            "summary": summary_under(plan, alert),
        }
        print(to_json({**row, **headline}))
        return
    state = "open again" if row["reopened"] else row["state"]
    last = f"{counted(row['alerts'], 'alert')}, the last at {rfc3339(row['last_detected_at'])}"
    where = f"Run {alert.culprit_run}, in" if alert.culprit_run else "In"
    left = what_is_left(plan)
    # "Repair first" promises a safe retry afterwards, which a trace could forbid.
    is_hasty = plan.retry == "after_repair" and not plan.is_traced
    advice = _REPAIR_UNTRACED if is_hasty else plan.advice
    lines = [
        f"{incident.id}  {state}  {last}",
        f"  {where} {alert.namespace}",
        f"  {summary_under(plan, alert)}",
        f"  {advice}" + (left and f" The plan: {left}."),
    ]
    if row["by"] and row["at"] is not None:
        note = f": {row['note']}" if row["note"] else ""
        lines.append(f"  {row['by']}, {rfc3339(row['at'])}{note}")
    print(*map(printable, lines), "", sep="\n")
