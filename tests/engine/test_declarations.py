"""A rule is declared once, whole, and the rest follows from that."""

import ast
import dataclasses
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from monitor.engine.rules.effects import ZOMBIE_WRITE
from monitor.engine.verdicts.catalog import RULES

ROOT = Path(__file__).parents[2]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "monitor").rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize(
    ("change", "need"),
    [
        ({"name": "zombie_write"}, "a name of its own"),
        ({"refusal": None}, "a known refusal"),
        ({"action": "shrug"}, "a known action"),
        ({"event_class": "damage"}, "a known event_class"),
        ({"remedy": ""}, "all of its texts"),
        ({"sentence": "{somebody} did it."}, "known blanks"),
    ],
)
def test_an_incomplete_declaration_fails(change, need):
    with pytest.raises(TypeError, match=need):
        dataclasses.replace(ZOMBIE_WRITE, **{"name": "trial"} | change)
    assert "trial" not in RULES


def test_the_core_knows_no_rule():
    named = re.compile("|".join(f'"{name}"' for name in RULES))
    for name, path in MODULES.items():
        if name.startswith("monitor.engine") and ".rules." not in name:
            assert not [each for each in imports(path) if ".engine.rules" in each], name
            assert not named.search(path.read_text("utf-8")), name


def test_the_sdk_names_no_rule():
    named = re.compile("|".join(f'"{name}"' for name in RULES))
    sources = {name: path.read_text("utf-8") for name, path in MODULES.items() if ".sdk." in name}
    assert [name for name, source in sources.items() if named.search(source)] == []


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imports(path)) & MODULES.keys() for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()
