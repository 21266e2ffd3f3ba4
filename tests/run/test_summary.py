"""The policy that the summary offers for tools, and how a timeline names their calls."""

from tests.run.both_ways import run_once
from tests.run.test_http import POLICY

TOOLS = """
    from contextlib import suppress
    from monitor.sdk.integrations.frameworks.scopes import ToolScope, TurnScope, begin_turn
    from tests.run.shop import pay
    def call(tool, number, work):
        with suppress(OSError), ToolScope(tool, dict, f"{tool}-call-number-{number}"):
            work()
            raise OSError
    with TurnScope("agent", begin_turn("agent", None)):
        call("charge", 1, list)
        call("charge", 2, lambda: pay("requests"))
        call("charge", 3, lambda: pay("requests"))
        call("print", 1, list)
"""


def test_a_tool_is_not_offered_once_its_request_is_declared(tmp_path, bank):
    first = run_once(tmp_path, TOOLS, env={"BANK": bank.url}).said
    assert 'declare that instead.\n  [[effect]]\n  call = "tool charge"' in first
    assert "/v1/charges" in first
    second = run_once(tmp_path, TOOLS, policy=POLICY, env={"BANK": bank.url})
    assert '"tool print"' in second.said and '"tool charge"' not in second.said
    assert "repeated_effect" in second.said
    assert "a retry of any earlier charge call with id" in second.said
