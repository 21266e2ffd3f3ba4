"""Who is reporting. A pipeline can be in perfect health and watch nothing."""

import time
from collections import Counter
from collections.abc import Iterator

from monitor.doctor import Diagnosis
from monitor.model.text import quoted
from monitor.transport.roster import NOBODY, NamespaceEntry, Roster, SourceEntry

_MOST_NAMESPACES = 20
_MOST_SOURCES = 3


def examine_fleet(roster: Roster) -> Iterator[Diagnosis]:
    if roster.problem:
        yield Diagnosis("warn", roster.problem, "start a worker; if one runs, read its log")
    elif roster.nobody:
        yield Diagnosis("warn", NOBODY, "set ROLLWATCH_KAFKA for the agents, and read their logs")
    for namespace in roster.namespaces[:_MOST_NAMESPACES]:
        yield Diagnosis("info", f"{quoted(namespace.name)}: {_describe(namespace)}")
        for warning in namespace.warnings:
            yield Diagnosis("warn", f"{quoted(namespace.name)}: {warning}")
    if more := len(roster.namespaces[_MOST_NAMESPACES:]) + roster.unlisted:
        yield Diagnosis("info", f"namespaces that are not shown: {more}")


def _describe_source(source: SourceEntry) -> str:
    clock = f", {source.clock}" if source.clock else ""
    return f"{quoted(source.name) if source.name else 'unnamed'} ({source.status}{clock})"


def _describe(namespace: NamespaceEntry) -> str:
    shown, others = namespace.sources[:_MOST_SOURCES], namespace.sources[_MOST_SOURCES:]
    sources = list(map(_describe_source, shown))
    sources += [f"{n} more {status}" for status, n in Counter(s.status for s in others).items()]
    if namespace.unlisted:
        sources.append(f"{namespace.unlisted} more")
    if namespace.last_event is None:
        return f"no event yet; {', '.join(sources)}"
    seconds = max(time.time() - namespace.last_event, 0)
    ago = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    return f"last event {ago} ago; {', '.join(sources)}"
