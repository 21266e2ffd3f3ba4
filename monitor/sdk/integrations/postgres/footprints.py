"""Recognises a compensation: the change by which a branch takes its own part out of a row."""

from decimal import MAX_PREC, Context, Decimal, InvalidOperation
from typing import Literal

from monitor.model.parts import split_parts
from monitor.sdk.integrations.postgres.values import Row

Kind = Literal["write", "put back", "taken out", "maybe taken out"]

Amount = int | Decimal

_EXACT = Context(prec=MAX_PREC)
_WHOLE_ROW = -1  # stands for all columns, where one of two rows is absent or has other columns


class Footprint:
    """What one branch, with its descendants, has done to one row."""

    __slots__ = ("_columns", "_contested", "_found", "_left", "since")

    def __init__(self, old: Row, new: Row, since: int) -> None:
        self.since = since
        self._found = self._left = old.digest
        # By column: what it held before the branch first changed it, and the net amount added.
        self._columns: dict[int, tuple[str, Amount | None]] = {}
        self._contested: tuple[int, ...] = ()  # the columns that others have changed meanwhile
        self._note(old, new)

    def add(self, old: Row, new: Row) -> Kind:
        """Notes a change, and tells what it amounts to.

        "put back" is the whole row as it was found, whatever others had made of it. "taken out"
        leaves what others did: each column is back, or the amounts added to it sum to nothing.
        """
        self._note(old, new)
        if not self._columns:
            return "maybe taken out"  # it has changed nothing at all
        is_as_found = new.digest == self._found
        if _WHOLE_ROW in self._columns:
            return "put back" if is_as_found else "write"
        kind: Kind = "taken out"
        parts = split_parts(new.digest)
        for column, (found, added) in self._columns.items():
            is_back = parts[column : column + 1] == [found]
            is_contested = column in self._contested or _WHOLE_ROW in self._contested
            if added == 0 or (is_back and not is_contested):
                continue
            if is_back or not is_contested:
                return "put back" if is_as_found else "write"
            kind = "maybe taken out"  # such as an item removed from a list that others added to
        return kind

    def _note(self, old: Row, new: Row) -> None:
        if old.digest != self._left:
            self._contested = tuple({*self._contested, *_differing(self._left, old.digest)})
        self._left = new.digest
        for column, part in _differing(old.digest, new.digest).items():
            found, added = self._columns.get(column) or (part, 0)
            self._columns[column] = found, _sum(added, old, new, column)


def _differing(first: str, second: str) -> dict[int, str]:
    """The columns in which two digests differ, each with its part of the first."""
    if first and second:
        ours, theirs = split_parts(first), split_parts(second)
        if len(ours) == len(theirs):
            return {column: part for column, part in enumerate(ours) if part != theirs[column]}
    return {} if first == second else {_WHOLE_ROW: ""}


def _sum(added: Amount | None, old: Row, new: Row, column: int) -> Amount | None:
    if added is None or column == _WHOLE_ROW:
        return None
    first, second = old.values[column], new.values[column]
    if type(added) is int and first.isdigit() and second.isdigit() and len(first + second) < 40:
        step: Amount = int(second) - int(first)  # Decimal would give the same, more slowly
        total = added + step
    else:
        try:
            step = _EXACT.subtract(Decimal(second.decode()), Decimal(first.decode()))
        except InvalidOperation:
            return None
        total = _EXACT.add(added, step)
    return total if step else None  # the last part of a very wide row covers other columns too
