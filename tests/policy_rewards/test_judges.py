"""Every kind of judge and every mode of grading, in each reward and route."""

import json
import re

import pytest

from rubric_rm import Judge
from rubric_rm.judging.tuned import Calibration, TunedJudge, save_tuned
from rubric_rm.policy_rewards import CriteriaReward, PolicyRewardConfig, load_judge
from rubric_rm.policy_rewards.base import split_judged, with_rubric
from rubric_rm.policy_rewards.loading import make_reward
from tests.policy_rewards.rollouts import roll_out
from tests.policy_rewards.test_verifier import contains_reference
from tests.scripted_server import ScriptedServer, one_token, with_logprobs
from tests.serving.running import Served
from tests.serving.test_routes import cohort

LEVELS = "Score 1: No figure.\nScore 2: A wrong one.\nScore 3: A near one.\nScore 4: Nearly right.\nScore 5: It is 56."


def knows_56(call):
    """Compares, verifies and grades in any mode, and likes a 56."""
    if "[Reference]" in call.shown:
        return contains_reference(call)
    if "[Response A]" in call.shown:
        a, b = ("56" in text for text in call.responses)
        return with_logprobs(0.5 + 0.3 * (a - b))
    is_right = "56" in re.search(r"\[Response\]\n(.*)", call.shown)[1]
    if "A near one" in call.shown:
        return f"So. <answer>[[{4 if is_right else 2}]]</answer>"
    if call.body["max_tokens"] == 1:
        return one_token("Yes", Yes=0.8, No=0.2) if is_right else one_token("No", Yes=0.3, No=0.7)
    return f"So. <answer>[[{'YES' if is_right else 'NO'}]]</answer>"


@pytest.fixture(scope="module", params=["criteria", "criteria:token", "tuned", "cascade"])
def settings(request, tmp_path_factory):
    with ScriptedServer(knows_56) as server, ScriptedServer(knows_56) as cheap:
        if request.param.startswith("criteria"):
            yield {"judge": server.url, "format": request.param}
            return
        folder, has_cheap = tmp_path_factory.mktemp("tuned"), request.param == "cascade"
        with Judge.load(server.url) as dear, Judge.load(cheap.url) as first:
            tuned = TunedJudge(dear, [Calibration(2.0, 0.0)] * (1 + has_cheap), first if has_cheap else None, 0.6)
            save_tuned(tuned, folder, has_rulebook=False)
        yield {"judge": str(folder), "format": None}


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("cohort", with_rubric("", ["Is right"])),
        ("baseline", with_rubric("It is 55.", ["Is right"])),
        ("criteria", ["Is right"]),
        ("verifier", "56"),
        ("writer", {"prompt": "Q", "chosen": "56", "rejected": "54"}),
    ],
)
def test_each_reward_takes_any_judge(settings, name, label):
    config = PolicyRewardConfig(**settings)
    texts = ["<rubric>Gives the right product.</rubric>", "No rubric."] if name == "writer" else ["It is 56.", "54"]
    with load_judge(config) as judge:
        reward = make_reward(name, judge, config)
        good, bad = roll_out(reward, [[text] for text in texts], label)
        assert good["reward"] > bad["reward"] and good["extra_logs"]["failure_rate"] == 0
        assert reward.trial() is None and reward.calls(label, 2) >= 2


def test_each_route_takes_any_judge(settings, tmp_path):
    asked = {"prompt": "What is 7 x 8?", "rubric": ["Is right"]}
    with Served(settings["judge"], tmp_path, format=settings["format"]) as served:
        assert served.call("/judge", asked | {"a": "54", "b": "56"})[1]["verdict"] == "B"
        low, high = served.call("/compare", cohort(["54", "56"]) | {"rubric": ["Is right"]})[1]["rewards"]
        assert low < high
        graded = served.call("/grade", asked | {"response": "56", "mode": "token"})[1]
        assert graded["score"] == graded["criteria"][0]["probability"] == pytest.approx(0.8)
        graded = served.call("/grade", asked | {"response": "56", "mode": "levels", "rubric": LEVELS})[1]
        assert (graded["score"], graded["criteria"][0]["level"]) == (0.75, 4)
        assert served.call("/grade", asked | {"response": "56", "mode": "token", "rubric": LEVELS})[0] == 422


@pytest.mark.parametrize(
    ("mode", "rubric", "rewards", "key"),
    [
        (
            "token",
            [{"criterion": "Right", "points": 4}, {"criterion": "Rude", "points": -2}],
            [0.4, 0.15],
            "probability",
        ),
        ("levels", LEVELS, [0.75, 0.25], "level"),
    ],
)
def test_the_criteria_reward_pays_the_expected_score_or_the_level(scripted, mode, rubric, rewards, key):
    reward = CriteriaReward(scripted(knows_56)[1], PolicyRewardConfig(grading_mode=mode))
    samples = roll_out(reward, [["56"], ["54"]], rubric)
    assert [sample["reward"] for sample in samples] == pytest.approx(rewards)
    assert key in json.dumps(split_judged(samples[0]["label"])[1]["criteria"])
