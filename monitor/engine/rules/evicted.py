"""Damage that evicted history could explain is not called damage.

An event that is judged without its past may leave its keys with the wrong rightful value. A value
that is new to its key is damage whichever is rightful, so only one that may be old is doubted.
"""

from typing import Final

from monitor.engine import signals
from monitor.engine.eviction import tombstones
from monitor.engine.rules.gaps import EVIDENCE_GAP
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import ORIGINAL, SEEN, WRONG, Step
from monitor.engine.state.versions import candidates, with_digest
from monitor.engine.store.resident import Resident
from monitor.engine.store.signatures import checksum, subject
from monitor.engine.verdicts.evidence import Verdict
from monitor.model.event import ABSENT

_EVICTED: Final = "history for which the monitor had no room could explain it"


@signals.CONCLUDED.listen
def _doubt_the_past(space: Space, verdict: Verdict) -> None:
    rule, value = verdict.rule, verdict.sight[0] if verdict.sight else verdict.about
    if rule.event_class != "byzantine_rollback" or value is None:
        return
    if isinstance(space, Resident) and _may_be_rightful(space, value):
        verdict.downgrade(EVIDENCE_GAP, f"it looks like a case of {rule.name}, but {_EVICTED}")


def _may_be_rightful(space: Resident, value: Step) -> bool:
    name, digest, doubted = value.key, value.digest, space.notes.doubted
    key, is_dropped = space.keys[name], space.now < space.head.dropped.until
    is_doubted = any(name.startswith(each) and space.now < doubted[each] for each in doubted)
    if is_doubted and (is_dropped or _may_be_old(space, key, value)):
        return True
    if value.erasers:
        below = space.steps[space.steps[value.erasers[-1]].holds]
    else:
        *_, below = candidates(space, key, value.id - 1)
    if digest is None or below.kind not in (ORIGINAL, SEEN) or space.segment_below(name):
        return False
    rightful, _ = tombstones.values_of(space, name)
    if rightful and rightful[-1] != checksum(None):
        return rightful[-1] == checksum(digest)
    return below.digest is None and (is_dropped or tombstones.omits(space, name))


def _may_be_old(space: Resident, key: Key, value: Step) -> bool:
    name, digest = key.name, value.digest
    if digest is None or digest == ABSENT or value.kind == WRONG:
        return True
    rightful, losers = tombstones.values_of(space, name)
    if {checksum(digest), checksum(None)} & {*rightful, *losers}:
        return True
    if not rightful and tombstones.omits(space, name):
        return True
    signature = subject(space.name, "key", name) + checksum(digest)
    is_archived = space.archive.newest_with(signature, space.segment_below(name)) > 0
    return is_archived or any(twin is not value for twin in with_digest(space, key, digest))
