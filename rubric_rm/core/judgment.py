# FORWARD
from rubric_rm.core.pair import Failure as Failure
from rubric_rm.core.pair import Judgment as Judgment
