"""Builds a namespace's indexes from its rows, after rows have come or gone in bulk."""

from collections.abc import Iterable

from monitor.engine.state.namespace import Key, Run, Space
from monitor.engine.state.rows import COMMITTED, OPEN, ORIGINAL, ROLLBACK, WRONG, Branch, SentAlert
from monitor.engine.verdicts.findings import index_finding


def reindex(space: Space) -> None:
    space.clear_indexes()
    index_branches(space, space.branches.values())
    _index_steps(space)
    for finding in (*space.findings.values(), *space.scans.values()):
        index_finding(space, finding)
    space.logs = {slot.key: slot.id for slot in space.slots.values()}
    index_sent(space, space.sent.values())


def index_sent(space: Space, rows: Iterable[SentAlert]) -> None:
    space.alerted.update({(s.rule, s.culprit, s.victim, s.muted, s.key): s.id for s in rows})


def index_branches(space: Space, rows: Iterable[Branch]) -> None:
    """They are whole runs, which are not in the indexes yet."""
    runs: dict[str | None, Run] = {}
    branches = space.branches
    for branch in rows:
        branch_id, first = branch.id, branch.first
        run = runs.get(first.run)
        if run is None:
            run = runs[first.run] = Run({}, set(), [])
        run.size += 1
        if not branch.renamed:
            run.names[first.branch or ""] = branch_id
        if branch.state == OPEN:
            run.open.add(branch_id)
        elif branch.committed_at:
            run.commits.append(branch_id)
            space.committed += branch.state == COMMITTED
        if branch.replayed_at and branch.replayed_at > space.branch(run.replayer).replayed_at:
            run.replayer = branch_id
        if branch.ancestors:
            space.children.setdefault(branch.ancestors[0], []).append(branch_id)
        elif first.parent is not None and first.op == "fork" and first.parent != first.branch:
            space.parentless.setdefault((first.run, first.parent), []).append(branch_id)
    for run in runs.values():
        if len(run.commits) > 1:
            run.commits.sort(key=lambda each: branches[each].committed_at)
    space.runs.update(runs)


def _index_steps(space: Space) -> None:
    keys, window_of = space.keys, space.window_of
    for step_id, step in space.steps.items():
        kind, name = step.kind, step.key
        if kind == ORIGINAL:
            keys[name] = Key(name, step_id, [step_id], [])
            continue
        key = keys[name]
        key.steps.append(step_id)
        key.held = step.holds
        if step.erasers:
            key.has_erasure = True
        if kind < WRONG and not step.erased and not step.retracted_by:
            key.intact.append(step_id)
        if step.branch:
            pending = kind != ROLLBACK and not (step.undone and step.retracted_by)
            window = window_of(step.branch, name)
            if pending:
                window.append(step_id)
