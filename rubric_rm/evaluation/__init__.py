"""Score a judge, and compare scores."""

from rubric_rm.evaluation.comparing import compare_many, compare_runs
from rubric_rm.evaluation.differences import Difference
from rubric_rm.evaluation.evaluating import evaluate, rescore
from rubric_rm.evaluation.standings import Standings
from rubric_rm.evaluation.suites import compare_rubric_modes, evaluate_many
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
