"""Splits SQL into tokens. It reads only statements that the server has accepted or will refuse."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from string import ascii_lowercase, ascii_uppercase

Tokens = Sequence[str]
"""A word is in lower case. A quoted name keeps only its first quote, and a string both."""

MOST_TOKENS = 500_000

_SQL = r"""
      --[^\n]* | /\*(?:[^*/]|\*(?!/)|/(?!\*)|/\*.*?\*/)*+\*/
    | [Ee]'(?:[^'\\]|\\.|'')*+' | '(?:[^']|'')*+' | "(?:[^"]|"")*+"
    | \$\d+ | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)
    | \d[\w.]* | \w[\w$]* | :: | (?:(?!--|/\*)[-+/<>=~!@\#^&|?])+ | \S
"""
_PLAIN = re.compile(_SQL, re.VERBOSE | re.DOTALL)
_WITH_PERCENTS = re.compile(r"%% | %[sbt] | %\([^)]*\)[sbt] |" + _SQL, re.VERBOSE | re.DOTALL)
_LOWER = str.maketrans(ascii_uppercase, ascii_lowercase)


def tokenize(sql: str, has_percents: bool) -> list[str] | None:
    """A placeholder becomes `$` and its number or, if psycopg names it, `$:` and its name.

    Returns None for a text of too many tokens.
    """
    tokens, placeholders, comments = [], 0, 0
    for match in islice((_WITH_PERCENTS if has_percents else _PLAIN).finditer(sql), MOST_TOKENS):
        token = match[0]
        first = token[0]
        if first == '"':
            token = token[:-1].replace('""', '"') if len(token) > 2 else token
        elif first == "%" and has_percents and token != "%%":
            placeholders += 1
            token = f"$:{token[2:-2]}" if len(token) > 2 else f"${placeholders}"
        elif token.startswith(("--", "/*")):
            comments += 1
            continue
        elif first != "'":
            token = token.translate(_LOWER)
        tokens.append(token)
    return None if len(tokens) + comments == MOST_TOKENS else tokens


def name_of(token: str) -> str | None:
    if token.startswith('"'):
        return token[1:]
    return token if (token[0].isalpha() or token[0] == "_") and "'" not in token else None


def outermost(tokens: Tokens) -> Iterator[tuple[int, str]]:
    """The tokens that are outside all brackets and CASEs, with their places."""
    depth = 0
    for place, token in enumerate(tokens):
        if token in ("(", "[", "case"):
            depth += 1
        elif depth and token in (")", "]", "end"):
            depth -= 1
        elif not depth:
            yield place, token


def split(tokens: Tokens, *separators: str) -> list[Tokens]:
    cuts = [place for place, token in outermost(tokens) if token in separators]
    starts, ends = [-1, *cuts], [*cuts, len(tokens)]
    return [tokens[start + 1 : end] for start, end in zip(starts, ends, strict=True)]
