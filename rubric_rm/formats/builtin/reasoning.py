# FORWARD
from rubric_rm.formats.builtin.rubric import ReasoningFormat as ReasoningFormat
