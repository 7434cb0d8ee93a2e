# FORWARD
from rubric_rm.core.marks import FINAL_CHANNEL as FINAL_CHANNEL
from rubric_rm.core.marks import opening_of as opening_of
from rubric_rm.core.marks import split_thinking as split_thinking
