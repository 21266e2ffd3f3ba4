"""What `rollwatch run` says at exit."""

import json

from monitor.model.text import printable
from monitor.sdk.instrument.seen import Seen, Undeclared

_MOST_SHOWN = 20
_CLASSES = {"byzantine_rollback": "damage", "unverified_rollback": "unverified"}


def summary(seen: Seen) -> str:
    seen.sweep()
    attached = ", ".join(f"{name} {version}".strip() for name, version in seen.attached.items())
    runs = ", ".join(f"{count:,} of {name}" for name, count in seen.runs.most_common())
    alerts = ", ".join(f"{seen.alerts[c]:,} {w}" for c, w in _CLASSES.items() if seen.alerts[c])
    lines = [f"Attached: {attached or 'nothing'}.", f"Runs: {runs or 'none'}."]
    if seen.events:
        lines.append(f"Events: {seen.events:,}. Alerts: {alerts or 'none'}.")
    else:
        lines.append(f"This application gave no events, so nothing was verified. {_why(seen)}")
    if seen.faults:
        lines.append(f"Events are missing, since these failed: {', '.join(seen.faults)}.")
    if seen.undeclared:
        lines.append("Failed or repeated attempts touched these, which cannot page until declared.")
        lines.append("Paste those that matter into the policy:")
        for what, count in seen.undeclared.most_common(_MOST_SHOWN):
            lines.append(f"  # {count:,} {'attempt' if count == 1 else 'attempts'}")
            lines += (f"  {line}" for line in policy_lines(what))
        if (more := len(seen.undeclared) - _MOST_SHOWN) > 0:
            lines.append(f"  # and {more:,} more")
    return "\n".join(lines)


def _why(seen: Seen) -> str:
    if not seen.attached:
        return "It imported no library that rollwatch knows."
    if not seen.runs:
        return "It made no declared call, and started no run of a framework that rollwatch knows."
    return "Its runs made no declared call, and touched no store that rollwatch knows."


def policy_lines(what: Undeclared) -> list[str]:
    table, name, key = what
    if table == "effect":
        return ["[[effect]]", f"call = {_quoted(name)}"]
    return ["[[atomic]]", f"namespace = {_quoted(name)}", f"key = {_quoted(key)}"]


def _quoted(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)
