"""Quix Streams at its defaults, decoding the events and keeping a counter for each branch."""

import io
import sys
import time

from fastavro import schemaless_reader
from fastavro.schema import load_schema
from quixstreams import Application

kafka, topic, total, schema_path = sys.argv[1:]
schema = load_schema(schema_path)
remaining, started = int(total), None
app = Application(kafka, consumer_group="quix", auto_offset_reset="earliest", loglevel="ERROR")


def decode(value):
    global started
    started = started or time.process_time()
    return schemaless_reader(io.BytesIO(value[10:]), schema)["events"]


def count(event, state):
    global remaining
    branch = f"{event['run']}/{event['branch']}"
    state.set(branch, state.get(branch, 0) + 1)
    remaining -= 1
    if not remaining:
        app.stop()


frame = app.dataframe(app.topic(topic, value_deserializer="bytes"))
frame.apply(decode, expand=True).update(count, stateful=True)
app.run()  # ends by saving its counters, as the worker's figure does
assert not remaining
print(time.process_time() - started)
