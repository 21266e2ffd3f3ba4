"""Verdicts become alerts: grouped, muted by policy, and sent once."""

from hashlib import blake2b
from itertools import chain, islice, repeat, starmap, takewhile

from msgspec import msgpack
from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.state.deeds import shared_run_id
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import Branch, SentAlert
from monitor.engine.verdicts.catalog import NO_RETRY
from monitor.engine.verdicts.evidence import Proof, Verdict, by_clocks
from monitor.model.alert import MAX_INVALIDATE, MAX_KEYS, Action, Alert, BranchName, Retry
from monitor.model.policy import Policy
from monitor.model.text import quoted

_Group = tuple[str, int, int, bool, str | None]  # rule, culprit, victim, muted, key


def publish(space: Space, policy: Policy) -> list[Alert]:
    alerts = []
    while space.verdicts:  # an alert can condemn a branch that has already been retried
        groups: dict[_Group, list[Verdict]] = {}
        for verdict in space.verdicts:
            signals.CONCLUDED.emit(space, verdict)
            muted = _is_muted(space, policy, verdict)
            key = verdict.key if verdict.rule.per_key else verdict.source
            name = (verdict.rule.name, verdict.culprit.id, verdict.victim.id, muted, key)
            groups.setdefault(name, []).append(verdict)
        space.verdicts = []
        for name, verdicts in groups.items():
            if name in space.alerted or _is_outranked(space, verdicts[0], groups):
                continue
            sent = SentAlert(space.next_moment(), *name[:4], space.now, key=name[4])
            space.sent[sent.id] = sent
            space.alerted[name] = sent.id
            if sent.muted:
                space.stats.muted[sent.rule] += 1
            elif (alert := _alert(space, verdicts, sent)).id in (foretold := space.head.foretold):
                space.head.foretold = tuple(each for each in foretold if each != alert.id)
            else:
                alerts.append(alert)
    return alerts


def _is_muted(space: Space, policy: Policy, verdict: Verdict) -> bool:
    if verdict.absent and verdict.key is not None and policy.is_evictable(space.name, verdict.key):
        return True
    return policy.is_muted(verdict.rule.name, space.name, verdict.key, space.now)


def _is_outranked(space: Space, verdict: Verdict, groups: dict[_Group, list[Verdict]]) -> bool:
    graver = verdict.rule.yields_to
    names = [(graver.name, verdict.culprit.id, 0, muted, None) for muted in (False, True) if graver]
    return any(name in groups or name in space.alerted for name in names)


def _alert(space: Space, verdicts: list[Verdict], sent: SentAlert) -> Alert:
    verdicts.sort(key=lambda each: (each.action is None, each.key or ""))
    verdict = verdicts[0]
    rule, culprit, victim = verdict.rule, verdict.culprit, verdict.victim
    action = verdict.action or rule.action
    keys = list(dict.fromkeys(each.key for each in verdicts if each.key is not None))
    proof = Proof(space)
    verdict.prove(proof)
    exhibits = proof.exhibits()
    frontier = _frontier(space, action, culprit, victim)
    whole = culprit if action == "invalidate_tree" and culprit.id else None
    if action in ("invalidate_subtree", "invalidate_tree"):
        sent.evidence = tuple(exhibits)
        rest = _not_yet_invalidated(space, whole) if whole else []
        signals.CONDEMNED.emit(space, frontier + rest, sent)
    names, count = _listed(space, frontier, whole)
    # With neither a culprit nor a victim, the detail and the last event tell alerts apart.
    occasion: object = sent.key
    if not culprit.id and not victim.id:
        seq = exhibits[-1][1].seq if exhibits else None
        occasion = (verdict.detail, space.head.events if seq is None else seq)
    run, retry = culprit.first.run, _advice(space, verdicts, action)
    evidence = [event for _, event in exhibits]
    if by_clocks(exhibits) and not proof.needs_stamps:
        # Their order was proven by events that are left out, and their stamps may belie it.
        evidence = [replace(event, seq=None) for event in evidence]
    places: dict[int | None, int] = {moment: at for at, (moment, _) in enumerate(exhibits)}
    source = verdict.source
    incident = incident_id(space, culprit) if source is None else _hash("inc", "source", source)
    return Alert(
        id=_hash("rw", space.name, rule.name, _identity(culprit), _identity(victim), occasion),
        incident=incident,
        event_class=rule.event_class,
        rule=rule.name,
        severity=rule.severity,
        action=action,
        namespace=space.name,
        culprit=culprit.first.branch,
        culprit_run=run,
        victim=victim.first.branch,
        victim_run=victim.first.run,
        keys=keys[:MAX_KEYS],
        key_count=len(keys),
        invalidate=names,
        invalidate_count=count,
        retry=retry,
        retry_safe=retry == "safe",
        summary=_summarise(verdict, action, keys),
        evidence=evidence,
        cause=places.get(proof.cause),
        effect=places.get(proof.effect) if rule.captions.effect else None,
        detected_at=space.now,
        labels=proof.labels(culprit, victim),
    )


def incident_id(space: Space, culprit: Branch) -> str:
    first = culprit.first
    if not culprit.id:
        return _hash("inc", "namespace", space.name)
    return _hash("inc", "run", first.run, *filter(None, [shared_run_id(space, culprit)]))


def _advice(space: Space, verdicts: list[Verdict], action: Action) -> Retry:
    event_class, victim = verdicts[0].rule.event_class, verdicts[0].victim
    if action in NO_RETRY:
        return "never"
    if event_class == "unverified_rollback":
        return "unknown"
    if action == "reexecute":
        redone = list(space.subtree(victim))
        windows = (space.windows.get(each.id, {}) for each in redone)
        writes = (space.steps[n] for window in windows for ids in window.values() for n in ids)
        events = chain((write.event for write in writes), (each.commit for each in redone))
        if any(event is not None and event.irreversible for event in events):
            return "never"  # the reader would pay twice
    needs_repair = action == "repair" or any(each.needs_repair for each in verdicts)
    return "after_repair" if needs_repair else "safe"


def _frontier(space: Space, action: Action, culprit: Branch, victim: Branch) -> list[Branch]:
    if action not in ("reexecute", "invalidate_subtree", "invalidate_tree"):
        return []
    rest = {"reexecute": 0, "invalidate_tree": MAX_INVALIDATE}.get(action)
    return [*space.subtree(victim), *islice(space.subtree(culprit), rest)]


def _not_yet_invalidated(space: Space, member: Branch) -> list[Branch]:
    run = space.runs[member.first.run]
    fresh = list(takewhile(run.invalidated.__lt__, reversed(run.names.values())))
    run.invalidated = space.head.moment
    return [space.branches[each] for each in fresh]


def _listed(
    space: Space, frontier: list[Branch], whole: Branch | None
) -> tuple[list[BranchName], int]:
    """The names to show, and their full number. They include every branch in the run of `whole`."""
    names = dict.fromkeys((each.first.run or "", each.first.branch or "") for each in frontier)
    count = len(names)
    if whole is not None:
        run, members = whole.first.run or "", space.runs[whole.first.run].names
        count = len(members) + sum(name[0] != run for name in names)
        names |= dict.fromkeys(zip(repeat(run), islice(members, MAX_INVALIDATE)))
    return list(starmap(BranchName, islice(names, MAX_INVALIDATE))), count


def _identity(branch: Branch) -> tuple[object, ...]:
    first = branch.first
    second = int(first.ts) if first.seq is None and first.ts is not None else None
    return first.run, first.branch, branch.birth, second


def _hash(tag: str, *parts: object) -> str:
    return f"{tag}-{blake2b(msgpack.encode(parts), digest_size=12).hexdigest()}"


def _summarise(verdict: Verdict, action: Action, keys: list[str]) -> str:
    culprit, victim = verdict.culprit, verdict.victim
    named_keys = quoted(keys[0]) if keys else "its keys"
    if len(keys) > 1:
        named_keys += f" and {len(keys) - 1} more {'key' if len(keys) == 2 else 'keys'}"
    scope = "the whole run" if action == "invalidate_tree" else "its subtree"
    if action == "invalidate_subtree" and victim.id:
        scope = "both branches"
    if not culprit.id:
        scope = "what was built on it"
    sentence = verdict.rule.sentence.format(
        culprit=_name(culprit, victim),
        victim=_name(victim, culprit),
        subject=_name(culprit, victim) if culprit.id else "this namespace",
        keys=named_keys,
        detail=verdict.detail,
        redo="run the reader again" if victim.id else "redo what rests on that read",
        invalidate=f"do not retry, invalidate {scope}",
    )
    return sentence[0].upper() + sentence[1:]


def _name(branch: Branch, other: Branch) -> str:
    if not branch.id:
        return "an outsider"
    name = f"branch {quoted(branch.first.branch or '')}"
    if other.id and other.first.run != branch.first.run:
        name += f" of run {quoted(branch.first.run or '')}"
    return name
