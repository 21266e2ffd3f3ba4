"""Temporal's activities, at the two private functions that run them.

Its public interceptors are not used. One would add its frame to the failures in a workflow's
history. It would also not follow a plain activity into the thread or the process that runs it,
where the activity goes on after a timeout.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import count
from types import ModuleType
from typing import Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around
from monitor.sdk.integrations.frameworks.queues import QueuedAttempt
from monitor.sdk.integrations.frameworks.scopes import replay_checks


def attach(module: ModuleType) -> None:
    activity, workflow = sys.modules["temporalio.activity"], sys.modules["temporalio.workflow"]

    replay_checks.append(workflow.in_workflow)

    def attempt(info: Any, cancellation: Callable[[], Any]) -> Observation:
        owner = info.workflow_id or info.activity_id, info.workflow_run_id or info.activity_run_id
        work = f"temporal/{info.activity_type[:60]}/{owner[0][:80]}/{owner[1]}/{info.activity_id}"
        pauses = (activity._CompleteAsyncError,)
        with QueuedAttempt("temporal", work, info.attempt, pauses=pauses) as scope:
            try:
                yield
            except pauses:
                raise
            except BaseException as error:
                if not getattr(cancellation(), "cancel_requested", False):
                    scope.will_be_retried(_delays(info, error))
                raise

    @around(module._activity._ActivityInboundImpl, "execute_activity")
    def execute(inbound: Any, input: Any) -> Observation:
        if input.executor is None:
            yield from attempt(activity.info(), activity.cancellation_details)

    # This is in the thread or the process that runs it, which goes on after a timeout.
    @around(module._activity, "_execute_sync_activity")
    def execute_sync(info: Any, *others: Any) -> Observation:
        kind = activity._ActivityCancellationDetailsHolder
        return attempt(info, lambda: next(e.details for e in others if isinstance(e, kind)))


def _delays(info: Any, error: BaseException) -> Iterator[float]:
    """The seconds before each retry that the activity's policy still allows."""
    policy = info.retry_policy or sys.modules["temporalio.common"].RetryPolicy()
    kind = getattr(error, "type", None) or type(error).__name__
    if getattr(error, "non_retryable", False) or kind in (policy.non_retryable_error_types or ()):
        return
    longest = (policy.maximum_interval or 100 * policy.initial_interval).total_seconds()
    delay, asked = policy.initial_interval.total_seconds(), getattr(error, "next_retry_delay", None)
    for number in range(1, policy.maximum_attempts) if policy.maximum_attempts else count(1):
        if number >= info.attempt:
            yield asked.total_seconds() if asked and number == info.attempt else delay
        delay = min(delay * policy.backoff_coefficient, longest)


INTEGRATION = Integration(
    "temporalio",
    versions=("1.38", "2"),
    tells="Each attempt at an activity, on any worker",
    on_import={"temporalio.worker": attach},
)
