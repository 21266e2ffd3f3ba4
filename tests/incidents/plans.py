from monitor.incidents.plan import make_plan
from monitor.incidents.plan_json import trace_to_dict
from monitor.trace.flows import judge_flows
from monitor.trace.spread import Scene
from tests.engine.histories import history


def plans_of(events, policy=None):
    """Of each incident in a history, or in its short notation."""
    events = history(events) if isinstance(events, str) else events
    scene = Scene(judge_flows(events, 0.0, None, policy), policy, 0.0)
    return [make_plan(scene.incidents[each.incident], each) for each in scene.trace_all()]


def plans_now(alerts, events):
    """Of the incidents of alerts that were raised earlier in this history."""
    scene, incidents = Scene(judge_flows(events, 0.0, None, None), None, 0.0), {}
    for alert in alerts:
        if alert.event_class != "hazard":
            incidents.setdefault(alert.incident, []).append(alert)
    return [make_plan(each, scene.trace_known(each)) for each in incidents.values()]


def as_json(trace):
    return trace_to_dict(make_plan([], trace))
