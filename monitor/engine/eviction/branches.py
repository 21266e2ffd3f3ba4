"""Which settled branches nothing refers to any more."""

from collections.abc import Iterable

from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import SURVIVED, Branch
from monitor.engine.store.resident import Resident


def forget_branches(space: Resident, cutoff: float, spared: Iterable[int] = ()) -> list[Branch]:
    branches, children, archived = space.branches, space.children, space.archive.runs
    cited = _cited(space).union(
        spared, space.windows, *(each.cited for each in space.archive.segments)
    )
    idle = [b for b in branches.values() if b.state >= SURVIVED and b.heard <= cutoff]
    gone: dict[int, Branch] = {}
    for branch in sorted(idle, key=lambda each: len(each.ancestors), reverse=True):
        is_needed = branch.id in cited or branch.first.run in archived
        if not is_needed and all(map(gone.__contains__, children.get(branch.id, ()))):
            gone[branch.id] = branch
    space.delete_all("branches", list(gone))
    for name in {branch.first.run for branch in gone.values() if branch.committed_at}:
        run = space.runs[name]
        run.commits = list(filter(branches.__contains__, run.commits))
    for parent in {branch.ancestors[0] for branch in gone.values() if branch.ancestors}:
        children[parent] = list(filter(branches.__contains__, children[parent]))
        if not children[parent]:
            del children[parent]
    if space.parentless:
        for name_of_parent in {(b.first.run, b.first.parent or "") for b in gone.values()}:
            waiting = space.parentless.pop(name_of_parent, ())
            if waiting := list(filter(branches.__contains__, waiting)):
                space.parentless[name_of_parent] = waiting
    for branch in gone.values():
        _leave_run(space, branch)
    return list(gone.values())


def _cited(space: Space) -> set[int]:
    cited = {row.branch for rows in (space.slots, space.scans) for row in rows.values()}
    for finding in space.findings.values():
        cited.update((finding.branch, *finding.waits))
        if finding.branch:
            replayer = space.runs[space.branches[finding.branch].first.run].replayer
            if space.branch(replayer).replayed_at > finding.at:
                cited.add(replayer)
    return cited


def _leave_run(space: Space, branch: Branch) -> None:
    first = branch.first
    run = space.runs[first.run]
    run.size -= 1
    if not run.size:
        del space.runs[first.run]
    elif not branch.renamed:
        del run.names[first.branch or ""]
