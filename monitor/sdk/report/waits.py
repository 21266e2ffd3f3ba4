"""The times that govern a watch's stream to Kafka."""

from typing import NamedTuple


class Waits(NamedTuple):
    """In seconds. All but `heartbeat` are the longest that the application waits for Kafka."""

    effect: float = 2.0  # before an effect's call is made, and after its compensation
    exit: float = 5.0  # when the process ends
    sigterm: float = 2.0  # before the application's own handler of SIGTERM runs
    heartbeat: float = 10.0  # between two heartbeats; a worker gives up a source after 75 s
    # Before a call that an integration has seen. It counts against the application's timeouts.
    observed_call: float = 0.1


USUAL_WAITS = Waits()
