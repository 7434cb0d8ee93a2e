import copy
import json
import math

import numpy as np
import pytest
from pytest import approx

from rubric_rm.analysis.estimates import Means, balanced_f1, headline_text, mean, unpaired_difference
from rubric_rm.analysis.findings import Finding, apply_rules
from rubric_rm.analysis.win_rates import Wins


def test_a_missing_value_is_left_out_and_counted():
    found = mean([1, 0, None, math.nan])
    assert (found.mean, found.rows, found.missing, found.bounds) == (0.5, 2, 2, (0.25, 0.75))
    assert mean([None]) is None and mean([]) is None and mean([1, 0]).bounds is None


def test_bounds_replace_a_headline_that_failed_rows_could_move():
    """The judge fails on every bad response, so the rest are perfect and the truth is 50."""
    for rows in (5, 20, 500):
        found = mean([1] * rows + [None] * rows).percent
        assert found.headline is None and found.headline_interval is None
        assert headline_text(found.headline, found.headline_interval, found.bounds).startswith("between 50.0 and 100.0")
    assert mean([1, 0] * 100 + [None]).headline == 0.5


def test_means_by_name_use_each_rows_limits_and_may_be_negative():
    means = Means()
    for number in range(10):
        means.add(number, {"all": -0.5, "never": None})
    means.add(10, {"all": None}, (-2, 0.6))
    ((name, found),) = means.result().items()
    assert name == "all" and found.low <= found.mean == -0.5 < found.high
    assert found.bounds == approx((-7 / 11, -4.4 / 11)) and found.clipped().mean == 0


def test_unbounded_values_get_students_interval():
    from scipy import stats

    values = np.random.default_rng(0).normal(5, 3, 12)
    assert mean(values, span=None).interval == approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert mean([3.0], span=None) is None


@pytest.mark.parametrize("span", [(0, 1), None])
def test_a_difference_between_other_prompts_is_covered(span):
    draw = np.random.default_rng(0)
    found = [unpaired_difference(*(mean(draw.beta(a, 2, 12), span=span) for a in (6, 2))) for _ in range(400)]
    assert np.mean([each.low <= 0.25 <= each.high for each in found]) >= 0.93
    assert np.mean([each.excludes_zero for each in found]) >= 0.2


def test_ppi_corrects_a_biased_judge_and_beats_the_labels_alone():
    draw, covered, narrower = np.random.default_rng(0), [], []
    for _ in range(300):
        truth = (draw.random(600) < 0.4).astype(float)
        judged = np.clip(0.3 + 0.6 * truth + draw.normal(0, 0.1, 600), 0, 1)
        wins = Wins()
        for row in range(600):
            wins.add(row, ["new", "old"], judged[row], truth[row] if row < 100 else None)
        found = wins.result()
        covered.append(found.interval[0] <= 40 <= found.interval[1])
        narrower.append(found.standard_error < 70 * mean(truth[:100]).error)
    assert found.method == "ppi++" and found.judge_alone > 48
    assert np.mean(covered) >= 0.92 and np.mean(narrower) > 0.95


def test_a_perfect_f1_on_few_prompts_is_not_certain():
    found = balanced_f1([[1, 0, 0, 1]] * 10)
    assert found.mean == 1 and found.low == approx(0.025**0.1)


def test_a_finding_is_stored_as_its_sentence_and_errors_come_first():
    note, error = Finding("a", "note", "Seen."), Finding("b", "error", "Broken.", "Mend it.")
    found = apply_rules([lambda _: note, lambda _: None, lambda _: [error, Finding("a", "error", "Again.")]], None)
    assert json.dumps(found) == '["Broken. Mend it.", "Seen."]' and copy.deepcopy(found)[0].remedy == "Mend it."
