"""A watched mapping answers as the mapping that it wraps."""

import copy
import operator
import pickle
from collections import Counter, OrderedDict, defaultdict

import pytest


def change_a(copied):
    copied["a"] = 9
    return copied, type(copied)


ANY_DICT = {
    "popitem": lambda data: [data.popitem() for _ in range(2)],
    "popitem of nothing": lambda data: [data.popitem() for _ in range(4)],
    "reversed": lambda data: list(reversed(data)),
    "or": lambda data: (data | Counter(a=7, z=1), Counter(a=7, z=1) | data, data | data),
    "or in place": lambda data: operator.ior(data, Counter(a=7, b=1)) is data,
    "update": lambda data: data.update({"a": 5}, z=1),
    "copy": lambda data: change_a(data.copy()),
    "copy.copy": lambda data: change_a(copy.copy(data)),
    "deepcopy": lambda data: change_a(copy.deepcopy({"in": data})["in"]),
    "pickle": lambda data: change_a(pickle.loads(pickle.dumps(data))),
}
KINDS = {
    "dict": dict,
    "defaultdict": lambda **items: defaultdict(int, items),
    "OrderedDict": OrderedDict,
    "Counter": Counter,
}
OWN = {
    ("OrderedDict", "oldest"): lambda data: (data.move_to_end("a"), data.popitem(last=False)),
    ("OrderedDict", "missing"): lambda data: data.move_to_end("z"),
    ("Counter", "count"): lambda data: (data.update("aaz"), data.subtract("bq", c=2)),
    ("Counter", "sums"): lambda data: (data.most_common(2), data.total(), list(data.elements())),
    ("Counter", "delete"): lambda data: operator.delitem(data, "z"),
    ("Counter", "add"): lambda data: (data + Counter("az"), Counter("aaz") - data, data & data),
    ("Counter", "in place"): lambda data: operator.isub(data, Counter("abz")) is data,
}
CASES = {(kind, name): act for kind in KINDS for name, act in ANY_DICT.items()} | OWN


def outcome(act, data):
    try:
        return act(data)
    except KeyError:
        return KeyError


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_it_answers_as_the_plain_one_and_is_rolled_back(watch, a, kind, name):
    plain, data = (KINDS[kind](a=1, b=2, c=3) for _ in range(2))
    act, watched = CASES[kind, name], watch.mapping("m", data)
    assert a.wrap(outcome)(act, watched) == outcome(act, plain)
    assert list(data.items()) == list(plain.items())
    a.rollback()
    assert (dict(data), watch.verdicts()) == ({"a": 1, "b": 2, "c": 3}, [])
