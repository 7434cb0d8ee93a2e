import math

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.policy_rewards import CohortJudge, CriteriaReward, PolicyRewardConfig, Verifier, make_baseline_reward
from tests.scripted_server import ScriptedServer, error


def the_number(call):
    said = call.body["messages"][-1]["content"]
    if said in ("long", "lost"):
        return error(400, "maximum context length") if said == "long" else error(500)
    return float(said) if said.lstrip("-").isdigit() else 0.0


@pytest.fixture
def scalar():
    with ScriptedServer(the_number, scalar=True) as server, Judge.load(server.url, retries=0) as judge:
        server.calls.clear()
        yield server, judge


def test_a_cohort_takes_one_call_a_response_and_is_paid_the_models_rewards(scalar):
    server, judge = scalar
    result = CohortJudge(judge, PolicyRewardConfig(comparison_strategy="all_pairs")).score(
        "Hi", ["-7", "<think>secret</think>12", "3", "1"]
    )
    assert result.rewards == [-7, 12, 3, 1] and len(server.calls) == result.calls == 4
    assert [sample.score for sample in result.per_sample()] == [0, 1, 1, 0] and "secret" not in str(server.calls)


def test_a_response_that_does_not_fit_is_last_even_alone_and_a_lost_call_is_neutral(scalar):
    cohorts = CohortJudge(scalar[1], PolicyRewardConfig(outage_timeout_s=0))
    result = cohorts.score("Hi", ["-9", "-4", "long", "lost"])
    assert result.rewards == pytest.approx([-9, -4, -10, -23 / 3]) and result.at_fault == {2: "context_overflow"}
    assert [cohorts.score("Hi", [text]).rewards for text in ("long", "lost")] == [[-10], [-6.5]]


def test_silence_is_last_even_alone(scalar):
    cohorts = CohortJudge(scalar[1])
    assert [cohorts.score("Hi", group).rewards for group in (["-9", "", "-4"], [""], [""])] == [
        [-9, -10, -4],
        [-10],
        [-10],
    ]


def test_against_a_baseline_it_pays_by_the_probability_of_a_win(scalar):
    paid = make_baseline_reward(PolicyRewardConfig(judge=scalar[0].url))(["Hi 3"], ["Hi "], ["2"])
    assert paid["rewards"] == pytest.approx(2 / (1 + math.exp(-1)) - 1)


@pytest.mark.parametrize("reward", [Verifier, CriteriaReward])
def test_it_cannot_answer_a_question(scalar, reward):
    with pytest.raises(RubricRMError, match="language model"):
        reward(scalar[1])
