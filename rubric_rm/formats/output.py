# FORWARD
from rubric_rm.core.marks import CONTROL_RUN as CONTROL_RUN
from rubric_rm.core.marks import has_control_token as has_control_token
from rubric_rm.core.marks import has_end_token as has_end_token
from rubric_rm.core.marks import is_blank as is_blank
from rubric_rm.core.marks import is_visible as is_visible
from rubric_rm.core.marks import split_thinking as split_thinking
from rubric_rm.core.marks import strip_end_tokens as strip_end_tokens
from rubric_rm.core.marks import without_thinking as without_thinking
