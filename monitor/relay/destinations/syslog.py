"""A syslog receiver, over TCP or TLS, as CEF in RFC 5424 records."""

import os
import re
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress

from monitor.config import values
from monitor.config.table import Table
from monitor.config.values import one_of
from monitor.incidents.state import Change
from monitor.present.formats.cef import cef_line
from monitor.present.formats.common import PRODUCT, STATE_CHANGE, Report, rfc3339, time_of
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import BatchResult, Feed, TryAgain

_FACILITIES = {"user": 1, "daemon": 3, "auth": 4, "authpriv": 10} | {
    f"local{number}": 16 + number for number in range(8)
}
_SEVERITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6}


class Syslog(Feed):
    def __init__(self, table: Table) -> None:
        self._host = table.need("host", _host)
        uses_tls = table.get("tls", values.boolean, True)
        self._tls = transport.tls_context(table) if uses_tls else None
        self._server_name = table.get("server_name", values.text, self._host) if uses_tls else None
        self._port = table.get("port", _port, 6514 if uses_tls else 514)
        self._timeout = transport.read_timeout(table)
        self._facility = _FACILITIES[table.get("facility", one_of(_FACILITIES), "local0")]
        self._counted = table.get("framing", one_of(("counted", "newline"))) != "newline"
        self._waits_for_close = table.get("wait_for_close", values.boolean, True)
        # Past its limit, a receiver starts a new record with the rest of a user's text.
        self._max_bytes = table.get("max_message", values.size, 8000)
        if self._max_bytes < 2048:
            raise ValueError("max_message must be at least 2048 bytes")
        self._hostname = re.sub(r"[^!-~]", "", socket.gethostname())[:255] or "-"

    def send(self, reports: Sequence[Report]) -> BatchResult:
        """Syslog acknowledges nothing, and a write to a dead peer succeeds. So each batch gets a
        connection of its own, and counts as accepted when the receiver has read it to the end
        and closed its side in good order."""
        frames = b"".join(map(self._frame, reports))
        started = time.monotonic()
        try:
            with self._connect() as connection:
                round_trip = time.monotonic() - started
                connection.sendall(frames)
                if self._waits_for_close:
                    _await_close(connection, round_trip)
        except OSError as error:
            raise TryAgain(f"{type(error).__name__}: {error}") from None
        return BatchResult()

    def _connect(self) -> socket.socket:
        connection = socket.create_connection((self._host, self._port), self._timeout)
        if self._tls is None:
            return connection
        return self._tls.wrap_socket(connection, server_hostname=self._server_name)

    def _frame(self, report: Report) -> bytes:
        if isinstance(report, Change):
            severity, kind = _SEVERITIES["info"], STATE_CHANGE
        else:
            severity, kind = _SEVERITIES[report.severity], report.event_class
        priority, when = self._facility * 8 + severity, rfc3339(time_of(report))
        header = f"<{priority}>1 {when} {self._hostname} {PRODUCT} - {kind} - "
        record = (header + cef_line(report, self._max_bytes - len(header))).encode()
        return b"%d %s" % (len(record), record) if self._counted else record + b"\n"


def _await_close(connection: socket.socket, round_trip: float) -> None:
    """A peer that closes with our bytes unread resets the connection, which raises here."""
    try:
        if isinstance(connection, ssl.SSLSocket):
            with suppress(ssl.SSLEOFError):  # it closed without TLS's own goodbye
                connection.unwrap()
        else:
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass
    except TimeoutError:
        raise TryAgain("the receiver did not close after the batch; see wait_for_close") from None
    # A receiver that turns us away closes before our bytes arrive, and its reset is still on its
    # way.
    time.sleep(min(2 * round_trip, 1.0) + 0.02)
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


def _host(value: object) -> str:
    host = values.text(value).strip("[]")
    if not re.fullmatch(r"([\w-]{1,63}(\.|$))+|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", host, re.ASCII):
        raise ValueError("must be a host's name or address, with no scheme or port")
    return host


def _port(value: object) -> int:
    if (port := values.positive_integer(value)) > 65535:
        raise ValueError("must be at most 65535")
    return port
