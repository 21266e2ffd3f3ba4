"""HTTP and TLS as every destination uses them: verified, never redirected, with no URL logged."""

import logging
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2

from monitor.config import values
from monitor.config.table import Table
from monitor.present.formats.common import PRODUCT, VERSION, json_line
from monitor.relay.destinations.base import TryAgain

DEFAULT_TIMEOUT = 20.0
# A longer Retry-After is more likely a mistake than a reason to page nobody for days.
LONGEST_RETRY_AFTER = 3600.0

# The HTTP client logs each request's URL, and a webhook's URL is its password.
logging.getLogger("httpx2").setLevel(logging.WARNING)


def web_url(value: object) -> str:
    url = values.url("https", "http")(value)
    try:
        httpx2.URL(url)
    except httpx2.InvalidURL:
        raise ValueError("must be a valid URL") from None
    return url


def public_url(value: object) -> str:
    if "@" in urlsplit(url := web_url(value)).netloc:
        raise ValueError("must not hold a user name or password")
    return url


def secret_url(table: Table) -> str:
    url = table.need_secret("url", web_url)
    # Errors repeat parts of the URL, such as the path on an error page or the host in a TLS
    # failure.
    parts = urlsplit(url)
    wholes = (parts.hostname, parts.path.rstrip("/"), parts.query, parts.password)
    pieces = re.split(r"[/&=]", f"{parts.path}/{parts.query}")
    table.secrets += [*filter(None, wholes), *(piece for piece in pieces if len(piece) >= 8)]
    return url


def header_value(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value):
        raise ValueError("must be one word of ASCII")
    return value


def basic_auth(table: Table) -> dict[str, str]:
    username, password = table.get("username", values.text), table.secret("password", str)
    if (username is None) != (password is None):
        raise ValueError("needs both username and password_env or password_file, or neither")
    if username is None:
        return {}
    table.secrets.append(credentials := b64encode(f"{username}:{password}".encode()).decode())
    return {"Authorization": f"Basic {credentials}"}


def tls_context(table: Table) -> ssl.SSLContext:
    authority, certificate, key = (
        table.get(name, table.path) for name in ("ca_file", "cert_file", "key_file")
    )
    if key and not certificate:
        raise ValueError("key_file needs cert_file")
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            # With no password given, OpenSSL would prompt for one.
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ValueError(f"cannot load ca_file, cert_file or key_file: {error.strerror}") from None
    if authority and table.has("server_name"):
        # Strict checking is the default from Python 3.13 on. It refuses the old authorities that
        # some products ship.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def read_timeout(table: Table) -> float:
    return table.get("timeout", values.positive_duration, DEFAULT_TIMEOUT)


class Http:
    def __init__(self, table: Table, headers: Mapping[str, str] | None = None) -> None:
        self.timeout = read_timeout(table)
        name = table.get("server_name", values.text)
        # The certificate is checked against this, in place of the URL's host.
        self._extensions = {"sni_hostname": name} if name else {}
        self._client = httpx2.Client(
            verify=tls_context(table),
            timeout=self.timeout,
            follow_redirects=False,
            headers={
                "User-Agent": f"{PRODUCT}/{VERSION}",
                "Content-Type": "application/json",
                **(headers or {}),
            },
        )

    def request(self, method: str, url: str, **options: Any) -> httpx2.Response:
        try:
            return self._client.request(method, url, extensions=self._extensions, **options)
        except httpx2.HTTPError as error:
            raise TryAgain(f"{type(error).__name__}: {error}") from None

    def post_json(self, url: str, body: object) -> httpx2.Response:
        return self.request("POST", url, content=json_line(body))


def json_object(response: httpx2.Response) -> dict[str, Any]:
    """The reply's JSON object.

    It is empty if something else answered, such as a proxy's login page.
    """
    with suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


def describe(response: httpx2.Response) -> str:
    if response.is_redirect:
        return f"HTTP {response.status_code}: redirects are not followed; set the final URL"
    return f"HTTP {response.status_code} {response.text.strip()}"


def retry(response: httpx2.Response, at_least: float = 0.0) -> TryAgain:
    return TryAgain(describe(response), max(at_least, retry_after(response)))


def retry_after(response: httpx2.Response) -> float:
    written = response.headers.get("Retry-After", "").strip()
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", written):
            seconds = float(written)
        else:
            seconds = parsedate_to_datetime(written).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)
