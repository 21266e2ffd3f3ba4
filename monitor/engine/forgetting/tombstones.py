"""What the traces keep of a namespace that had to go whole."""

from math import ceil
from struct import Struct as Layout
from typing import Final

from monitor.engine.partition.dedup import NO_SEQ
from monitor.engine.store.marks import Traces, signatures_of, subject
from monitor.engine.store.resident import Resident

_LIFE: Final = Layout("<II")  # until when it is traced, in whole seconds; its number of events
_SEQ: Final = Layout("<q")
_DOUBTS: Final = Layout("<II")  # until when it is blind, and in amnesia


def leave_tombstone(space: Resident, traces: Traces) -> bool:
    """False says that there was no room."""
    notes, head, timing = space.notes, space.head, space.timing
    traced_until = max(notes.traced_until, head.heard + timing.retention)
    doubts = (notes.blind_until, head.amnesia_until)
    if (until := max(traced_until, *doubts)) <= space.now:
        return True
    parts = {"life": _LIFE.pack(_seconds(traced_until), head.events % 2**32)}
    if space.ledger.high != NO_SEQ:
        parts["seq"] = _SEQ.pack(space.ledger.high)
    if max(doubts) > space.now:
        parts["doubts"] = _DOUBTS.pack(*map(_seconds, doubts))
    signatures = b"".join(
        signatures_of(subject(space.name, part), data) for part, data in parts.items()
    )
    lasts = timing.retention if until <= space.now + timing.retention else timing.residue_retention
    return traces.add(signatures, until, lasts / 2, is_vital=True)


def heed_tombstone(space: Resident, traces: Traces) -> None:
    def read(part: str, layout: Layout) -> tuple[int, ...]:
        data = traces.latest(subject(space.name, part), layout.size // 4)
        return layout.unpack(data) if data else ()

    notes, head = space.notes, space.head
    if not (life := read("life", _LIFE)):
        return
    notes.traced_until, head.events = life  # the count stands in for `seq` in alert ids
    if seq := read("seq", _SEQ):
        notes.traced_seq = seq[0]
        space.ledger.start_above(seq[0], space.now)
    if doubts := read("doubts", _DOUBTS):
        notes.blind_until, head.amnesia_until = doubts[0], max(head.amnesia_until, doubts[1])


def _seconds(time: float) -> int:
    return min(ceil(time), 2**32 - 1)
