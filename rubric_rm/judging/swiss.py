"""An adaptive tournament: each round pairs the responses whose order is least certain.

Strengths come from a Bradley-Terry model with a term for being shown first, fitted under normal priors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rubric_rm.judging.schedules import Graded, Match, broken_tie

_Array = NDArray[np.floating[Any]]
# In log-odds. Without a prior, a response that never loses would have no finite strength.
_STRENGTH_SPREAD, _POSITION_SPREAD = 2.0, 1.0
_MIDDLE_SCORE, _WIDEST_GAP = 3.0, 4.0
# A greedy judge has nothing to add on a pair that it has seen, so others go first.
_REPEAT_DISCOUNT = 0.1
_MOST_STEPS = 50
_SAME_SHARE = 0.02


def next_round(size: int, played: Sequence[Match], comparisons: Sequence[Graded], budget: int) -> list[Match]:
    """Up to size / 2 matches in which nobody plays twice, and none once `played` has used up `budget`."""
    wanted = min(size // 2, budget - len(played))
    if wanted < 1:
        return []
    strengths, covariance = _fit(size, comparisons)
    meetings = np.zeros((size, size), dtype=int)
    for first, second, _ in played:
        meetings[first, second] += 1
    probabilities = _sigmoid(strengths[:, None] - strengths)
    variances = np.diag(covariance)
    doubt = probabilities * (1 - probabilities) * (variances[:, None] + variances - 2 * covariance)
    worth = doubt * _REPEAT_DISCOUNT ** (meetings + meetings.T)
    np.fill_diagonal(worth, -1)
    leads = meetings.sum(1) - meetings.sum(0)
    matches = []
    for _ in range(wanted):
        i, j = map(int, np.unravel_index(worth.argmax(), worth.shape))
        worth[[i, j], :] = worth[:, [i, j]] = -1
        if (meetings[i, j], leads[i]) > (meetings[j, i], leads[j]):
            i, j = j, i
        matches.append(Match(i, j, int(meetings[i, j])))
    return matches


def fitted_scores(size: int, comparisons: Sequence[Graded]) -> list[float | None]:
    """3 plus each response's strength in log-odds. None for one that was never compared."""
    seen = {place for graded in comparisons for place in graded[:2]}
    # A judge that says the same of every pair has told them apart by side alone. Equal texts are even unasked.
    shares = [share for share in map(_first_share, comparisons) if share != 0.5]
    says_nothing = len(shares) > 1 and max(shares) - min(shares) < _SAME_SHARE
    strengths = np.zeros(size) if says_nothing else _fit(size, comparisons)[0]
    return [_MIDDLE_SCORE + float(strengths[place]) if place in seen else None for place in range(size)]


def _fit(size: int, comparisons: Sequence[Graded]) -> tuple[_Array, _Array]:
    """The likeliest strengths and their covariance, by Newton's method. The last coefficient is the position's."""
    design = np.zeros((len(comparisons), size + 1))
    for row, graded in zip(design, comparisons, strict=True):
        row[[graded.response_i, graded.response_j, size]] = 1, -1, 1
    shares = np.array([_first_share(graded) for graded in comparisons])
    precision = np.append(np.full(size, _STRENGTH_SPREAD**-2), _POSITION_SPREAD**-2)
    coefficients = np.zeros(size + 1)
    for _ in range(_MOST_STEPS):
        probabilities = _sigmoid(design @ coefficients)
        curvature = design.T * (probabilities * (1 - probabilities)) @ design + np.diag(precision)
        step = np.linalg.solve(curvature, design.T @ (shares - probabilities) - precision * coefficients)
        coefficients += step
        if np.abs(step).max() < 1e-6:
            break
    return coefficients[:size], np.linalg.inv(curvature)[:size, :size]


def _first_share(graded: Graded) -> float:
    """How much of the win goes to the first response: all for 5 against 1, and part for a narrower gap."""
    first, second = broken_tie(graded)
    return min(max(0.5 + (first - second) / (2 * _WIDEST_GAP), 0.0), 1.0)


def _sigmoid(values: _Array) -> _Array:
    return 0.5 + 0.5 * np.tanh(values / 2)
