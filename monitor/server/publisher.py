"""Publishes from the event loop. For a few events, a trip to a thread costs more than they do."""

import asyncio
from typing import Final

from confluent_kafka import KafkaException

from monitor.model.event import Event
from monitor.transport.producer import EventProducer, Receipts, records_of

_POLL_SECONDS: Final = 0.003


class LoopPublisher:
    """One timer asks for Kafka's answers on behalf of all who wait, and only while they do."""

    def __init__(self, producer: EventProducer) -> None:
        self._producer = producer
        self._waiting: dict[asyncio.Future[None], Receipts] = {}

    async def publish(self, events: list[Event]) -> None:
        """As `EventProducer.publish`, but it never blocks."""
        receipts = Receipts()
        for key, record in records_of(events):
            while not self._producer.offer(key, record, receipts):
                await asyncio.sleep(_POLL_SECONDS)
                self._producer.poll()
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(_POLL_SECONDS, self._poll, loop)
        self._waiting[settled := loop.create_future()] = receipts
        await settled
        self._producer.raise_if_failed(receipts)

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._producer.poll()
        except KafkaException as error:  # a fatal one, which no record will outlive
            for receipts in self._waiting.values():
                receipts.error = receipts.error or error.args[0]
        for settled in [each for each, receipts in self._waiting.items() if receipts.are_settled]:
            del self._waiting[settled]
            if not settled.cancelled():
                settled.set_result(None)
        if self._waiting:
            loop.call_later(_POLL_SECONDS, self._poll, loop)
