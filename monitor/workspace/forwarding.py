"""Sends the hooks' events to Kafka, from a process of its own, so that no agent waits for it.

The journal is the queue: what cannot be sent now goes with a later hook.
"""

import os
import sys
import time

from monitor.workspace.directory import Directory, has_journal, reason_of, start_detached
from monitor.workspace.journal import Journal
from monitor.workspace.turns import is_alive

_LEASE = 120  # seconds for which no second sender starts
_RETRY = 5
_LONGEST_OUTAGE = 600
_LINGER = 5  # seconds that a sender waits for more, since the next call is seldom far off
_BATCH = 5000


def claim_sending(journal: Journal) -> bool:
    """Whether the caller is to start a sender."""
    state = journal.state
    if not (os.environ.get("ROLLWATCH_KAFKA") or os.environ.get("ROLLWATCH_CONFIG")):
        return False
    if "sender_until" not in state:  # nobody is paged for what was over before Kafka was set
        began = journal.value("SELECT min(began) FROM turns WHERE state IN ('open', 'committed')")
        since = min(began or journal.opened_at, journal.opened_at)
        journal.sql("UPDATE events SET is_sent = 1 WHERE seq <= ?", (since,))
        state["sender_until"] = 0
    is_killed = state.get("sender_pid") and not is_alive(state["sender_pid"])
    if time.time() < state["sender_until"] and not is_killed:
        return False
    if not journal.value("SELECT 1 FROM events WHERE NOT is_sent"):
        return False
    _hold(journal, None)
    return True


def _hold(journal: Journal, pid: int | None, seconds: float = _LEASE) -> None:
    journal.state |= {"sender_pid": pid, "sender_until": time.time() + seconds}


def start_sender(directory: Directory) -> None:
    start_detached(__name__, directory.root)


def _send(directory: Directory) -> None:
    from monitor.settings import load_settings

    settings = load_settings()
    if not settings.kafka:
        return  # The lease is kept, so that later hooks start no process just to find this out.

    from monitor.transport.producer import EventProducer
    from monitor.workspace.verdicts import events

    with EventProducer(settings) as producer:
        sent, busy_at = 0, time.monotonic()
        while has_journal(directory.root):
            with directory.journal() as journal:
                journal.sql("UPDATE events SET is_sent = 1 WHERE NOT is_sent AND seq <= ?", (sent,))
                waiting = "SELECT seq FROM events WHERE NOT is_sent ORDER BY seq LIMIT ?"
                batch = events(journal, f"seq IN ({waiting})", _BATCH)
                if batch:
                    _hold(journal, os.getpid())
                else:
                    journal.state.pop("sender_error", None)
                    if time.monotonic() - busy_at > _LINGER:
                        return _hold(journal, None, 0)
            if batch:
                producer.publish(batch)
                sent, busy_at = batch[-1].seq or 0, time.monotonic()
            else:
                time.sleep(0.2)


def _send_through_outages(directory: Directory) -> None:
    """Keeps trying, since there may be no later hook to send these events."""
    deadline = time.monotonic() + _LONGEST_OUTAGE
    while time.monotonic() < deadline:
        try:
            return _send(directory)
        except Exception as error:
            if not has_journal(directory.root):
                return
            with directory.journal() as journal:
                journal.state["sender_error"] = reason_of(error)
                _hold(journal, os.getpid())
            time.sleep(_RETRY)


if __name__ == "__main__":
    _send_through_outages(Directory(sys.argv[1]))
