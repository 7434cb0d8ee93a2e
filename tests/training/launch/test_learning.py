"""GRPO through the real trainer makes a tiny judge better, and a run's last lines say what happened."""

import random

import pytest

from rubric_rm.runs.findings import closing_lines
from rubric_rm.runs.history import append_metrics, read_metrics, save_rollouts, summarise
from rubric_rm.training.patches.sharing import NOTICE


def test_grpo_raises_the_reward(rubric_rm, cold_start, greetings, tmp_path):
    """A reward with the wrong sign would rise too, so the verdicts must also get better."""
    options = ["--model", cold_start / "model", "--data", greetings, "--out", tmp_path, "--data.max_samples", "108"]
    flags = """--rollout.batch_size 6 --rollout.n_samples_per_prompt 16 --train.batch_size 96
        --train.micro_batch_size 96 --rollout.micro_batch_size 96 --rollout.max_new_tokens 80 --actor.adam.lr 1e-3
        --train.num_episodes 2"""
    said = rubric_rm("train", "demo_grpo", *options, *flags.split()).stderr
    steps = read_metrics(tmp_path)
    for figure, gain in (("reward", 0.3), ("accuracy", 0.15)):
        first, last = (sum(step[figure] for step in part) / 4 for part in (steps[:4], steps[-4:]))
        assert last > first + gain, figure
    assert NOTICE not in said and "Accuracy on training rollouts went from" in said
    assert steps[0]["grad_norm"] > 0 and steps[0]["entropy"] > 0
    assert steps[0]["kl"] is None, "there is no reference model to measure it from"


def closing(run, right_share, *, letter=None, grad_norm=1.0, steps=12):
    draw = random.Random(0)
    for step in range(1, steps + 1):
        cohorts = []
        for _ in range(16):
            is_right, verdict = draw.random() < right_share(step), letter or draw.choice("AB")
            sample = {"verdict": verdict, "flaw": None, "rubric": "Clarity", "tokens": 9, "truncated": False}
            cohorts.append({"samples": [sample | {"reward": 2 * is_right - 1, "logs": {"accuracy": is_right}}] * 4})
        save_rollouts(run, step, cohorts)
        append_metrics(run, "train", step, summarise(cohorts) | {"grad_norm": grad_norm})
    return "\n".join(closing_lines(run))


@pytest.mark.parametrize(
    ("right_share", "options", "said", "warnings"),
    [
        (lambda step: 0.4 + step / 20, {}, "which is a gain", 0),
        (lambda step: 1 - step / 16, {}, "which is a loss", 0),
        (lambda step: 0.6, {}, "which is within noise", 0),
        (lambda step: 0.5, {"letter": "B"}, "collapsed to one letter", 1),
        (lambda step: 0.5, {"grad_norm": 0.0}, "No step had a gradient", 1),
        (lambda step: 0.5, {"steps": 1}, "too short", 0),
    ],
)
def test_the_last_lines_say_what_a_run_did(right_share, options, said, warnings, tmp_path):
    lines = closing(tmp_path, right_share, **options)
    assert said in lines and lines.count("Warning") == warnings
