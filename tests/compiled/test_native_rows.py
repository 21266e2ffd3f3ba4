"""What mypyc's native classes need written out by hand stays complete."""

from copy import copy
from inspect import signature

import pytest

from monitor.engine.engine import Engine
from monitor.engine.state.namespace import Run, Space
from monitor.engine.state.rows import Branch, Step
from monitor.engine.store.resident import Resident
from monitor.model.event import Event


@pytest.mark.parametrize("kind", [Step, Branch])
def test_a_row_stores_every_field_in_the_order_in_which_it_is_read_back(kind):
    names = tuple(signature(kind).parameters)
    row = kind(*names)
    assert vars(row) == {name: name for name in names}
    assert row.fields() == names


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
