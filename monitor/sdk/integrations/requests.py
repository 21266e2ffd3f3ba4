"""requests sends through urllib3, where its hidden retries can be seen too."""

from monitor.sdk.instrument.seen import seen


def attach(requests: object) -> None:
    if "urllib3" not in seen.attached:
        raise ImportError("it sends through urllib3, which is not watched")
