"""The search by hops. A value harms its readers, and a reader all that it does afterwards."""

from collections.abc import Iterator
from itertools import pairwise

from monitor.engine.rules.deeds import (
    DUPLICATE_EFFECT,
    POSSIBLE_REPEAT,
    REPEATED_EFFECT,
    possible_extras,
)
from monitor.engine.rules.effects import UNCONFIRMED_EFFECT
from monitor.engine.state.rows import LOST, OPEN, Step
from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.trace.fleet import Fleet, Part, PartId, is_earlier
from monitor.trace.flows import Flow, TracedRead, Value
from monitor.trace.result import BranchHarm, HarmedBranch, HarmedKey, KeyHarm, Trace

_Harm = tuple[Part, TracedRead | None]  # from when a branch is harmed; None is from its start
# Once the keys are right again, nothing is left of the branches that these rules condemn.
_MENDED_BY_REPAIR = ("orphaned_effect", "retry_after_violation")
DOUBTS_ABOUT_EFFECTS = (POSSIBLE_REPEAT.name, DUPLICATE_EFFECT.name, UNCONFIRMED_EFFECT.name)


class Search:
    def __init__(self, fleet: Fleet, result: Trace, max_items: int) -> None:
        self.result = result
        self.fleet = fleet
        self.values: list[tuple[Flow, Value]] = []  # beside `result.keys`
        self.parts: list[Part] = []  # beside `result.branches`
        self.needs: list[set[int]] = []  # beside them too: whose writes each has read
        self.places: dict[PartId, int] = {}  # in `result.branches`
        self.ends_with_repair: dict[int, bool] = {}  # by place: whether a repair discards it
        self._max_items = max_items
        self._harmed_from: dict[tuple[PartId, str], tuple[int, int]] = {}
        self._clean_writes: dict[PartId, int] = {}  # how many of a part's first writes
        self._passed_scans: dict[tuple[str, str, int], int] = {}
        self._unread: list[tuple[int, list[TracedRead] | None]] = []  # values of the next hop
        self._effects: set[tuple[Flow, int]] = set()
        self._returned: set[PartId] = set()  # children whose commits have been followed up
        self._last_children: dict[PartId, list[Part]] = {}

    def add_root(self, flow: Flow, value: Value, is_named: bool) -> None:
        """A value that was taken out before anyone met it did no harm."""
        step = flow.space.steps[value.step]
        reads = list(flow.reads_of(value, self._passed_scans))
        is_payment = value.how == "leftover" and step.event.irreversible
        # A scan is given for only the first bad value that it met.
        alerted = is_named and (step.reported or is_payment or any(flow.reads_of(value, {})))
        if reads or alerted or flow.remains(value):
            self._add_key(flow, value, value.how, 0, None, reads)

    def add_effects(self, flow: Flow, alert: Alert) -> None:
        """Effects that leave no wrong value: repeats, and those that look like a survivor's."""
        for key in alert.keys if alert.action == "compensate" else ():
            for write in flow.unwanted_effects(alert.culprit_run, key):
                has_lost = flow.space.branch(write.branch).state == LOST
                value = Value("leftover" if has_lost else "derived", write.id, write.branch)
                is_repeat = alert.rule == REPEATED_EFFECT.name
                self._add_key(flow, value, "repeated" if is_repeat else "leftover", 0, None, [])

    def add_doubts(self, flow: Flow, alert: Alert) -> None:
        """Effects to ask the receiver about. Those that are proven must be on the list already."""
        space, run = flow.space, alert.culprit_run
        for key in alert.keys:
            extras = [space.steps[call.at] for call in possible_extras(space, run, key)]
            for write in (*extras, *flow.unwanted_effects(run, key)):
                how: KeyHarm = "maybe_repeated" if write in extras else "maybe_left"
                self._add_key(flow, Value("derived", write.id, write.branch), how, 0, None, [])

    def add_culprit(self, flow: Flow, alert: Alert) -> None:
        """A branch that ran on corrupt state is harmed from its start, though it read nothing."""
        rule = RULES.get(alert.rule)
        if alert.action == "invalidate_subtree" and not (rule and rule.has_victim):
            for part in self._meant(flow, alert, alert.culprit_run, alert.culprit):
                if part.branch.state != LOST and self._add_branch(part, 1, None, "invalidated"):
                    self._harm([(part, None)], 1)

    def follow(self) -> None:
        hops = 0
        while self._unread:
            unread, self._unread, hops = self._unread, [], hops + 1
            first_reads: dict[PartId, tuple[Part, TracedRead]] = {}
            for place, reads in unread:
                (flow, value), key = self.values[place], self.result.keys[place]
                for read in flow.reads_of(value, self._passed_scans) if reads is None else reads:
                    if not read.reader.id:
                        key.read_outside = True
                    elif self._add_branch(part := Part(flow, read.reader), hops, place):
                        if key.via is not None:
                            self.needs[self.places[part.id]].add(key.via)
                        known = first_reads.get(part.id)
                        if known is None or read.number < known[1].number:
                            first_reads[part.id] = part, read
            self._harm([*reversed(first_reads.values())], hops)

    def _harm(self, pending: list[_Harm], hops: int) -> None:
        """Harm goes down to later children, and then up to the parents that they commit into."""
        while pending:
            reached = []
            while pending:
                part, read = pending.pop()
                if self._is_sooner(part, read):
                    reached.append(part)
                    pending += self._harm_from(part, read, hops)
            # The first commit is followed first, so that later ones find their parent harmed.
            for child in sorted(reached, key=lambda each: each.branch.committed_at):
                pending += self._return(child, hops)
            pending.reverse()

    def _is_sooner(self, part: Part, read: TracedRead | None) -> bool:
        """Notes when the part was harmed, and returns whether that is sooner than was known."""
        namespace = read.event.namespace if read else ""
        when = (read.at, read.number) if read else (0, 0)
        known = self._harmed_from.get((part.id, namespace))
        if (part.id, "") in self._harmed_from or (known is not None and known <= when):
            return False
        self._harmed_from[part.id, namespace] = when
        return True

    def _harm_from(self, part: Part, read: TracedRead | None, hops: int) -> Iterator[_Harm]:
        place = self.places[part.id]
        for each in (part, *self.fleet.elsewhere(part)):
            for write in self._newly_derived(each, read):
                value = Value("derived", write.id, write.branch)
                self._add_key(each.flow, value, "derived", hops, place)
        for child in self._forked_after(part, read):
            if self._add_branch(child, hops, place, "forked"):
                yield child, None

    def _newly_derived(self, part: Part, read: TracedRead | None) -> list[Step]:
        writes = part.writes
        clean = known = self._clean_writes.get(part.id, len(writes))
        while clean and _may_follow(writes[clean - 1].id, writes[clean - 1].event, read):
            clean -= 1
        self._clean_writes[part.id] = clean
        return writes[clean:known]

    def _forked_after(self, parent: Part, read: TracedRead | None) -> Iterator[Part]:
        return (each for each in self.fleet.children(parent) if self._inherits(each, read))

    def _inherits(self, child: Part, read: TracedRead | None) -> bool:
        """A child's result does not harm the retry that replaces it."""
        if child.branch.state == LOST:
            return False
        if read and read.event.op == "commit" and self.fleet.replaces_a_survivor(child):
            return False
        parts = (child, *self.fleet.elsewhere(child))
        return all(_may_follow(each.branch.id, each.branch.first, read) for each in parts)

    def _return(self, child: Part, hops: int) -> Iterator[_Harm]:
        """An ancestor is harmed once it goes on after the commit, and so are those in between."""
        line = [child]
        while line[-1].id not in self._returned and (commit := _commit_of(line[-1])):
            self._returned.add(line[-1].id)
            parent = self.fleet.parent(line[-1])
            if parent is None or self._is_replaced_in_time(line[-1], commit, parent):
                return
            line.append(parent)
            if self._goes_on(parent, commit):
                for below, above in pairwise(line):
                    if not self._add_branch(above, hops, self.places[below.id], "returned"):
                        return
                yield parent, commit
                return

    def _goes_on(self, parent: Part, commit: TracedRead) -> bool:
        if parent.id not in self._last_children:
            children = self.fleet.children(parent)
            fresh = (each for each in children if not self.fleet.replaces_a_survivor(each))
            last = {each.flow.space.name: each for each in fresh if each.branch.state != LOST}
            self._last_children[parent.id] = list(last.values())
        parts = (parent, *self.fleet.elsewhere(parent))
        writes = (each.writes[-1] for each in parts if each.writes)
        return any(_may_follow(write.id, write.event, commit) for write in writes) or any(
            self._inherits(child, commit) for child in self._last_children[parent.id]
        )

    def _is_replaced_in_time(self, child: Part, commit: TracedRead, parent: Part) -> bool:
        """Whether a retry committed in its place before the parent did anything else."""

        def steps_after(read: TracedRead) -> int:
            writes = (w for each in (parent, *self.fleet.elsewhere(parent)) for w in each.writes)
            count = sum(_may_follow(write.id, write.event, read) for write in writes)
            return count + sum(1 for _ in self._forked_after(parent, read))

        commits = filter(None, map(_commit_of, self.fleet.retries(child)))
        return any(steps_after(later) == steps_after(commit) for later in commits)

    def add_earlier_work(self) -> None:
        """A branch is run again whole, children and all. Some of what it did before the harm
        would then be done twice: an effect, or a change that it worked out from the key's value."""
        seen: set[PartId] = set()
        for place, branch in enumerate(self.result.branches):
            stack = [] if branch.how == "invalidated" else [self.parts[place]]
            while stack:
                if (part := stack.pop()).id in seen or part.branch.state == LOST:
                    continue
                seen.add(part.id)
                stack += self.fleet.elsewhere(part)
                stack += (each for each in self.fleet.children(part) if each.id not in self.places)
                for write in part.writes[: self._clean_writes.get(part.id)]:
                    if part.flow.would_be_repeated(write):
                        value = Value("derived", write.id, write.branch)
                        self._add_key(part.flow, value, "earlier", branch.hops, place)
        self._unread = []  # whoever read those values was not misled

    def add_orders(self, alerts: list[tuple[Flow, Alert]]) -> None:
        """The branches that alerts order discarded: all of them, where an alert has a limit."""
        ordered: dict[tuple[bool, bool], list[Part]] = {}
        whole_run = False
        for flow, alert in alerts:
            if not alert.invalidate_count:
                continue
            condemns = alert.action != "reexecute"
            of_a_key = alert.action == "invalidate_subtree" and alert.rule in _MENDED_BY_REPAIR
            parts = ordered.setdefault((condemns, of_a_key), [])
            parts += self._meant(flow, alert, alert.victim_run, alert.victim)
            if condemns:
                parts += (culprits := self._meant(flow, alert, alert.culprit_run, alert.culprit))
                if alert.action == "invalidate_tree" and culprits and not whole_run:
                    parts += self.fleet.run_of(culprits[0])
                    whole_run = True
        # An order that no repair fulfils comes last, and prevails.
        for (condemns, of_a_key), parts in sorted(ordered.items(), key=lambda each: not each[0][1]):
            done = set()
            for part in parts:
                if part.id not in done and self._add_branch(part, 1, None, "invalidated"):
                    done.add(part.id)
                    parts += self.fleet.children(part)
                    if condemns:
                        self.result.branches[place := self.places[part.id]].condemned = True
                        self.ends_with_repair[place] = of_a_key

    def _meant(self, flow: Flow, alert: Alert, run: str | None, branch: str | None) -> list[Part]:
        """Of the branches that have had this name, the one in the alert."""
        parts = self.fleet.named(flow, run, branch)
        shown = [part for part in parts if part.branch.first in alert.evidence]
        return (shown or [part for part in parts if part.id in self.places] or parts)[-1:]

    def _add_key(
        self,
        flow: Flow,
        value: Value,
        how: KeyHarm,
        hops: int,
        via: int | None,
        reads: list[TracedRead] | None = None,
    ) -> None:
        step = flow.space.steps[value.step]
        is_effect = how != "erased" and step.event.irreversible
        if is_effect and (not flow.took_place(step) or (flow, step.id) in self._effects):
            return
        if is_effect:
            self._effects.add((flow, step.id))
        if is_effect and step.event.discovered and via is not None:
            self.result.has_undeclared_effect = True
        elif self._has_room():
            run, branch = Part(flow, flow.space.branch(value.culprit)).name
            self._unread.append((len(self.values), reads))
            self.values.append((flow, value))
            self.result.keys.append(
                HarmedKey(
                    namespace=flow.space.name,
                    key=step.key,
                    hops=hops,
                    how=how,
                    run=run,
                    branch=branch,
                    via=via,
                    digest=step.digest,
                    is_effect=is_effect,
                    unconfirmed=is_effect and step.event.status == "sent",
                )
            )

    def _add_branch(self, part: Part, hops: int, via: int | None, how: BranchHarm = "read") -> bool:
        """Returns whether it is on the list."""
        if part.id not in self.places and self._has_room():
            parts = (part, *self.fleet.elsewhere(part))
            for each in parts:
                self.places.setdefault(each.id, len(self.parts))
            self.parts.append(part)
            self.needs.append(set())
            run, name = part.name
            self.result.branches.append(
                HarmedBranch(
                    run=run,
                    branch=name,
                    namespace=part.flow.space.name,
                    hops=hops,
                    how=how,
                    via=via,
                    condemned=any(each.branch.condemned_by for each in parts),
                    undecided=part.branch.state == OPEN,
                )
            )
        return part.id in self.places

    def _has_room(self) -> bool:
        if len(self.values) + len(self.parts) < self._max_items:
            return True
        if not self.result.is_cut:
            self.result.cut(f"{self._max_items:,} branches and keys")
        return False


def _commit_of(part: Part) -> TracedRead | None:
    """The moment at which a child's result reaches its parent, as if the parent read it."""
    branch = part.branch
    if branch.commit is None or branch.state == LOST:
        return None
    return TracedRead(branch, branch.commit, 0, branch.committed_at, branch.committed_at)


def _may_follow(moment: int, event: Event, read: TracedRead | None) -> bool:
    if read is None:
        return True
    if event.namespace == read.event.namespace:
        return moment > read.at
    return not is_earlier(event, read.event)
