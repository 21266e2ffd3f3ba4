"""Shared lists of ancestors behave as the tuples that they stand for."""

import tracemalloc

from msgspec import msgpack

from monitor.engine.state.lineage import descend
from monitor.engine.state.rows import NO_EVENT, Branch
from monitor.engine.store.encoding import encode_rows
from monitor.engine.store.stored import Fields


def chain_of(depth):
    lines = [()]
    for parent in range(1, depth + 1):
        lines.append(descend(parent, lines[-1]))
    return lines


def test_at_every_depth_and_beside_a_sibling():
    for depth, above in enumerate(chain_of(130)):
        line, plain = descend(-1, above), (-1, *range(depth, 0, -1))
        assert (tuple(line), len(line), line[0], line[-1]) == (plain, depth + 1, -1, plain[-1])
        assert line[:40] == plain[:40]
        assert [each for each in range(-3, 140) if each in line] == sorted(plain)
        stored = encode_rows(Branch(1, NO_EVENT, 0, 0.0, 0, line))
        assert Branch.from_fields(msgpack.decode(stored, type=Fields)).ancestors == plain


def test_a_deep_chain_takes_little_more_for_each_branch_than_a_shallow_one():
    def bytes_for_each(depth):
        tracemalloc.start()
        try:
            lines = chain_of(depth)
            return tracemalloc.get_traced_memory()[0] / len(lines)
        finally:
            tracemalloc.stop()

    assert bytes_for_each(1000) < 2 * bytes_for_each(100)
