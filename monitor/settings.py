"""Every setting. A flag beats a ROLLWATCH_* variable, which beats the TOML file.

To add one, declare it in `Settings`, name it in the `add_options` of the commands that use it, and
run `python -m docs.generate`.
"""
# ruff: noqa: RUF009

import argparse
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from monitor.config import values
from monitor.config.policy import read_policy
from monitor.config.table import Table
from monitor.config.values import Address
from monitor.errors import UserError
from monitor.model.policy import Policy
from monitor.model.timing import Timing

__all__ = ["OPTIONS", "Address", "Settings", "add_options", "load_settings"]

KAFKA_OPTION_PREFIX = "ROLLWATCH_KAFKA_OPTION_"
SECRET_OPTION = re.compile(r"password|secret|passphrase|key\.pem|ssl_key|oauthbearer\.config|jaas")


class Option(NamedTuple):
    parse: Callable[[Any], Any]
    metavar: str
    default: Any
    help: str
    secret: bool = False  # can also come from a file, as NAME_file


def _option(*declared: Any, secret: bool = False) -> Any:
    option = Option(*declared)._replace(secret=secret)
    return field(default=option.default, repr=not secret, metadata={"option": option})


_name = partial(_option, values.kafka_name, "NAME")
_number = partial(_option, values.positive_integer, "N")
_wait = partial(_option, values.duration, "DURATION")
_period = partial(_option, values.positive_duration, "DURATION")
_memory = partial(_option, values.memory, "SIZE")
_listen = partial(_option, values.address, "HOST:PORT")
_link = partial(_option, values.url("https", "http"), "URL", None)
_secret = partial(_option, values.text, "SECRET", None, secret=True)
_redis_url = partial(_option, values.redis_url, "URL", None, secret=True)


def _trace_url(value: object) -> str:
    url = values.url("https", "http")(value)
    if "{trace_id}" not in url or "{trace_id}" in urlsplit(url).netloc:
        raise ValueError("must have {trace_id} in it, after the host")
    return url


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Durations are seconds and sizes are bytes."""

    kafka: str | None = _option(
        values.brokers, "HOST:PORT", None, "Kafka's bootstrap servers, separated by commas"
    )
    msk_region: str | None = _name(None, "log in to Amazon MSK with IAM, in this AWS region")
    events_topic: str = _name("rollwatch-events", "the topic of events")
    alerts_topic: str = _name("rollwatch-alerts", "the topic of alerts")
    dead_letter_topic: str = _name("rollwatch-dead-letters", "the topic of what was refused")
    group: str = _name(
        "rollwatch", "the workers' consumer group, and the start of other group and transaction ids"
    )
    partitions: int = _number(12, "partitions of a new events topic; they cannot change later")
    replication: int | None = _number(
        None, "replicas of a new topic; by default one for each broker, up to 3"
    )
    connect_timeout: float = _period(10.0, "how long a service may take to answer")
    redis: str | None = _redis_url("the URL of a Redis server, Sentinel or Cluster")
    redis_password: str | None = _secret("Redis's password, if the URL has none")
    redis_sentinel_password: str | None = _secret("the Sentinels' own password")
    redis_prefix: str = _name("rollwatch", "what our Redis keys start with")
    memory_budget: int = _memory(
        256 * 2**20, "the most state that a worker keeps in memory; the rest waits in Redis"
    )
    redis_budget: int = _memory(256 * 2**20, "the most state that a group's workers keep in Redis")
    save_interval: float = _wait(1.0, "the longest time between saves to Redis")
    canary_interval: float = _wait(30.0, "the time between canaries; 0 for none")
    publish_hazards: bool = _option(
        values.boolean, "", False, "publish hazards as alerts, as well as counting them"
    )
    worker_listen: Address | None = _listen(
        None, "where the worker serves health and metrics; by default 127.0.0.1:9464, if free"
    )
    relay_listen: Address = _listen(Address(port=9465), "where the relay serves health and metrics")
    serve_listen: Address = _listen(Address(port=8470), "where ingest and the console are served")
    token: str | None = _secret("the token for ingest and the console; required beyond loopback")
    send_token: str | None = _secret("a token that can only send events, for agents")
    max_body: int = _option(values.size, "SIZE", 4 * 2**20, "the largest HTTP request body")
    console_memory: int = _memory(
        256 * 2**20, "the most alerts that the console holds; the oldest go first"
    )
    console_url: str | None = _link("the console's address, for links in pages")
    runbook_url: str | None = _link("where docs/rules.md is published, for links")
    baggage_hosts: tuple[str, ...] = _option(
        values.hosts,
        "HOSTS",
        (),
        "patterns of your own hosts, to which `run` sends a request's branch",
    )
    trace_url: str | None = _option(
        _trace_url, "URL", None, "a link to an application's trace, with {trace_id} in it"
    )
    workspace_ask: bool = _option(
        values.boolean, "", True, "ask before a coding agent discards others' work"
    )
    digest_key: str | None = _secret("the fleet's key for digests")

    timing: Timing = field(default_factory=Timing)
    policy: Policy = field(default_factory=Policy)
    kafka_options: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Handed to the relay as the TOML file has them, or {} when it has none.
    destinations: Any = field(default_factory=dict, repr=False)
    relay: Any = field(default_factory=dict, repr=False)
    config: Path | None = None  # the TOML file, if there was one

    @property
    def page_log_topic(self) -> str:
        return f"{self.alerts_topic}.pages"

    @property
    def redis_layout(self) -> str:
        """`sentinel`, `cluster`, or empty for one server."""
        return (self.redis or "").partition(":")[0].partition("+")[2].lower()

    def need_kafka(self) -> str:
        return _needed(self.kafka, "kafka", "the bootstrap servers, HOST:PORT")

    def need_redis(self) -> str:
        return _needed(self.redis, "redis", "a URL, redis://HOST:PORT")

    def redact(self, text: object) -> str:
        """`text` without any secret of these settings, for errors that a library worded."""
        url = urlsplit(self.redis or "")
        in_url = [url.password or "", *re.findall(r"password=([^&]+)", url.query)]
        secrets = [
            *in_url,
            *map(unquote, in_url),
            *(getattr(self, name) for name in OPTIONS if OPTIONS[name].metavar == "SECRET"),
            *(value for name, value in self.kafka_options.items() if SECRET_OPTION.search(name)),
        ]
        return values.hide(str(text), filter(None, secrets))


_TIMING = {
    name: Option(parse, "DURATION", Timing._field_defaults[name], purpose)
    for name, parse, purpose in (
        (
            "reorder_wait",
            values.duration,
            "how long an event waits for earlier ones, which delays every alert",
        ),
        (
            "clock_skew",
            values.duration,
            "how far apart two corrected clocks may be; closer stamps prove no order",
        ),
        (
            "ancestor_wait",
            values.duration,
            "how long a finding waits for the open ancestors of a committed branch",
        ),
        (
            "branch_timeout",
            values.positive_duration,
            "the silence after which a branch with writes counts as abandoned",
        ),
        ("retention", values.positive_duration, "how long settled history is remembered"),
        (
            "residue_retention",
            values.positive_duration,
            "how long a loser's write is remembered while a key still holds it",
        ),
        (
            "effect_wait",
            values.duration,
            "how long a loser's effect or row waits for an answer, a compensation or a retry",
        ),
        (
            "effect_retention",
            values.positive_duration,
            "how long an effect is remembered, to catch a retry that repeats it",
        ),
    )
}
OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Settings) if each.metadata
} | _TIMING
_NAMES = [*OPTIONS, *(f"{name}_file" for name, option in OPTIONS.items() if option.secret)]
_TOPICS = ("events_topic", "alerts_topic", "dead_letter_topic")
_GROUPS = {
    "timing": tuple(_TIMING),
    "topics": _TOPICS,
    "kafka": ("kafka", "msk_region"),
    "redis_password": ("redis_password", "redis_sentinel_password"),
    "policy": (),
    "kafka_options": (),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "ROLLWATCH_" + name.upper()


VARIABLES = frozenset(map(variable, (*_NAMES, "config")))


def _needed(value: str | None, name: str, form: str) -> str:
    if not value:
        raise UserError(f"no {name.title()} is set: give {flag(name)} or {variable(name)} ({form})")
    return value


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add --config, and a flag for each name. `timing` and `topics` stand for their several."""
    group = parser.add_argument_group("settings (also ROLLWATCH_* variables and TOML keys)")

    def add(name: str, *aliases: str, **form: Any) -> None:
        # Kept as `setting_NAME`, so that a command's own flag cannot be taken for one.
        free = (
            each for each in aliases or [flag(name)] if each not in parser._option_string_actions
        )
        group.add_argument(*free, dest=f"setting_{name}", **form)

    add("config", metavar="FILE", help="the TOML file")
    for name in dict.fromkeys(each for one in names for each in _GROUPS.get(one, (one,))):
        parse, metavar, default, purpose, secret = OPTIONS[name]
        purpose += f" (default {values.show(default, metavar)})" if default else ""
        if parse is values.boolean:
            add(name, action=argparse.BooleanOptionalAction, help=purpose)
        elif parse is values.address:
            add(name, flag(name), "--listen", metavar=metavar, help=purpose)
        else:
            add(name, metavar=metavar, help=purpose)
        if secret:
            add(f"{name}_file", metavar="FILE", help="the same, from a file")
        if name == "kafka":
            form = {"metavar": "NAME=VALUE", "help": "any librdkafka setting; can be repeated"}
            add("kafka_options", "-X", "--kafka-option", action="append", **form)


def load_settings(
    args: argparse.Namespace | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Raises UserError, naming the flag, variable or key at fault but never a secret."""
    environ = os.environ if environ is None else environ
    chosen: dict[str, Any] = {"kafka_options": {}}
    if config := getattr(args, "setting_config", None) or environ.get(variable("config")):
        _take_file(Path(config), chosen)
    try:
        _take(_variables(environ), chosen)
        _take(_flags(args), chosen)
    except ValueError as error:
        raise UserError(str(error)) from None
    timing = Timing(**{name: chosen.pop(name) for name in _TIMING if name in chosen})
    settings = Settings(timing=timing, **chosen)
    if len({getattr(settings, name) for name in _TOPICS}) < len(_TOPICS):
        raise UserError("the events, alerts and dead-letter topics must be three different ones")
    return settings


def _take(table: Table, chosen: dict[str, Any]) -> None:
    """What `table` sets replaces what was chosen before."""
    for name, (parse, *_, secret) in OPTIONS.items():
        value = table.get_or_file(name, parse, f"{name}_file") if secret else table.get(name, parse)
        if value is not None:
            chosen[name] = value
    written = table.get("kafka_options", lambda nested: dict(_dotted(nested)), {})
    options = Table(written, table.folder, spell="the Kafka option {}".format)
    for key in written:
        # Some of librdkafka's own names end in ".file", but none of its secrets does.
        if SECRET_OPTION.search(name := key.removesuffix(".file")):
            chosen["kafka_options"][name] = options.get_or_file(
                name, values.kafka_option, f"{name}.file"
            )
        else:
            chosen["kafka_options"][key] = options.get(key, values.kafka_option)


def _dotted(table: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads an unquoted `sasl.username` as nested tables."""
    for name, value in values.table_of(lambda each: each)(table).items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _take_file(path: Path, chosen: dict[str, Any]) -> None:
    try:
        document = Table(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
        _take(document, chosen)
        chosen |= {"config": path, "policy": read_policy(document, path)}
        for name in ("destinations", "relay"):
            chosen[name] = document.get(name, lambda written: written, {})
        document.refuse_unknown_keys("setting")
    except OSError as error:
        raise UserError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def _variables(environ: Mapping[str, str]) -> Table:
    """An empty variable is an unset one, as compose files leave them."""
    given = {name: value for name in _NAMES if (value := environ.get(variable(name)))}
    options = {
        name.removeprefix(KAFKA_OPTION_PREFIX).lower().replace("_", ".").replace("..", "_"): value
        for name, value in environ.items()
        if name.startswith(KAFKA_OPTION_PREFIX) and value
    }
    return Table(given | {"kafka_options": options}, spell=variable)


def _flags(args: argparse.Namespace | None) -> Table:
    given = {n: value for n in _NAMES if (value := getattr(args, f"setting_{n}", None)) is not None}
    pairs = [each.partition("=") for each in getattr(args, "setting_kafka_options", None) or ()]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("--kafka-option must be NAME=VALUE")
    options = {name.strip(): value for name, _, value in pairs}
    return Table(given | {"kafka_options": options}, spell=flag)
