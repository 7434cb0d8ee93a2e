"""A sample of each dataset folder's latest version opens whole, and repeating its command changes nothing."""

import shutil
from pathlib import Path

from rubric_rm import Judge
from rubric_rm.data import prepare_traces
from rubric_rm.data.distillation import distill
from rubric_rm.formats import get_format
from rubric_rm.grading import prepare_grader
from tests.test_stored import Gone


def test_each_folder_is_taken_up(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/data_folders", tmp_path / "stored"))
    assert prepare_grader("labels.jsonl", "grader", mode="token", validation=0).train == 2
    assert get_format("./grader") == get_format("criteria:token")
    assert prepare_traces("labels.jsonl", "traces", format="rubric-compact").pairs == 1
    done = distill("traces/preferences.jsonl", Judge(Gone(), "rubric"), "distilled", format="rubric-compact")
    assert (done.kept["blind"], done.calls, done.reused) == (1, 0, 1)
