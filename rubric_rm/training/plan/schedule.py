# FORWARD
from rubric_rm.training.plan.settings import count_steps as count_steps
from rubric_rm.training.plan.settings import warms_up as warms_up
