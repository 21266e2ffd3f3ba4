"""What caches.h remembers never outlives its truth, and shortcuts.h changes no result."""

import sys
import sysconfig
from collections import defaultdict
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product

import pytest

from hatch_build import compile_python
from monitor.model.event import Event

SOURCE = """
def get(thing):
    return thing.key

def put(thing, value):
    thing.key = value

def ask(thing):
    return thing.answer(1)

def truth(thing):
    return "yes" if thing else "no"

def item(thing, key):
    return thing[key]

def ends(thing):
    return thing[0], thing[-2]

def look_up(thing, key):
    return thing.get(key), thing.get(key, 7)

def call(thing):
    return thing(truth)
"""


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    source = tmp_path_factory.mktemp("probe") / "probe.py"
    source.write_text(SOURCE)
    compile_python(
        "probe", source, binary := source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
    )
    code = binary.with_suffix(".c").read_text()
    cached = [f"CACHED_{name}(" for name in ("GetAttrStr", "SetAttrStr", "FastCallMethod", "get")]
    quick = [f"quick_{name}(" for name in ("IsTrue", "FastCall", "GetItem", "GetItemInt")]
    for replacement in cached + quick:
        assert replacement in code, "Cython no longer writes what the build replaces"
    spec = spec_from_file_location("probe", binary)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def slotted(*names):
    return type("Slotted", (), {"__slots__": names, "answer": lambda self, number: number})


def test_one_place_meets_types_that_keep_a_slot_elsewhere(probe):
    things = [slotted("key")(), slotted("a", "b", "key")(), type("Plain", (), {})()]
    for number in range(20):
        thing = things[number // 2 % 3]
        probe.put(thing, number)
        assert probe.get(thing) == thing.key == number


def test_an_empty_slot_and_a_frozen_one_still_raise(probe):
    thing, event = slotted("key")(), Event("ns", "read", key="k")
    for _ in range(3):
        with pytest.raises(AttributeError):
            probe.get(thing)
    for _ in range(3):
        assert probe.get(event) == "k"
        with pytest.raises(AttributeError):
            probe.put(event, "other")


def test_a_change_to_a_class_or_its_base_is_seen(probe):
    base = slotted("key")
    thing = type("Derived", (base,), {"__slots__": ()})()
    for _ in range(3):
        probe.put(thing, 1)
        assert (probe.get(thing), probe.ask(thing)) == (1, 1)
    base.key, base.answer = property(lambda self: 2), lambda self, number: -number
    assert (probe.get(thing), probe.ask(thing)) == (2, -1)
    with pytest.raises(AttributeError):
        probe.put(thing, 3)


def test_an_object_can_hide_its_method(probe):
    thing = type("Plain", (), {"answer": lambda self, number: number})()
    assert [probe.ask(thing) for _ in range(3)] == [1, 1, 1]
    thing.answer = str
    assert probe.ask(thing) == "1"


def test_no_reference_is_kept_or_lost(probe):
    thing, value = slotted("key")(), object()
    watched = (thing, value, type(thing).answer)
    probe.put(thing, None)
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        probe.put(thing, value)
        probe.get(thing)
        probe.ask(thing)
        probe.truth(value), probe.item([value], 0), probe.ends([value, value])
        probe.look_up({1: value}, 1), probe.item({1: value}, 1)
    probe.put(thing, None)
    assert list(map(sys.getrefcount, watched)) == before


class Broken:
    def __bool__(self):
        raise ValueError

    def __call__(self, argument):
        return 5


def test_each_shortcut_gives_what_python_gives(probe):
    def outcome(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return type(error)

    exec(SOURCE, python := {})
    plain = [None, True, False, 0, 1, 2, -1, -3, 2**70, 0.0, "", "k", [], (), {}, set(), Broken()]
    things = [*plain, ["a"], ["a", "b"], ("a", "b"), {0: 1, -2: 3, "k": 4}, callable, bool]
    things += [type("Own", (list,), {"__getitem__": max})("ab"), defaultdict(None, k=1)]
    for thing, key in product(things, plain):
        calls = {"truth": (), "ends": (), "call": (), "item": (key,), "look_up": (key,)}
        for name, more in calls.items():
            expected = outcome(python[name], thing, *more)
            assert outcome(getattr(probe, name), thing, *more) == expected, (name, thing, key)
