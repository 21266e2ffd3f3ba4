"""Which parts of the settings are secret, and keeping them out of text."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote, urlsplit

HIDDEN = "***"

_SECRET_OPTION = re.compile(r"password|secret|passphrase|key\.pem|ssl_key|oauthbearer\.config|jaas")


def is_secret_option(name: str) -> bool:
    """Whether a librdkafka setting holds a credential."""
    return _SECRET_OPTION.search(name) is not None


def url_secrets(url: str) -> Iterator[str]:
    """The passwords in a Redis URL, as written and as meant."""
    parts = urlsplit(url)
    in_query = re.findall(r"password=([^&]+)", parts.query)
    for written in filter(None, (parts.password, *in_query)):
        yield written
        yield unquote(written)


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
