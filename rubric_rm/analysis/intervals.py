"""Scores as weighted means of groups, with 95% intervals that treat all rows of one prompt as one draw."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Coefficients = Mapping[str, float]
_TAIL = 0.025
# With this many witnesses to the spread, the allowance for an unseen prompt is halved.
_ENOUGH_WITNESSES = 25


class Point(NamedTuple):
    """What one item adds to the mean of `group`. Points of one `cluster` are not independent."""

    cluster: str
    group: str
    value: float


class Estimate(NamedTuple):
    """`cluster_weight` is the sum of the squares of the clusters' weights, which is 1 / n for n even ones.

    `witnesses` is how many clusters the variance rests on, counted as if each added the same to it.
    """

    mean: float
    variance: float
    clusters: int
    cluster_weight: float
    witnesses: float


def estimate(points: Iterable[Point], coefficients: Coefficients) -> Estimate:
    """The weighted sum of the groups' means, and its cluster-robust variance."""
    groups: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        if point.group in coefficients:
            groups[point.group].append(point)
    strata = [(coefficients[group] / len(members), members) for group, members in groups.items()]
    mean = math.fsum(coefficients[group] * _mean(members) for group, members in groups.items())
    if len(strata) > 1 and all(math.isclose(row_weight, strata[0][0]) for row_weight, _ in strata):
        # In a plain mean over rows, how many rows each group has is a matter of chance too.
        strata = [(strata[0][0], [point for _, members in strata for point in members])]
    influence: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for row_weight, members in strata:
        sizes = Counter(point.cluster for point in members)
        # A lone cluster has no spread around its own mean, so it is held against the whole.
        centre = _mean(members) if len(sizes) > 1 else mean
        for point in members:
            influence[point.cluster] += row_weight * (point.value - centre) * _leverage(sizes, point, len(members))
            weights[point.cluster] += row_weight
    variance = math.fsum(value * value for value in influence.values())
    witnesses = variance**2 / math.fsum(value**4 for value in influence.values()) if variance > 1e-15 else 0
    return Estimate(mean, variance, len(influence), math.fsum(w * w for w in weights.values()), witnesses)


def _mean(points: Sequence[Point]) -> float:
    return math.fsum(point.value for point in points) / len(points)


def _leverage(sizes: Mapping[str, int], point: Point, rows: int) -> float:
    """A cluster pulls the mean towards itself, so its deviation runs small (Bell and McCaffrey's correction)."""
    return math.sqrt(rows / (rows - sizes[point.cluster] or rows))


def share_interval(share: Estimate) -> tuple[float, float]:
    """The interval of a mean of values from 0 to 1, in percent."""
    return _interval(share, 0, 1)


def difference_interval(difference: Estimate) -> tuple[float, float]:
    """The interval of a paired difference of two shares, in points."""
    return _interval(difference, -1, 1)


def _interval(found: Estimate, least: float, most: float) -> tuple[float, float]:
    span = most - least
    share = min(max((found.mean - least) / span, 0), 1)  # RewardBench 2's Ties can pass 1
    scaled = found._replace(variance=found.variance / span**2)
    low, high = (_lower_bound(scaled._replace(mean=side)) for side in (share, 1 - share))
    return 100 * min(least + span * low, found.mean), 100 * max(most - span * high, found.mean)


def _lower_bound(share: Estimate) -> float:
    """A few prompts often miss the rare kind on which all goes wrong, and then their spread shows no sign of it.

    So the bound allows for two things: the spread that was seen, as a beta distribution, and one unseen prompt that
    scores 0. Their margins add as variances do. Where all prompts agree, this is Clopper and Pearson's bound.
    """
    from scipy.special import betaincinv

    mean, seen_margin = share.mean, 0.0
    if share.variance > 1e-15 and 0 < mean < 1:
        # Values from 0 to 1 vary most when each prompt is all or nothing.
        draws = max(mean * (1 - mean) / share.variance - 1, 1 / share.cluster_weight - 1, 1e-3)
        seen_margin = mean - float(betaincinv(mean * draws, (1 - mean) * draws, _TAIL))
    # The half prompt that always stays is the usual correction for counts, which move in whole steps.
    unseen = max(share.cluster_weight / (1 + (share.witnesses / _ENOUGH_WITNESSES) ** 2), 0.5 / share.clusters)
    kept = 1 / (1 + unseen)
    return max(kept * mean - math.hypot(kept * seen_margin, mean * (kept - _TAIL**unseen)), 0)
