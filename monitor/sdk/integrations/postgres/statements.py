"""What a statement does to its transaction, and what it reads of the watched tables.

Only a plain shape of query is followed row by row: docs/integrations.md. Any other mention of a
watched table is a read of the whole table, which can warn and never pages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from monitor.model.parts import UNREAD, UNTOLD, join_parts
from monitor.sdk.integrations.postgres.catalog import Table
from monitor.sdk.integrations.postgres.tokens import Tokens, name_of, outermost, split, tokenize
from monitor.sdk.integrations.postgres.values import SPELLERS, Speller, counted_columns, key_stem

COMMENT = " /*rollwatch*/"
_ADOPTS = " /*adopts*/"
_LONGEST_CACHED = 16_384
_CLAUSES = {"from", "where", "order", "limit", "offset", "fetch", "for", "returning"}
_UNFOLLOWED = {"group", "having", "window", "union", "intersect", "except", "into", "distinct"}
_OUTER_JOINS = {"left", "right", "full"}
_JOINING = {*_OUTER_JOINS, "inner", "outer", "cross", "on", "using"}
_SIMPLE_CASTS = {"integer", "int", "bigint", "smallint", "uuid", "text", "varchar", "date"}

Verb = Literal[
    "work", "begin", "commit", "rollback", "savepoint", "release", "back to",
    "prepare", "commit prepared", "rollback prepared",
]  # fmt: skip


class Step(NamedTuple):
    verb: Verb
    name: str = ""  # of a savepoint, or of a prepared transaction


WORK = Step("work")


class Operand(NamedTuple):
    """What a column of the key must equal: a literal, or a parameter by its place or its name."""

    kind: str  # the column's type
    literal: str | None = None
    parameter: int | str = 0


@dataclass
class Source:
    """One watched table of a query."""

    table: Table
    places: dict[str, int] = field(default_factory=dict)  # its columns in the result
    used: frozenset[str] = frozenset()  # every column that the statement depends on
    filters: frozenset[str] = frozenset()  # those that decide which rows are returned
    lookup: tuple[Operand, ...] = ()  # if the statement fixes its whole key
    proves_absence: bool = False  # if nothing is returned, the row with that key does not exist
    wants_absence: bool = False  # it deletes the row with that key, whatever that holds

    @cached_property
    def key_stem(self) -> str:
        return key_stem(self.table.choice)

    @cached_property
    def key_columns(self) -> list[tuple[int, Speller]] | None:
        """Where the key is in the result, if all of it is there and of known types."""
        found = [self._in_result(name) for name in self.table.choice.key]
        return None if None in found else found  # type: ignore[return-value]

    @cached_property
    def parts(self) -> list[tuple[int, Speller] | str]:
        """For each part of a row's digest, its place in the result, or what stands for it."""
        return [
            self._in_result(name) or (UNTOLD if name in self.used else UNREAD)
            for name in counted_columns(self.table.choice, tuple(self.table.columns))
        ]

    @cached_property
    def filter_digest(self) -> str:
        columns = counted_columns(self.table.choice, tuple(self.table.columns))
        return join_parts([UNTOLD if name in self.filters else UNREAD for name in columns])

    def _in_result(self, name: str) -> tuple[int, Speller] | None:
        speller = SPELLERS.get(self.table.columns.get(name, ""))
        return (self.places[name], speller) if speller and name in self.places else None


@dataclass
class Statement:
    """The text of one call, which may hold several commands."""

    steps: list[Step] = field(default_factory=list)
    comment: str = COMMENT
    pins_snapshot: bool = False
    may_write: bool = False  # as far as its text shows
    may_commit: bool = False  # a procedure can, unseen
    is_too_long: bool = False
    width: int = 0  # of the result, if its rows are followed
    sources: list[Source] = field(default_factory=list)
    scanned: set[Table] = field(default_factory=set)  # read in a way that is not followed
    targets: set[Table] = field(default_factory=set)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one command, which leaves the transaction as it is."""
        return self.steps == [WORK] and not self.is_too_long


class Analyser:
    def __init__(self, tables: list[Table], views: list[tuple[str, str]]) -> None:
        self._tables = tables
        self._behind: dict[str, set[Table]] = {}  # by any name that may show them
        by_choice = {table.choice.name: table for table in tables}
        for name, chosen in [*views, *((each.name, each.choice.name) for each in tables)]:
            if chosen in by_choice:
                self._behind.setdefault(name, set()).add(by_choice[chosen])
        self._cached = lru_cache(1024)(self._analyse)

    def analyse(self, sql: str, has_percents: bool) -> Statement:
        return (self._cached if len(sql) <= _LONGEST_CACHED else self._analyse)(sql, has_percents)

    def _analyse(self, sql: str, has_percents: bool) -> Statement:
        tokens = tokenize(sql, has_percents)
        if tokens is None:
            may_write = any(name in sql or name.upper() in sql for name in self._behind)
            return Statement([WORK], may_write=may_write, is_too_long=True)
        commands = [each for each in (split(tokens, ";") if ";" in tokens else [tokens]) if each]
        statement = Statement()
        for command in commands:
            statement.steps.append(step := _step_of(command))
            if step.verb == "begin" or command[0] == "set":
                statement.pins_snapshot |= "repeatable" in command or "serializable" in command
            elif step is WORK:
                self._add_work(statement, command, is_alone=len(commands) == 1)
        return statement

    def _add_work(self, statement: Statement, tokens: Tokens, is_alone: bool) -> None:
        verb = tokens[0]
        statement.may_commit |= verb in ("call", "do")
        statement.may_write |= statement.may_commit
        if verb not in _READING and verb not in _WRITING:
            return
        mentions = dict(self._mentions(tokens))
        if "conflict" in tokens and "nothing" in tokens:
            statement.comment = _ADOPTS + COMMENT
        statement.may_write |= bool(mentions) and verb not in _READING
        followed: list[int] = []
        if verb == "select" and is_alone:
            followed = self._follow_select(statement, tokens)
        elif verb in ("update", "delete"):
            followed = self._follow_change(statement, tokens)
        elif verb == "truncate":
            followed = list(mentions)
        elif verb == "insert" or (verb == "copy" and "stdin" in tokens):
            _, last = self._table_at(tokens, 2 if verb == "insert" else 1)
            statement.targets.update(mentions.get(last, ()))
            followed = [last]
        statement.scanned.update(*(each for at, each in mentions.items() if at not in followed))

    def _mentions(self, tokens: Tokens) -> Iterator[tuple[int, set[Table]]]:
        for place, token in enumerate(tokens):
            tables = self._behind.get(token.removeprefix('"'))
            is_qualifier = tables and place + 1 < len(tokens) and tokens[place + 1] == "."
            if tables and not is_qualifier and tokens[place - 1] not in ("as", "of"):
                yield place, tables

    def _table_at(self, tokens: Tokens, start: int) -> tuple[Table | None, int]:
        """The watched table that is surely named there, and the place of the name's last token."""
        start += tokens[start : start + 1] == ["only"]
        last = start + 2 if tokens[start + 1 : start + 2] == ["."] else start
        if last >= len(tokens):
            return None, last
        schema, name = name_of(tokens[start]), name_of(tokens[last])
        for table in self._tables:
            is_meant = table.schema == schema if last > start else not table.has_namesake
            if table.name == name and is_meant:
                return table, last
        return None, last

    def _follow_select(self, statement: Statement, tokens: Tokens) -> list[int]:
        """Returns the places of the names of the tables that it could follow."""
        words = [token for _, token in outermost(tokens)]
        clauses = _clauses(tokens)
        if "from" not in clauses or "over" in words or _UNFOLLOWED.intersection(words):
            return []
        start, end = clauses["from"]
        items = split(tokens[1 : start - 1], ",")
        cuts = [
            start + at + 1 for at, word in outermost(tokens[start:end]) if word in (",", "join")
        ]
        is_single, followed, sources = not cuts, [], {}
        for first in [start, *cuts]:
            table, last = self._table_at(tokens, first)
            if table is not None and (alias := _alias(tokens, last, end)) is not None:
                sources[alias] = Source(table)
                followed.append((last, sources[alias]))
        rest = [*tokens[start:]]
        width = _place_items(items, sources, is_single, rest)
        if width is None or "natural" in words:
            return []
        is_cut = "order" in clauses and not {"limit", "offset", "fetch"}.isdisjoint(clauses)
        for alias, source in sources.items():
            source.filters = _named_columns(source.table, alias, rest)
            source.used = source.filters.union(source.places)
            if is_cut:  # ORDER BY can name a column of the result by its number
                source.filters = source.used
            if is_single and "where" in clauses:
                is_all = _find_lookup(source, alias, tokens[slice(*clauses["where"])])
                source.proves_absence = is_all and _returns_any_match(tokens, clauses)
        followed = [
            (place, source)
            for place, source in followed
            if source.lookup or source.places.keys() >= set(source.table.choice.key)
        ]
        statement.width, statement.sources = width, [source for _, source in followed]
        if "offset" in clauses or ("is" in words and not _OUTER_JOINS.isdisjoint(words)):
            return []  # a row that it does not return can still hide another
        return [place for place, _ in followed]

    def _follow_change(self, statement: Statement, tokens: Tokens) -> list[int]:
        """The trigger reports the rows that it changed. This is about those that it passed over."""
        table, last = self._table_at(tokens, 1 if tokens[0] == "update" else 2)
        if table is None:
            return []
        statement.targets.add(table)
        source, clauses = Source(table), _clauses(tokens)
        alias = _alias(tokens, last, len(tokens)) or table.name
        condition = tokens[slice(*clauses.get("where", (0, 0)))]
        source.filters = _named_columns(table, alias, condition)
        is_all = _find_lookup(source, alias, condition)
        is_plain = {"using", "returning"}.isdisjoint(tokens)
        source.wants_absence = tokens[0] == "delete" and is_all and is_plain
        statement.sources.append(source)
        return [last]


_READING = {"select", "table", "values", "declare", "("}
_WRITING = {"with", "insert", "update", "delete", "merge", "copy", "truncate"}


def _step_of(tokens: Tokens) -> Step:
    verb, name = tokens[0], name_of(tokens[-1]) or ""
    if verb in ("begin", "start"):
        return Step("begin")
    if verb in ("commit", "rollback") and tokens[1:2] == ["prepared"]:
        return Step("commit prepared" if verb == "commit" else "rollback prepared", tokens[-1])
    if verb in ("commit", "end"):
        return Step("commit")
    if verb in ("rollback", "abort"):
        return Step("back to", name) if "to" in tokens else Step("rollback")
    if verb == "savepoint":
        return Step("savepoint", name)
    if verb == "release":
        return Step("release", name)
    return Step("prepare", tokens[-1]) if tokens[:2] == ["prepare", "transaction"] else WORK


def _clauses(tokens: Tokens) -> dict[str, tuple[int, int]]:
    """Where each begins, after its first word, and ends."""
    starts = [
        (place, token)
        for place, token in outermost(tokens)
        if token in _CLAUSES and tokens[place - 1] not in ("distinct", "as", ".")
    ]
    return {
        word: (place + 1, end) for (place, word), (end, _) in pairwise([*starts, (len(tokens), "")])
    }


def _alias(tokens: Tokens, last: int, end: int) -> str | None:
    """None if a function is meant, or the columns are renamed."""
    following = [each for each in tokens[last + 1 : min(last + 4, end)] if each != "as"]
    if "(" in following[:2] and following[0] not in (*_JOINING, "join", "where", "set"):
        return None
    if not following or following[0] in (*_JOINING, *_CLAUSES, "join", ",", "set"):
        return name_of(tokens[last])
    return name_of(following[0])


def _column(tokens: Tokens) -> tuple[str | None, str] | None:
    """The qualifier and the name, or `*`, if the tokens are nothing else."""
    if len(tokens) not in (1, 3, 5) or any(dot != "." for dot in tokens[1::2]):
        return None
    name = "*" if tokens[-1] == "*" else name_of(tokens[-1])
    return None if name is None else (name_of(tokens[-3]) if len(tokens) > 1 else None, name)


def _place_items(
    items: list[Tokens], sources: dict[str, Source], is_single: bool, expressions: list[str]
) -> int | None:
    """Returns the result's width, if it is known. Other items are added to `expressions`."""
    width = 0
    for item in items:
        qualifier, name = _column(item[:-2] if item[-2:-1] == ["as"] else item) or (None, "")
        if qualifier is None and is_single:
            source = next(iter(sources.values()), None)
        else:
            source = sources.get(qualifier or "")
        if name == "*":
            if source is None:
                return None
            names = list(source.table.columns)
        else:
            names = [name]
        for each in names:
            if source is not None and each in source.table.columns:
                source.places[each] = width
            else:
                expressions += [",", *item]
            width += 1
    return width


def _named_columns(table: Table, alias: str, tokens: Tokens) -> frozenset[str]:
    names = set(map(name_of, tokens))
    for place, token in enumerate(tokens):
        if name_of(token) == alias and place and tokens[place - 1] in ("(", ","):
            following = tokens[place + 1 : place + 3]
            if following[:1] != ["."] or following == [".", "*"]:
                return frozenset(table.columns)  # the whole row, as in to_json(t)
    return frozenset(names.intersection(table.columns))  # type: ignore[arg-type]


def _find_lookup(source: Source, alias: str, condition: Tokens) -> bool:
    """Fills in `lookup`, if the condition fixes the key. Returns whether that is all it does."""
    while condition[:1] == ["("] and condition[-1] == ")" and not any(outermost(condition)):
        condition = condition[1:-1]
    if any(token in ("or", "between") for _, token in outermost(condition)):
        return False
    terms, operands = split(condition, "and"), {}
    for term in terms:
        if len(term) > 2 and term[-2] == "::" and term[-1] in _SIMPLE_CASTS:
            term = term[:-2]
        if len(term) > 2 and term[-2] == "=" and term[-1][0] in "$'0123456789":
            qualifier, name = _column(term[:-2]) or (None, "")
            if qualifier in (None, alias):
                operands[name] = term[-1]
    key = source.table.choice.key
    if operands.keys() >= set(key):
        source.lookup = tuple(_operand(source.table.columns.get(n, ""), operands[n]) for n in key)
    return bool(source.lookup) and len(terms) == len(key)


def _operand(kind: str, token: str) -> Operand:
    if token[0] != "$":
        return Operand(kind, token[1:-1].replace("''", "'") if token[0] == "'" else token)
    return Operand(kind, None, int(token[1:]) - 1 if token[1:].isdigit() else token[2:])


def _returns_any_match(tokens: Tokens, clauses: dict[str, tuple[int, int]]) -> bool:
    limit = tokens[slice(*clauses["limit"])] if "limit" in clauses else ["1"]
    is_positive = len(limit) == 1 and limit[0].isdigit() and limit[0] != "0"
    return is_positive and "skip" not in tokens and {"offset", "fetch"}.isdisjoint(clauses)
