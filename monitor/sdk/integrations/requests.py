"""requests sends through urllib3, where its hidden retries can be seen too.

Its one public hook, `response`, hears neither of those retries nor of a timeout.
"""

from monitor.sdk.instrument.seen import seen
from monitor.sdk.integrations import Integration


def attach(requests: object) -> None:
    if "urllib3" not in seen.attached:
        raise ImportError("it sends through urllib3, which is not watched")


INTEGRATION = Integration(
    "requests",
    versions=("2.28", "3"),
    tells="Each request, through urllib3",
    on_import={"requests": attach},
)
