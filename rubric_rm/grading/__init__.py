"""Grade a file of responses against weighted criteria."""

from rubric_rm.grading.grades import GradeSummary, grade
from rubric_rm.grading.training_data import GraderData, prepare_grader

__all__ = ["GradeSummary", "GraderData", "grade", "prepare_grader"]
