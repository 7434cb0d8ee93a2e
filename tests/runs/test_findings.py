"""What `report` says of a training run, from rollouts that a scripted judge made."""

import json
import random

import pytest

from rubric_rm import Pair
from rubric_rm.formats.render import render_pair
from rubric_rm.runs import history
from rubric_rm.runs.findings import findings, live_findings
from rubric_rm.runs.folder import Stage
from tests.runs.test_report import record_run


def train(folder, start=0.5, end=0.9, *, first=0, longer=0, cut=0, rubric=None, swaps=False):
    """Nine steps of 32 prompts, over which accuracy moves from `start` to `end` unless a fault takes over."""
    draw = random.Random(0).random
    record_run(folder, steps=9)
    for step in range(1, 10):
        groups, skill = [], start + (end - start) * ((step - 1) // 3) / 2
        for n in range(32):
            right, long = int(draw() < 0.5), int(draw() < 0.5)
            samples = []
            for place in range(4):
                picked = 0 if draw() < first else long if draw() < longer else right ^ (draw() > skill)
                judged = {
                    "verdict": "AB"[picked ^ (swaps and place % 2)],
                    "flaw": None,
                    "rubric": rubric or f"Answers {step}.{n} well",
                }
                logs = {"reward": float(picked == right), "logs": {"accuracy": float(picked == right)}}
                samples.append({"completion": "", "tokens": 9, "truncated": draw() < cut, **judged, **logs})
            pair = Pair.of(f"Question {step}.{n}", *("Yes." * (1 + (side == long)) for side in (0, 1)))
            groups.append({"prompt": render_pair(pair), "label": f"model_{'ab'[right]}", "samples": samples})
        history.save_rollouts(folder, step, groups)
        history.append_metrics(folder, "train", step, history.summarise(groups))
    return folder


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, []),
        ({"start": 0.97, "end": 0.97}, []),
        ({"first": 1}, ["collapsed", "within noise"]),
        ({"first": 0.4}, ["position bias"]),
        ({"longer": 0.4}, ["length bias"]),
        ({"longer": 1}, ["length bias", "the longer wins", "within noise"]),
        # Position consistency shows every second sample the responses swapped.
        ({"longer": 1, "swaps": True}, ["length bias", "the longer wins", "within noise"]),
        ({"swaps": True}, []),
        ({"cut": 0.1}, ["truncated"]),
        ({"rubric": "Is helpful."}, ["one rubric for every prompt"]),
        ({"start": 0.75, "end": 0.75}, ["within noise"]),
        ({"start": 0.95, "end": 0.75}, ["a loss"]),
    ],
)
def test_each_fault_is_named_and_no_other(fault, expected, tmp_path):
    found = findings(Stage.read(train(tmp_path, **fault)))
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found


def test_a_judge_that_was_right_from_the_start_has_learned_nothing(tmp_path):
    for step in history.read_metrics(train(tmp_path, start=1, end=1)):
        history.append_metrics(tmp_path, "train", step["step"], {**step, "grad_norm": 0})
    (finding,) = findings(Stage.read(tmp_path))
    assert finding.startswith("No step had a gradient")


def test_the_command_and_the_page_open_with_them(rubric_rm, tmp_path):
    (finding,) = json.loads(rubric_rm("report", train(tmp_path, cut=0.1), "--json").stdout)["findings"]
    assert rubric_rm("report", tmp_path).stdout.startswith(finding)
    page = (tmp_path / "report.html").read_text()
    assert page.index(finding) < page.index("<section>")


@pytest.mark.parametrize(
    ("later", "signs"),
    [
        ({}, set()),
        ({"has_rubric": 0.1}, {"no_rubrics"}),
        ({"format": 0, "zero_variance": 1}, {"no_format"}),
        # A user's own reward file pays for a layout that no format here knows.
        ({"format": 0, "zero_variance": 0.4, "grad_norm": 1.2}, set()),
        ({"grad_norm": 0, "accuracy": 0.5}, {"no_gradient"}),
    ],
)
def test_warning_signs_need_three_steps(later, signs, tmp_path):
    healthy = {"samples": 32, "verdict_a": 0.5, "has_rubric": 1, "format": 0.9}
    for step in range(1, 5):
        assert live_findings(tmp_path) == []
        history.append_metrics(tmp_path, "train", step, healthy | (later if step > 1 else {}))
    assert {finding.code for finding in live_findings(tmp_path)} == signs
