"""OpenTelemetry's SDK, for benchmarks/sdk_overhead.py. It answers each line as sdk_agent.py does.

A trace is a root span and three children. Each span has five attributes, about as many as an event
has fields of its own. The batch processor encodes them as OTLP, and then drops the bytes.
"""

import sys
import time

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

TRACES_A_TURN = 400


class Encoder(SpanExporter):
    encoded = 0

    def export(self, spans):
        encode_spans(spans).SerializeToString()
        self.encoded += len(spans)
        return SpanExportResult.SUCCESS


def attributes(number):
    digest = f"{number:032x}"
    return {"run": f"task-{number}", "branch": "a", "key": "k", "digest": digest, "before": digest}


def main():
    provider, encoder = TracerProvider(), Encoder()
    provider.add_span_processor(BatchSpanProcessor(encoder))
    tracer = provider.get_tracer("benchmark")
    for _ in sys.stdin:
        encoder.encoded, start = 0, time.process_time()
        for number in range(TRACES_A_TURN):
            given = attributes(number)
            with tracer.start_as_current_span("task", attributes=given):
                for _ in range(3):
                    tracer.start_span("step", attributes=given).end()
        provider.force_flush()
        print(encoder.encoded, time.process_time() - start, flush=True)


if __name__ == "__main__":
    main()
