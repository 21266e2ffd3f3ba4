from monitor.incidents.plan import make_plan
from monitor.incidents.plan_json import trace_to_dict
from monitor.trace.flows import judge_flows
from monitor.trace.spread import Scene
from tests.engine.histories import history

DIRTY = "L fork; A fork; L write price low before=ok; A read price low; L undo price ok; L abort"
# A reads a loser's price, and writes an invoice. C reads that, and charges.
INVOICE = [
    *history(f"{DIRTY}; A commit", "prices"),
    *history("A fork; A write invoice i before=; A commit", "billing"),
]
CHARGE = [
    *history("pay/C fork; pay/C read invoice i; pay/C commit", "billing", 10),
    *history("pay/C fork; pay/C write charge c irreversible; pay/C commit", "payments"),
]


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
