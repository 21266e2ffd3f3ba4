import random
from copy import copy

from monitor.engine.state import prefixes


def test_a_prefix_index_is_a_sorted_set_and_its_copy_leaves_it_alone():
    rng, names, truth = random.Random(1), prefixes.PrefixIndex(chunk_size=2), set()
    for _ in range(1500):
        name = "".join(rng.choices("ab\0", k=rng.randrange(6)))
        names.add(name)
        truth.add(name)
        prefix, twin = name[: rng.randrange(4)], copy(names)
        expected = sorted(each for each in truth if each.startswith(prefix))
        twin.add(name + "c")
        twin.remove(name)
        assert names.count(prefix) == len(expected)
        found = []
        for each in names.walk(prefix):
            found.append(each)
            if rng.random() < 0.05:
                names.remove(each)
                truth.remove(each)
        assert (found, bool(names)) == (expected, bool(truth))
