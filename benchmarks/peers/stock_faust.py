"""A Faust agent with its own consumer, which does not even decode."""

import os
import sys
import time

import faust

kafka, topic, total, _ = sys.argv[1:]
app = faust.App(f"{topic}.faust", broker=f"kafka://{kafka}", web_enabled=False)


@app.agent(app.topic(topic, key_serializer="raw", value_serializer="raw"))
async def do_nothing(stream):
    remaining, started = int(total), None
    async for _ in stream:
        started = started or time.process_time()
        remaining -= 1
        if not remaining:
            os.write(1, f"\n{time.process_time() - started}\n".encode())  # Faust takes sys.stdout
            os._exit(0)


faust.Worker(app, loglevel="error").execute_from_commandline()
