"""`POST /v1/events`, for agents that do not use the Python SDK."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from aiohttp import web

from monitor.server.api_types import AcceptedJson, BadLineJson
from monitor.server.body import MAX_REPORTED, Batch, decompress, read_batch
from monitor.server.openapi import openapi_document
from monitor.server.publisher import LoopPublisher
from monitor.server.replies import problem
from monitor.transport.producer import EventProducer, NotAcknowledged

MAX_WAITING = 128  # whole requests, for Kafka
MAX_BODIES = 32
"""All bodies in memory, whole or not, may take so many times the limit on one."""

SMALL_BODY = 64 * 1024
"""Always let in, so that stalled uploads stop no agent. A connection buffers as much anyway."""

_RETRY_SOON = {"Retry-After": "1"}


class Ingest:
    def __init__(self, producer: EventProducer, max_body: int, upload_seconds: float = 30) -> None:
        self._producer = producer
        self._publisher = LoopPublisher(producer)
        self._max_body = max_body
        self._upload_seconds = upload_seconds
        self._threads = ThreadPoolExecutor(16, "ingest")
        self._waiting = 0
        self._held_bytes = 0

    def install(self, app: web.Application) -> None:
        app.router.add_post("/v1/events", self._post)
        app.router.add_get("/openapi.json", self._describe)

    async def _describe(self, request: web.Request) -> web.Response:
        return web.json_response(openapi_document(self._max_body))

    async def _post(self, request: web.Request) -> web.Response:
        if (request.content_length or 0) > self._max_body:
            return self._too_large()
        body = bytearray()
        try:
            refusal = await self._receive(request, body)
            return await self._queue(request, body) if refusal is None else refusal
        finally:
            self._held_bytes -= len(body)

    async def _receive(self, request: web.Request, body: bytearray) -> web.Response | None:
        """An upload is charged for what it has sent, so one that stalls costs little."""
        try:
            async with asyncio.timeout(self._upload_seconds):
                async for piece in request.content.iter_any():
                    body += piece
                    self._held_bytes += len(piece)
                    if len(body) > self._max_body:
                        return self._too_large()
                    if len(body) > SMALL_BODY and self._held_bytes > MAX_BODIES * self._max_body:
                        return problem(503, "too many large requests are in progress", _RETRY_SOON)
        except web.RequestPayloadError:
            return problem(400, "the body does not match its length")
        except TimeoutError:
            return problem(408, f"the body took more than {self._upload_seconds} seconds to arrive")
        return None

    async def _queue(self, request: web.Request, body: bytearray) -> web.Response:
        if self._waiting >= MAX_WAITING:
            return problem(503, "too many requests are waiting for Kafka", _RETRY_SOON)
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        self._waiting += 1
        try:
            if len(body) <= SMALL_BODY and not encoding:
                batch = self._read(body, encoding)
                if isinstance(batch, Batch):
                    await self._publisher.publish(batch.events)
            else:
                loop = asyncio.get_running_loop()
                batch = await loop.run_in_executor(self._threads, self._publish, body, encoding)
        except NotAcknowledged as error:
            return problem(503, str(error), _RETRY_SOON)
        finally:
            self._waiting -= 1
        if not isinstance(batch, Batch):
            return batch
        ignored = list(islice(batch.ignored, MAX_REPORTED))
        return web.json_response(AcceptedJson(accepted=len(batch.events), ignored_fields=ignored))

    def _too_large(self) -> web.Response:
        return problem(413, f"the body is over the limit of {self._max_body:,} bytes")

    def _publish(self, sent: bytearray, encoding: str) -> Batch | web.Response:
        """Blocks. A large body is read here, so that it does not hold up the event loop."""
        if isinstance(batch := self._read(sent, encoding), Batch):
            self._producer.publish(batch.events)
        return batch

    def _read(self, sent: bytearray, encoding: str) -> Batch | web.Response:
        """The events, or else the refusal."""
        try:
            body = decompress(bytes(sent), encoding, self._max_body)
        except ValueError as error:
            return problem(400, f"nothing was published: {error}")
        if len(body) > self._max_body:
            return self._too_large()
        batch = read_batch(body)
        if batch.bad:
            # All or nothing: an abort that arrived without its undo would page someone falsely.
            lines = [BadLineJson(line=bad.number, cause=bad.cause) for bad in batch.bad]
            return problem(400, "nothing was published: mend the bad lines", bad_lines=lines)
        if not body.strip():
            return problem(400, "the body is empty")
        return batch
