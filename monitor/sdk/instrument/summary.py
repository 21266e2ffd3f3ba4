"""What `rollwatch run` says at exit."""

import json
import os
from itertools import islice

from monitor.model.text import printable
from monitor.sdk.instrument.seen import LONE_CALLS, Seen, Undeclared, UndeclaredCall

_MOST_SHOWN = 20
_MOST_IN_LABELS, _LONGEST_LABEL = 5, 100  # the worker keeps no more of a source's labels
_TOOL_OR_REQUEST = ". If the request that this tool makes is listed, declare that instead."
_CLASSES = {"byzantine_rollback": "damage", "unverified_rollback": "unverified"}


def summary(seen: Seen, apart: int) -> str:
    """`apart` is the number of processes that each judged only their own events."""
    seen.sweep()
    alerts = ", ".join(f"{seen.alerts[c]:,} {w}" for c, w in _CLASSES.items() if seen.alerts[c])
    lines = [f"Attached: {_attached(seen)}.", f"Runs: {_runs(seen)}."]
    if seen.events:
        lines.append(f"Events: {seen.events:,}. Alerts: {alerts or 'none'}.")
    else:
        lines.append(f"This application gave no events, so nothing was verified. {_why(seen)}")
    if outside := _outside_runs(seen):
        lines.append(
            f"Outside any run: {outside}. Work that an attempt queues to a standing thread or to "
            "another process counts here. If that attempt fails or is retried, what the work left "
            "or repeated is not seen: see the limits in docs/integrations.md."
        )
    if seen.withheld_alerts and not os.environ.get("ROLLWATCH_KAFKA"):
        lines.append(
            f"Not verified: {_counted(seen.withheld_alerts, 'finding')} about failed attempts "
            "whose retry or error handler did not run in the same process, and may have kept or "
            "removed what they left. "
            "To find out, set Kafka, or use --record and then `rollwatch check`."
        )
    if apart > 1:
        lines.append(
            f"Each of {apart:,} processes judged only its own events. To judge them together, set "
            "Kafka, or use --record and then `rollwatch check`."
        )
    if seen.faults:
        lines.append(f"Events are missing, since these failed: {', '.join(seen.faults)}.")
    if seen.suggestions():
        lines.append("Failed or repeated attempts touched these, which cannot page until declared.")
        lines.append("Paste those that matter into the policy:")
    return "\n".join(lines)


def policy_to_paste(seen: Seen) -> str:
    lines, suggestions = [], seen.suggestions()
    for what, count in suggestions[:_MOST_SHOWN]:
        is_a_tool = isinstance(what, UndeclaredCall) and what.call.startswith("tool ")
        caution = _TOOL_OR_REQUEST if is_a_tool else ""
        lines.append(f"# {_counted(count, 'attempt')}{caution}")
        lines += policy_lines(what)
    if (more := len(suggestions) - _MOST_SHOWN) > 0:
        lines.append(f"# and {more:,} more")
    return "\n".join(lines)


def as_labels(seen: Seen) -> dict[str, str]:
    """The summary as labels of the process's heartbeats, which the sources page shows."""
    seen.sweep()
    labels = {"attached": ", ".join(list(seen.attached)) or "nothing", "runs": _runs(seen)}
    labels["events"] = f"{seen.events:,}" if seen.events else "none, so nothing is verified"
    if outside := _outside_runs(seen):
        labels["outside any run"] = outside
    tables = ("\n".join(policy_lines(what)) for what, _ in seen.suggestions())
    whole = islice((each for each in tables if len(each) <= _LONGEST_LABEL), _MOST_IN_LABELS)
    return labels | {f"undeclared.{number}": each for number, each in enumerate(whole, 1)}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _outside_runs(seen: Seen) -> str:
    counts = {"declared call": seen.runs[LONE_CALLS], "write": seen.writes_outside_runs}
    return " and ".join(_counted(count, noun) for noun, count in counts.items() if count)


def _attached(seen: Seen) -> str:
    return ", ".join(" ".join(each).strip() for each in seen.attached.items()) or "nothing"


def _runs(seen: Seen) -> str:
    counts = seen.runs.copy().most_common()
    return ", ".join(f"{count:,} of {name}" for name, count in counts) or "none"


def _why(seen: Seen) -> str:
    if seen.faults:
        return "Watching it failed."
    if not seen.attached:
        return "It imported no library that rollwatch knows."
    if not seen.runs:
        return "It made no declared call, and started no run of a framework that rollwatch knows."
    return "Its runs made no declared call, and touched no store that rollwatch knows."


def policy_lines(what: Undeclared) -> list[str]:
    if isinstance(what, UndeclaredCall):
        return ["[[effect]]", f"call = {_quoted(what.call)}"]
    return ["[[atomic]]", f"namespace = {_quoted(what.namespace)}", f"key = {_quoted(what.key)}"]


def _quoted(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)
