"""Output folders, the call log, and the runner that fills them. Every command that calls a judge uses these."""

from rubric_rm.store.folder import FolderKind as FolderKind
from rubric_rm.store.folder import Rows as Rows
from rubric_rm.store.folder import read_header as read_header
from rubric_rm.store.log import CallLimitError
from rubric_rm.store.results import CallEstimate
from rubric_rm.store.runner import Run as Run
from rubric_rm.store.runner import open_run as open_run

__all__ = ["CallEstimate", "CallLimitError"]
