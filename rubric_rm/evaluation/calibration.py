"""How far a judge's probabilities can be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rubric_rm.evaluation.items import TIE, Result
from rubric_rm.evaluation.store import Evaluation
from rubric_rm.judging.schedules import mean_over_orders

_BINS, _COVERAGE_STEPS = 10, 20
_SURE = 1e-6  # the nearest that a probability counts as being to 0 or 1, when a temperature is fitted


def label_probabilities(run: Evaluation, results: Mapping[int, Result]) -> Iterator[tuple[int, float]]:
    """Each pair's item, and the probability that the judge gave to its label, averaged over the orders judged.

    It is the judge's own where it gave one, and else the share of several votes. One plain verdict gives none, and
    nor does a pair of which one order failed, since the other holds the judge's liking for a position.
    """
    has_own = run.has_probabilities
    if not has_own and run.settings["votes"] == 1:
        return
    for index, result in results.items():
        right = result.item.right
        pairs = (shown if shown[0] in right else shown[::-1] for shown in result.outcomes if len(shown) == 2)
        for shown in dict.fromkeys(pairs):
            orders = [run.votes(index, order) for order in (shown, shown[::-1])]
            if has_own and all(r.probability is None and r.outcome != TIE for votes in orders for r in votes):
                continue
            if any(votes and all(record.failure for record in votes) for votes in orders):
                continue
            cast = ([r.plain_vote if r.probability is None else r.probability for r in votes] for votes in orders)
            if (probability := mean_over_orders(*cast)) is not None:
                yield index, probability


def is_from_stopped_votes(run: Evaluation) -> bool:
    """Votes that stop once one side is far enough ahead overstate its share."""
    return not run.has_probabilities and len(run.records) < run.settings["votes"] * len({c[:2] for c in run.records})


def calibration(probabilities: Sequence[float]) -> dict[str, Any] | None:
    """The figures of `Summary.calibration`, from the probability that the judge gave to each pair's label."""
    if not probabilities:
        return None
    p = np.array(probabilities)
    # Averaging two orders leaves rounding errors, which must not decide a verdict or split equal confidences.
    confidence = np.maximum(p, 1 - p).round(12)
    right = np.where(confidence == 0.5, 0.5, p > 0.5)
    places = np.minimum(((confidence - 0.5) * 2 * _BINS).round(9).astype(int), _BINS - 1)
    bins = [_group(confidence[places == place], right[places == place]) for place in np.unique(places)]
    ranks = np.ceil(np.arange(1, _COVERAGE_STEPS + 1) * len(p) / _COVERAGE_STEPS).astype(int)
    thresholds = np.unique(np.sort(confidence)[::-1][ranks - 1])[::-1]
    return {
        **_group(confidence, right),
        "brier": float(np.mean((1 - p) ** 2)),
        "ece": sum(part["pairs"] * abs(part["confidence"] - part["accuracy"]) for part in bins) / (100 * len(p)),
        "auroc": _auroc(confidence[right == 1], confidence[right == 0]),
        "temperature": _temperature(p),
        "bins": bins,
        "coverage": [
            {
                "threshold": float(threshold),
                "coverage": 100 * float(np.mean(confidence >= threshold)),
                "accuracy": 100 * float(right[confidence >= threshold].mean()),
            }
            for threshold in thresholds
        ],
    }


def _group(confidence: Any, right: Any) -> dict[str, Any]:
    return {"pairs": len(right), "confidence": 100 * float(confidence.mean()), "accuracy": 100 * float(right.mean())}


def _auroc(right: Any, wrong: Any) -> float | None:
    """How often a right verdict is surer than a wrong one, with equals as half."""
    if not len(right) or not len(wrong):
        return None
    below = sum(np.searchsorted(np.sort(wrong), right, side).mean() for side in ("left", "right"))
    return float(below / (2 * len(wrong)))


def _temperature(p: Any) -> float | None:
    """The T with the least log loss in sigmoid(logit(p) / T). None where no T from 0.01 to 100 is best."""
    from scipy.optimize import brentq
    from scipy.special import expit, logit

    odds = logit(p.clip(_SURE, 1 - _SURE))

    def slope(scale: float) -> float:
        return float(odds @ expit(-scale * odds))

    return 1 / float(brentq(slope, 0.01, 100)) if slope(0.01) > 0 > slope(100) else None
