"""A plan in words, for the terminal, the browser and the pagers alike."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from monitor.incidents.plan import Plan, gravity_of
from monitor.incidents.state import RETRY_RANK
from monitor.model.alert import Alert, Retry
from monitor.model.event import ABSENT
from monitor.model.text import printable
from monitor.present.terminal import counted
from monitor.present.words import RETRY_WORDS, Phrase, UserText, abbreviations, shorten_digest
from monitor.trace.result import Harmed, HarmedBranch, HarmedKey, Trace

TITLES = {
    "compensate": "Compensate",
    "repair": "Repair",
    "discard": "Discard; do not retry",
    "run_again": "Run again",
}
_TASKS = {
    "compensate": ("effect", "effects", "to compensate"),
    "repair": ("key", "keys", "to repair"),
    "discard": ("branch", "branches", "to discard"),
    "run_again": ("branch", "branches", "to run again"),
}
_TO_CHECK = ("effect", "effects", "to ask the receiver about")
_KEY_REASONS = {
    "leftover": "left behind by ",
    "erased": "erased by ",
    "derived": "written by the harmed ",
    "earlier": "would be changed twice by a retry of ",
}
_EFFECT_REASONS = {
    "leftover": "done by the rolled-back ",
    "derived": "done by the harmed ",
    "earlier": "would be done twice by a retry of ",
    "repeated": "done once too often, by ",
    "maybe_repeated": "perhaps done once too often, by ",
    "maybe_left": "perhaps done by the rolled-back ",
}
_BRANCH_REASONS = {"read": "read ", "forked": "forked from ", "returned": "took the result of "}
_BATCH_WORDS: dict[Retry, str] = {
    "never": "NOT safe to retry",
    "unknown": "not known to be safe to retry",
    "after_repair": "to repair first",
    "safe": "safe to retry",
}
# A summary says what happened and then, after its last semicolon outside quotes, what to do.
_SUMMARY = re.compile(r'(?P<facts>.*); (?:[^"]|"[^"]*")*')
_PATH_SHOWN = 8


def title(plan: Plan, step: str) -> str:
    """Running again is safe only once the other steps are taken."""
    if step == "compensate" and _only_doubts(plan):
        return "Ask the receiver, and only then compensate"
    waits = (
        step == "run_again" and plan.run_again.left and (plan.compensate.left or plan.repair.left)
    )
    return "Only then, run again" if waits else TITLES[step]


def _only_doubts(plan: Plan) -> bool:
    return bool(plan.compensate.left) and all(each.is_in_doubt for each in plan.compensate.left)


def what_is_left(plan: Plan) -> str:
    """Such as "1 key to repair and 2 branches to run again"; empty if nothing is."""
    tasks = _TASKS | ({"compensate": _TO_CHECK} if _only_doubts(plan) else {})
    parts = [
        f"{counted(len(plan.steps[name].left), one, many)} {task}"
        for name, (one, many, task) in tasks.items()
        if plan.steps[name].left
    ]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def under_plan(plan: Plan, alert: Alert) -> Alert:
    """The alert as it is shown with its incident: with the plan's advice in place of its own."""
    if alert.event_class == "hazard":
        return alert
    summary = summary_under(plan, alert)
    return replace(alert, summary=summary, retry=plan.retry, retry_safe=plan.retry == "safe")


def summary_under(plan: Plan, alert: Alert) -> str:
    """An alert's own order stands only while the plan agrees with it."""
    if is_overruled(plan, alert) and (parts := _SUMMARY.fullmatch(alert.summary)):
        return parts["facts"] + ("." if plan.repaired else "; follow the incident's plan.")
    return alert.summary


def is_overruled(plan: Plan, alert: Alert) -> bool:
    if alert.event_class != "byzantine_rollback":
        return False
    has_eased = RETRY_RANK[plan.retry] < RETRY_RANK[alert.retry]
    return plan.repaired or has_eased or (alert.action == "reexecute" and plan.retry != "safe")


def short_advice(plan: Plan) -> str:
    return "Repaired" if plan.repaired else f"Retry: {RETRY_WORDS[plan.retry].lower()}"


def batch_summary(plans: Iterable[Plan]) -> str:
    """How many incidents have each advice, the worst first."""
    counts = Counter(
        "repaired" if plan.repaired else _BATCH_WORDS[plan.retry]
        for plan in sorted(plans, key=gravity_of, reverse=True)
    )
    return "; ".join(f"{count:,} {words}" for words, count in counts.items()) + "."


def doubts(plan: Plan) -> list[str]:
    """Each reason why there may be more to do than the plan says."""
    reasons = list(plan.trace.missing) if plan.trace else []
    if outside := plan.read_outside:
        reasons.append(f"Outsiders read {counted(len(outside), 'key')}, and cannot be followed.")
    return reasons


class PlanWording:
    """Words for the items of a trace, in which different names never look the same."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        keys = (
            text for key in trace.keys for text in (key.key, key.namespace, key.run, key.branch)
        )
        branches = (text for each in trace.branches for text in (each.run, each.branch))
        self._names = abbreviations({*keys, *branches})
        self._values = abbreviations(filter(None, (k.put_back for k in trace.keys)), shorten_digest)

    def name(self, text: str) -> UserText:
        return UserText(text, self._names.get(text, text) or '""')

    def reason(self, item: Harmed) -> Phrase:
        if item.repaired:
            return [item.repaired_by]
        return self._of_key(item) if isinstance(item, HarmedKey) else self._of_branch(item)

    def _of_key(self, key: HarmedKey) -> Phrase:
        who: Phrase = (
            [self.name(key.run), "/", self.name(key.branch)] if key.run else ["an outsider"]
        )
        if key.is_effect:
            doubt = "; first find out whether it happened" if key.unconfirmed else ""
            if key.how == "maybe_repeated":
                doubt = "; first find out how often the deed was done"
            reason = "was done again by the retry of " if key.done_twice else None
            return [reason or _EFFECT_REASONS[key.how], *who, doubt]
        remedy: Phrase = []
        if key.put_back == ABSENT and not key.take_out:
            remedy = ["; delete it"]
        elif key.put_back:
            value = UserText(key.put_back, self._values[key.put_back], is_value=True)
            remedy = ["; put back ", value]
        for each in key.take_out:
            remedy += [", without the change by ", self.name(each.run), "/", self.name(each.branch)]
        if key.changed_outside:
            remedy.append("; if an outsider's later change was that repair, set the key as it is")
        reason = "was changed again by the retry of " if key.done_twice else _KEY_REASONS[key.how]
        return [reason, *who, *remedy]

    def _of_branch(self, branch: HarmedBranch) -> Phrase:
        source = self._trace.source(branch)
        words: Phrase = ["an alert ordered it"]
        if source is None and branch.within is not None and not branch.condemned:
            return ["it runs with its parent"]
        if source is not None:
            name = source.key if isinstance(source, HarmedKey) else source.branch
            words = [_BRANCH_REASONS[branch.how], self.name(name)]
        if branch.condemned and branch.how != "invalidated":
            words.append("; if its work is still wanted, start that as a new run")
        elif branch.within is not None and not branch.condemned:
            words.append("; it runs with its parent")
        return [*words, "; it has not ended"] if branch.undecided else words


def caution(item: Harmed) -> str | None:
    if isinstance(item, HarmedKey) or item.repaired or item.condemned or not item.irreversible:
        return None
    return "A retry repeats its irreversible effect, until that is compensated"


def plain_name(item: Harmed) -> str:
    if isinstance(item, HarmedKey):
        return printable(f'"{item.key}" in {item.namespace}')
    return printable(f"{item.run}/{item.branch}")


def task_name(item: Harmed) -> str:
    """Names a task that is shown without its reason.

    Calls of one effect differ by who made them.
    """
    if not isinstance(item, HarmedKey) or not item.is_effect:
        return plain_name(item)
    doubt = ", if confirmed" if item.is_in_doubt or item.unconfirmed else ""
    return f"{plain_name(item)} (by {printable(f'{item.run}/{item.branch}')}{doubt})"


def checklist(plan: Plan) -> str:
    """Plain text, with users' names made printable. The plan must have a trace."""
    trace = plan.trace
    assert trace is not None
    wording = PlanWording(trace)

    def line(item: Harmed) -> str:
        words = (p if isinstance(p, str) else _whole(p) for p in wording.reason(item))
        notes = [printable("".join(words)), *_route(trace, item), *filter(None, [caution(item)])]
        return f"[{'x' if item.repaired else ' '}] {plain_name(item)}: {'. '.join(notes)}"

    sections = {title(plan, name): list(map(line, step.left)) for name, step in plan.steps.items()}
    sections["Done"] = [line(item) for step in plan.steps.values() for item in step.done]
    sections["Read by outsiders, who cannot be followed"] = list(map(plain_name, plan.read_outside))
    sections["There may be more"] = trace.missing
    lines = [f"Incident {printable(trace.incident)}", plan.advice]
    for heading, items in sections.items():
        if items:
            lines += [f"{heading}:", *(f"  {item}" for item in items)]
    return "\n".join(lines) + "\n"


def _whole(text: UserText) -> str:
    return f'"{text.whole}"' if text.is_value else text.whole


def _route(trace: Trace, item: Harmed) -> Iterator[str]:
    """How the harm got there, where the reason alone does not say it."""
    *path, _ = shown = trace.path(item, _PATH_SHOWN)
    if len(path) > 1 and not item.repaired:
        start = "" if shown[0].via is None else "… -> "
        yield f"Through {start}{' -> '.join(map(plain_name, path))}"
