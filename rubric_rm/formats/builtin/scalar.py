# FORWARD
from rubric_rm.formats.base import SCALAR as SCALAR
from rubric_rm.formats.base import ScalarFormat as ScalarFormat
