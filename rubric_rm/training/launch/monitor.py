# FORWARD
from rubric_rm.training.launch.job import Notify as Notify
