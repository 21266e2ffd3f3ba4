"""`python -m tests.worker.sabotage FAULT worker`: the real worker, with one fault put in.

FAULT is `engine`, `blind`, or SIGNAL:POINT:N. With `KILL:after_save:2`, the worker sends itself
SIGKILL the second time that it passes the point with alerts in hand. A fourth part is the
process id of the test's own broker, to signal instead.
"""

import os
import signal
import sys

from confluent_kafka import Producer

from monitor.cli.main import main
from monitor.engine.engine import Engine
from monitor.worker.persist.redis_state import Tables
from monitor.worker.publish import publisher, transactions

POINTS = (
    "before_save",
    "after_save",
    "before_transaction",
    "after_produce",
    "after_offsets",
    "after_commit",
)


def break_engine():
    judge = Engine.judge

    def failing_judge(self, space, event):
        if event.namespace == "cursed":
            raise RuntimeError("a bug in a rule")
        return judge(self, space, event)

    Engine.judge = failing_judge


def blind_engine():
    Engine.judge = lambda *arguments: []


def plant_signal(name, chosen_point, times, victim=None):
    left = int(times)

    def passing(point, has_alerts):
        nonlocal left
        if point == chosen_point and has_alerts:
            left -= 1
            if left == 0:
                print("sabotaged", flush=True)
                os.kill(int(victim or os.getpid()), signal.Signals[f"SIG{name}"])

    save, publish = Tables.save, publisher.Publisher.publish

    def sabotaged_save(self, prepared):
        has_alerts = any(entry.kind == "alert" for entry in prepared.entries)
        passing("before_save", has_alerts)
        save(self, prepared)
        passing("after_save", has_alerts)

    def sabotaged_publish(self, parcels, *more):
        entries = [entry for parcel in parcels for entry in parcel.entries]
        SabotagedProducer.has_alerts = any(entry.kind == "alert" for entry in entries)
        passing("before_transaction", SabotagedProducer.has_alerts)
        return publish(self, parcels, *more)

    class SabotagedProducer(Producer):
        has_alerts = False

        def send_offsets_to_transaction(self, *arguments):
            passing("after_produce", self.has_alerts)
            super().send_offsets_to_transaction(*arguments)
            passing("after_offsets", self.has_alerts)

        def commit_transaction(self, *arguments):
            super().commit_transaction(*arguments)
            passing("after_commit", self.has_alerts)

    Tables.save = sabotaged_save
    publisher.Publisher.publish = sabotaged_publish
    transactions.Producer = SabotagedProducer


if __name__ == "__main__":
    fault, *command = sys.argv[1:]
    if fault == "engine":
        break_engine()
    elif fault == "blind":
        blind_engine()
    else:
        plant_signal(*fault.split(":"))
    sys.exit(main(command))
