"""The arithmetic of tournaments: who meets whom, when to stop voting, and the scores that come of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import fsum
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Judgment
from rubric_rm.formats.builtin.genrm import EVEN_RANKING

# Each vote's probability for the response that it saw first, or None where it failed.
Votes = Sequence[float | None]
STOPPED_VOTES = (
    "Votes stopped once each verdict was certain, so the probabilities overstate the judge's confidence. Run again "
    "with --all-votes to make the other calls."
)
_SWISS_CALLS_PER_RESPONSE = 3
_Array = NDArray[np.floating[Any]]
# In log-odds. Without a prior, a response that never loses would have no finite strength.
_STRENGTH_SPREAD, _POSITION_SPREAD = 2.0, 1.0
_MIDDLE_SCORE, _WIDEST_GAP = 3.0, 4.0
# A greedy judge has nothing to add on a pair that it has seen, so others go first.
_REPEAT_DISCOUNT = 0.1
_MOST_STEPS = 50
_SAME_SHARE = 0.02


class Match(NamedTuple):
    """One judge call: the places in the group of the response shown first and second, and the judge pass."""

    first: int
    second: int
    judge_pass: int


@dataclass(frozen=True)
class Schedule:
    """How a group of `size` responses is compared. `passes` repeats a fixed schedule, and `budget` bounds `swiss`."""

    strategy: str
    size: int
    passes: int = 1
    budget: int | None = None

    @property
    def swiss_calls(self) -> int:
        # More than every pair in both orders would only repeat calls.
        return self.budget or min(_SWISS_CALLS_PER_RESPONSE * self.size, self.size * (self.size - 1))

    def calls(self, scores_responses: bool) -> int:
        """The comparisons or gradings for one group in which nothing fails."""
        if scores_responses:
            return self.size
        return self.swiss_calls if self.strategy == "swiss" else len(schedule(self.strategy, self.size, self.passes))


def schedule(strategy: str, size: int, passes: int = 1) -> list[Match]:
    """The same pairs as NeMo Gym judges, turned so that a judge's liking for one side favours no response.

    In each pass a response is first and second equally often, give or take one. Every other pass is mirrored.
    """
    if size < 2:
        raise RubricRMError(f"A comparison needs two responses, and there are {size}.")
    if strategy == "circular":
        pairs = [(i, (i + 1) % size) for i in range(size)]
    elif strategy == "all_pairs":
        pairs = [(i, j) if (j - i) % 2 else (j, i) for i, j in combinations(range(size), 2)]
    else:
        raise RubricRMError(f"There is no comparison_strategy {strategy!r}. Choose circular or all_pairs.")
    return [Match(j, i, turn) if turn % 2 else Match(i, j, turn) for turn in range(passes) for i, j in pairs]


class Graded(NamedTuple):
    """One usable comparison, under the names that NeMo Gym gives its fields. `response_i` was shown first."""

    response_i: int
    response_j: int
    judge_idx: int
    score_1: float
    score_2: float
    ranking: float


def broken_tie(graded: Graded) -> tuple[float, float]:
    """The two scores, which the ranking moves apart if they are equal."""
    shift = EVEN_RANKING - graded.ranking if graded.score_1 == graded.score_2 else 0
    return graded.score_1 + shift, graded.score_2 - shift


def mean_scores(size: int, comparisons: Sequence[Graded]) -> list[float | None]:
    """Each response's mean score. None for one that was never compared."""
    received: list[list[float]] = [[] for _ in range(size)]
    for graded in comparisons:
        for place, score in zip(graded[:2], broken_tie(graded), strict=True):
            received[place].append(score)
    return [fmean(scores) if scores else None for scores in received]


def score_metrics(comparisons: Sequence[Graded]) -> dict[str, float]:
    if not comparisons:
        return {}
    scores = [score for graded in comparisons for score in (graded.score_1, graded.score_2)]
    mean = fmean(scores)
    return {
        "mean_individual_score": mean,
        "std_individual_score": fmean((score - mean) ** 2 for score in scores) ** 0.5,
        "tiebreak_usage_rate": fmean(graded.score_1 == graded.score_2 for graded in comparisons),
    }


def next_round(size: int, played: Sequence[Match], comparisons: Sequence[Graded], budget: int) -> list[Match]:
    """A round of the Swiss tournament, which pairs the responses whose order is least certain.

    That is up to size / 2 matches in which nobody plays twice, and none once `played` has used up `budget`.
    """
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
    # A judge that says the same of every pair has told them apart by side alone.
    # Even shares are left out, since identical responses tie without a call.
    shares = [share for share in map(_first_share, comparisons) if share != 0.5]
    says_nothing = len(shares) > 1 and max(shares) - min(shares) < _SAME_SHARE
    strengths = np.zeros(size) if says_nothing else _fit(size, comparisons)[0]
    return [_MIDDLE_SCORE + float(strengths[place]) if place in seen else None for place in range(size)]


def _fit(size: int, comparisons: Sequence[Graded]) -> tuple[_Array, _Array]:
    """The likeliest strengths and their covariance, by Newton's method.

    The model is Bradley and Terry's, under normal priors, with a last coefficient for being shown first.
    """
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


def vote_for_first(judgment: Judgment, probability: float | None = None) -> float | None:
    """The judge's own `probability` for A where it gave one, and else 1 for A, 0 for B and a half for a tie."""
    if judgment.failure:
        return None
    return probability if probability is not None else 0.5 if judgment.tie else float(judgment.verdict == "A")


def mean_over_orders(straight: Votes, swapped: Votes = ()) -> float | None:
    """The probability for the response that `straight` saw first. The orders weigh the same, so position bias cancels.

    Failed votes abstain, so an order with no other is left out. With no vote at all there is no probability.
    """
    means = [fsum(votes) / len(votes) for votes in _for_a(straight, swapped) if votes]
    # Rounded, so that 0.7 in both orders is a tie and not a win by the last bit.
    return round(fsum(means) / len(means), 12) if means else None


def share_of_votes(straight: Votes, swapped: Votes = ()) -> float | None:
    """As `mean_over_orders`, but each vote weighs the same. For plain verdicts, that is the majority's rule."""
    return mean_over_orders([vote for votes in _for_a(straight, swapped) for vote in votes])


def winner(probability: float | None) -> Literal["A", "B", "tie"] | None:
    return None if probability is None else "A" if probability > 0.5 else "B" if probability < 0.5 else "tie"


def rounds_needed(orders: Sequence[Votes], left: int, combine: Callable[..., float | None] = mean_over_orders) -> int:
    """How many of the `left` rounds to ask next, each of one vote in every order. 0 if they cannot change the winner.

    `orders` holds the straight order's votes so far, and then the swapped order's if that is judged too.
    """
    for rounds in range(left):
        for side in (0, 1):
            # These rounds all go to one side, and all later ones against it.
            ahead = [side] * rounds + [1 - side] * (left - rounds)
            result = combine(*([*votes, *(abs(swap - vote) for vote in ahead)] for swap, votes in enumerate(orders)))
            if result is not None and (result > 0.5 if side else result < 0.5):
                return rounds
    return left


def _for_a(straight: Votes, swapped: Votes) -> tuple[list[float], list[float]]:
    return [vote for vote in straight if vote is not None], [1 - vote for vote in swapped if vote is not None]
