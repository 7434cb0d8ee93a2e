"""What is fitted to a judge's verdicts on labelled pairs: its calibration, and a cascade's threshold."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from rubric_rm.judging.tuned import SUREST, Calibration

CASCADE_CONFIDENCE = 0.9
_FALSE_GAINS = 0.05
_TEMPERATURES = (0.05, 100.0)
_MOST_THRESHOLDS = 200


@dataclass(frozen=True)
class Judged:
    """A judge's verdicts, one row for each pair.

    `shares` has the first response's share of the win, where the better one came first and where it came second. They
    are the judge's own probabilities where `is_measured`, and NaN after a failure. A pair `is_lost` if a call never
    reached the judge, which says nothing about the judge.
    """

    prompts: NDArray[Any]
    shares: NDArray[Any]
    is_measured: NDArray[Any]
    is_lost: NDArray[Any]
    tokens: NDArray[Any]
    is_cheap: NDArray[Any]

    def __getitem__(self, rows: NDArray[Any] | slice) -> Judged:
        return Judged(*(getattr(self, each.name)[rows] for each in fields(self)))

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def probability(self) -> NDArray[Any]:
        """That of the label, over both orders. Rounding errors must not decide a verdict."""
        return np.asarray((self.shares[:, 0] + 1 - self.shares[:, 1]) / 2).round(12)

    @property
    def right(self) -> NDArray[Any]:
        """1 or 0, or a half for a tie. A reply without a verdict is wrong."""
        return np.where(self.is_lost, np.nan, np.nan_to_num((1 + np.sign(self.probability - 0.5)) / 2))

    @property
    def confidence(self) -> NDArray[Any]:
        return np.asarray(np.nan_to_num(np.maximum(self.probability, 1 - self.probability))).round(12)

    def calibrated(self, calibration: Calibration) -> Judged:
        if calibration == Calibration():
            return self
        odds = (logit(self.shares.clip(SUREST, 1 - SUREST)) - calibration.position_bias) / calibration.temperature
        return replace(self, shares=np.where(self.is_measured[:, None], expit(odds), self.shares))

    def by_prompt(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum of the known `values` for each prompt, since a prompt's pairs are not separate evidence."""
        return np.bincount(np.unique(self.prompts, return_inverse=True)[1], np.nan_to_num(values))


def is_more_accurate(after: Judged, before: Judged, tries: int) -> bool:
    """Whether the best of so many `tries` leads by more than chance would give it once in twenty times."""
    leads = before.by_prompt(after.right - before.right)
    return bool(leads.sum() > NormalDist().inv_cdf(1 - _FALSE_GAINS / tries) * np.sqrt(leads @ leads))


def is_better_calibrated(after: Judged, before: Judged) -> bool:
    """Whether labels that were not fitted are twenty times as likely `after`, in one order and over both."""

    def log_likelihood(judged: Judged) -> NDArray[Any]:
        in_one_order = np.log(np.abs(judged.shares - [0, 1]).clip(SUREST)).mean(1)
        return np.where(judged.is_measured, (in_one_order + np.log(judged.probability.clip(SUREST))) / 2, 0)

    gains = before.by_prompt(log_likelihood(after) - log_likelihood(before)) / before.by_prompt(np.ones(len(before)))
    return bool(gains.sum() > -np.log(_FALSE_GAINS))


def fit_calibration(judged: Judged) -> Calibration:
    """Without a liking for one place, the log-odds of the two orders would cancel. The labels give the temperature."""
    from scipy.optimize import minimize_scalar  # slow to import, and `tune --help` loads this module

    judged = judged[judged.is_measured]
    bias = round(float(logit(judged.shares.clip(SUREST, 1 - SUREST)).mean()), 4)
    # Platt's targets: a judge that made no mistake here has not shown that it never does.
    doubt = 1 / (len(judged) + 2)

    def loss(log_temperature: float) -> float:
        p = judged.calibrated(Calibration(np.exp(log_temperature), bias)).probability.clip(1e-12, 1 - 1e-12)
        return -float(np.mean((1 - doubt) * np.log(p) + doubt * np.log(1 - p)))

    return Calibration(round(float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES)).x)), 4), bias)


def cascade_threshold(cheap: Judged, dear: Judged, most_loss: float) -> float | None:
    """The least confidence above which the cheap judge may decide, and cost at most `most_loss` of the accuracy.

    Thresholds are tried from the top, and the first that fails ends the search, so that trying many gives no more
    chances to be lucky. None if even the surest pairs lose too much.
    """
    confidence, losses = cheap.confidence, dear.right - cheap.right
    levels = np.unique(confidence[confidence > 0.5])[::-1]
    margin, found = NormalDist().inv_cdf(CASCADE_CONFIDENCE), None
    for threshold in levels[:: 1 + len(levels) // _MOST_THRESHOLDS]:
        lost = dear.by_prompt(losses * (confidence >= threshold))
        # The 1 allows for one disagreement that was not seen, without which a few pairs would prove anything.
        if lost.sum() + margin * np.sqrt(lost @ lost + 1) > most_loss * np.isfinite(losses).sum():
            break
        found = float(threshold)
    return found
