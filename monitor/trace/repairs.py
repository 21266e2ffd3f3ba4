"""What has been repaired of all that a search found, and how to repair the rest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from monitor.engine.state.rows import COMMITTED, LOST, SURVIVED, WRITE, Step
from monitor.model.alert import BranchName
from monitor.trace.fleet import Part, PartId
from monitor.trace.flows import Flow, Value
from monitor.trace.result import ACCEPTED_BY, HarmedKey
from monitor.trace.search import Search


class GoodValue(NamedTuple):
    digest: str | None
    take_out: tuple[BranchName, ...]


class GoodValues:
    """What each key should be put back to. The search must be of all the incidents together, or
    one's repair would put back what another has damaged."""

    def __init__(self, search: Search) -> None:
        self._harm = {
            (key.namespace, value.step): key.how
            for key, (_, value) in zip(search.result.keys, search.values, strict=True)
            if key.how == "derived" or (key.how == "earlier" and not key.repaired)
        }
        self._known: dict[tuple[str, str], GoodValue] = {}

    def of(self, flow: Flow, key: str) -> GoodValue:
        place = (flow.space.name, key)
        if place not in self._known:
            self._known[place] = self._find(flow, key)
        return self._known[place]

    def _find(self, flow: Flow, key: str) -> GoodValue:
        space, writes = flow.space, flow.owed(key)
        good = next((each for each in writes if (space.name, each.id) not in self._harm), None)
        if good is None:
            return GoodValue(None, ())
        inside = list(self._spoiling(flow, good))
        if flow.is_update(good):
            for write in writes:
                if self._harm.get((space.name, write.id)) == "earlier":
                    inside.append(write.branch)
                if not flow.is_update(write):
                    break
        names = (BranchName(*Part(flow, space.branch(each)).name) for each in inside)
        return GoodValue(good.digest, tuple(dict.fromkeys(names)))

    def _spoiling(self, flow: Flow, good: Step) -> Iterator[int]:
        """The losers and the harmed branches whose changes are in the sum that `good` made."""
        space, summed = flow.space, flow.summed(good.key)
        # Where others have added to a loser's change, its reporter restates that change on top.
        on_top = {step.branch for step in summed.values() if step.id > good.id}
        for step in summed.values():
            is_left = space.branch(step.branch).state == LOST and step.branch not in on_top
            is_derived = self._harm.get((space.name, step.id)) == "derived"
            if step.id < good.id and (is_left or is_derived):
                yield step.branch


def tick_off(search: Search) -> None:
    _place_in_families(search)
    _tick_keys(search, _tick_retried(search))
    _tick_discarded(search)
    _mark_irreversible(search)
    _give_turns(search)


def advise(search: Search, good_values: Callable[[], GoodValues]) -> None:
    for key, (flow, _) in zip(search.result.keys, search.values, strict=True):
        if not key.repaired and not key.is_effect:
            key.put_back, key.take_out = good_values().of(flow, key.key)
            key.changed_outside = bool(key.take_out) and flow.is_updated_outside(key.key)


def _place_in_families(search: Search) -> None:
    for branch, part in zip(search.result.branches, search.parts, strict=True):
        if (parent := search.fleet.parent(part)) is not None:
            branch.within = search.places.get(parent.id)


def _eldest(search: Search) -> list[int]:
    """For each branch, the place of its furthest ancestor on the list, or else its own."""
    branches, eldest = search.result.branches, dict[int, int]()
    for start in range(len(branches)):
        line: dict[int, None] = {}
        place = start
        while place not in eldest and place not in line:
            line[place] = None
            place = place if (above := branches[place].within) is None else above
        eldest.update(dict.fromkeys(line, eldest.get(place, place)))
    return [eldest[place] for place in range(len(branches))]


def _tick_retried(search: Search) -> dict[int, Part]:
    """Returns the retry of each branch that has had one, by the branch's place."""
    retries: dict[int, Part] = {}
    replaced: dict[PartId, Part | None] = {}
    redone: dict[PartId, Part | None] = {}  # the retry of the branch, or else of an ancestor
    for place, (branch, part) in enumerate(zip(search.result.branches, search.parts, strict=True)):
        if part.branch.state == LOST:
            branch.repaired, branch.repaired_by = True, "it was rolled back"
        elif branch.condemned and (by := part.flow.discarded_by.get(part.branch.id)):
            branch.repaired, branch.repaired_by = True, f"discarded by {by}"
        elif not branch.condemned and (retry := _redone_by(search, part, replaced, redone)):
            branch.repaired, branch.repaired_by = True, f"retried as {'/'.join(retry.name)}"
            retries[place] = retry
    return retries


def _redone_by(
    search: Search,
    first: Part,
    replaced: dict[PartId, Part | None],
    redone: dict[PartId, Part | None],
) -> Part | None:
    line: list[PartId] = []
    part: Part | None = first
    retry = None
    while part is not None and retry is None:
        if part.id in redone:
            retry = redone[part.id]
            break
        line.append(part.id)
        redone[part.id] = None
        retry, part = _clean_retry(search, part, replaced), search.fleet.parent(part)
    redone.update(dict.fromkeys(line, retry))
    return retry


def _clean_retry(search: Search, first: Part, known: dict[PartId, Part | None]) -> Part | None:
    """A retry that failed, or was harmed too, can have been retried in its turn."""

    def is_clean(part: Part) -> bool:
        survives = part.branch.state in (COMMITTED, SURVIVED)
        return survives and part.id not in search.places and not part.branch.gap

    stack = [(first, search.fleet.retries(first))]
    while stack:
        retry = next(stack[-1][1], None)
        if retry is None:
            stack.pop()
        elif found := (retry if is_clean(retry) else known.get(retry.id)):
            known.update((part.id, found) for part, _ in stack)
            return found
        elif retry.id not in known:
            known[retry.id] = None
            stack.append((retry, search.fleet.retries(retry)))
    return None


def _changed_by(search: Search, retry: Part) -> set[tuple[str, str]]:
    """The keys to which a retry or its descendants added, and the effects that they made."""
    changed: set[tuple[str, str]] = set()
    seen, stack = set[PartId](), [retry]
    while stack:
        if (part := stack.pop()).id not in seen:
            seen.add(part.id)
            stack += (*search.fleet.elsewhere(part), *search.fleet.children(part))
            changed.update(
                (part.flow.space.name, write.key)
                for write in filter(part.flow.would_be_repeated, part.writes)
                if write.digest is None or write.digest != write.event.before
            )
    return changed


def _tick_keys(search: Search, retries: dict[int, Part]) -> None:
    keys, branches = search.result.keys, search.result.branches
    changed: dict[PartId, set[tuple[str, str]]] = {}
    for key, (flow, value) in zip(keys, search.values, strict=True):
        key.held = flow.space.keys[key.key].held == value.step
        is_update = key.how == "earlier" and not key.is_effect
        is_left = (
            value.step in flow.folded_in(key.key)
            if is_update
            else flow.remains(value, key.how == "repeated")
        )
        key.repaired = not is_left
        if is_left and key.how == "earlier" and branches[key.via or 0].repaired:
            if (retry := retries.get(key.via or 0)) and retry.id not in changed:
                changed[retry.id] = _changed_by(search, retry)
            if retry and (key.namespace, key.key) in changed[retry.id]:
                key.done_twice = True
            else:
                key.repaired, key.repaired_by = True, "its branch is not to be run again"
    bad = {(key.namespace, key.key) for key in keys if not key.repaired}
    for key, (flow, value) in zip(keys, search.values, strict=True):
        if key.repaired and not key.repaired_by:
            is_bad = (key.namespace, key.key) in bad and not key.is_effect
            key.repaired_by = (
                "another bad value took its place" if is_bad else _mend(key, flow, value)
            )


def _mend(key: HarmedKey, flow: Flow, value: Value) -> str:
    space = flow.space
    step = space.steps[value.step]
    if key.is_effect and flow.is_compensated(step):
        return "it was compensated"
    if key.is_effect and flow.set_by_hand_at(step.key) < step.id:
        return "another attempt has taken it over"
    last = flow.rightful(space.keys[step.key], space.head.moment)
    if last.id <= step.id:
        return "it was put back" if value.how == "erased" else "it was rolled back"
    if last.branch:
        return f"rewritten by {'/'.join(Part(flow, space.branch(last.branch)).name)}"
    if by := (last.event.labels or {}).get(ACCEPTED_BY):
        return f"accepted by {by}"
    return "rewritten by an outsider" if last.kind == WRITE else "changed with no event"


def _tick_discarded(search: Search) -> None:
    """Discarding a branch that has ended leaves no event, but the repair of the keys does. If the
    branch was misled, its result is wrong too, so someone must have taken it in hand."""
    keys = search.result.keys
    if not keys or not all(key.repaired for key in keys):
        return
    by_hand = any(_is_set_by_hand(flow, value) for flow, value in search.values)
    for place, branch in enumerate(search.result.branches):
        is_misled = branch.how != "invalidated"
        is_done = search.ends_with_repair.get(place, True) and (by_hand or not is_misled)
        if branch.condemned and not branch.repaired and not branch.undecided and is_done:
            branch.repaired, branch.repaired_by = True, "its keys were repaired"


def _is_set_by_hand(flow: Flow, value: Value) -> bool:
    return flow.set_by_hand_at(flow.space.steps[value.step].key) > value.step


def _mark_irreversible(search: Search) -> None:
    branches = search.result.branches
    for key in search.result.keys:
        if key.is_effect and not key.repaired and key.via is not None:
            branches[key.via].irreversible = True
    for branch, part in zip(branches, search.parts, strict=True):
        parts = (part, *search.fleet.elsewhere(part))
        # A commit can admit an effect whose own event is not among those that were read.
        if any(each.branch.commit and each.branch.commit.irreversible for each in parts):
            branch.irreversible |= not any(w.event.irreversible for p in parts for w in p.writes)
    for branch, place in zip(branches, _eldest(search), strict=True):
        branches[place].irreversible |= branch.irreversible


def _give_turns(search: Search) -> None:
    """Depth first, so that each branch follows those that it needs. A family goes as one."""
    branches, eldest = search.result.branches, _eldest(search)
    needs: dict[int, set[int]] = {place: set() for place in eldest}
    for place, wanted in enumerate(search.needs):
        needs[eldest[place]].update(eldest[each] for each in wanted)
    turns: dict[int, int] = {}
    entered = set()
    stack = sorted(needs, key=lambda each: (search.parts[each].branch.first.ts or 0, each))[::-1]
    while stack:
        if stack[-1] in entered:
            turns.setdefault(stack.pop(), len(turns))
        else:
            entered.add(place := stack[-1])
            stack += sorted(needs[place] - entered, reverse=True)
    for branch, place in zip(branches, eldest, strict=True):
        branch.turn = turns[place]
