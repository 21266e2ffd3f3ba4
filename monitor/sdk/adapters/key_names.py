"""Names a mapping's keys for events, so that keys share a name exactly when they are equal."""

from collections.abc import Callable
from typing import Any

from monitor.sdk.report.digests import Digests

_LEAST_KEPT = 4096


class KeyNames:
    """A key that is not text goes by the `repr` of the first equal key that was seen.

    A `repr` alone will not do: `1`, `1.0` and an equal `IntEnum` are one key with three of them.
    """

    def __init__(self, digests: Digests, is_in_use: Callable[[Any, str], bool]) -> None:
        self._digests = digests
        self._is_in_use = is_in_use
        self._names: dict[Any, str] = {}
        self._taken: dict[str, int] = {}  # how many unequal keys have had each `repr`
        self._limit = _LEAST_KEPT

    def of(self, key: object) -> str:
        if isinstance(key, str):
            return self._digests.key(key)
        try:
            return self._names.get(key) or self._add(key)
        except TypeError:  # a mapping of the application's own may take keys that have no hash
            return self._digests.key(key)

    def _add(self, key: object) -> str:
        if len(self._names) >= self._limit:
            self._forget_unused()
        name = self._digests.key(key)
        namesakes = self._taken[name] = self._taken.get(name, 0) + 1
        if namesakes > 1:
            name = self._digests.key(f"<{key!r}> {namesakes}")
        self._names[key] = name
        return name

    def _forget_unused(self) -> None:
        self._names = {key: name for key, name in self._names.items() if self._is_in_use(key, name)}
        first_choices = set(map(self._digests.key, self._names))
        self._taken = {name: n for name, n in self._taken.items() if name in first_choices}
        self._limit = _LEAST_KEPT + 2 * len(self._names)
