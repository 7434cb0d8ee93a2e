# FORWARD
from rubric_rm.training.launch.advice import require_learning as require_learning
