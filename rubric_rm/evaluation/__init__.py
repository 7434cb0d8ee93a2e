"""Score a judge, and compare scores."""

from rubric_rm.evaluation.comparing import Difference, compare_many, compare_rubric_modes, compare_runs, evaluate_many
from rubric_rm.evaluation.evaluating import evaluate, rescore
from rubric_rm.evaluation.standings import Standings
from rubric_rm.evaluation.summary import Summary

__all__ = [
    "Difference",
    "Standings",
    "Summary",
    "compare_many",
    "compare_rubric_modes",
    "compare_runs",
    "evaluate",
    "evaluate_many",
    "rescore",
]
