"""Preference data, and labelled criteria, to judge datasets."""

from rubric_rm.data.criteria import Traces, prepare_traces
from rubric_rm.data.preparation import Prepared, prepare
from rubric_rm.data.writer import push_dataset

__all__ = ["Prepared", "Traces", "prepare", "prepare_traces", "push_dataset"]
