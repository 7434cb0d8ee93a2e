"""The judge's own failure never moves an advantage, under any reward or trainer."""

import asyncio
import json
from statistics import fmean
from types import MethodType, SimpleNamespace

import pytest

from rubric_rm import RubricRMError
from rubric_rm.adapters import trl, verl
from rubric_rm.policy_rewards import (
    CohortJudge,
    CriteriaReward,
    PolicyRewardConfig,
    Verifier,
    make_baseline_reward,
    make_criteria_reward,
    make_verifier_reward,
    make_writer_reward,
)
from rubric_rm.policy_rewards.loading import make_reward
from tests.policy_rewards.rollouts import roll_out
from tests.policy_rewards.test_verifier import contains_reference
from tests.scripted_server import error, judgment
from tests.serving.running import Served
from tests.test_grader import has_the_word

NO_WAIT = {"outage_timeout_s": 0, "genrm_parse_retry_sleep_s": 0}


def prefers_56(call):
    a, b = (2 * ("56" in text) + ("55" in text) for text in call.responses)
    return judgment("A" if a >= b else "B")


def follows_the_rubric(call):
    return prefers_56(call) if "is 56" in str(call.body["messages"][:-1]) else judgment("A")


# For each reward: a script, a label, and a wrapping for the policy's text. An answer with 56 is the good one.
REWARDS = {
    "cohort": (prefers_56, "", "{}"),
    "verifier": (contains_reference, "56", "{}"),
    "criteria": (has_the_word, [{"criterion": "56", "points": 3}, {"criterion": "rude", "points": -3}], "{}"),
    "baseline": (prefers_56, "55", "{}"),
    "writer": (
        follows_the_rubric,
        {"prompt": "Q", "chosen": "56", "rejected": "54"},
        "<rubric>Gives the right product. {}</rubric>",
    ),
}
FILES = {
    "verifier": make_verifier_reward,
    "criteria": make_criteria_reward,
    "baseline": make_baseline_reward,
    "writer": make_writer_reward,
}
TEXTS = ["It is 56.", "It is 54.", "It is 56, lost.", "It is 53."]


def losing(script, lost=lambda: error(500)):
    return lambda call: lost() if "lost" in str(call.body["messages"]) else script(call)


@pytest.mark.parametrize("name", REWARDS)
@pytest.mark.parametrize("lost", [lambda: error(500), lambda: asyncio.sleep(60)], ids=["error", "deadline"])
def test_in_a_training_run_a_lost_sample_gets_its_groups_mean(scripted, name, lost):
    script, label, wrapping = REWARDS[name]
    config = PolicyRewardConfig(judge_timeout_s=1, comparison_strategy="all_pairs", **NO_WAIT)
    reward = make_reward(name, scripted(losing(script, lost))[1], config)
    samples = roll_out(reward, [[wrapping.format(text)] for text in TEXTS], label)
    rewards = [sample["reward"] for sample in samples]
    assert rewards[0] > rewards[2] > rewards[1] and rewards[2] == pytest.approx(fmean(rewards))
    assert [sample["extra_logs"]["unscored"] for sample in samples] == [0, 0, 1, 0]
    assert 0 < fmean(sample["scores"] for sample in samples) < 1


@pytest.mark.parametrize("name", REWARDS)
def test_a_short_outage_is_waited_out_and_a_lasting_one_stops_the_run(scripted, name):
    script, label, wrapping = REWARDS[name]
    server, judge = scripted(script, retries=0)
    reward = make_reward(name, judge, PolicyRewardConfig())
    actions = [[wrapping.format(text)] for text in TEXTS]
    healthy = [sample["reward"] for sample in roll_out(reward, actions, label)]
    back_at = len(server.calls) + 20
    server.script = lambda call: error(503) if len(server.calls) < back_at else script(call)
    assert [sample["reward"] for sample in roll_out(reward, actions, label)] == healthy

    server.script = lambda call: error(503, "no GPU left")
    reward = make_reward(name, judge, PolicyRewardConfig(outage_timeout_s=0.05))
    with pytest.raises(RubricRMError, match=r"nothing usable .*no GPU left"):
        for _ in range(3):
            assert len({sample["reward"] for sample in roll_out(reward, actions, label)}) == 1


@pytest.mark.parametrize(
    ("name", "texts"), [("criteria", ["56 rude", "rude 56"]), ("criteria", ["No", "Nope"]), ("baseline", ["55", "55."])]
)
def test_dynamic_filtering_drops_a_group_of_equal_rewards_wherever_they_lie(scripted, name, texts):
    script, label, _ = REWARDS[name]
    samples = roll_out(make_reward(name, scripted(script)[1], PolicyRewardConfig()), [[text] for text in texts], label)
    assert [sample["reward"] for sample in samples] == [0, 0]
    assert fmean(sample["scores"] for sample in samples) in (0, 1)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_lost_comparison_does_not_let_the_judges_liking_for_a_side_count(scripted, size):
    _, judge = scripted(lambda call: error(500) if call.responses == ("0", "1") else judgment("A"))
    result = CohortJudge(judge, PolicyRewardConfig(**NO_WAIT)).score("Q", list(map(str, range(size))))
    assert (result.rewards, result.failures) == ([3] * size, {"unreachable": 1})


def test_one_response_whose_calls_are_all_lost_is_no_outage_but_a_sample_that_needs_no_call_hides_none(scripted):
    server, judge = scripted(losing(has_the_word))
    reward, rubric = CriteriaReward(judge, PolicyRewardConfig(**NO_WAIT)), [f"word {n}" for n in range(12)]
    assert len({sample["reward"] for sample in roll_out(reward, [["word 3"], ["lost"]], rubric)}) == 1
    server.script = lambda call: error(500)
    with pytest.raises(RubricRMError, match="nothing usable"):
        roll_out(reward, [["word 3"], [""]], rubric)


@pytest.mark.parametrize("name", FILES)
def test_a_reward_file_sees_one_sample_and_so_stops(scripted, name, caplog):
    script, label, wrapping = REWARDS[name]
    reward_func = FILES[name](PolicyRewardConfig(judge=scripted(losing(script))[0].url, **NO_WAIT))
    assert reward_func(["Q " + wrapping.format(TEXTS[0])], ["Q "], [label])["rewards"] == 1
    with pytest.raises(RubricRMError, match=r"left a sample unscored \(unreachable.*resume"):
        reward_func(["Q " + wrapping.format(TEXTS[2])], ["Q "], [label])
    assert "left a sample unscored" in caplog.text, "OpenRLHF hides the error itself"


@pytest.mark.parametrize("name", ["verifier", "criteria"])
def test_verl_stops_and_trl_gives_no_advantage_alone_or_beside_other_rewards(scripted, name, tmp_path):
    script, label, _ = REWARDS[name]
    server, judge = scripted(losing(script))
    (tmp_path / "c.yaml").write_text(json.dumps(NO_WAIT))
    with pytest.raises(RubricRMError, match="unscored"):
        score = getattr(verl, f"{name}_score")
        asyncio.run(score(TEXTS[2], label, {"prompt": "Q"}, judge=server.url, config=str(tmp_path / "c.yaml")))

    reward = {"verifier": Verifier, "criteria": CriteriaReward}[name](judge, PolicyRewardConfig(**NO_WAIT))
    reward_func = getattr(trl, f"{name}_reward")(reward, column="label")
    for rewards, neutral in (([reward_func], None), ([reward_func, len], 1 / 3)):
        log_metric = MethodType(lambda *_: None, SimpleNamespace(reward_funcs=rewards))
        assert reward_func(["Q"] * 4, TEXTS, label=[label] * 4, log_metric=log_metric) == [1, 0, neutral, 0]


@pytest.mark.parametrize("name", ["verifier", "criteria", "baseline"])
def test_the_server_pays_the_mean_within_a_request_and_refuses_a_lone_lost_sample(scripted, name, tmp_path):
    script, label, _ = REWARDS[name]
    server, _ = scripted(losing(script, lambda: error(503, Retry_After=1000)))

    def body(texts):
        return {
            "query": [f"Q {text}" for text in texts],
            "prompts": ["Q "] * len(texts),
            "labels": [label] * len(texts),
        }

    with Served(server.url, tmp_path, "--reward", name, format="rubric", **NO_WAIT) as served:
        rewards = served.call("/get_reward", body(TEXTS))[1]["rewards"]
        assert rewards[0] == 1 and rewards[2] == pytest.approx(fmean(rewards)) and rewards[2] > rewards[1]
        status, reply = served.call("/get_reward", body(TEXTS[2:3]))
        assert status == 503 and "unscored" in reply["error"]
