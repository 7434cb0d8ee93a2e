# FORWARD
from rubric_rm.formats.grading import CriteriaFormat as CriteriaFormat
from rubric_rm.formats.grading import criteria_format as criteria_format
