"""What the relay asks of a destination, and the answers that it can get."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from monitor.incidents.state import Change
from monitor.present.formats.common import Report
from monitor.relay.page import Page


class TryAgain(Exception):
    """It is not known to have been accepted, and may be later. The text can hold secrets."""

    def __init__(self, reason: str, after: float = 0.0) -> None:
        super().__init__(reason)
        self.after = after  # the least wait in seconds; infinity is until the relay is restarted


class Rejected(Exception):
    """It will never be accepted. The text can hold secrets."""


class BatchResult(NamedTuple):
    """What became of a batch. Whatever it does not name was accepted."""

    rejected: Sequence[tuple[Report, str]] = ()
    unsent: Sequence[Report] = ()
    retry: TryAgain | None = None  # why the unsent ones must wait, if they must


class Pager(ABC):
    """Tells people, once for each incident."""

    fire_for = 0.0  # for how long after its delivery a page has to be kept alive

    @abstractmethod
    def send(self, page: Page) -> None:
        """Blocks until the page is accepted. Raises TryAgain or Rejected."""

    def keep_alive(self, pages: Sequence[tuple[Page, float]]) -> None:  # noqa: B027
        """Is called every so often with the pages within `fire_for`, and when each ends."""

    def follow_up(self, page: Page, change: Change) -> None:  # noqa: B027
        """The page's incident was acknowledged or resolved. Blocks and raises as `send` does."""


class Feed(ABC):
    """Takes every alert, and every change to an incident's state, in batches."""

    # Its format is OCSF, which needs a change of state to be sent for each alert.
    closes_findings = False

    @abstractmethod
    def send(self, reports: Sequence[Report]) -> BatchResult:
        """Blocks until the destination has answered. Raises TryAgain if it accepted nothing."""


def split_batch(feed: Feed, reports: Sequence[Report], reason: str) -> BatchResult:
    """Sends half of a batch that was refused whole, until the report at fault is found."""
    if len(reports) == 1:
        return BatchResult(rejected=[(reports[0], reason)])
    half = len(reports) // 2
    result = feed.send(reports[:half])
    return result._replace(unsent=[*result.unsent, *reports[half:]])
