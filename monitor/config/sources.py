"""The three places that settings come from, each read into the same shape."""

import argparse
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from monitor.errors import UserError

ENV_PREFIX = "ROLLWATCH_"
KAFKA_OPTION_PREFIX = f"{ENV_PREFIX}KAFKA_OPTION_"


class Given(NamedTuple):
    """One value as the user wrote it, and where, in words that an error can use."""

    value: Any
    origin: str
    folder: Path = Path()  # what a relative file name starts from


class Source(NamedTuple):
    values: dict[str, Given]
    kafka_options: dict[str, Given]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return ENV_PREFIX + name.upper()


def from_flags(args: argparse.Namespace, names: Iterable[str]) -> Source:
    """Flags are stored under `setting_NAME`, so that a command's own cannot be taken for one."""
    given = {name: getattr(args, f"setting_{name}", None) for name in names}
    options = {}
    for pair in getattr(args, "setting_kafka_options", None) or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise UserError("--kafka-option must be NAME=VALUE")
        options[name.strip()] = Given(value, f"--kafka-option {name}")
    values = {name: Given(value, flag(name)) for name, value in given.items() if value is not None}
    return Source(values, options)


def from_environment(environ: Mapping[str, str], names: Iterable[str]) -> Source:
    """An empty variable is an unset one, as compose files leave them."""
    values = {
        name: Given(value, variable(name))
        for name in names
        if (value := environ.get(variable(name)))
    }
    options = {
        _option_name(name): Given(value, name)
        for name, value in environ.items()
        if name.startswith(KAFKA_OPTION_PREFIX) and value
    }
    return Source(values, options)


def _option_name(variable_name: str) -> str:
    words = variable_name.removeprefix(KAFKA_OPTION_PREFIX).lower()
    return words.replace("_", ".").replace("..", "_")


def read_document(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def from_document(document: dict[str, Any], path: Path, names: Iterable[str]) -> Source:
    def given(name: str, value: object) -> Given:
        return Given(value, f"{path}: {name}", path.parent)

    table = document.get("kafka_options", {})
    if not isinstance(table, dict):
        raise UserError(f"{path}: write kafka_options as a [kafka_options] table")
    return Source(
        {name: given(name, document[name]) for name in names if name in document},
        {name: given(name, value) for name, value in _dotted(table)},
    )


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads an unquoted `sasl.username` as nested tables."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
