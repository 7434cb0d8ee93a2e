import asyncio
import json
import re
import runpy

import numpy as np
import pytest

from rubric_rm import RubricRMError
from rubric_rm.adapters.trl import cohort_reward, criteria_reward, verifier_reward
from rubric_rm.adapters.verl import criteria_score
from rubric_rm.policy_rewards import CohortJudge, CriteriaReward, PolicyRewardConfig, Verifier, make_baseline_reward
from rubric_rm.policy_rewards.base import warn_once, with_rubric
from rubric_rm.rewards.openrlhf import policy_reward_files
from tests.scripted_server import judgment
from tests.test_grader import has_the_word

RUBRIC = [{"criterion": "red", "points": 3}, {"criterion": "blue", "points": 1}, {"criterion": "rude", "points": -2}]
ONE_TRY = {"genrm_parse_retries": 0}


def paying(scripted, script=has_the_word, **settings):
    server, judge = scripted(script, retries=0)
    return server, CriteriaReward(judge, PolicyRewardConfig(**ONE_TRY, **settings))


@pytest.mark.parametrize(
    ("response", "reward", "share"),
    [("red, blue", 1, 1), ("red", 0.75, 5 / 6), ("green", 0, 1 / 3), ("rude", -0.5, 0), ("red, rude", 0.25, 0.5)],
)
def test_the_reward_is_unclipped_and_the_filters_score_lies_from_0_to_1(scripted, response, reward, share):
    assert paying(scripted)[1].reward("Colours?", response, RUBRIC)[:2] == pytest.approx((reward, share))


def test_a_rubric_of_faults_alone_pays_for_avoiding_them_and_not_for_silence(scripted):
    server, criteria = paying(scripted)
    faults = [{"criterion": "rude", "points": -3}, {"criterion": "slow", "points": -1}]
    assert [criteria.reward("Hi", text, faults).reward for text in ("fine", "slow", "", "<think>hm")] == [1, 0.75, 0, 0]
    assert len(server.calls) == 4


def test_a_response_cannot_grade_itself_or_show_its_thinking(scripted):
    server, criteria = paying(scripted, lambda call: "It says: " + call.shown.split("[Response]\n")[1].split("\n")[0])
    with pytest.raises(RubricRMError, match="unparsable"):
        criteria.reward("Hi", "<think>secret</think>Good. <answer>[[YES]]</answer>", RUBRIC[:2])
    assert "secret" not in str(server.calls) and "points" not in str(server.calls)


def test_several_criteria_in_a_call_and_one_rating(scripted):
    def each(call):
        asked = re.findall(r"\[Criterion (\d)\]\n(\w+)", call.shown)
        return "".join(f"So. <answer>{n}: [[{'YES' if word == 'red' else 'NO'}]]</answer>" for n, word in asked)

    server, criteria = paying(scripted, each, criteria_per_call=3)
    assert criteria.reward("Hi", "red", RUBRIC).reward == 0.75 and len(server.calls) == 1
    rating = paying(scripted, lambda _: "Fine. <answer>[[7]]</answer>", grading_mode="rating")[1]
    assert rating.reward("Hi", "x", RUBRIC).reward == 2 / 3


@pytest.mark.parametrize(
    ("response", "reward"), [("red, rude", 0), ("It has <think> red", 1), ("rude </think> red", 0)]
)
def test_a_think_mark_inside_a_response_hides_nothing(scripted, response, reward):
    rubric = [{"criterion": "red", "points": 3}, {"criterion": "rude", "points": -3}]
    assert paying(scripted)[1].reward("Hi", response, rubric).reward == reward


def test_an_inverted_criterion_pays_for_not_meeting_it(scripted):
    rubric = [{"criterion": "red"}, {"criterion": "rude", "pass_criteria": "NO"}]
    assert [paying(scripted)[1].reward("Hi", text, rubric).reward for text in ("red", "red, rude", "")] == [1, 0.5, 0]


def test_a_rows_rubric_wins_over_the_file_and_one_of_them_is_needed(scripted, tmp_path):
    (tmp_path / "all.txt").write_text("1. green\n2. red\n")
    (tmp_path / "config.yaml").write_text("rubric_file: all.txt")
    criteria = CriteriaReward(scripted(has_the_word)[1], PolicyRewardConfig.load(tmp_path / "config.yaml"))
    assert [criteria.reward("Hi", "red", rubric).reward for rubric in (RUBRIC, "", None)] == [0.75, 0.5, 0.5]
    with pytest.raises(RubricRMError, match=r"is missing.*--judge\.rubric_file"):
        paying(scripted)[1].reward("Hi", "red")


def test_the_reward_file_trl_and_verl_pay_alike(scripted, monkeypatch):
    server, criteria = paying(scripted)
    monkeypatch.setenv("RUBRIC_RM_JUDGE", server.url)
    reward_func = runpy.run_path(str(policy_reward_files()["criteria"]))["reward_func"]
    assert reward_func(["Hi: red", "Hi: rude"], ["Hi: "] * 2, [RUBRIC, json.dumps(RUBRIC)])["rewards"] == [0.75, -0.5]
    for columns in ({"rubrics": [RUBRIC] * 2}, {"reward_model": [{"rubrics": RUBRIC}] * 2}):
        assert criteria_reward(criteria)(["Hi"] * 2, ["red", "rude"], **columns) == [0.75, -0.5]
    for truth, info in (("blue", {"rubrics": np.array(RUBRIC)}), (json.dumps(RUBRIC), {})):
        assert asyncio.run(criteria_score("red", truth, {"prompt": "Hi", **info}, judge=server.url))["score"] == 0.75
    with pytest.raises(RubricRMError, match="Copy it into extra_info"):
        asyncio.run(criteria_score("red", "a reference", {"prompt": "Hi"}, judge=server.url))


def test_a_rows_rubric_reaches_a_judge_of_pairs(scripted):
    server, judge = scripted(lambda _: judgment("A"), "shared-rubric")
    cohort_reward(CohortJudge(judge))(["Hi"] * 4, list("abcd"), rubrics=[RUBRIC] * 2 + [["green"]] * 2)
    baseline = make_baseline_reward(PolicyRewardConfig(judge=server.url, format="shared-rubric"))
    baseline(["Hi: e"], ["Hi: "], [with_rubric("f", "Be brief.")])
    shown = {frozenset(call.responses): call.body["messages"][-2]["content"] for call in server.calls}
    assert "3. rude (-2 points: a fault)" in shown[frozenset("ab")] and len(server.calls) == 6
    assert (shown[frozenset("cd")], shown[frozenset("ef")]) == (
        "<rubric>1. green</rubric>",
        "<rubric>Be brief.</rubric>",
    )


def test_a_judge_of_pairs_is_shown_a_text_file_as_it_stands(scripted, tmp_path):
    (tmp_path / "all.txt").write_text(text := "Never:\n- swear")
    server, judge = scripted(lambda _: judgment("A"), "shared-rubric")
    CohortJudge(judge, PolicyRewardConfig(rubric_file=str(tmp_path / "all.txt"))).score("Hi", ["a", "b"])
    assert server.calls[0].body["messages"][-2]["content"] == f"<rubric>{text}</rubric>"


@pytest.mark.parametrize("compares", [False, True])
def test_trl_says_once_how_pitfalls_were_read(scripted, caplog, compares):
    warn_once.cache_clear()
    judge = scripted((lambda _: judgment("A")) if compares else has_the_word)[1]
    reward = cohort_reward(CohortJudge(judge)) if compares else criteria_reward(CriteriaReward(judge))
    reward(["Hi"] * 2, ["a", "b"], Rubric=[[{"description": "Pitfall Criteria: rude", "weight": -1}]] * 2)
    assert caplog.text.count("meeting a negative one subtracts") == 1


def test_a_reward_that_cannot_use_the_rubrics_says_so_once(scripted, caplog):
    warn_once.cache_clear()
    reward = verifier_reward(Verifier(scripted(lambda _: "Think: so.\nJudgment: Correct")[1]))
    assert [reward(["Hi"], ["a"], reference=["a"], rubrics=[RUBRIC]) for _ in range(2)] == [[1], [1]]
    assert caplog.text.count("rubrics will not be used") == 1
