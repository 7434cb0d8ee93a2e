# FORWARD
from rubric_rm.judging.tournament import Best as Best
from rubric_rm.judging.tournament import Comparison as Comparison
