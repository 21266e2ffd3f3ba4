"""The recorded cases, and a short notation for more."""

import shlex
from pathlib import Path

import msgspec

from monitor.engine.history import judge
from monitor.model.event import Event

CASES = Path(__file__).parent.parent / "cases"
NOW = 1_800_000_000.0
_NUMBERS = {"seq", "generation", "count", "position"}
_FLAGS = {"snapshot", "inspect", "irreversible", "partial"}


def _read(name):
    """A case's first line is a look that changes nothing. Its labels say what to expect."""
    lines = (CASES / f"{name}.jsonl").read_text().splitlines()
    about, *events = (msgspec.json.decode(line, type=Event) for line in lines)
    return about.labels, events


def _expected(labels):
    fields = ("rule", "culprit", "victim", "action")
    rows = [each.split() for each in labels["alerts"].split(";") if each]
    alerts = [dict(zip(fields, [w if w != "-" else None for w in r], strict=True)) for r in rows]
    return {"story": labels["story"], "alerts": alerts}


EXPECTED = {path.stem: _expected(_read(path.stem)[0]) for path in sorted(CASES.glob("*.jsonl"))}


def case(name):
    return _read(name)[1]


def history(text, namespace="ns", first_seq=1):
    """Events split by `;` or lines: `[run/]branch op [key [digest]] [field=value]...`.

    The branch `-` is an outsider, and `''` is the absent digest.
    """
    events = []
    for seq, line in enumerate(filter(str.strip, text.replace(";", "\n").split("\n")), first_seq):
        who, op, *words = shlex.split(line)
        fields = {"seq": seq}
        if who != "-":
            run, _, branch = who.rpartition("/")
            fields |= {"run": run or "r", "branch": branch}
        slots = ["key", "digest"]
        for word in words:
            name, equals, value = word.partition("=")
            if word in _FLAGS:
                fields[word] = True
            elif equals:
                fields[name] = int(value) if name in _NUMBERS else value
            else:
                fields[slots.pop(0)] = word
        events.append(Event(namespace, op, **fields))
    return events


def vouched(events):
    """As from a process that says it has sent everything."""
    ends = [Event(e.namespace, "presence", seq=0, source="sender", status="end") for e in events]
    return ends[:1] + [msgspec.structs.replace(e, source="sender", exact=True) for e in events]


def alerts_of(events, engine=None):
    return list(judge(events, NOW, engine))


def brief(alerts):
    return sorted(" ".join(filter(None, (a.rule, a.culprit or "-", a.victim))) for a in alerts)


def damage(alerts):
    return [alert for alert in alerts if alert.event_class == "byzantine_rollback"]


def proves_itself(alert):
    return len(alert.evidence) <= 20 and alert.rule in {a.rule for a in alerts_of(alert.evidence)}
