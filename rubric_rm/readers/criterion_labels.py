# FORWARD
from rubric_rm.readers.rubrics import Label as Label
