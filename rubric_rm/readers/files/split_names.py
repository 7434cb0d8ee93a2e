# FORWARD
from rubric_rm.readers.sources import HELD_OUT as HELD_OUT
from rubric_rm.readers.sources import is_held_out_folder as is_held_out_folder
from rubric_rm.readers.sources import says_held_out as says_held_out
