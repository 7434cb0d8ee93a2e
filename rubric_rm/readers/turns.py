# FORWARD
from rubric_rm.core.messages import tools_turn as tools_turn
