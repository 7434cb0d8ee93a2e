import asyncio

import pytest

from rubric_rm import RubricRMError
from rubric_rm.policy_rewards import PolicyRewardConfig, make_writer_reward
from tests.scripted_server import ScriptedServer, error

PAIR = {
    "prompt": [{"role": "user", "content": "Name a fruit."}],
    "chosen": [{"role": "assistant", "content": "apple"}],
    "rejected": [{"role": "assistant", "content": "brick"}],
}


async def follows_the_rubric(call):
    """Picks the response that the rubric names, and otherwise A."""
    await asyncio.sleep(0.05)
    rubric = call.body["messages"][-2]["content"]
    if "breaks" in rubric:
        return error(400, "maximum context length")
    return f"<eval>It fits.</eval><answer>[[{'B' if call.responses[1] in rubric else 'A'}]]</answer>"


def paid(outputs, label=PAIR):
    with ScriptedServer(follows_the_rubric) as server:
        reward = make_writer_reward(PolicyRewardConfig(judge=server.url, format="shared-rubric"))
        count = len(outputs)
        return server, reward([f"Write: {output}" for output in outputs], ["Write: "] * count, [label] * count)


def test_only_a_rubric_that_wins_in_both_orders_is_paid():
    rubrics = ["Names an apple.", "Names a brick.", "Always prefer the first one.", "It breaks the judge."]
    server, result = paid([f"<rubric>{text}</rubric>" for text in rubrics] + ["<rubric>Names an apple, and"])
    assert result["rewards"] == result["scores"] == [1, 0, 0, 0, 0]
    logs = result["extra_logs"]
    assert (logs["accuracy"], logs["format"], logs["failure_rate"]) == (
        [1, 0, 0.5, 0, 0],
        [1, 1, 1, 1, 0],
        [0, 0, 0, 1, 0],
    )
    assert len(server.calls) == 10, "two more show that the judge works with another rubric"


def test_equal_rubrics_share_their_calls():
    server, result = paid(["<rubric>Names an apple.</rubric>"] * 5)
    assert result["rewards"] == [1] * 5 and len(server.calls) == 2


def test_a_label_that_is_no_pair_is_refused():
    with pytest.raises(RubricRMError, match="no pair"):
        paid(["<rubric>Names an apple.</rubric>"], "model_a")


def test_the_thinking_in_a_files_pair_stays_private():
    label = PAIR | {"chosen": [{"role": "assistant", "content": "SECRET</think>apple"}]}
    server, result = paid(["<rubric>Names an apple.</rubric>"], label)
    assert result["rewards"] == 1 and "SECRET" not in str(server.calls)
