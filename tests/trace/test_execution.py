"""Trace against execution, which knows nothing of the events."""

import random

import pytest
from msgspec.structs import replace

from monitor.trace.flows import judge_flows
from monitor.trace.spread import Scene, trace
from tests.incidents.plans import as_json
from tests.trace.fleet import Fleet


def named(events):
    results = [as_json(each) for each in trace(events)]
    assert all(result["complete"] for result in results)
    branches = [each for result in results for each in result["branches"]]
    harmed = (each for result in results for each in result["keys"] if each["how"] != "earlier")
    keys = {(each["namespace"], each["key"]) for each in harmed}
    hops = max((each["hops"] for each in branches), default=0)
    return {(each["run"], each["branch"]) for each in branches}, keys, hops


@pytest.mark.parametrize("clocks", ["source", "ts", None])
def test_it_names_all_that_differs_without_the_losers_and_nothing_out_of_reach(clocks):
    deep = spared = 0
    for seed in range(300):
        fleet = Fleet(seed, clocks)
        random.Random(seed).shuffle(fleet.events)
        branches, keys, hops = named(fleet.events)
        least, most = fleet.what_differs(), fleet.what_was_reached()
        assert least[0] <= branches <= most[0], seed
        assert least[1] <= keys <= most[1], seed
        deep += hops > 2
        spared += 0 < len(most[0]) < sum(actor.survived() for actor in fleet.actors)
    assert deep and spared > 50


def test_tracing_group_by_group_finds_what_tracing_all_at_once_does():
    events = [
        replace(
            event, namespace=f"{seed}/{event.namespace}", run=event.run and f"{seed}/{event.run}"
        )
        for seed in range(40)
        for event in Fleet(seed, "source").events
    ]
    random.Random(1).shuffle(events)
    at_once = Scene(judge_flows(events, 0.0, None, None), None, 0.0).trace_all()
    assert len(at_once) > 10
    assert trace(events) == at_once
