"""A JSON Lines file, for a log shipper to follow."""

import os
from collections.abc import Sequence

from monitor.config.table import Table
from monitor.config.values import one_of
from monitor.present.formats import FORMATTERS
from monitor.present.formats.common import Report
from monitor.relay.destinations.base import BatchResult, Feed, TryAgain


class LogFile(Feed):
    def __init__(self, table: Table) -> None:
        self._path = table.need("path", table.path)
        name = table.get("format", one_of(FORMATTERS), "ocsf")
        self._format, self.closes_findings = FORMATTERS[name], name == "ocsf"

    def send(self, reports: Sequence[Report]) -> BatchResult:
        """Opens the file anew each time, so that rotating it needs no signal."""
        lines = "".join(f"{self._format(report)}\n" for report in reports).encode()
        try:
            is_regular = self._path.is_file() or not self._path.exists()  # not /dev/stdout
            with open(self._path, "a+b" if is_regular else "ab", opener=_open_private) as file:
                end = os.fstat(file.fileno()).st_size if is_regular else 0
                # Half a line, left by a kill or a full disk, must not swallow a whole one.
                if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    file.write(b"\n")
                file.write(lines)
                file.flush()
                if is_regular:
                    os.fsync(file.fileno())
        except OSError as error:
            raise TryAgain(f"cannot write {self._path}: {error.strerror}") from None
        return BatchResult()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)
