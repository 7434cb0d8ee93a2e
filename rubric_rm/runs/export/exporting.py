# FORWARD
from rubric_rm.runs.exporting import export as export
from rubric_rm.runs.exporting import push_export as push_export
