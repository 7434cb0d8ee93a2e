"""How far a judge's probabilities can be trusted."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rubric_rm.analysis.estimates import is_clear
from rubric_rm.analysis.findings import Finding

_BINS, _COVERAGE_STEPS, _OVERCONFIDENT = 10, 20, 5
_SURE = 1e-6  # the nearest that a probability counts as being to 0 or 1, when a temperature is fitted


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


def overconfidence(
    probabilities: Iterable[tuple[Hashable, float]], found: Mapping[str, Any], are_votes: bool
) -> Finding | None:
    """From each pair's prompt and the probability of its label, and what `calibration` has `found` in them."""
    excess = ((prompt, max(p, 1 - p) - (p > 0.5)) for prompt, p in probabilities if p != 0.5)
    if found["confidence"] - found["accuracy"] < _OVERCONFIDENT or not is_clear(excess):
        return None
    evidence = (
        f"The judge is overconfident: it is {found['confidence']:.1f}% sure on average, and right in "
        f"{found['accuracy']:.1f}% of {found['pairs']:,} pairs."
    )
    remedy = "Fit its probabilities to your labels (rubric-rm tune --only calibration)"
    remedy = "These are shares of votes, so raise --votes or --temperature" if are_votes else remedy
    plot = "Until then, take any threshold from the report's plot of accuracy against coverage."
    return Finding("overconfident", "warning", evidence, f"{remedy}. {plot}")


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
