"""The fixed schedules: which pairs of a cohort are judged, in which order, and the scores that come of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats.builtin.genrm import EVEN_RANKING


class Match(NamedTuple):
    """One judge call: the positions in the cohort of the response shown first and second, and the judge pass."""

    first: int
    second: int
    judge_pass: int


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
