import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

from monitor import ABSENT
from monitor.sdk.conformance import Conformance


class TestMapping(Conformance):
    @pytest.fixture
    def store(self, watch):
        data = watch.mapping("m", inner := {})
        return SimpleNamespace(
            put=data.__setitem__, get=data.get, delete=data.__delitem__, peek=inner.get
        )


class TestPlainCalls(Conformance):
    spares_others = asks_first = False

    @pytest.fixture
    def store(self, watch):
        data = {}
        report = watch.namespace("n", read_back=lambda key: data.get(key, ABSENT))

        def hold(key, value):
            data.pop(key) if value is ABSENT else data.update({key: value})

        def put(key, value):
            old = data.get(key, ABSENT)
            hold(key, value)
            report.write(key, value, before=old, undo=partial(hold, key, old))

        def get(key):
            report.read(key, data.get(key, ABSENT))
            return data.get(key)

        return SimpleNamespace(put=put, get=get, delete=partial(put, value=ABSENT), peek=data.get)


class TestDirectory(Conformance):
    asks_first = False

    @pytest.fixture
    def store(self, watch, tmp_path):
        directory = watch.directory("d", tmp_path)

        def change(key, text=None):
            with directory.tool_call(overwrites=True):
                (tmp_path / key).write_text(text) if text else (tmp_path / key).unlink()

        def peek(key):
            return (tmp_path / key).read_text() if (tmp_path / key).exists() else None

        return SimpleNamespace(put=change, get=directory.read_text, delete=change, peek=peek)


def through_a_graph(watch, inner):
    builder = StateGraph(dict).add_node("node", lambda state: {}).add_edge(START, "node")
    store = watch.langgraph(builder.compile(store=inner), undo=True).store

    def text(source, key):
        return (item := source.get(("notes",), key)) and item.value["text"]

    return SimpleNamespace(
        put=lambda key, text: store.put(("notes",), key, {"text": text}),
        get=partial(text, store),
        delete=partial(store.delete, ("notes",)),
        peek=partial(text, inner),
    )


class TestLangGraph(Conformance):
    @pytest.fixture
    def store(self, watch):
        return through_a_graph(watch, InMemoryStore())


def from_the_docs():
    page, names = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page.partition("## Add a store")[2], re.DOTALL)[
        :2
    ]:
        exec(code, names)
    return names["TestNotes"]


class TestTheRecipe(from_the_docs()):
    pass
