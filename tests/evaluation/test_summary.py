import random

import pytest
from pytest import approx

from rubric_rm import Failure
from rubric_rm.analysis.estimates import Point, weighted_mean
from rubric_rm.clients import Completion, Sampling
from rubric_rm.evaluation import evaluate
from tests.evaluation.conftest import pairs, read_lines, scripted, write_lines
from tests.scripted_server import judgment, prefers_good, prefers_longer


def test_biased_judges_are_exposed(score):
    first = score(pairs(8), lambda call: judgment("A"))
    assert first.accuracy == {"all": 50, "original_order": 100, "swapped_order": 0, "both_orders": 0}
    assert first.bias == {"picks_first": 100, "order_flips": 100, "picks_longer": 50, "longer_is_right": 25}
    longer = score(pairs(8), prefers_longer)
    assert (longer.score, longer.longer_answer_baseline, longer.bias["picks_longer"]) == (25, 25, 100)
    assert longer.tokens == {"prompt": 160, "completion": 80}


def test_failures_are_wrong_and_flaws_only_cost_format(score):
    def script(call):
        answers = {
            "question 0": Completion(failure=Failure.CONTEXT_OVERFLOW),
            "question 1": "Hm.",
            "question 2": prefers_good(call).partition("</eval>")[2],
        }
        return answers.get(call.shown.split("\n")[1], prefers_good(call))

    summary = score(pairs(4), script).to_json()
    assert (summary["score"], summary["format_rate"], summary["flaws"]["missing_rubric"]) == (50, 25, 4)
    assert summary["failures"] == {"context_overflow": 2, "unparsable": 2}


def test_the_score_is_over_pairs_and_the_sections_are_sources(score):
    rows = [row | {"source": "long" if n % 4 == 0 else "short"} for n, row in enumerate(pairs(8))]
    summary = score([*rows, {"prompt": "q", "chosen": "same", "rejected": "same"}], prefers_longer)
    assert (summary.score, summary.sections) == (25, {"long": 100, "short": 0})
    assert "Rows left out: 1" in summary.notes[0]


def test_the_held_out_split_is_the_default(score, tmp_path):
    write_lines(tmp_path / "set" / "train.jsonl", pairs(5))
    write_lines(tmp_path / "set" / "validation.jsonl", pairs(2))
    summary = score(tmp_path / "set", prefers_good)
    assert (summary.items, summary.split) == (2, "validation") and "held-out split 'validation'" in summary.notes[0]
    assert score(tmp_path / "set", prefers_good, split="train").items == 5
    written = score(f"{tmp_path / 'set'}::split=train", prefers_good)
    assert (written.items, written.split, written.notes) == (5, "train", [])


def test_columns_and_labels_describe_an_unknown_layout(score):
    rows = [{"ask": f"q{n}", "response_a": "bad", "response_b": "good", "label": "r"} for n in range(2)]
    assert score(rows, prefers_good, columns={"prompt": "ask"}, labels="l/r").score == 100
    assert score(rows, prefers_good, columns={"prompt": "ask"}, labels="r/l").score == 0


def test_a_limit_is_a_seeded_sample(score, tmp_path):
    def sample(limit, seed):
        out = tmp_path / f"sample-{limit}-{seed}"
        assert score(pairs(60), prefers_good, limit=limit, seed=seed, out=out).partial
        return {item["id"] for item in read_lines(out / "items.jsonl")}

    five = sample(5, 0)
    assert len(five) == 5 and five < sample(10, 0) and five != sample(5, 1) and five != {f"p{n}" for n in range(5)}


@pytest.mark.parametrize(("votes", "wanted"), [(2, 50), (3, 100)])
def test_a_majority_decides_and_a_split_is_a_tie(votes, wanted, tmp_path):
    def script(call):
        return judgment("BA"[call.responses[0] == "bad answer"]) if call.body["vote"] == 0 else prefers_good(call)

    judge = scripted(script, "rubric", Sampling(temperature=1))
    summary = evaluate(write_lines(tmp_path / "pairs.jsonl", pairs(3)), judge, tmp_path / "out", votes=votes)
    assert (summary.score, summary.judgments, summary.failures) == (wanted, 6 * votes, {})


def test_more_pairs_on_the_same_prompts_do_not_narrow_the_interval(score):
    rows = pairs(40)
    repeated = [row | {"rejected": f"bad answe{n}"} for row in rows for n in range(5)]
    assert score(repeated, prefers_longer).interval == approx(score(rows, prefers_longer).interval)


def test_intervals_cover_the_truth_95_times_in_100():
    generator, trials, covered, covered_difference = random.Random(0), 1000, 0, 0
    for _ in range(trials):
        points, changes = [], []
        for cluster in range(40):
            group, skill = ("small", 0.6) if cluster < 10 else ("large", 0.8)
            chance = generator.betavariate(skill, 1 - skill)  # rows of one prompt are strongly alike
            for _ in range(generator.randint(1, 5)):
                points.append(Point(str(cluster), group, generator.random() < chance))
                changes.append(Point(str(cluster), group, (generator.random() < chance) - points[-1].value))
        weights = {"small": 0.5, "large": 0.5}
        low, high = weighted_mean(points, weights).percent.interval
        covered += low <= 70 <= high
        low, high = weighted_mean(changes, weights, span=(-1, 1)).interval
        covered_difference += low <= 0 <= high
    # Forty prompts cannot rule out one that flips whole, so the paired interval is cautious. test_coverage.py bounds
    # its width on large sets.
    assert 0.93 <= covered / trials <= 0.975 and covered_difference / trials >= 0.93


def test_a_perfect_score_on_few_prompts_is_not_certain(score):
    assert score(pairs(10), prefers_good).interval == approx((100 * 0.025**0.1, 100))  # Clopper and Pearson's


def test_a_vote_in_the_other_order_counts_unless_every_row_stands_in_both(score):
    def votes(*given):
        return [{"prompt": "Q", "response_a": a, "response_b": b, "winner": winner} for a, b, winner in given]

    good_first, good_second, dissent = ("good", "bad", "A"), ("bad", "good", "B"), ("good", "bad", "B")
    mixed = score(votes(good_first, good_second, good_second, dissent), prefers_good)
    assert (mixed.items, mixed.score) == (4, 75) and score(votes(good_first, good_second), prefers_good).items == 1
