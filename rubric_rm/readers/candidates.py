# FORWARD
from rubric_rm.readers.records import Record as Candidates  # noqa: F401
