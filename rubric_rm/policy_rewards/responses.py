# FORWARD
from rubric_rm.core.transcripts import conversation_of as conversation_of
