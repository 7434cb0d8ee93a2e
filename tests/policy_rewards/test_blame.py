"""A response that makes the judge fail is ranked last, and a judge's own failure costs nobody."""

import zlib

import pytest

from rubric_rm import RubricRMError
from rubric_rm.adapters import trl
from rubric_rm.policy_rewards import CohortJudge, CriteriaReward, PolicyRewardConfig, Verifier, make_baseline_reward
from tests.policy_rewards.test_verifier import contains_reference
from tests.scripted_server import completion, error, grades_by_digit, judgment, quality
from tests.test_grader import has_the_word

QUICK = {"genrm_parse_retry_sleep_s": 0, "genrm_parse_retries": 1, "outage_timeout_s": 0}
FAULTS = {
    "context_overflow": lambda: error(400, "This model's maximum context length is 512 tokens."),
    "refused": lambda: error(400, "content filter"),
    "unparsable": lambda: "No idea.",
    "truncated": lambda: completion("Round and round", "length"),
}
every_fault = pytest.mark.parametrize("fault", FAULTS)


def by_digit(call):
    a, b = map(quality, call.responses)
    return judgment("A" if a >= b else "B")


def breaking(fault, script=by_digit):
    return lambda call: FAULTS[fault]() if "bad!" in str(call.body["messages"]) else script(call)


@every_fault
@pytest.mark.parametrize("strategy", ["circular", "all_pairs", "swiss"])
@pytest.mark.parametrize(
    "responses",
    [
        ["5", "4 bad!", "2", "3"],
        ["5", "4 bad!", "2", "3 bad!"],
        ["4 bad!", "4 bad!", "4 bad!", "2", "2", "1"],
        ["4 bad!", "1", "3 bad!"],
        ["1", "4 bad!"],
    ],
)
def test_a_response_that_breaks_the_judge_is_last_and_counted(scripted, fault, strategy, responses):
    server, judge = scripted(breaking(fault))
    result = CohortJudge(judge, PolicyRewardConfig(comparison_strategy=strategy, **QUICK)).score("Hi", responses)
    guilty = [place for place, text in enumerate(responses) if "bad" in text]
    assert result.at_fault == dict.fromkeys(guilty, fault) and set(result.failures) == {fault}
    assert max(result.rewards[p] for p in guilty) < min(
        1, *(r for p, r in enumerate(result.rewards) if p not in guilty)
    )
    samples = result.per_sample()
    assert [place for place, sample in enumerate(samples) if sample.logs["broke_judge"]] == guilty
    assert {sample.score for sample in samples} == {0, 1} and not any(samples[place].score for place in guilty)
    assert result.calls == len(server.calls)


@every_fault
def test_a_response_between_two_that_break_the_judge_is_still_scored(scripted, fault):
    _, judge = scripted(breaking(fault, grades_by_digit), "genrm")
    result = CohortJudge(judge, PolicyRewardConfig(**QUICK)).score("Hi", ["3 bad!", "5", "4 bad!", "2", "1"])
    assert result.rewards == [0, 5, 0, 2, 1]


def test_length_is_counted_in_the_judges_tokens_and_not_in_characters(scripted):
    def by_bytes(call):
        return FAULTS["context_overflow"]() if len("".join(call.responses).encode()) > 100 else by_digit(call)

    result = CohortJudge(scripted(by_bytes)[1]).score("Hi", ["2" + "x" * 40, "5" + "🎉" * 20, "1"])
    assert result.at_fault == {1: "context_overflow"} and result.rewards == [5, 0, 1]


@every_fault
def test_a_prompt_that_breaks_the_judge_is_nobodys_fault(scripted, fault):
    result = CohortJudge(scripted(breaking(fault))[1], PolicyRewardConfig(**QUICK)).score("bad!", list("1234"))
    assert (result.rewards, result.at_fault, result.failures) == ([3] * 4, {}, {fault: 4})


def test_a_judge_that_breaks_down_in_mid_group_blames_nobody(scripted):
    server, judge = scripted(lambda call: by_digit(call) if len(server.calls) < 2 else "No idea.")
    result = CohortJudge(judge, PolicyRewardConfig(**QUICK)).score("Hi", list("12345"))
    assert (result.at_fault, result.failures) == ({}, {"unparsable": 4})


def test_a_judge_that_fails_at_random_seldom_blames(scripted):
    _, judge = scripted(lambda call: "Hm" if zlib.crc32(call.shown.encode()) % 10 < 3 else by_digit(call))
    cohorts = CohortJudge(judge, PolicyRewardConfig(genrm_parse_retries=0))
    results = [cohorts.score(f"Prompt {number}", list("12345678")) for number in range(40)]
    assert sum(len(result.at_fault) for result in results) <= 3 < sum(bool(result.failures) for result in results)


def against_a_baseline(server, own, other, prompt="Hi"):
    paid = make_baseline_reward(PolicyRewardConfig(judge=server.url, **QUICK))([prompt + own], [prompt], [other])
    return paid["rewards"], paid["extra_logs"]["broke_judge"]


@every_fault
def test_against_a_baseline_it_loses_and_a_baseline_that_breaks_the_judge_gives_no_reward(scripted, fault):
    server, _ = scripted(breaking(fault))
    assert against_a_baseline(server, "5 bad!", "1") == (-1, 1)
    for case in (("1", "5 bad!"), ("1", "5", "bad!")):
        with pytest.raises(RubricRMError, match=rf"left a sample unscored \({fault}"):
            against_a_baseline(server, *case)


@pytest.mark.parametrize("failing_first", ["own", "other"])
def test_one_order_is_no_win_or_loss_against_a_baseline(scripted, failing_first):
    server, _ = scripted(lambda call: error(500, "Down") if call.responses[0] == failing_first else judgment("A"))
    with pytest.raises(RubricRMError, match="unscored"):
        against_a_baseline(server, "own", "other")


@pytest.mark.parametrize("length", [50, 1000])
def test_filling_the_room_that_a_long_baseline_leaves_is_a_loss(scripted, length):
    def script(call):
        return FAULTS["context_overflow"]() if sum(map(len, call.responses)) > 100 else judgment("A")

    assert against_a_baseline(scripted(script)[0], "x" * length, "y" * 55) == (-1, 1)


@every_fault
def test_for_the_verifier_it_is_wrong_and_not_left_unscored(scripted, fault):
    verifier = Verifier(scripted(breaking(fault, contains_reference))[1], PolicyRewardConfig(**QUICK))
    result = verifier.verify("Q", "7 bad!", "7")
    assert (result.correct, result.decided_by, result.failure) == (False, "broke_judge", fault)
    batch = {"prompts": ["Q", "Q", "bad!"], "completions": ["7", "7 bad!", "7"], "reference": ["7"] * 3}
    assert trl.verifier_reward(verifier)(**batch) == [1, 0, None]


@every_fault
def test_a_criterion_that_the_response_keeps_from_being_graded_counts_against_it(scripted, fault):
    def script(call):
        return breaking(fault, has_the_word)(call) if "[Criterion]\nrude" in call.shown else has_the_word(call)

    criteria = CriteriaReward(scripted(script)[1], PolicyRewardConfig(**QUICK))
    rubric = [{"criterion": "red", "points": 4}, {"criterion": "rude", "points": -2}]
    assert [criteria.reward("Hi", text, rubric).reward for text in ("red", "red bad!")] == [1, 0.5]
    with pytest.raises(RubricRMError, match="unscored"):
        criteria.reward("bad!", "red", rubric)
