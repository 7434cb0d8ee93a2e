"""Any source of prompts, responses and preferences to records, and to pairs."""

from rubric_rm.readers.rows import Rejection, Row
from rubric_rm.readers.sources import list_splits, read_records
from rubric_rm.readers.views import read_pairs

__all__ = ["Rejection", "Row", "list_splits", "read_pairs", "read_records"]
