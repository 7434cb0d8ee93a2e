# FORWARD
from rubric_rm.cli.measure import present as present
