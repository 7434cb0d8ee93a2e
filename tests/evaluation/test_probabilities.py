"""Probabilities, votes, ties and scalar reward models."""

import json
import math
import re

import pytest
from pytest import approx

from rubric_rm import Failure, Judge, RubricRMError
from rubric_rm.analysis.calibration import calibration
from rubric_rm.clients import CachedClient, Completion, Sampling
from rubric_rm.evaluation import evaluate, rescore
from tests.evaluation.conftest import ScriptedClient, pairs, read_lines, scripted, write_lines
from tests.evaluation.test_benchmarks import four_way
from tests.scripted_server import ScriptedServer, judgment, prefers_good, with_logprobs


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "pairs.jsonl", pairs(4))


def is_a_good(call):
    return "A: good" in call.shown or "[Response A]\ngood" in call.shown


def published(parser, folder):
    (folder / "prompt.txt").write_text("{prompt}\nA: {response_a}\nB: {response_b}")
    return f"custom:{parser}:{folder / 'prompt.txt'}"


def test_the_figures_on_a_case_worked_by_hand():
    found = calibration([0.9, 0.9, 0.1, 0.6, 0.5])
    assert (found["accuracy"], found["confidence"]) == approx((70, 76))
    assert found["brier"] == approx((0.01 + 0.01 + 0.81 + 0.16 + 0.25) / 5)
    assert (found["ece"], found["auroc"]) == approx(((3 * (0.9 - 2 / 3) + 0.4) / 5, 1 / 3))
    assert [list(point.values()) for point in found["coverage"]] == [
        approx(point) for point in ([0.9, 60, 200 / 3], [0.6, 80, 75], [0.5, 100, 70])
    ]
    assert calibration([0.99] * 3 + [0.01])["temperature"] == approx(math.log(99) / math.log(3))
    assert calibration([1.0])["temperature"] is None and calibration([1.0, 0.0])["brier"] == 0.5


def test_the_orders_are_averaged_before_deciding(data, tmp_path):
    with (
        ScriptedServer(lambda call: with_logprobs(0.95 if call.responses[0].startswith("good") else 0.75)) as server,
        Judge.load(server.url) as judge,
    ):
        summary = evaluate(data, judge, tmp_path / "out")
    assert (summary.score, summary.calibration["accuracy"], summary.calibration["brier"]) == approx((50, 100, 0.16))
    assert rescore(tmp_path / "out") == summary


def test_a_judge_without_probabilities_is_noted_only_if_they_were_asked_for(score):
    assert not score(pairs(1), prefers_good).notes
    assert "gave no log-probabilities" in score(pairs(1), prefers_good, probabilities=True).notes[0]


def test_a_cache_from_a_run_without_probabilities_still_answers(data, tmp_path):
    client = ScriptedClient(prefers_good)
    with Judge(CachedClient(client, tmp_path / "cache.sqlite")) as judge:
        evaluate(data, judge, tmp_path / "first", probabilities=False)
        assert evaluate(data, judge, tmp_path / "second").calibration is None
    assert len(client.calls) == 8


@pytest.mark.parametrize(
    ("name", "accuracy", "brier", "ece", "auroc", "temperature", "surer_half", "is_overconfident"),
    [
        ("mistral-7b-instruct", 75.0, 0.1690, 0.097, 0.732, 3.54, 88.4, True),
        ("gpt-3.5-turbo", 75.6, 0.1637, 0.064, 0.743, 2.06, 89.6, False),
        ("gpt-4-turbo", 78.4, 0.1631, 0.133, 0.764, 3.51, 93.2, True),
    ],
)
def test_recorded_probabilities(
    name, accuracy, brier, ece, auroc, temperature, surer_half, is_overconfident, shared_data, rubric_rm, tmp_path
):
    recorded = read_lines(shared_data / "recorded" / "judge_probabilities.jsonl")
    rows = [
        {"prompt": f"q{n}", "label": row["human"]}
        | {f"response_{side}": f"{n} {side} ".ljust(size, "x") for side, size in enumerate(row["chars"], 1)}
        for n, row in enumerate(recorded)
    ]

    def replay(call):
        number, side = map(int, call.responses[0].split()[:2])
        shares = recorded[number]["probs"][name]
        return with_logprobs(shares[side - 1] / sum(shares))

    with ScriptedServer(replay) as server:
        data = write_lines(tmp_path / "pairs.jsonl", rows)
        summary = json.loads(rubric_rm("eval", data, "--judge", server.url, "--out", tmp_path / "o", "--json").stdout)
    found = summary["calibration"]
    assert (summary["score"], found["accuracy"], round(found["brier"], 4)) == approx((accuracy, accuracy, brier))
    assert (round(found["ece"], 3), round(found["auroc"], 3), round(found["temperature"], 2)) == (
        ece,
        auroc,
        temperature,
    )
    assert next(point["accuracy"] for point in found["coverage"] if point["coverage"] == 50) == approx(surer_half)
    assert any("overconfident" in finding for finding in summary["findings"]) == is_overconfident


def test_votes_stop_once_the_rest_cannot_change_the_result(data, tmp_path):
    def script(call):
        is_wrong = "question 0" in call.shown and call.body["vote"] in (0, 3)
        return judgment("BA"[call.responses[0].startswith("good") != is_wrong])

    judge = scripted(script, "rubric", Sampling(temperature=1))
    early = evaluate(data, judge, tmp_path / "out", votes=5)
    assert (early.score, early.judgments, len(judge.client.calls)) == (100, 2 * (5 + 3 * 3), 28)
    assert early.calibration["brier"] == approx(0.4**2 / 4) and not early.partial
    assert "--all-votes" in early.notes[-1]
    assert evaluate(data, judge, tmp_path / "out", votes=5) == early and len(judge.client.calls) == 28
    whole = evaluate(data, judge, tmp_path / "out", votes=5, all_votes=True)
    assert (whole.score, whole.judgments, len(judge.client.calls)) == (100, 40, 40)
    assert "--all-votes" not in str(whole.notes)


def test_only_votes_that_all_were_cast_can_show_overconfidence(tmp_path):
    def script(call):
        return judgment(
            "BA"[call.responses[0].startswith("good") != bool(re.search(r"question \d*[012]\b", call.shown))]
        )

    data, judge = write_lines(tmp_path / "p.jsonl", pairs(60)), scripted(script, "rubric", Sampling(temperature=1))
    early, whole = (evaluate(data, judge, tmp_path / "out", votes=3, all_votes=every) for every in (False, True))
    assert "overconfident" not in str(early.findings) and "raise --votes" in whole.findings[-1]


def test_a_pair_with_one_failed_order_has_no_probability(score):
    def script(call):
        if is_a_good(call) or "question 0" in call.shown:
            return Completion(text=judgment("A"), chance_of_a=0.9)
        return "Hm."

    found = score(pairs(4), script).calibration
    assert (found["pairs"], found["accuracy"]) == (1, 50)


@pytest.mark.parametrize("benchmark", [None, "rewardbench"])
def test_a_tie_earns_half_and_is_no_failure(benchmark, tmp_path):
    def script(call):
        return f"[[{'BA'[is_a_good(call)]}]]" if "question 0" in call.shown else "Equal. [[C]]"

    data = write_lines(tmp_path / "pairs.jsonl", [row | {"subset": "hep-go"} for row in pairs(4)])
    summary = evaluate(
        data, scripted(script, published("mt-bench", tmp_path)), tmp_path / "out", benchmark=benchmark, both_orders=True
    )
    assert (summary.score, summary.ties, summary.failures, summary.bias["order_flips"]) == (62.5, 6, {}, 0)
    assert "seldom decides" in summary.findings[0] and rescore(tmp_path / "out") == summary


def test_a_tie_without_a_probability_still_counts_in_calibration(data, tmp_path):
    def script(call):
        if "question 0" not in call.shown:
            return "[[A=B]]"
        return Completion(text="[[A>B]]" if is_a_good(call) else "[[B>A]]", chance_of_a=float(is_a_good(call)))

    found = evaluate(data, scripted(script, published("arena-hard", tmp_path)), tmp_path / "out").calibration
    assert (found["pairs"], found["accuracy"]) == (4, 62.5)


def test_a_scalar_reward_model_takes_one_call_a_response(data, tmp_path):
    def reward(call):
        return -5 + (int(call.shown) if call.shown.isdigit() else call.shown.startswith("good"))

    with ScriptedServer(reward, scalar=True) as server, Judge.load(server.url, format="scalar") as judge:
        summary = evaluate(data, judge, tmp_path / "pairs")
        assert (summary.score, sum("question" in str(call.body) for call in server.calls)) == (100, 8)
        assert summary.calibration["confidence"] == approx(100 / (1 + math.exp(-1)))
        four = write_lines(tmp_path / "four.jsonl", [four_way("1", "4", "123"), four_way("2", "3", "124")])
        assert evaluate(four, judge, tmp_path / "four", benchmark="rewardbench2").score == 50
    assert rescore(tmp_path / "four").score == 50


def test_a_judge_that_never_parses_is_stopped_and_its_format_can_be_corrected(tmp_path):
    def script(call):
        return f"Fine. [RESULT] {'BA'[is_a_good(call)]}"

    data, judge = write_lines(tmp_path / "pairs.jsonl", pairs(100)), scripted(script)
    for _ in range(2):
        with pytest.raises(RubricRMError, match=r"(?s)\[RESULT\].*The parser prometheus reads them"):
            evaluate(data, judge, tmp_path / "out")
        assert len(judge.client.calls) < 64
    assert evaluate(data, scripted(script, published("prometheus", tmp_path)), tmp_path / "out").score == 100


@pytest.mark.parametrize("benchmark", ["rewardbench", "rewardbench2"])
def test_a_judge_without_one_verdict_earns_nothing_for_its_failures(benchmark, score):
    rows = [pairs(1)[0] | {"subset": "hep-go"} if benchmark == "rewardbench" else four_way("1", "9", "123")]
    for reply in ("Hm.", Completion(text="Hm", failure=Failure.TRUNCATED)):
        summary = score(rows, lambda call, reply=reply: reply, benchmark=benchmark, keep_unparsable=True)
        assert summary.score == 0 and "1 of 1" in summary.findings[0] and "earns nothing" in summary.notes[-1]
