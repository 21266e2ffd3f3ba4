"""How an attempt joins its run, commits, and is aborted from another process."""

from collections.abc import Iterable
from typing import NamedTuple

from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import EFFECTS
from monitor.sdk.guard.commit import commit


class Abandoned(NamedTuple):
    """Work that a rewind went back past, as the framework's own history tells of it."""

    task: str
    branch: str  # the name that its first attempt has in every process
    age: float  # seconds
    undone: str | None = None  # the prefix of the keys that the rewind has put back


def register(attempt: Branch, tried: Branch | str | None) -> None:
    """Add it to its run, as a retry of `tried` if that is given. Hold the core's lock."""
    core = attempt.run.core
    attempt.retry_of = tried.name if isinstance(tried, Branch) else tried
    core.add(attempt)
    # Each namespace hears of every link, or it could not follow the chain of retries.
    for channel in list(tried.counts) if isinstance(tried, Branch) else ():
        core.join(channel, attempt)


def commit_attempt(branch: Branch) -> None:
    """Commit it, unless it has ended. Most attempts touch no store, and send no event."""
    core = branch.run.core
    with core.lock:
        if not branch.is_open:
            return
        if not (branch.counts or branch.notes or _has_enlisted_children(branch)):
            return core.record_commit(branch)
    commit(core, [branch], force=True)


def _has_enlisted_children(branch: Branch) -> bool:
    return bool(branch.children) and any(each.notes for each in branch.subtree())


def abort_elsewhere(run: Run, losers: Iterable[Abandoned], store: str, is_discovered: bool) -> None:
    """Abort branches that another process ran, and keeps open for a rewind.

    A namespace that they never touched passes over it. Only that process knows their counts.
    """
    core = run.core
    namespaces = {EFFECTS: False}
    if not is_discovered or core.settings.policy.atomic:  # or no leftover there would matter
        namespaces[store] = is_discovered
    with core.lock:
        for loser in losers:
            for namespace, discovered in namespaces.items():
                channel, branch = core.channel(namespace), Branch(run, loser.branch)
                if namespace == store and loser.undone is not None:
                    core.reporter.report(channel, branch, "undo", {"prefix": loser.undone})
                core.reporter.report(channel, branch, "abort", {"discovered": discovered})
