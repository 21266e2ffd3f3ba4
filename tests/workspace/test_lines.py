"""Seeded edits to files in which many lines read the same."""

import random

import pytest

from monitor.workspace.lines import hunks

COMMON = ["", "}", "    return None"]


@pytest.mark.parametrize("size", [0, 5, 60, 900])
def test_hunks_turn_one_file_into_the_other(size):
    chance = random.Random(size)
    for _ in range(30):
        old = [chance.choice([*COMMON, f"line {n}"]).encode() for n in range(size)]
        new = list(old)
        for number in range(edits := chance.randint(0, 6)):
            at = chance.randint(0, len(new))
            new[at : at + chance.randint(0, 2)] = [b"new %d" % number] * chance.randint(0, 2)
        made = list(old)
        for start, end, first, last in reversed(found := hunks(old, new)):
            made[start:end] = new[first:last]
        assert made == new
        assert sum(each.last - each.first for each in found) <= 6 * edits


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.chaos) for n in range(1, 20))]
)
@pytest.mark.parametrize("is_new", [False, True])
def test_a_recovery_gives_the_file_as_the_others_alone_would_have_left_it(repo, seed, is_new):
    def function(name):
        return f"def {name}():\n    check()\n    {name}_work()\n    return None\n\n\n"

    chance, chats = random.Random(seed), {name: repo.chat(name) for name in "ABC"}
    blocks = [(None, function(f"old_{n}")) for n in range(0 if is_new else 4)]
    if blocks:
        (repo / "code.py").write_text("".join(text for _, text in blocks))
        repo.sh("git add code.py; git commit -m code")
    for number, name in enumerate("A" + "".join(chance.choices("ABC", k=5))):
        blocks.insert(chance.randint(0, len(blocks)), (name, function(f"by_{name}_{number}")))
        chats[name].write("code.py", "".join(text for _, text in blocks))
    if seed % 2:
        chats["C"].sh("git stash -u"), chats["C"].sh("git stash pop")
    chats["B"].sh("git checkout .; git clean -f")
    assert repo.recover()[0] == 0
    assert repo.text("code.py") == "".join(text for name, text in blocks if name != "B")
