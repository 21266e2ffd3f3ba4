"""The generation high-water mark."""

from monitor.engine import signals
from monitor.engine.state.namespace import Space, generation_of
from monitor.engine.state.rows import SURVIVED, Branch, Exhibit, Step
from monitor.engine.verdicts.catalog import Captions, Damage
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.model.event import Event

GENERATION_REGRESSION = Damage(
    name="generation_regression",
    action="invalidate_subtree",
    refusal="ByzantineRollbackViolation",
    title="The generation went backwards",
    sentence="{culprit} reported {detail}, so committed work may be gone; {invalidate}.",
    captions=Captions("The counter went back", "is below", "The high-water mark"),
    meaning="A write or commit reported a generation below the highest that a surviving write had "
    "carried. The counter was set back, and committed work may have gone with it. It is raised "
    "once, until the counter reaches the mark again.",
    remedy="**Do not retry.** Invalidate the reporter's subtree, and find the restore or failover "
    "that moved the counter. If you reset the store on purpose, give it a new namespace.",
    blind_spot="Stores that report no `generation`. Generations that only losers held do not "
    "count, and neither does the order in which concurrent branches commit.",
)


@signals.WROTE.listen
def _on_write(space: Space, branch: Branch, write: Step) -> None:
    generation = write.event.generation
    if generation is None:
        return
    _check_generation(space, branch, write.id, write.event, None)
    if not branch.id:
        _raise_mark(space, write, ())
        return
    top = space.steps.get(branch.top_write)
    if top is None or generation >= (top.event.generation or 0):
        branch.top_write = write.id
    if branch.state == SURVIVED:
        _count_survivors(space, [branch])


@signals.COMMITTED.listen
def _on_commit(space: Space, branch: Branch, commit: Event) -> None:
    if commit.generation is not None:
        own = None if branch.state == SURVIVED else _top_write(space, branch)
        _check_generation(space, branch, branch.committed_at, commit, own)


def _top_write(space: Space, branch: Branch) -> Step | None:
    """Its write with the highest generation, of those that it did not take back."""
    top = space.steps.get(branch.top_write)
    if top is None or not top.retracted_by:
        return top
    window = space.windows.get(branch.id) or {}
    writes = [space.steps[each] for ids in window.values() for each in ids]
    kept = [w for w in writes if not w.retracted_by]
    tagged = [write for write in kept if generation_of(write) is not None]
    return max(tagged, key=lambda write: (write.event.generation, write.id), default=None)


@signals.SURVIVED.listen
def _count_survivors(space: Space, branches: list[Branch]) -> None:
    for branch in branches:
        if branch.top_write and branch.commit and (top := _top_write(space, branch)):
            fork = [(branch.id, branch.first)] if branch.first.op == "fork" else []
            _raise_mark(space, top, (*fork, (branch.committed_at, branch.commit)))


def _raise_mark(space: Space, write: Step, life: tuple[Exhibit, ...]) -> None:
    head, generation = space.head, write.event.generation or 0
    if head.high_water is None or generation > head.high_water:
        head.high_water, head.high_water_proof = generation, ((write.id, write.event), *life)
        head.high_water_branch = write.branch


def _check_generation(
    space: Space, branch: Branch, moment: int, event: Event, own: Step | None
) -> None:
    """`own` is the top write of a committing branch that has yet to survive."""
    head, generation = space.head, event.generation or 0
    mark, exhibits, writer = (
        head.high_water,
        head.high_water_proof,
        space.branch(head.high_water_branch),
    )
    if own is not None and (mark is None or (own.event.generation or 0) > mark):
        mark, exhibits, writer = own.event.generation, ((own.id, own.event),), branch
    if mark is None or space.late:
        return
    if generation >= mark:
        head.regressed = False
    elif not head.regressed:
        head.regressed = True

        def prove(proof: Proof) -> None:
            proof.quote(exhibits)
            proof.add(moment, event, branch)
            proof.cast(writer)
            proof.cause, proof.effect = moment, exhibits[0][0]

        detail = f"generation {generation} after survivors had reached {mark}"
        key = event.key or exhibits[0][1].key
        space.verdicts.append(Verdict(GENERATION_REGRESSION, branch, key, prove, detail=detail))
