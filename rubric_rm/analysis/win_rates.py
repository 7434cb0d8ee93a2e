"""How often one system beats another, corrected by PPI++ where a random part of the rows has people's labels."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rubric_rm.analysis.estimates import Estimate, Interval, mean

FEWEST_LABELS = 20  # with fewer, the normal interval is too narrow
_Z = 1.959964


@dataclass(frozen=True, kw_only=True)
class WinRate:
    """The share of `pairs` that `system` wins `against` the other, from 0 to 100, with a tie as half.

    By the `method` `judge` it is the mean of the judge's probabilities, and the interval leaves out the judge's bias.
    By `ppi++` it estimates what people would say, with `weight` (lambda) on the judge. By `labels` every row has one.
    Where failed rows could move it by more than its margin, there is no `estimate`, and only their `bounds`.
    """

    system: str
    against: str
    estimate: float | None
    interval: Interval | None
    bounds: Interval | None
    method: Literal["judge", "ppi++", "labels"]
    judge_alone: float
    pairs: int
    labels: int
    standard_error: float | None
    weight: float | None


class Wins:
    """The matches of two systems, gathered row by row. `others` are the first names that are not those two."""

    def __init__(self) -> None:
        self.others: list[str] = []
        self._names: list[str] = []
        self._judged, self._labels, self._clusters = array("d"), array("d"), array("q")

    def add(self, cluster: int, names: list[str], judged: float | None, label: float | None) -> None:
        """`judged` and `label` are the first system's share of the win, or None where there is none."""
        self._names = self._names or names
        if names[0] == names[1] or self._names not in (names, names[::-1]):
            self.others = self.others or names
        self._clusters.append(cluster)
        for shares, share in ((self._judged, judged), (self._labels, label)):
            shares.append(math.nan if share is None else share if names == self._names else 1 - share)

    def result(self) -> WinRate | None:
        judged, labels, clusters = map(np.asarray, (self._judged, self._labels, self._clusters))
        if self.others or not (alone := mean(judged, clusters)):
            return None
        labelled = int(np.isfinite(labels).sum())
        found, weight = _corrected(judged, labels, clusters) if labelled >= FEWEST_LABELS else (alone, None)
        return WinRate(
            system=self._names[0],
            against=self._names[1],
            estimate=found.percent.headline,
            interval=found.percent.headline_interval,
            bounds=found.percent.bounds,
            method="judge" if weight is None else "ppi++" if labelled < len(labels) else "labels",
            judge_alone=alone.percent.mean,
            pairs=found.rows,
            labels=labelled,
            standard_error=None if weight is None else found.percent.error,
            weight=weight,
        )


def _corrected(f: NDArray[Any], y: NDArray[Any], clusters: NDArray[Any]) -> tuple[Estimate, float]:
    """The estimate of PPI++, and its weight. In the paper's letters, f is the judge's value and y a person's label."""
    has_label, prompts = np.isfinite(y), np.unique(clusters, return_inverse=True)[1]
    n, others = int(has_label.sum()), int((~has_label).sum())
    # PPI++ holds for any guess, so the rows on which the judge failed stay in, with their labels.
    f = np.where(np.isfinite(f), f, 0.5)
    scale = (1 + n / others) * f.var(ddof=1) if others else 0
    covariance = np.cov(y[has_label], f[has_label], bias=True)[0, 1]
    weight = float(np.clip(covariance / scale, 0, 1)) if scale > 1e-12 else 0.0
    terms = np.where(has_label, y - weight * f, weight * f)
    corrected, guessed = terms[has_label].mean(), terms[~has_label].mean() if others else 0
    influence = np.where(has_label, (terms - corrected) / n, (terms - guessed) / max(others, 1))
    # By row, and by prompt. The second is usually the larger, but has nothing to go on if prompts are few.
    error = math.sqrt(max((influence**2).sum(), (np.bincount(prompts, influence) ** 2).sum()))
    # Labels that all agree with the judge show no spread, and still cannot rule out an error in about 4 / n.
    margin = max(_Z * error, 1 - 0.025 ** (1 / n))
    middle, low, high = (float(np.clip(corrected + guessed + side * margin, 0, 1)) for side in (0, -1, 1))
    return Estimate(middle, low, high, len(f), int(prompts.max()) + 1, error=error), weight
