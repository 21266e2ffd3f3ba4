"""Which files are not watched, and which are watched but never copied."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from monitor.errors import UserError

IGNORE_FILE = ".rollwatchignore"
IGNORED = (".git", "__pycache__")
_SECRET = re.compile(
    rb"(^|/)(\.ssh|\.aws|\.gnupg|\.kube|\.?secrets)/|(^|/)("
    rb"\.env([._-][^/]*)?|\.envrc|\.dev\.vars|[._]netrc|\.(npm|pypi)rc|\.pgpass|\.htpasswd"
    rb"|\.git-credentials|kubeconfig|id_(rsa|dsa|ecdsa|ed25519)[^/.]*|credentials|\.?secrets?"
    rb"|[^/]*(secrets?|credentials|service[-_]?account)([._-][^/]*)?\.(json|ya?ml|toml|ini|txt)"
    rb"|[^/]*\.(env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfvars|tfstate(\.backup)?))$",
    re.IGNORECASE,
)
_ENVIRONMENT = re.compile(rb"(\.env([._-][^/]*)?|\.envrc|\.dev\.vars)$", re.IGNORECASE)
_SAMPLES = (b".example", b".sample", b".template", b".dist")

PathTest = Callable[[bytes], bool]


def has_a_secrets_name(path: bytes) -> bool:
    return bool(_SECRET.search(path)) and not path.endswith(_SAMPLES)


def is_an_environment_file(path: bytes) -> bool:
    return bool(_ENVIRONMENT.search(path))


def patterns_in(root: str) -> list[str]:
    """Returns the patterns in the directory's own ignore file."""
    try:
        with open(path := os.path.join(root, IGNORE_FILE), encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except FileNotFoundError:
        return []
    except UnicodeDecodeError:  # A misread pattern would let a secret be copied.
        raise UserError(f"{path} is not UTF-8 text") from None
    return [line for line in lines if line and not line.startswith("#")]


def matcher(patterns: Iterable[str]) -> PathTest:
    """Whether a name or a path fits. A pattern that starts with "/" fits only a whole path."""
    tidy = (each.removeprefix("**/").removesuffix("/**").rstrip("/") for each in patterns)
    spelt = (each[1:] if each.startswith("./") else each for each in tidy)
    expression = "|".join(map(translate, spelt)) or "(?!)"
    match = re.compile(expression.encode(errors="surrogateescape")).match
    return lambda path: any(map(match, (path.rpartition(b"/")[2], path, b"/" + path)))


def with_folders(test: PathTest, path: bytes) -> bool:
    """Whether the test holds for the path, or for a folder above it."""
    while path and not test(path):
        path = path.rpartition(b"/")[0]
    return bool(path)
