"""What mypyc's native classes need written out by hand stays complete."""

from copy import copy
from inspect import signature

import pytest
from msgspec import msgpack

from monitor.engine.engine import Engine
from monitor.engine.state.namespace import Run, Space
from monitor.engine.state.rows import NO_EVENT, ORIGINAL, ROLLBACK, WRITE, Branch, Head, Step
from monitor.engine.store.encoding import encode_rows
from monitor.engine.store.resident import Resident
from monitor.model.event import Event


@pytest.mark.parametrize("kind", [WRITE, ORIGINAL, ROLLBACK])
@pytest.mark.parametrize("row", [Step, Branch])
def test_a_row_stores_every_field_in_the_order_in_which_it_is_read_back(row, kind):
    numbers = {name: 100 + place for place, name in enumerate(signature(row).parameters)}
    stored = tuple(kind if name == "kind" else number for name, number in numbers.items())
    assert row.from_fields(stored).fields() == stored


def test_a_head_is_stored_as_an_array_of_every_field():
    names = tuple(signature(Head).parameters)
    assert Head(*names).fields() == tuple(msgpack.decode(encode_rows(Head(*names)))) == names


def test_the_three_links_of_a_step_share_one_stored_field():
    def links(kind, stored):
        step = Step.from_fields((9, "k", 0, None, 0.0, kind, 9, 9, None, NO_EVENT, stored))
        return step.covered, step.reverses, step.segment

    assert links(WRITE, 4) == (4, 0, 0)
    assert links(ROLLBACK, 4) == (0, 4, 0)
    assert links(ORIGINAL, -4) == (0, 0, 4)


def test_a_copy_of_a_run_has_every_field():
    run = Run({}, set(), [])
    vars(run).update({name: {name} for name in vars(run)})
    assert vars(copy(run)) == vars(run)


def test_a_preview_shares_no_collection_with_its_namespace():
    engine = Engine()
    engine.feed(Event("ns", "write", "run", "a", key="k"), 1.0)
    space, twin = engine.spaces["ns"], engine._twin("ns", 1.0, is_incomplete=True)
    for name in (*Space.__slots__, *Resident.__slots__):
        if isinstance(value := getattr(space, name), dict | list | set):
            assert getattr(twin, name) is not value, name


@pytest.mark.parametrize("name", list(signature(Step).parameters)[8:])
def test_a_step_leaves_out_only_fields_that_have_their_defaults(name):
    step = Step(9, "k", 0, None, 0.0, WRITE, 9, 9, **{name: 7})
    assert vars(Step.from_fields(step.fields())) == vars(step)
