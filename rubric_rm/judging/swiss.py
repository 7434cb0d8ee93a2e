# FORWARD
from rubric_rm.judging.schedules import fitted_scores as fitted_scores
from rubric_rm.judging.schedules import next_round as next_round
