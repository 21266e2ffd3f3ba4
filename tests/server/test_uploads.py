"""Slow and broken uploads. They end before Kafka, so a list stands in for the producer."""

import asyncio
import gzip
import json
import zlib

import pytest
from aiohttp import ClientSession

from monitor.codec.avro import decode_events
from monitor.server import server
from monitor.server.ingest import MAX_BODIES, MAX_WAITING, SMALL_BODY, Ingest
from monitor.settings import Address
from tests.support.waiting import PATIENCE

MAX_BODY = 4 * SMALL_BODY
LINES = "".join(
    json.dumps({"namespace": "n", "op": "read", "key": f"k{n}"}) + "\n" for n in range(500)
).encode()


class Site(list):
    def publish(self, events):
        self += events
        return len(events)

    def offer(self, key, record, receipts):
        return bool(self.publish(decode_events(record)))

    def poll(self):
        pass

    def raise_if_failed(self, receipts):
        pass

    def run(self, visit, upload_seconds=PATIENCE, idle_seconds=PATIENCE):
        async def main():
            self.ingest, self.writers = Ingest(self, MAX_BODY, upload_seconds), []
            app = server.build_app(None, self.ingest)
            async with server.serve(app, Address("127.0.0.1", 0), idle_seconds) as started:
                self.url = started.url
                try:
                    return await asyncio.wait_for(visit(), PATIENCE)
                finally:
                    self.hang_up()

        return asyncio.run(main())

    async def post(self, body, encoding="identity"):
        headers = {"Content-Encoding": encoding}
        async with ClientSession(headers=headers) as session:
            reply = await session.post(f"{self.url}/v1/events", data=body)
            return reply.status, await reply.text()

    async def begin(self, sent):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.url.rpartition(":")[2])
        self.writers.append(writer)
        writer.write(sent)
        await writer.drain()
        return reader

    def stall(self, size):
        head = f"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY}\r\n\r\n"
        return self.begin(head.encode() + b" " * size)

    async def until_it_holds(self, size):
        while self.ingest._held_bytes != size:
            await asyncio.sleep(0.01)

    def hang_up(self):
        for writer in self.writers:
            writer.close()


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_that_is_cut_anywhere_publishes_nothing(encoding, pack):
    site, whole = Site(), pack(LINES)

    async def visit():
        for length in (1, len(whole) // 2, len(whole) - 8, len(whole) - 1):
            status, text = await site.post(whole[:length], encoding)
            assert (status, "cut short" in text, site) == (400, True, [])
        assert (await site.post(pack(b" " * (MAX_BODY + 1)), encoding))[0] == 413
        assert (await site.post(whole, "br"))[0] == 400
        assert (await site.post(whole, encoding))[0] == 200

    site.run(visit)
    assert len(site) == 500


def test_gzip_files_that_were_joined_are_all_read():
    site = Site()
    site.run(lambda: site.post(gzip.compress(LINES) * 2, "gzip"))
    assert len(site) == 1000


def test_stalled_uploads_keep_nobody_out():
    site = Site()

    async def visit():
        for _ in range(MAX_WAITING + 10):
            await site.stall(1)
        await site.until_it_holds(MAX_WAITING + 10)
        assert (await site.post(LINES * 5))[0] == 200

    site.run(visit)


def test_large_stalled_uploads_hold_bounded_memory_and_keep_no_small_request_out():
    site = Site()

    async def visit():
        for _ in range(MAX_BODIES):
            await site.stall(MAX_BODY - 1)
        await site.until_it_holds(MAX_BODIES * (MAX_BODY - 1))
        status, text = await site.post(LINES * 5)
        assert (status, "Kafka" in text) == (503, False)
        assert (await site.post(LINES))[0] == 200
        site.hang_up()
        await site.until_it_holds(0)

    site.run(visit)


def test_a_half_sent_request_line_or_body_is_timed_out():
    site = Site()

    async def visit():
        line, body = await site.begin(b"POST /v1/ev"), await site.stall(1)
        assert b" 408 " in await body.readline()
        assert await line.read() == b""

    site.run(visit, upload_seconds=0.2, idle_seconds=1)
