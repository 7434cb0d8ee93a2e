# FORWARD
from rubric_rm.training.patches.recorder import rotate_exports as rotate_exports
