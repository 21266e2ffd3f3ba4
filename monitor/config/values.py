"""Parsers for single values. Each raises ValueError with what it wanted, never what it got."""

import re
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from monitor.model.text import printable

_T = TypeVar("_T")
_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = rf"{_NUMBER} *(ms|s|min|m|h|d) *"
_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Address(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0  # 0 takes any free one

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    return value.strip()


def boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("must be true or false") from None


def positive_integer(value: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(value).strip()):
        raise ValueError("must be a whole number from 1 to 999999999")
    return int(str(value))


def duration(value: object) -> float:
    """Seconds, from `90`, `250ms`, `15m` or `1h30m`."""
    written = str(value).strip()
    if re.fullmatch(_NUMBER, written):
        return float(written)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", written):
        raise ValueError("must be seconds, or a duration such as 250ms, 30s, 15m, 1h or 7d")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, written))


def positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("must be longer than zero")
    return seconds


def size(value: object) -> int:
    """Bytes, from `4096`, `64KB` or `1.5GiB`. A kilobyte is 1024 bytes either way."""
    match = re.fullmatch(rf"{_NUMBER} *(?:([kmg])i?)?b?", str(value).strip().lower())
    if not match or (count := int(float(match[1]) * _BYTES[match[2] or ""])) < 1:
        raise ValueError("must be bytes, or a size such as 512KB, 256MB or 2GB")
    return count


def memory(value: object) -> int:
    """A bare 256 is far likelier to mean megabytes than bytes, so it is refused."""
    if (count := size(value)) < 2**20 and str(value).strip()[-1].isdigit():
        raise ValueError("needs a unit, as in 256MB")
    return count


def address(value: object) -> Address:
    """`HOST:PORT`. A port alone means loopback."""
    host, _, port = str(value).strip().rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def kafka_name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", name := text(value)):
        raise ValueError("must be up to 200 letters, digits, dots, dashes and underscores")
    return name


def brokers(value: object) -> str:
    servers = ",".join(map(text, value)) if isinstance(value, list) else text(value)
    if "@" in servers:
        raise ValueError("must be HOST:PORT,... with no password; that goes in kafka_options")
    return servers


def hosts(value: object) -> tuple[str, ...]:
    """Shell-style patterns, as a list or with commas between them."""
    written = list_of(text)(value.split(",") if isinstance(value, str) else value)
    if any("/" in each or "@" in each or " " in each for each in written):
        raise ValueError("must be names of hosts, such as billing.internal or *.svc:8080")
    return tuple(each.lower() for each in written)


def url(*schemes: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        written = text(value)
        try:
            parts = urlsplit(written)
            _ = parts.port  # raises on what a password with a bare "/" or "#" leaves behind
            known = parts.scheme in schemes and written.count("@") == parts.netloc.count("@")
        except ValueError:
            known = False
        if not known or not (parts.hostname or parts.scheme == "unix"):
            starts = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"must be a {starts} URL, with any password percent-encoded")
        return written

    return parse


def redis_url(value: object) -> str:
    """As `url`. For Sentinel and Cluster, the hosts can be several, with commas between."""
    several = re.fullmatch(
        r"(rediss?)\+(?:sentinel|cluster)(://(?:[^/?#]*@)?)([^/?]*)(.*)", text(value)
    )
    if several is None:
        return url("redis", "rediss", "unix")(value)
    scheme, login, hosts, rest = several.groups()
    for host in hosts.split(","):
        url(scheme)(scheme + login + host + rest)
    if "[" in hosts and "," in hosts:
        raise ValueError("can list several hosts only by name or IPv4 address")
    return text(value)


def one_of(known: Collection[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (name := text(value)) not in known:
            choices = f"; it can be {', '.join(known)}" if len(known) < 10 else ""
            raise ValueError(f"has an {unknown('value', name, known)}{choices}")
        return name

    return parse


def list_of(parse: Callable[[Any], _T]) -> Callable[[object], tuple[_T, ...]]:
    """One value stands for a list of one."""

    def parse_all(value: object) -> tuple[_T, ...]:
        if value == []:
            raise ValueError("must not be an empty list")
        return tuple(map(parse, value if isinstance(value, list) else [value]))

    return parse_all


def table_of(parse: Callable[[Any], _T]) -> Callable[[object], dict[str, _T]]:
    def parse_all(value: object) -> dict[str, _T]:
        if not isinstance(value, dict):
            raise ValueError('must be a table, such as { team = "search" }')
        return {name: parse(each) for name, each in value.items()}

    return parse_all


def secret_file(path: Path) -> str:
    try:
        return text(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"names a file that cannot be read: {error.strerror}") from None
    except ValueError:
        raise ValueError("names a file that is empty or is not UTF-8 text") from None


def hide(said: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        said = said.replace(secret, "***")
    return said


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """The complaint about a name that is not one of `known`, with the likeliest one meant."""
    close = get_close_matches(name[:80], known, n=1)
    return f'unknown {kind} "{printable(name, 60)}"' + (
        f' (did you mean "{close[0]}"?)' if close else ""
    )


def kafka_option(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(kafka_option, value))
    # Kubernetes hands over a secret that was made from a file with that file's last newline.
    return str(value).lower() if isinstance(value, bool) else str(value).rstrip("\r\n")


def show(value: object, form: str) -> str:
    """A DURATION or SIZE as a user would type it, in the largest unit that divides it."""
    forms: dict[str, dict[str, float]] = {
        "DURATION": {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001},
        "SIZE": {"GB": 2**30, "MB": 2**20, "KB": 2**10},
    }
    if isinstance(value, int | float) and value:
        for unit, worth in forms.get(form, {}).items():
            if (value / worth).is_integer():
                return f"{value / worth:.0f}{unit}"
    return str(value)
