"""A branch as text, so that another process can go on with it."""

import time
from collections.abc import Iterable
from typing import Literal

import msgspec

from monitor.codec.validate import validate
from monitor.errors import UserError
from monitor.model.event import Event, Op
from monitor.sdk.core import Core
from monitor.sdk.guard.outcomes import catch_up, shared_stores
from monitor.sdk.tree import BranchState, Channel

_REMEMBERED = 10_000


class Membership(msgspec.Struct, array_like=True):
    count: int
    last_seq: int
    checkpoint: bool
    advanced: bool


class Token(msgspec.Struct):
    """Holds names and counts, and neither a value nor a secret."""

    run: str
    branch: str
    parent: str | None
    retry_of: str | None
    labels: dict[str, str] | None
    state: Literal["open", "committed", "survived", "lost"]
    namespaces: dict[str, Membership]
    clock: int
    blind: bool  # events were dropped during its life
    fingerprint: str  # of the digest key
    hash_keys: bool
    run_id: str | None = None
    shared: dict[str, str] = {}  # what each shared store packed
    irreversible: bool = False


def pack(core: Core, branch: BranchState, namespaces: Iterable[str]) -> str:
    catch_up(core, [branch])
    channels = [core.channel(name) for name in namespaces]
    stores = [
        *shared_stores(core, [branch]),
        *(each.shared_store for each in channels if each.shared_store),
    ]
    shared = {each.channel.name: each.pack(branch) for each in dict.fromkeys(stores)}
    with core.lock:
        for channel in channels:
            if channel.shared_store is None:
                core.join(channel, branch)
        _remember(core, branch, away=branch.is_open)
        token = Token(
            run=branch.run.name,
            branch=branch.name,
            parent=branch.parent_name,
            retry_of=branch.retry_of,
            labels=branch.labels,
            state=branch.state,
            namespaces={each.name: _membership(branch, each) for each in branch.counts},
            clock=max(core.reporter.clock, int(time.time() * 1e6)),
            blind=branch.dropped_at_birth != core.reporter.dropped,
            fingerprint=core.digests.fingerprint,
            hash_keys=core.digests.hash_keys,
            run_id=branch.run_id,
            shared=shared,
            irreversible=branch.is_irreversible,
        )
    return msgspec.json.encode(token).decode()


def _membership(branch: BranchState, channel: Channel) -> Membership:
    return Membership(
        branch.counts[channel],
        channel.last_seq,
        channel in branch.checkpoints,
        channel in branch.run.advanced,
    )


def unpack(core: Core, text: str | bytes) -> Token:
    try:
        token = msgspec.json.decode(text, type=Token)
    except msgspec.DecodeError as error:
        raise ValueError(f"this is not a token from Branch.hand_over: {error}") from None
    fork = Event(
        "-", "fork", token.run, token.branch, token.clock, labels=token.labels, run_id=token.run_id
    )
    validate(msgspec.structs.replace(fork, parent=token.parent, retry_of=token.retry_of))
    if (token.fingerprint, token.hash_keys) != (core.digests.fingerprint, core.digests.hash_keys):
        raise UserError(
            "this branch comes from a process with another digest key, or another hash_keys: "
            "set the same ROLLWATCH_DIGEST_KEY in both"
        )
    for name in token.shared:
        if core.channel(name).shared_store is None:
            raise UserError(f"this branch uses the shared store {name!r}: open it here first")
    return token


def take_over(core: Core, branch: BranchState, token: Token) -> None:
    """Bring `branch`, which is new or has come back, up to where the token says that it is."""
    core.reporter.clock = max(core.reporter.clock, token.clock)
    branch.parent_name = token.parent
    branch.run_id = token.run_id or branch.run_id
    if len(branch.run.undecided) == 1:  # the run is here only for this branch's sake
        branch.run.run_id = branch.run_id
    if token.irreversible and not branch.is_irreversible:
        branch.count_effect(1)
    if token.blind:
        branch.dropped_at_birth = -1
    _remember(core, branch, away=False)
    for name, there in token.namespaces.items():
        channel = core.channel(name)
        channel.last_seq = max(channel.last_seq, there.last_seq)
        if branch.parent is not None:
            core.join(channel, branch.parent)
        if channel not in branch.counts:
            _tell_own_engine(core, branch, channel, "fork")
        branch.counts[channel] = max(there.count, branch.counts.get(channel, 0))
        if there.checkpoint:
            branch.checkpoints |= {channel}
        if there.advanced:
            branch.run.advanced[channel] = None
        if branch.is_open:
            channel.open.add(branch)
            if token.state != "open":
                _tell_own_engine(
                    core, branch, channel, "abort" if token.state == "lost" else "commit"
                )
    if token.state == "lost":
        core.record_loss(branch.subtree())
    elif token.state != "open":
        core.record_commit(branch)


def tell_shared_stores(core: Core, branch: BranchState, token: Token) -> None:
    """After `take_over`, and without the lock."""
    for name, text in token.shared.items():
        if (store := core.channel(name).shared_store) is not None:
            if not branch.decided:
                branch.notes.setdefault(store, {})
            store.unpack(branch, text)


def _tell_own_engine(core: Core, branch: BranchState, channel: Channel, op: Op) -> None:
    """Repeat another process's fork or outcome. Its count shows that events are missing here."""
    fields = branch.fork_fields() if op == "fork" else {"count": branch.counts[channel] - 1}
    event = Event(channel.name, op, branch.run.name, branch.name, channel.last_seq, **fields)
    core.engine.feed(event)


def _remember(core: Core, branch: BranchState, away: bool) -> None:
    travelled = core.travelled
    travelled.pop(branch.id, None)
    travelled[branch.id] = away
    if len(travelled) > _REMEMBERED:
        del travelled[next(iter(travelled))]
