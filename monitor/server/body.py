"""The events in a request's body: one JSON object, an array of them, or JSON Lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from monitor.codec.jsonl import BadLine, OnIgnored, read_events, read_items, split_document
from monitor.codec.validate import InvalidEvent
from monitor.model.event import Event

MAX_REPORTED = 1000


@dataclass
class Batch:
    events: list[Event] = field(default_factory=list)
    bad: list[BadLine] = field(default_factory=list)
    ignored: dict[str, None] = field(default_factory=dict)  # unknown fields, in order


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Stops one byte past `limit`. Raises ValueError unless the stream is whole."""
    try:
        if encoding in ("gzip", "x-gzip"):
            with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
                return stream.read(limit + 1)
        if encoding == "deflate":
            inflater = zlib.decompressobj()
            text = inflater.decompress(body, limit + 1)
            if len(text) <= limit and (not inflater.eof or inflater.unused_data):
                raise EOFError
            return text
    except (EOFError, OSError, zlib.error):
        raise ValueError(f"the body is cut short, or is not {encoding}") from None
    if encoding not in ("", "identity"):
        raise ValueError("the Content-Encoding must be gzip, deflate or none")
    return body


def read_batch(body: bytes) -> Batch:
    """In an array, a position stands for the line number. Stops at `MAX_REPORTED` bad ones."""
    batch = Batch()
    has_seq: dict[str, bool] = {}
    for number, item in _items(body, batch.ignored.setdefault):
        if isinstance(item, BadLine):
            batch.bad.append(item)
        elif item.op == "presence":
            batch.events.append(item)
        elif has_seq.setdefault(item.namespace, item.seq is not None) == (item.seq is None):
            batch.bad.append(BadLine(number, "only some events of this namespace have a seq"))
        else:
            batch.events.append(item)
        if len(batch.bad) == MAX_REPORTED:
            break
    return batch


def _items(body: bytes, on_ignored: OnIgnored) -> Iterator[tuple[int, Event | BadLine]]:
    text = body.decode("utf-8-sig", "surrogateescape").lstrip()
    try:
        items = split_document(text)
    except InvalidEvent as error:
        if text.startswith(("[", "{\n", "{\r")):  # meant as one document, so it has one fault
            yield 1, BadLine(1, str(error))
        elif "}{" in text and "\n" not in text:
            yield (
                1,
                BadLine(1, f"{error}; `curl -d` drops newlines, and `--data-binary` keeps them"),
            )
        else:
            yield from read_events(io.BytesIO(body), on_ignored)
        return
    yield from read_items(items, on_ignored)
