"""What is wrong with a training run by its last steps, in sentences."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from contextlib import suppress

from rubric_rm.core.pair import Pair
from rubric_rm.formats.render import recover_pair
from rubric_rm.runs.diagnosis import Choice, diagnose, stock_rubric, truncation
from rubric_rm.runs.history import Metrics, read_rollouts
from rubric_rm.runs.signs import compared_steps, measure_gain, missing_gradient
from rubric_rm.runs.stages import Stage

# What reading a rollout file that a kill cut short can raise.
DAMAGED = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError)
_LITTLE_TO_GAIN = 0.9


def findings(stage: Stage) -> list[str]:
    signs = {sign.name: sign.message[0].upper() + sign.message[1:] for sign in stage.signs if sign.current}
    steps = compared_steps(stage.train)[1]
    outputs = sum(step.get("samples") or 0 for step in steps)
    cut = round(sum((step.get("samples") or 0) * (step.get("truncated") or 0) for step in steps))
    found = [*signs.values(), truncation(cut, outputs, "--rollout.max_new_tokens")]
    if stage.record and stage.record.failure:
        found.insert(0, stage.record.failure)
    elif not signs and (no_gradient := missing_gradient(stage.train)):
        found.append(no_gradient[0].upper() + no_gradient[1:])
    with suppress(*DAMAGED):  # the page says which file is damaged
        choices, rubrics = _judgments(stage, steps)
        found += [*([] if "one_letter" in signs else diagnose(choices)), stock_rubric(rubrics)]
        gain = measure_gain(stage.folder, stage.train, is_judge=bool(choices))
        if gain and gain.verdict != "a gain" and (gain.verdict == "a loss" or gain.last < _LITTLE_TO_GAIN):
            remedy = "Lower the learning rate" if gain.verdict == "a loss" else "Train for longer, or on more prompts"
            found.append(f"{gain} {remedy}, and measure on held-out data.")
    return list(filter(None, found))


def _judgments(stage: Stage, steps: list[Metrics]) -> tuple[list[Choice], list[tuple[Hashable, str]]]:
    """The verdicts, and the rubrics that the judge wrote itself."""
    choices, rubrics = [], list[tuple[Hashable, str]]()
    for cohort in (cohort for step in steps for cohort in read_rollouts(stage.folder, step["step"])):
        pair = recover_pair(cohort["prompt"])
        prompt, longer = (pair.conversation, _longer(pair)) if pair else (cohort["prompt"], None)
        for sample in cohort["samples"]:
            if sample.get("verdict") in ("A", "B") and (accuracy := sample["logs"].get("accuracy")) in (0, 1):
                picked = "AB".index(sample["verdict"])
                choices.append(Choice(prompt, picked, picked if accuracy else 1 - picked, longer))
            if (rubric := sample.get("rubric")) and rubric not in cohort["prompt"]:
                rubrics.append((prompt, rubric))
    return choices, rubrics


def _longer(pair: Pair) -> int | None:
    a, b = (sum(len(turn.content) for turn in side) for side in (pair.a, pair.b))
    return None if a == b else int(b > a)
