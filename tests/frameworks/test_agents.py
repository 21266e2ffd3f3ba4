"""Each framework's application, unwatched and under `run`: the ledger and the verdicts."""

import re
import sys

import pytest

from tests.frameworks.variants import (
    CLEAN,
    INTERRUPTED,
    LEFT_BEHIND,
    NOTHING,
    REJECTED,
    REPEATED,
    TWICE_ON_PURPOSE,
    UNANSWERED,
    Result,
    run_variants,
)
from tests.support.servers import RedisServer

PERHAPS_REPEATED = Result(2, "", "possible_repeat")


def test_langgraph_and_langchain(tmp_path):
    outcome, results = run_variants(tmp_path, "langgraph_shop")
    assert results == {
        "pays_once": CLEAN,
        "asked_again_later": TWICE_ON_PURPOSE,
        "model_repeats_itself": Result(2, "", "duplicate_effect"),
        "node_retried": REPEATED,
        "node_retried_in_a_stream": REPEATED,
        "node_retried_with_key": CLEAN,
        "node_retried_before_paying": CLEAN,
        "node_fails": INTERRUPTED,
        "subgraph_goes_on": CLEAN,
        "subgraph_starts_again": REPEATED,
        "tool_retried": REPEATED,
        "async_tool_retried": REPEATED,
        "tool_retried_with_key": CLEAN,
        "chain_retried": REPEATED,
        "bad_arguments": CLEAN,
        "declared_tool_retried": REPEATED,
        "pays_before_interrupt": REPEATED,
        "pays_after_interrupt": CLEAN,
        "pays_in_earlier_node": CLEAN,
        "task_is_not_run_again": CLEAN,
        "failure_is_resumed": CLEAN,
        "failed_node_is_resumed": REPEATED,
        "cancelled_after_tool": INTERRUPTED,
        "cancelled_thread": INTERRUPTED,
        "cancelled_in_call": UNANSWERED,
        "reader_stops_at_answer": CLEAN,
        "regenerated": REPEATED,
        "regenerated_with_key": CLEAN,
        "only_answer_regenerated": CLEAN,
        "namesake_thread_regenerated": CLEAN,
        "edited": REJECTED,
        "asked_again_elsewhere": TWICE_ON_PURPOSE,
        "resumed_elsewhere": REPEATED,
        "regenerated_elsewhere": REPEATED,
        "rewound_elsewhere": REJECTED,
        "subgraph_rewound_elsewhere": REJECTED,
        "leaves_a_log": NOTHING,
        "leaves_an_order": LEFT_BEHIND,
        "leaves_a_row": LEFT_BEHIND,
        "retry_replaces_order": NOTHING,
        "order_waits_for_resume": NOTHING,
    }
    assert re.search(r"Runs: \d+ of langgraph", outcome.said)
    assert 'call = "tool pay"' not in outcome.said  # its request is declared
    assert re.search(r'namespace = "langgraph-store\*"\s+key = "notes/\*"', outcome.said)


def test_openai_agents(tmp_path):
    with RedisServer() as redis:
        _, results = run_variants(tmp_path, "openai_shop", env={"REDIS": redis.url})
    assert results == {
        "pays_once": CLEAN,
        "streams": CLEAN,
        "asked_again_later": TWICE_ON_PURPOSE,
        "model_retries": REPEATED,
        "model_retries_with_key": CLEAN,
        "model_gives_up": INTERRUPTED,
        "tool_times_out": REPEATED,
        "bad_arguments": CLEAN,
        "guardrail_passes": CLEAN,
        "output_guardrail_trips": REJECTED,
        "streamed_output_trips": REJECTED,
        "guardrail_trips_in_time": NOTHING,
        "input_guardrail_trips": REJECTED,
        "streamed_input_trips": REJECTED,
        "trips_before_reply": UNANSWERED,
        "cancelled_after_tool": INTERRUPTED,
        "stream_is_cancelled": INTERRUPTED,
        "model_fails": INTERRUPTED,
        "approved": CLEAN,
        "approval_delivered_twice": REPEATED,
        "leaves_history": NOTHING,
        "leaves_atomic_history": LEFT_BEHIND,
        "undoes_a_turn_in_redis": CLEAN,
    }


def test_pydantic_ai(tmp_path):
    assert run_variants(tmp_path, "pydantic_shop")[1] == {
        "pays_once": CLEAN,
        "streams": CLEAN,
        "iterates": CLEAN,
        "asked_again_later": TWICE_ON_PURPOSE,
        "model_retries": REPEATED,
        "stream_retries": REPEATED,
        "model_retries_with_key": CLEAN,
        "declined_then_retried": CLEAN,
        "lost_reply_then_retried": PERHAPS_REPEATED,
        "bad_arguments": CLEAN,
        "tool_fails": INTERRUPTED,
        "cancelled_after_tool": INTERRUPTED,
        "hedge_is_cancelled": UNANSWERED._replace(charges=2),
        "pays_after_approval": CLEAN,
        "pays_before_approval": REPEATED,
    }


def test_google_adk(tmp_path):
    assert run_variants(tmp_path, "adk_shop")[1] == {
        "pays_once": CLEAN,
        "asked_again_later": TWICE_ON_PURPOSE,
        "reader_stops_at_answer": CLEAN,
        "plugin_retries": REPEATED,
        "plugin_retries_with_key": CLEAN,
        "tool_returns_error": REPEATED,
        "tool_fails": INTERRUPTED,
        "sequence_fails": INTERRUPTED,
        "bad_arguments": CLEAN,
        "confirmed": CLEAN,
        "pays_before_confirmation": REPEATED,
        "cancelled_after_tool": INTERRUPTED,
        "aborted_after_tool": INTERRUPTED,
        "failure_is_resumed": CLEAN,
        "never_resumed": INTERRUPTED,
        "rewind_behind_a_buffer": LEFT_BEHIND,
        "node_retried": REPEATED,
        "node_retried_with_key": CLEAN,
        "node_runs_again_at_resume": REPEATED,
        "earlier_node_stands": CLEAN,
        "rewound": REJECTED,
        "later_turn_rewound": CLEAN,
        "rewind_restores_state": NOTHING,
        "rewind_leaves_a_note": NOTHING,
        "rewind_leaves_an_order": LEFT_BEHIND,
        "rewound_elsewhere": REJECTED,
        "regenerated_elsewhere": REPEATED,
        "state_restored_elsewhere": NOTHING,
        "order_left_elsewhere": LEFT_BEHIND,
    }


@pytest.mark.parametrize(
    "python",
    [
        pytest.param(None, id="as ADK pins it", marks=pytest.mark.chaos),
        pytest.param(sys.executable, id="latest"),
    ],
)
def test_tenacity(tmp_path, python):
    assert run_variants(tmp_path, "tenacity_shop", python=python)[1] == {
        "pays_once": CLEAN,
        "called_twice": TWICE_ON_PURPOSE,
        "retries": REPEATED,
        "retries_with_key": CLEAN,
        "retries_before_paying": CLEAN,
        "declined_then_retried": CLEAN,
        "lost_reply_then_retried": PERHAPS_REPEATED,
        "skips_an_attempt": REPEATED,
        "gives_up": INTERRUPTED,
        "inner_loop_only": CLEAN,
        "outer_loop_repeats": REPEATED,
        "dislikes_result": REPEATED,
        "retries_a_block": REPEATED,
        "retries_an_async_block": REPEATED,
        "retries_a_coroutine": REPEATED,
        "loops_side_by_side": TWICE_ON_PURPOSE,
        "cancelled_in_its_sleep": INTERRUPTED,
        "pays_after_a_loop": CLEAN,
    }
