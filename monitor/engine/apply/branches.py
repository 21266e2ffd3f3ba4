"""Fork, replay, commit and abort: the tree of branches, and who survives."""

from bisect import insort
from typing import Final

from monitor.engine import signals
from monitor.engine.apply.scans import rescan
from monitor.engine.apply.sight import report_gap
from monitor.engine.state.holes import may_lack_branches
from monitor.engine.state.lineage import descend
from monitor.engine.state.namespace import Run, Space, within
from monitor.engine.state.overlay import look_up
from monitor.engine.state.rows import COMMITTED, LOST, OPEN, SURVIVED, UNPLACED, Branch
from monitor.engine.state.versions import checkpoint_of, last_own_step
from monitor.engine.verdicts.findings import waiting_for_run, wake
from monitor.model.event import Event

MAX_DEPTH: Final = 1000


def start(space: Space, event: Event, ended: Branch | None) -> Branch:
    """Makes a branch at its first event. `ended` is the branch that had the name before."""
    head, now, name = space.head, space.now, event.branch or ""
    head.moment = moment = head.moment + 1
    birth = head.events if event.seq is None else event.seq - event.shift
    branch = Branch(moment, event, birth, now, UNPLACED if space.late else moment)
    run = look_up(space.runs, event.run)
    if run is None:
        run = space.runs[event.run] = Run({}, set(), [])
    forked = event.op == "fork"
    parent = space.named(event.run, event.parent) if forked and event.parent is not None else None
    retried = space.named(event.run, event.retry_of) if forked and event.retry_of else None
    if ended is not None:
        ended.renamed = True
        branch.mixed, branch.namesakes = bool(ended.namesakes), ended.namesakes
        del run.names[name]  # so that names stay in the order of their branches
        space.dirty.add(ended.id)
    space.branches[moment] = branch
    run.names[name] = moment
    run.open.add(moment)
    run.size += 1
    space.stats.branches += 1
    space.stats.open_branches += 1
    space.remind(now + space.timing.branch_timeout, moment)
    if parent is not None and parent is not ended:
        _attach(space, branch, parent)
    elif forked and event.parent not in (None, name):
        space.parentless.setdefault((event.run, event.parent or ""), []).append(moment)
    if space.parentless:
        _adopt_children(space, branch)
    if retried is not None:
        signals.RETRIED.emit(space, signals.Retry(branch, retried, ended))
    if not forked and may_lack_branches(space):
        branch.fork_missed = True
        report_gap(space, branch, "it has no fork, and its earlier events may be among those lost")
    return branch


def _adopt_children(space: Space, parent: Branch) -> None:
    """Attaches those that named this parent early. Any above it wait for another of its name."""
    name = (parent.first.run, parent.first.branch or "")
    for child in map(space.branches.__getitem__, space.parentless.pop(name, ())):
        if child.ancestors:
            continue
        _attach(space, child, parent)
        if not child.ancestors:
            space.parentless.setdefault(name, []).append(child.id)
        elif parent.first.op != "fork":  # it cannot have started after its child
            parent.checkpoint = min(parent.checkpoint, checkpoint_of(space, child))


def on_fork(space: Space, branch: Branch, event: Event) -> None:
    """A fork that follows the branch's first event can still name its parent."""
    if branch.sent > 1 and event.parent is not None and not branch.ancestors:
        parent = space.named(event.run, event.parent)
        if parent is not None and not within(parent, branch.id):
            branch.second_fork = (space.next_moment(), event)
            _attach(space, branch, parent)


def _attach(space: Space, child: Branch, parent: Branch) -> None:
    may_be_above = child is parent or child.id in space.children
    if child.ancestors or (may_be_above and within(parent, child.id)):
        return
    line = descend(parent.id, parent.ancestors)
    if len(line) > MAX_DEPTH:
        line = parent.ancestors
        report_gap(space, child, f"it is nested more than {MAX_DEPTH} branches deep")
    insort(space.children.setdefault(line[0], []), child.id)
    family = list(space.subtree(child))
    for branch in family:
        branch.ancestors = (*branch.ancestors, *line) if branch.ancestors else line
        space.dirty.add(branch.id)
        if branch.state == SURVIVED and parent.state != SURVIVED:
            branch.state = COMMITTED  # its parent has turned up only now
            space.committed += 1
    if child.sent:  # its writes now count in other subtrees, and may yet be lost
        space.visits, space.retracted, space.unsettled = {}, {}, None
        for ancestor in map(space.branches.__getitem__, line):
            ancestor.eldest = min(ancestor.eldest or ancestor.id, child.eldest or child.id)
            space.dirty.add(ancestor.id)
    _hear_from_below(space, child)
    if parent.state == LOST:
        _end(space, child, _lose(space, [b for b in family if b.state != LOST], parent.lost_with))


def _hear_from_below(space: Space, branch: Branch) -> None:
    """A branch's activity counts for its ancestors, so a chat is not silent while it has turns."""
    second = int(space.now)
    for ancestor in map(space.branches.__getitem__, branch.ancestors):
        if ancestor.heard != space.now:
            hear(space, ancestor)
        if ancestor.relayed == second:
            break  # or else each event of a deep branch would cost its depth
        ancestor.relayed = second
        space.dirty.add(ancestor.id)


def hear(space: Space, branch: Branch) -> None:
    branch.heard = space.now
    space.dirty.add(branch.id)
    if branch.silent:
        branch.silent = False
        space.remind(space.now + space.timing.branch_timeout, branch.id)


def fall_silent(space: Space, branch: Branch) -> None:
    """Silence is never an abort: the branch stays open, and can still end."""
    if branch.state == OPEN and not branch.silent:
        branch.silent = True
        space.dirty.add(branch.id)
        signals.FELL_SILENT.emit(space, branch)
        wake(space, [branch.id, *waiting_for_run(space, branch, False)])


def on_replay(space: Space, branch: Branch, event: Event) -> None:
    branch.replayed_at, run = space.next_moment(), space.runs[event.run]
    rivalled, run.rivalled, run.replayer = run.rivalled, None, branch.id
    wake(space, list(rivalled or ()))


def on_commit(space: Space, branch: Branch, event: Event) -> None:
    if branch.state != OPEN:
        if branch.state == LOST and branch.commit is None:
            signals.ENDED_AGAIN.emit(space, branch, event)
        return
    if event.count not in (None, branch.sent - 1) or event.gap is not None:
        _incomplete(space, branch, event)
    branch.commit, branch.committed_at, branch.state = event, space.next_moment(), COMMITTED
    run = space.runs[event.run]
    run.open.discard(branch.id)
    run.commits.append(branch.id)
    space.stats.open_branches -= 1
    space.committed += 1
    changed = [branch.id]
    if not branch.ancestors or space.branches[branch.ancestors[0]].state == SURVIVED:
        changed = survive(space, branch)
    for listener in signals.COMMITTED.listeners:
        listener(space, branch, event)
    _end(space, branch, changed)


def _incomplete(space: Space, branch: Branch, outcome: Event) -> None:
    """The outcome's count is wrong, or its reporter says that it missed something."""
    space.head.miscounted_at = space.next_moment()
    reason = outcome.gap or f"it sent {outcome.count} events and {branch.sent - 1} arrived"
    report_gap(space, branch, reason)
    for name in sorted(space.windows.get(branch.id) or ()) if outcome.gap else ():
        if last := last_own_step(space, branch, name):
            signals.FOUND_GAP.emit(space, signals.Gap(branch, reason, (last.id, last.event)))


def survive(space: Space, root: Branch) -> list[int]:
    """The branch survives, and with it the committed descendants that waited for it."""
    survivors = [root]
    for branch in survivors:
        branch.state = SURVIVED
        space.note_change(branch.id)
        for child_id in look_up(space.children, branch.id) or ():
            if space.branches[child_id].state == COMMITTED:
                survivors.append(space.branches[child_id])
    space.committed -= len(survivors)
    for listener in signals.SURVIVED.listeners:
        listener(space, survivors)
    return [branch.id for branch in survivors]


def on_abort(space: Space, branch: Branch, event: Event) -> None:
    if branch.state == SURVIVED:
        signals.ENDED_AGAIN.emit(space, branch, event)
        return
    if branch.abort is not None:
        return
    if event.count not in (None, branch.sent - 1) or event.gap is not None:
        _incomplete(space, branch, event)
    branch.abort, branch.aborted_at = event, space.next_moment()
    losers = [branch] if branch.state != LOST else []
    for loser in losers:  # the descendants of an earlier loser have all lost already
        if loser.id in space.children:
            children = map(space.branches.__getitem__, space.children[loser.id])
            losers += (child for child in children if child.state != LOST)
    if space.scans:
        rescan(space, branch, losers)
    _end(space, branch, _lose(space, losers, branch.id))


def _lose(space: Space, losers: list[Branch], aborter: int) -> list[int]:
    for branch in losers:
        if branch.state == OPEN:
            space.runs[branch.first.run].open.discard(branch.id)
            space.stats.open_branches -= 1
        elif branch.state == COMMITTED:
            space.committed -= 1
        branch.state, branch.lost_with, branch.heard = LOST, aborter, space.now
        space.note_change(branch.id)
    return [branch.id for branch in losers]


def _end(space: Space, branch: Branch, changed: list[int]) -> None:
    if branch.ancestors:
        _hear_from_below(space, branch)
    for listener in signals.ENDED.listeners:
        listener(space, branch, changed)
    if space.waiters:
        wake(space, changed + waiting_for_run(space, branch, True))
