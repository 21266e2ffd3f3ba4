"""The nodes of Google ADK's workflows, which it retries and runs again at a resumption."""

from hashlib import blake2b
from types import ModuleType
from typing import Any

from monitor.sdk.integrations.base import Observation, around, current_branch
from monitor.sdk.integrations.frameworks.scopes import TaskScope, attempts, turns


def attach(module: ModuleType) -> None:
    @around(module.NodeRunner, "_execute_node")
    def execute(runner: Any, ctx: Any, *_: Any, **__: Any) -> Observation:
        node, branch = runner._node, current_branch()
        turn = branch and turns().around(branch)
        # An agent goes on from its last event, so its tool calls stand even if it fails.
        is_agent = hasattr(node, "sub_agents")
        if turn and not (is_agent and node.retry_config is None):
            digest = blake2b(f"{ctx.invocation_id} {ctx.node_path}".encode(), digest_size=6)
            task = attempts().Task(digest.digest(), node.name, shared_id=digest.hexdigest())
            with TaskScope(turn, task):
                yield
