"""The engine's short notation, with words for calls."""

import re

from msgspec.structs import replace

from tests.engine.histories import history


def calls(text, **options):
    """`A pays`, `sends`, `fails` and `keeps` write the deed `pay`, and may name a key `k1`."""
    for word, status in (
        ("pays", "done"),
        ("sends", "sent"),
        ("fails", "failed"),
        ("keeps", "kept"),
    ):
        text = re.sub(rf"\b{word}\b", f"write pay usd40 irreversible status={status}", text)
    events = history(re.sub(r"\bk\d\b", r"idempotency_key=\g<0>", text), **options)
    return [replace(event, discovered=bool(event.discovered)) for event in events]
