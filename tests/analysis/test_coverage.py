"""The 95% intervals against a known truth, in seeded simulations."""

import math
from itertools import product
from statistics import fmean

import numpy as np
import pytest

from rubric_rm.analysis.estimates import Point, difference, mean, weighted_mean

SIZES = {
    "one pair each": lambda draw, prompts: np.ones(prompts, int),
    "four pairs each": lambda draw, prompts: np.full(prompts, 4),
    "uneven": lambda draw, prompts: draw.choice([1, 1, 1, 2, 3, 6, 21], prompts),
    "one large": lambda draw, prompts: np.array([30] + [1] * (prompts - 1)),
}


def judged(draw, sizes, score, alike):
    """Whether each pair is judged rightly. `alike` is the correlation between two pairs of one prompt."""
    if alike == 1:
        return np.repeat(draw.random(len(sizes)) < score, sizes).astype(int)
    spread = 1 / alike - 1
    chances = draw.beta(score * spread, (1 - score) * spread, len(sizes))
    return (draw.random(sizes.sum()) < np.repeat(chances, sizes)).astype(int)


def simulate(kind, prompts, score, alike, trials):
    """Each trial's interval for a score and for a change, and their truths.

    Half of the second judges are unrelated to the first, and half only lose what the first had right.
    """
    draw, scores, changes = np.random.default_rng([0, prompts, round(100 * score)]), [], []
    for trial in range(trials):
        sizes = SIZES[kind](draw, prompts)
        names = np.repeat(np.arange(prompts), sizes).tolist()
        first = judged(draw, sizes, score, alike)
        second = judged(draw, sizes, 0.9 * score, alike) if trial % 2 else first * judged(draw, sizes, 0.9, alike)
        found = mean(first, names).percent, difference(second, first, names).percent
        scores.append(found[0][:3])
        changes.append(found[1][:3])
    return (np.array(scores), 100 * score), (np.array(changes), -10 * score)


def coverage(intervals, truth):
    return np.mean((intervals[:, 1] <= truth) & (truth <= intervals[:, 2]))


@pytest.mark.parametrize("prompts", [10, 15, 24])
@pytest.mark.parametrize("kind", SIZES)
def test_few_prompts_are_covered(kind, prompts):
    for score, alike in product((0.5, 0.7, 0.85, 0.95), (1,) if kind == "one pair each" else (0.3, 1)):
        covered = [coverage(*result) for result in simulate(kind, prompts, score, alike, 800)]
        assert min(covered) >= 0.93, (score, alike, covered)


@pytest.mark.parametrize("kind", ["one pair each", "uneven"])
@pytest.mark.parametrize("score", [0.5, 0.9])
def test_many_prompts_get_no_needless_width(kind, score):
    """The yardstick is the normal interval, from the variance that the estimate is known to have."""
    sizes = SIZES[kind](draw := np.random.default_rng(0), 1000)
    names, alike = np.repeat(np.arange(len(sizes)), sizes).tolist(), 0.3
    variance = score * (1 - score) * np.sum(sizes * (1 + alike * (sizes - 1))) / sizes.sum() ** 2
    widths = []
    for _ in range(20):
        first, second = (judged(draw, sizes, score, alike) for _ in range(2))
        found = mean(first, names).percent, difference(second, first, names).percent
        widths.append([np.ptp(found[0].interval), np.ptp(found[1].interval) / math.sqrt(2)])
    assert np.mean(widths, axis=0) / (2 * 196 * math.sqrt(variance)) == pytest.approx([1.04, 1.04], abs=0.06)


@pytest.mark.parametrize("weights", ["by size", "equal"])
def test_sections_of_one_prompt_do_not_hide_the_spread(weights):
    draw, covered = np.random.default_rng(0), []
    for _ in range(800):
        sizes = SIZES["uneven"](draw, 12)
        names = [str(name) for name in np.repeat(np.arange(12), sizes)]
        shares = sizes / sizes.sum() if weights == "by size" else [1 / 12] * 12
        points = map(Point, names, names, judged(draw, sizes, 0.7, 1).tolist())
        low, high = weighted_mean(points, {str(name): share for name, share in enumerate(shares)}).percent.interval
        covered.append(low <= 70 <= high)
    assert fmean(covered) >= 0.93
