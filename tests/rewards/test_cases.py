"""The shipped reward files against model-written, model-labelled cases."""

import json
import runpy
from pathlib import Path

import pytest

from rubric_rm.rewards.openrlhf import judge_reward_files

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/reward-cases.jsonl").read_text().splitlines()]
REWARDS = {name: runpy.run_path(str(judge_reward_files()[name]))["reward_func"] for name in ("flexible", "strict")}
LOSE_BY_RULE = {"good_answer_nested_in_eval", "good_single_brackets"}
HAVE_TEXT_AROUND = {"good_sentence_before_answer", "good_mentions_loser_after_eval", "good_code_fence"}


def expected_reward(case, reward):
    if case.startswith("good_"):
        return -1 if case in LOSE_BY_RULE or (reward == "strict" and case in HAVE_TEXT_AROUND) else 1
    return 1 if case == "label_letter" or (case.startswith("control_") and case != "control_wrong_verdict") else -1


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, reward):
    result = REWARDS[reward]([case["prompt"] + case["completion"]], [case["prompt"]], [case["label"]])
    assert result["rewards"] == expected_reward(case["name"], reward)
    assert result["scores"] == (result["rewards"] + 1) / 2
    assert list(result["extra_logs"]) == ["format", "accuracy", "verdict_a", "truncation", "bad_label"]


@pytest.mark.parametrize(
    ("name", "logs"),
    [
        ("control_correct_a", {"format", "accuracy", "verdict_a"}),
        ("control_no_end_token", {"format", "accuracy", "verdict_a"}),
        ("control_wrong_verdict", {"format"}),
        ("bad_no_rubric", {"accuracy", "verdict_a"}),
        ("bad_truncated_in_eval", {"truncation"}),
        ("bad_only_quotes_reply_verdict", set()),
        ("label_tie", {"format", "verdict_a", "bad_label"}),
    ],
)
def test_logs_tell_the_ways_of_losing_apart(name, logs):
    case = next(case for case in CASES if case["name"] == name)
    result = REWARDS["flexible"]([case["prompt"] + case["completion"]], [case["prompt"]], [case["label"]])
    assert {key for key, value in result["extra_logs"].items() if value} == logs
