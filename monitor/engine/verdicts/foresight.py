"""Which verdicts can go out while some source is behind, and which must wait for it."""

from collections.abc import Iterator

from monitor.engine.state.deeds import calls_in
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import Finding
from monitor.model.alert import Alert
from monitor.model.event import Event


def paused_repeats(space: Space) -> list[Finding]:
    """Deeds that were done twice, unless a compensation comes that is stamped a moment later."""
    names = [name for name in space.filed if name[0] == "repeat"]
    return [each for name in names if (each := space.findings[space.filed[name]]).paused]


def uncovered_write(space: Space | None, finding_id: int) -> Event | None:
    """If the finding is a leftover that nothing has read back, the loser's write."""
    finding = space.findings.get(finding_id) if space else None
    if space is None or finding is None or finding.kind != "leftover" or not finding.paused:
        return None
    value = space.steps[finding.step]
    return None if value.undone or value.revived_by else value.event


def without_compensable(
    alerts: list[Alert], space: Space | None, waiting: list[Event], unheard: frozenset[str]
) -> list[Alert]:
    """A source that is behind may have compensated a deed, if it took part in the run."""
    runs = {event.run for event in waiting if event.source in unheard}

    def may_be_compensated(alert: Alert) -> bool:
        return alert.action == "compensate" and (
            alert.culprit_run in runs
            or (space is not None and not unheard.isdisjoint(_sources(space, alert.culprit_run)))
        )

    return [alert for alert in alerts if not may_be_compensated(alert)]


def _sources(space: Space, name: str | None) -> Iterator[str | None]:
    """Those that are known to have acted in the run."""
    yield from (call.event.source for call in calls_in(space, name))
    run = space.runs.get(name)
    for branch in map(space.branches.__getitem__, run.names.values() if run else ()):
        yield from (each.source for each in (branch.first, branch.commit, branch.abort) if each)
