# FORWARD
from rubric_rm.formats.builtin.rubric import SHARED_RUBRIC as SHARED_RUBRIC
from rubric_rm.formats.builtin.rubric import SharedRubricFormat as SharedRubricFormat
