"""What the ordering asks of the engine."""

from collections.abc import Callable
from typing import NamedTuple

from monitor.engine.order.stretch import Name
from monitor.engine.partition.dedup import NO_SEQ
from monitor.engine.store.resident import Resident

Find = Callable[[str], Resident | None]


class Judged(NamedTuple):
    """One namespace as the engine knows it at the moment of asking."""

    find: Find
    namespace: str

    def highest(self) -> int:
        """The highest stamp that has been judged."""
        space = self.find(self.namespace)
        return space.ledger.high if space else NO_SEQ

    def digest(self, key: str) -> str | None:
        space = self.find(self.namespace)
        return space.digest_of(key) if space else None

    def parent(self, name: Name) -> str | None:
        space = self.find(self.namespace)
        branch = space.named(*name) if space else None
        if space is None or branch is None or not branch.ancestors:
            return None
        return space.branch(branch.ancestors[0]).first.branch

    def has_families(self) -> bool:
        space = self.find(self.namespace)
        return space is not None and bool(space.children)
