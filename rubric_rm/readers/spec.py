# FORWARD
from rubric_rm.readers.sources import TEXT_OPTIONS as _TEXT_OPTIONS  # noqa: F401
from rubric_rm.readers.sources import Source as Source
from rubric_rm.readers.sources import parse_source as parse_source
from rubric_rm.readers.sources import reading_of as reading_of
