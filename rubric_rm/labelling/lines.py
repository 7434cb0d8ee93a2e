# FORWARD
from rubric_rm.labelling import Line as Line
