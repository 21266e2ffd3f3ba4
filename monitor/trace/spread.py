"""Follows an incident's damage through reads and writes. It does no I/O."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from monitor.codec.spool import Spool
from monitor.engine.rules.deeds import REPEATED_EFFECT
from monitor.engine.rules.spread import SPREAD_RULES
from monitor.engine.state.rows import LOST, Step
from monitor.engine.verdicts.alerting import incident_id
from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.text import quoted
from monitor.model.timing import Timing
from monitor.trace.fleet import Fleet
from monitor.trace.flows import Flow, Value, judge_flows
from monitor.trace.recordings import first_of_each_group
from monitor.trace.repairs import GoodValues, advise, tick_off
from monitor.trace.result import Trace
from monitor.trace.search import DOUBTS_ABOUT_EFFECTS, Search

MAX_ITEMS = 100_000  # branches and values, in one trace
_LEAST_ITEMS = 100


def trace(
    events: Iterable[Event],
    timing: Timing | None = None,
    policy: Policy | None = None,
    now: float = 0.0,
    has_holes: bool = False,
) -> list[Trace]:
    """Every incident of a history, but for hazards. `now` decides only which mutes have ended."""
    return [result for _, result in trace_spool(Spool(events), timing, policy, now, has_holes)]


def trace_spool(
    events: Spool,
    timing: Timing | None,
    policy: Policy | None,
    now: float,
    has_holes: bool,
    on_last_scene: Callable[["Scene"], object] | None = None,
) -> list[tuple[list[Alert], Trace]]:
    """With each incident's alerts. Only one group of namespaces is in memory at a time."""
    found: list[tuple[list[Alert], Trace]] = []
    judged, scene = 0, None
    for group in _groups_that_share_runs(events):
        scene = history = None  # or they would stay while the next are made
        history = list(chain.from_iterable(map(events.events_of, group)))
        scene = Scene(judge_flows(history, now, timing, policy), policy, now)
        found += zip(scene.incidents.values(), scene.trace_all(has_holes), strict=True)
        judged += scene.events
    if scene and on_last_scene:
        on_last_scene(scene)
    for _, result in found:
        result.events = judged
    places = {name: place for place, name in enumerate(events.namespaces)}
    return sorted(found, key=lambda each: places[each[0][0].namespace])


def _groups_that_share_runs(events: Spool) -> Iterable[list[str]]:
    """Damage passes from one namespace to another only through a run that touched both."""
    if len(names := events.namespaces) == 1:
        return [names]
    first_touched: dict[str, str] = {}  # by run
    firsts = first_of_each_group(
        {name, *(first_touched.setdefault(run, name) for run in events.runs_of(name) if run)}
        for name in names
    )
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(firsts[name], []).append(name)
    return groups.values()


def share_of(room: int) -> int:
    """The limit for the next of several traces, which have so much room left between them. Many
    incidents can reach the same long chain, and must not each keep all of it."""
    return max(min(room // 2, MAX_ITEMS), _LEAST_ITEMS)


def is_traceable(alert: Alert) -> bool:
    """Whether it is damage that the engine proved, and not what an earlier trace found."""
    return alert.event_class == "byzantine_rollback" and alert.rule not in SPREAD_RULES


class Scene:
    """Judged namespaces. With `starts_midway`, a branch with no fork began before the events do."""

    def __init__(
        self,
        flows: Mapping[str, Flow],
        policy: Policy | None,
        now: float,
        starts_midway: bool = False,
        finds_good_values: bool = True,
    ) -> None:
        self.flows = flows
        self.incidents: dict[str, list[Alert]] = {}  # as these events show them, but for hazards
        for flow in flows.values():
            for alert in flow.alerts:
                if alert.event_class != "hazard":
                    self.incidents.setdefault(alert.incident, []).append(alert)
        self.events = sum(flow.events for flow in flows.values())
        self._policy, self._now, self._starts_midway = policy or Policy(), now, starts_midway
        self._finds_good_values = finds_good_values
        self._damage: dict[str, dict[str, list[Value]]] = {}
        self._doubts: dict[str, tuple[int, set[str | None]]] = {}

    def trace_all(self, has_holes: bool = False) -> list[Trace]:
        results = [self.trace(incident, alerts) for incident, alerts in self.incidents.items()]
        for result in results if has_holes else ():
            result.missing.append("Some of the input could not be read.")
        return results

    def trace_known(self, alerts: Sequence[Alert], max_items: int = MAX_ITEMS) -> Trace:
        """Of an incident whose alerts were raised elsewhere, as the events came."""
        incident = alerts[0].incident
        # Those alerts say what is unverified: here, every branch that is open looks abandoned.
        unverified = [each for each in alerts if each.event_class == "unverified_rollback"]
        proven = filter(is_traceable, self.incidents.get(incident, ()))
        deeds = filter(self._has_deed, alerts)
        result = self.trace(incident, [*unverified, *proven, *deeds], max_items)
        result.alert_ids = frozenset(alert.id for alert in alerts)
        if unseen := self.unseen(alerts):
            result.missing.append(
                f"The events that are kept do not show {len(unseen):,} of its alerts, such as "
                f"{unseen[0].id}. They may have expired; see each alert's own keys and branches."
            )
        return result

    def unseen(self, alerts: Sequence[Alert]) -> list[Alert]:
        """Those of one incident's proven alerts that these events do not account for. They are
        matched by who and where, since ids and rules can depend on how much went before."""

        def parties(alert: Alert) -> tuple[str | None, ...]:
            return alert.namespace, alert.culprit, alert.victim_run, alert.victim

        raised = filter(is_traceable, self.incidents.get(alerts[0].incident, ()))
        seen = set(map(parties, [*raised, *filter(self._has_deed, alerts)]))
        if not seen:  # then neither is the cause of what an earlier trace found
            return [alert for alert in alerts if alert.event_class == "byzantine_rollback"]
        return [alert for alert in filter(is_traceable, alerts) if parties(alert) not in seen]

    def _has_deed(self, alert: Alert) -> bool:
        """Time stands still here, so an effect that was compensated after its alert raises none."""
        flow = self.flows.get(alert.namespace)
        if flow is None or alert.action != "compensate" or not is_traceable(alert):
            return False
        least = 2 if alert.rule == REPEATED_EFFECT.name else 1  # the first can be hours earlier
        return any(len(flow.calls(alert.culprit_run, key)) >= least for key in alert.keys)

    def trace(self, incident: str, alerts: Sequence[Alert], max_items: int = MAX_ITEMS) -> Trace:
        ids = frozenset(alert.id for alert in alerts)
        result = Trace(incident=incident, alert_ids=ids, events=self.events)
        search = self._search(result, alerts, max_items)
        if self._finds_good_values and self.incidents.keys() == {incident}:
            alone = GoodValues(search)
            advise(search, lambda: alone)
        elif self._finds_good_values:
            advise(search, lambda: self._good_values)
        result.missing += self._gaps(search, alerts)
        return result

    @cached_property
    def fleet(self) -> Fleet:
        return Fleet(self.flows.values())

    @cached_property
    def _good_values(self) -> GoodValues:
        alerts = [alert for alerts in self.incidents.values() for alert in alerts]
        return GoodValues(self._search(Trace(incident=""), alerts, MAX_ITEMS))

    def _search(self, result: Trace, alerts: Sequence[Alert], max_items: int) -> Search:
        search = Search(self.fleet, result, max_items)
        proven = [(self.flows[alert.namespace], alert) for alert in filter(is_traceable, alerts)]
        named = {(alert.namespace, key) for _, alert in proven for key in alert.keys}
        for flow, incident in dict.fromkeys((flow, alert.incident) for flow, alert in proven):
            for value in self._damage_in(flow).get(incident, ()):
                is_named = (flow.space.name, flow.space.steps[value.step].key) in named
                if is_named or not self._is_allowed(flow, value):
                    search.add_root(flow, value, is_named)
        for flow, alert in proven:
            search.add_effects(flow, alert)
            search.add_culprit(flow, alert)
        search.follow()
        search.add_earlier_work()
        search.add_orders(proven)
        for alert in alerts:
            if alert.rule in DOUBTS_ABOUT_EFFECTS and alert.namespace in self.flows:
                search.add_doubts(self.flows[alert.namespace], alert)
        tick_off(search)
        return search

    def _damage_in(self, flow: Flow) -> dict[str, list[Value]]:
        space = flow.space
        if space.name not in self._damage:
            found = self._damage[space.name] = {}
            for value in flow.damage():
                found.setdefault(incident_id(space, space.branch(value.culprit)), []).append(value)
        return self._damage[space.name]

    def _is_allowed(self, flow: Flow, value: Value) -> bool:
        """Whether the policy calls it deliberate, or nobody declared that it must be undone."""
        policy, place = self._policy, (flow.space.name, flow.space.steps[value.step].key)
        write, space = flow.space.steps[value.step].event, flow.space
        abort = space.branch(space.branch(value.culprit).lost_with).abort
        is_undeclared = write.irreversible or (write.discovered and not policy.is_atomic(*place))
        if is_undeclared and abort is not None and abort.discovered:
            return True
        if policy.is_evictable(*place) and flow.is_only_absent(value):
            return True
        muted = (rule for mute in policy.mutes for rule in mute.rules)
        return any(
            RULES[rule].event_class == "byzantine_rollback"
            and policy.is_muted(rule, *place, self._now)
            for rule in muted
        )

    def _gaps(self, search: Search, alerts: Sequence[Alert]) -> Iterator[str]:
        result = search.result
        unverified = {a.rule for a in alerts if a.event_class == "unverified_rollback"}
        if rules := sorted(unverified.intersection(DOUBTS_ABOUT_EFFECTS)):
            yield f"Only the receiver of the calls knows what took place: {', '.join(rules)}."
        if rules := sorted(unverified.difference(DOUBTS_ABOUT_EFFECTS)):
            yield f"Part of the incident is unverified, and cannot be traced: {', '.join(rules)}."
        found = {(key.namespace, key.key) for key in result.keys}
        if rules := sorted(
            {
                alert.rule
                for alert in filter(is_traceable, alerts)
                if alert.action in ("repair", "compensate")
                if found.isdisjoint((alert.namespace, key) for key in alert.keys)
            }
        ):
            yield f"Only its alerts say what to do about {', '.join(rules)}."
        if any(each.undecided and each.how != "invalidated" for each in result.branches):
            yield "A branch that the damage has reached has not ended."
        if result.has_undeclared_effect:
            yield "A branch that the damage has reached made a call that may be irreversible."
        if built_on := [
            key.key
            for key, (flow, value) in zip(result.keys, search.values, strict=True)
            if key.how == "derived" and key.repaired and key.read_outside
            if value.step in flow.folded_in(key.key) and flow.is_updated_outside(key.key)
        ]:
            yield (
                f"An outsider read {quoted(built_on[0])} and then changed it, so it may still be "
                "wrong. Check it, and set it without reading it."
            )
        reached: dict[str, list[Step]] = {}
        for flow, value in search.values:
            reached.setdefault(flow.space.name, []).append(flow.space.steps[value.step])
        for namespace, steps in reached.items():
            until, keys = self._doubts_in(self.flows[namespace])
            if None in keys or any(step.id < until or step.key in keys for step in steps):
                yield f"Events of {quoted(namespace)} are missing or have no order."

    def _doubts_in(self, flow: Flow) -> tuple[int, set[str | None]]:
        """Until when a branch may have read unseen, and which keys changed unseen; None is any."""
        space = flow.space
        if space.name not in self._doubts:
            ends = [
                branch.committed_at or space.head.moment + 1
                for branch in space.branches.values()
                if branch.gap and branch.state != LOST
                if branch.first.op == "fork" or not self._starts_midway
            ]
            unverified = (a for a in flow.alerts if a.event_class == "unverified_rollback")
            keys: set[str | None] = set()
            for alert in unverified:
                if alert.culprit is None:
                    keys.update(alert.keys if 0 < alert.key_count == len(alert.keys) else [None])
            self._doubts[space.name] = max(ends, default=0), keys
        return self._doubts[space.name]
