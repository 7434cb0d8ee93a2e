# FORWARD
from rubric_rm.formats.builtin.rubric import DirectFormat as DirectFormat
