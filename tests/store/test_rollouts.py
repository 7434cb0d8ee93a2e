"""`grade` and `label` on the answers that a policy's run has saved."""

import gzip
import json

import pytest

from rubric_rm.grading import grade
from rubric_rm.labelling import label
from tests.scripted_server import ScriptedServer, prefers_longer
from tests.store.files import read_rows
from tests.test_grader import has_the_word

PROMPT = "<|im_start|>user\nColours?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def policy_run(tmp_path):
    (tmp_path / "run/rollouts").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"version": 1, "flags": {}}')
    for step, answers in ((1, ["blue", "green too", "red and more"]), (2, ["red", "red, I say", "red at last, I say"])):
        samples = [{"completion": f"{answer}<|im_end|>", "reward": -len(answer)} for answer in answers]
        group = {"prompt": PROMPT, "label": {"label": None, "rubric_rm_rubric": ["red"]}, "samples": samples}
        (tmp_path / f"run/rollouts/step_{step:06d}.jsonl.gz").write_bytes(gzip.compress(json.dumps(group).encode()))
    return tmp_path / "run"


def test_grade_scores_each_step_by_the_runs_criteria_and_shows_no_template(policy_run, tmp_path):
    with ScriptedServer(has_the_word) as server:
        summary = grade(policy_run, server.url, tmp_path / "grades")
    steps = {name: round(tag["score"]) for name, tag in summary.tags.items() if "step" in name}
    assert steps == {"source:step_1": 33, "source:step_2": 100} and not summary.notes
    assert "[User]\nColours?\n[Response]\nblue\n[Criterion]\nred\n[End]" in [call.shown for call in server.calls]


def test_label_ranks_each_group_and_takes_no_reward_for_a_label(policy_run, tmp_path):
    with ScriptedServer(prefers_longer) as server:
        label(policy_run, server.url, tmp_path / "labels", split="step_1")
    (pair,) = read_rows(tmp_path / "labels/pairs.jsonl")
    assert (pair["chosen"][0]["content"], pair["labelled_by"]) == ("red and more", "judge")
