# FORWARD
from rubric_rm.training.patches.rewards import Output as Output
from rubric_rm.training.patches.rewards import Siblings as Siblings
