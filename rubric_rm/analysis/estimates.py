"""Means, differences and F1, with 95% intervals that treat all rows of one prompt as one draw.

A cluster is anything hashable that names a prompt. A value of None or NaN is missing: it is left out, and counted.
"""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

if TYPE_CHECKING:
    from rubric_rm.core.pair import Pair, Prompt

Interval = tuple[float, float]
Weights = Mapping[str, float]
Values = Sequence[float | None] | NDArray[Any]
Clusters = Iterable[Hashable] | None

_TAIL = 0.025
_CLEAR = 2.58  # standard errors, which chance passes once in 100
_ENOUGH_CLUSTERS = 25  # when the variance rests on this many, the allowance for an unseen prompt is halved
_RESAMPLES, _MOST_MEANS = 1000, 500


class Estimate(NamedTuple):
    """A mean over `rows`, with its 95% interval and standard `error`.

    `bounds` is the mean if each of the `missing` rows were at its worst, and at its best.
    """

    mean: float
    low: float
    high: float
    rows: int
    clusters: int
    missing: int = 0
    bounds: Interval | None = None
    error: float = 0.0

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def is_unsettled(self) -> bool:
        """Whether the missing rows could move the mean by more than its margin. Then `bounds` take its place."""
        return any(abs(bound - self.mean) > (self.high - self.low) / 2 for bound in self.bounds or ())

    @property
    def headline(self) -> float | None:
        return None if self.is_unsettled else self.mean

    @property
    def headline_interval(self) -> Interval | None:
        return None if self.is_unsettled else self.interval

    @property
    def percent(self) -> Estimate:
        bounds = self.bounds and (100 * self.bounds[0], 100 * self.bounds[1])
        return self._replace(
            mean=100 * self.mean, low=100 * self.low, high=100 * self.high, bounds=bounds, error=100 * self.error
        )

    def clipped(self) -> Estimate:
        """With nothing below 0."""
        bounds = self.bounds and (max(self.bounds[0], 0.0), max(self.bounds[1], 0.0))
        return self._replace(mean=max(self.mean, 0.0), low=max(self.low, 0.0), high=max(self.high, 0.0), bounds=bounds)


def headline_text(score: float | None, interval: Interval | None, bounds: Interval | None = None) -> str:
    if score is not None and interval:
        return f"{score:.2f}  (95% interval {interval[0]:.1f} to {interval[1]:.1f})"
    return f"between {bounds[0]:.1f} and {bounds[1]:.1f}, depending on the rows that failed" if bounds else "no score"


def mean(
    values: Values,
    clusters: Clusters = None,
    *,
    span: Interval | None = (0, 1),
    limits: Sequence[Interval] | None = None,
) -> Estimate | None:
    """The mean of the known values, or None if they are too few to give one.

    `span` is the range that values can take, and grows to hold those seen. It is None for unbounded values, such as
    rewards. `limits` has the worst and the best that each missing row could be, if that is less than the span.
    """
    numbers = np.asarray(values, float)
    known = np.isfinite(numbers)
    seen, missing = numbers[known], int((~known).sum())
    if not len(seen):
        return None
    spread = _spread(seen, _numbered(clusters, len(numbers))[known], np.zeros(len(seen), int), np.ones(1))
    if span is None and spread.clusters < 2:
        return None
    span = span and (min(span[0], float(seen.min())), max(span[1], float(seen.max())))
    found = _estimate(spread, span)._replace(missing=missing)
    if missing and (limits := limits or (span and [span] * missing)):
        worst, best = (seen.sum() + np.sum(limits, 0)) / len(numbers)
        return found._replace(bounds=(float(worst), float(best)))
    return found


def difference(after: Values, before: Values, clusters: Clusters = None) -> Estimate | None:
    """The mean of `after` less `before`, row by row. Both run from 0 to 1."""
    return mean(np.asarray(after, float) - np.asarray(before, float), clusters, span=(-1, 1))


def unpaired_difference(after: Estimate, before: Estimate) -> Estimate:
    """The difference of two means over different prompts. Their margins add as variances do (Newcombe's method)."""
    change = after.mean - before.mean
    return Estimate(
        change,
        change - math.hypot(after.mean - after.low, before.high - before.mean),
        change + math.hypot(after.high - after.mean, before.mean - before.low),
        after.rows + before.rows,
        after.clusters + before.clusters,
        after.missing + before.missing,
        error=math.hypot(after.error, before.error),
    )


class Point(NamedTuple):
    """What one item adds to the mean of its `group`."""

    cluster: Hashable
    group: str
    value: float


def weighted_mean(points: Iterable[Point], weights: Weights, *, span: Interval = (0, 1)) -> Estimate:
    """The weighted sum of the groups' means, which is the shape of every benchmark's score."""
    kept = [point for point in points if point.group in weights]
    names = dict.fromkeys(point.group for point in kept)
    spread = _spread(
        np.array([point.value for point in kept], float),
        _numbered((point.cluster for point in kept), len(kept)),
        _numbered((point.group for point in kept), len(kept)),
        np.array([weights[name] for name in names], float),
    )
    return _estimate(spread, span)


def is_clear(terms: Iterable[tuple[Hashable, float]]) -> bool:
    """Whether terms that chance would make as often negative as positive add up to more than chance gives."""
    sums: dict[Hashable, float] = defaultdict(float)
    for cluster, term in terms:
        sums[cluster] += term
    return abs(math.fsum(sums.values())) > _CLEAR * math.hypot(*sums.values()) > 1e-9


def balanced_f1(tables: Sequence[Sequence[int]]) -> Estimate:
    """From each cluster's four counts, at twice the prediction plus the label. The interval is a bootstrap's."""
    counts = np.array(tables)
    score, sizes = float(f1_of(counts.sum(0))), counts.sum(1)
    draws = np.random.default_rng(0).multinomial(len(counts), np.full(len(counts), 1 / len(counts)), _RESAMPLES)
    low, high = np.percentile(f1_of(draws @ counts), (100 * _TAIL, 100 - 100 * _TAIL))
    # No resample of a few faultless prompts shows a fault, so the interval also allows for an unseen prompt.
    found = _estimate(_Spread(score, 0, int(sizes.sum()), len(counts), float(((sizes / sizes.sum()) ** 2).sum()), 0))
    return found._replace(low=min(float(low), found.low), high=max(float(high), found.high))


def f1_of(tables: NDArray[Any]) -> NDArray[Any]:
    """The mean of the F1 for "yes" and for "no". An answer that neither side ever gave is left out."""
    right, wrong = tables[..., [0, 3]], tables[..., 1:3].sum(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nanmean(2 * right / (2 * right + wrong), -1))


class Means:
    """Several named means of values up to 1, gathered row by row in 16 bytes a value."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[array[float], array[int], list[Interval]]] = {}

    def add(self, cluster: int, values: Mapping[str, float | None], limits: Interval | None = None) -> None:
        """`limits` are the worst and the best that this row's missing values could be."""
        for name, value in values.items():
            if name not in self._columns:
                self._columns[name] = array("d"), array("q"), []
            numbers, clusters, missing = self._columns[name]
            numbers.append(math.nan if value is None else value)
            clusters.append(cluster)
            if not math.isfinite(numbers[-1]):
                missing.append(limits or (0, 1))

    def result(self) -> dict[str, Estimate]:
        """The means by name. Of very many, those with the most rows."""
        found = {}
        for name in sorted(sorted(self._columns, key=lambda name: (-len(self._columns[name][0]), name))[:_MOST_MEANS]):
            numbers, clusters, missing = self._columns[name]
            if estimate := mean(np.asarray(numbers), np.asarray(clusters), limits=missing):
                found[name] = estimate
        return found


def prompt_key(prompt: Prompt | Pair) -> int:
    return text_key("\0".join([*(turn.content for turn in prompt.conversation), *prompt.images]))


def text_key(text: str) -> int:
    """A hash that fits a signed 64-bit integer."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1


class _Spread(NamedTuple):
    """`cluster_weight` is the sum of the squares of the clusters' weights, which is 1 / n for n even ones.

    `effective_clusters` is how many clusters the variance rests on, counted as if each added the same to it.
    """

    mean: float
    variance: float
    rows: int
    clusters: int
    cluster_weight: float
    effective_clusters: float


def _numbered(names: Clusters, count: int) -> NDArray[Any]:
    """The same number, from 0 up, for each name that is the same."""
    if names is None:
        return np.arange(count)
    if isinstance(names, np.ndarray):
        return np.unique(names, return_inverse=True)[1]
    numbers: dict[Hashable, int] = {}
    return np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), int, count)


def _spread(values: NDArray[Any], clusters: NDArray[Any], groups: NDArray[Any], weights: NDArray[Any]) -> _Spread:
    """The weighted sum of the groups' means, and its cluster-robust variance."""
    sizes = np.bincount(groups)
    means = np.array([math.fsum(values[groups == group]) / size for group, size in enumerate(sizes)])
    total, row_weights = math.fsum(weights * means), (weights / sizes)[groups]
    if np.allclose(row_weights, row_weights[0], rtol=1e-9, atol=0):
        # In a plain mean over rows, how many rows each group has is a matter of chance too.
        groups, sizes, means = np.zeros_like(groups), np.array([len(values)]), np.array([values.mean()])
    _, cells, cell_sizes = np.unique(groups * (clusters.max() + 1) + clusters, return_inverse=True, return_counts=True)
    others = sizes[groups] - cell_sizes[cells]
    # A cluster pulls its group's mean towards itself, so its deviation runs small (Bell and McCaffrey's correction).
    # One that is alone in its group has no spread around that mean, so it is held against the whole.
    leverage = np.sqrt(sizes[groups] / np.maximum(others, 1))
    deviations = np.where(others > 0, (values - means[groups]) * leverage, values - total)
    influence = np.bincount(clusters, row_weights * deviations)
    variance = float((influence**2).sum())
    effective = variance**2 / float((influence**4).sum()) if variance > 1e-15 else 0
    weight = float((np.bincount(clusters, row_weights) ** 2).sum())
    return _Spread(total, variance, len(values), int(np.count_nonzero(np.bincount(clusters))), weight, effective)


def _estimate(spread: _Spread, span: Interval | None = (0, 1)) -> Estimate:
    centre, error = spread.mean, math.sqrt(spread.variance)
    if span is None:
        from scipy.special import stdtrit

        margin = float(stdtrit(spread.clusters - 1, 1 - _TAIL)) * error
        low, high = centre - margin, centre + margin
    else:
        width = span[1] - span[0]
        share = min(max((centre - span[0]) / width, 0), 1)  # RewardBench 2's Ties can pass 1
        scaled = spread._replace(variance=spread.variance / width**2)
        below, above = (_lower_bound(scaled._replace(mean=side)) for side in (share, 1 - share))
        low, high = min(span[0] + width * below, centre), max(span[1] - width * above, centre)
    return Estimate(centre, low, high, spread.rows, spread.clusters, error=error)


def _lower_bound(share: _Spread) -> float:
    """A few prompts often miss the rare kind on which all goes wrong, and then their spread shows no sign of it.

    So the bound allows for two things: the spread that was seen, as a beta distribution, and one unseen prompt that
    scores 0. Their margins add as variances do. Where all prompts agree, this is Clopper and Pearson's bound.
    """
    from scipy.special import betaincinv

    centre, seen_margin = share.mean, 0.0
    if share.variance > 1e-15 and 0 < centre < 1:
        # Values from 0 to 1 vary most when each prompt is all or nothing.
        draws = max(centre * (1 - centre) / share.variance - 1, 1 / share.cluster_weight - 1, 1e-3)
        seen_margin = centre - float(betaincinv(centre * draws, (1 - centre) * draws, _TAIL))
    # The half prompt that always stays is the usual correction for counts, which move in whole steps.
    unseen = max(share.cluster_weight / (1 + (share.effective_clusters / _ENOUGH_CLUSTERS) ** 2), 0.5 / share.clusters)
    kept = 1 / (1 + unseen)
    return max(kept * centre - math.hypot(kept * seen_margin, centre * (kept - _TAIL**unseen)), 0.0)
