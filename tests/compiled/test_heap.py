"""The hints about memory change nothing, and keep none of it."""

import subprocess
import sys

from monitor.codec.avro import decode_events, encode_events
from monitor.worker._heap import prefetch
from tests.codec.samples import EVENTS

GROW_AND_SHRINK = """
from pathlib import Path
from monitor.worker._heap import use_huge_pages

def pages():
    return int(Path("/proc/self/statm").read_text().split()[0])

use_huge_pages()
use_huge_pages()
sizes = []
for _ in range(4):
    numbers = [(n, str(n)) for n in range(500_000)]
    assert all(text == str(n) for n, text in numbers)
    sizes.append(pages())
    advised = " hg" in Path("/proc/self/smaps").read_text()
    del numbers
    assert pages() < 0.5 * sizes[-1], "the heap is given back"
assert sizes[-1] < 1.1 * sizes[0]
assert advised == Path("/sys/kernel/mm/transparent_hugepage").exists()
"""


def test_huge_pages_are_asked_for_and_given_back():
    subprocess.run([sys.executable, "-c", GROW_AND_SHRINK], check=True)


def test_prefetching_leaves_events_as_they_are():
    events = decode_events(encode_events(EVENTS))
    prefetch(events)
    prefetch([])
    assert events == list(EVENTS)
