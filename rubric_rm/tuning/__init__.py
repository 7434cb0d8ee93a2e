"""Fit a judge to your labels without training it."""

from rubric_rm.tuning.job import Tuned, tune

__all__ = ["Tuned", "tune"]
