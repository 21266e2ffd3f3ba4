"""Temporal's activities, at the two private functions that run them.

Its public interceptors are not used. One would add its frame to the failures in a workflow's
history. It would also not follow a plain activity into the thread or the process that runs it,
where the activity goes on after a timeout.
"""

import sys
from types import ModuleType
from typing import Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around
from monitor.sdk.integrations.frameworks.scopes import TurnScope, begin_attempt, replay_checks


def attach(module: ModuleType) -> None:
    activity, workflow = sys.modules["temporalio.activity"], sys.modules["temporalio.workflow"]

    replay_checks.append(workflow.in_workflow)

    def attempt(info: Any) -> TurnScope:
        owner = info.workflow_id or info.activity_id, info.workflow_run_id or info.activity_run_id
        work = f"temporal/{info.activity_type[:60]}/{owner[0][:80]}/{owner[1]}/{info.activity_id}"
        turn = begin_attempt(work, info.attempt)
        return TurnScope("temporal", turn, pauses=(activity._CompleteAsyncError,))

    @around(module._activity._ActivityInboundImpl, "execute_activity")
    def execute(inbound: Any, input: Any) -> Observation:
        if input.executor is None:
            with attempt(activity.info()):
                yield

    # In the thread or the process that runs it, which goes on after a timeout.
    @around(module._activity, "_execute_sync_activity")
    def execute_sync(info: Any, *_: Any) -> Observation:
        with attempt(info):
            yield


INTEGRATION = Integration(
    "temporalio",
    versions=("1.38", "2"),
    tells="Each attempt at an activity, on any worker",
    on_import={"temporalio.worker": attach},
)
