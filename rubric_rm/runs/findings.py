"""What a training run's metrics and rollouts say of it: whether it is going wrong, and whether it has learned."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rubric_rm.analysis.diagnosis import ONE_LETTER, Choice, collapse, diagnose, stock_rubric, truncation
from rubric_rm.analysis.estimates import Estimate, mean, unpaired_difference
from rubric_rm.analysis.findings import Finding, apply_rules
from rubric_rm.formats.render import recover_pair
from rubric_rm.rewards.scoring import read_label
from rubric_rm.runs.drift import drift
from rubric_rm.runs.folder import TOO_LITTLE, Stage, audit_findings
from rubric_rm.runs.history import DAMAGED, Group, Metrics, compared_steps, groups_of

_WINDOW, _FEWEST_SAMPLES, _FEWEST_PROMPTS = 3, 48, 4
_LITTLE_TO_GAIN = 0.9
_STEPS_BETWEEN_DRIFT_CHECKS = 5
_NAMES = {"accuracy": "Accuracy", "win_rate": "The win rate", "reward": "The reward"}


def findings(stage: Stage) -> list[Finding]:
    """What is wrong with a run by its last steps."""
    return apply_rules(RULES, stage)


def live_findings(run: Path) -> list[Finding]:
    """What a run that is still going should be stopped for. Drift takes longer to look for, so not every step does."""
    stage = Stage.read(run)
    drifting = drift(stage) if stage.step % _STEPS_BETWEEN_DRIFT_CHECKS == 0 else ()
    # Every audit has a single step at first.
    audited = (found for found in audit_findings(stage) if not found.code.startswith(f"{TOO_LITTLE}steps"))
    return [*_current_signs(stage), *drifting, *audited]


def closing_lines(run: Path) -> list[str]:
    """What a finished run's figures say of it, since exiting with 0 says only that it ran."""
    stage = Stage.read(run)
    try:
        gain = _followed(stage) and str(measure_gain(stage) or "The run is too short to tell a gain from noise.")
    except DAMAGED:
        gain = "A rollout file is damaged, so the gain is unknown."
    found = apply_rules((missing_gradient, _current_signs, drift, audit_findings), stage)
    return [*filter(None, [gain]), *(f"Warning: {finding}" for finding in found), *islice(_lost_figures(stage), 1)]


def warnings_of(stage: Stage, *, only_current: bool = False) -> list[str]:
    lines = [str(sign) for sign in signs_of(stage) if sign.current or not only_current]
    return [*lines, *islice(_lost_figures(stage), 1)]


def _lost_figures(stage: Stage) -> Iterator[str]:
    """A curve has to leave out a figure that is no number, and it would go unseen."""
    for record in stage.train:
        step, loss = record["step"], record.get("loss", record.get("trainer", {}).get("policy_loss"))
        if record.get("samples") and record.get("reward") is None:
            yield f"Warning: no sample had a finite reward at step {step}. Check the reward, and read train.log."
        if not math.isfinite(loss or 0):
            yield f"Warning: the loss was {loss} at step {step}. Lower the learning rate."
        if math.isnan(record.get("grad_norm") or 0):  # an infinite one is an overflow that mixed precision skips
            yield f"Warning: the gradient was nan at step {step}. Lower the learning rate."


class Sign(NamedTuple):
    """A warning sign as it read when last seen. It is `current` if that was at the latest step."""

    name: str
    message: Finding
    first_step: int
    current: bool

    def __str__(self) -> str:
        when = "Warning" if self.current else "Earlier, but no longer"
        return f"{when}: {self.message[0].lower()}{self.message[1:]} First seen at step {self.first_step}."


def signs_of(stage: Stage) -> list[Sign]:
    """Every sign that the run has shown in three steps together."""
    found: dict[str, Sign] = {}
    had_rubrics = False
    for end, record in enumerate(stage.train, 1):
        had_rubrics = had_rubrics or (record.get("has_rubric") or 0) > 0.5
        is_last = end == len(stage.train)
        # Only the rollouts can show a collapse, and a long one is not read through step by step.
        folder = stage.folder if is_last or "one_letter" not in found else None
        for sign in _signs(stage.train[max(end - _WINDOW, 0) : end], had_rubrics, folder):
            first_step = found[sign.code].first_step if sign.code in found else record["step"]
            found[sign.code] = Sign(sign.code, sign, first_step, is_last)
    return list(found.values())


def _current_signs(stage: Stage) -> Iterator[Finding]:
    had_rubrics = any((record.get("has_rubric") or 0) > 0.5 for record in stage.train)
    return _signs(stage.train[-_WINDOW:], had_rubrics, stage.folder)


def _signs(recent: Sequence[Metrics], had_rubrics: bool, run: Path | None) -> Iterator[Finding]:
    if len(recent) < _WINDOW or sum(record.get("samples", 0) for record in recent) < _FEWEST_SAMPLES:
        return

    def always(key: str, test: Callable[[float], bool]) -> bool:
        return all(record.get(key) is not None and test(record[key]) for record in recent)

    since = f"in steps {recent[0]['step']} to {recent[-1]['step']}"
    if run and always("verdict_a", lambda share: max(share, 1 - share) >= ONE_LETTER):
        with suppress(*DAMAGED):
            yield from filter(None, [collapse(choices_in(groups_of(run, recent)))])
    if had_rubrics and always("has_rubric", lambda share: share < 0.2):
        evidence = f"The judge had stopped writing rubrics {since}."
        yield Finding("no_rubrics", "warning", evidence, "Check the reward and the token limit.")
    # A user's own reward may pay for another layout, and then the rewards in a group still differ.
    is_flat = always("zero_variance", lambda share: share == 1) or always("grad_norm", lambda norm: norm == 0)
    if is_flat and always("format", lambda share: share == 0):
        evidence = f"No output was well-formed {since}, so nothing is learned."
        yield Finding("no_format", "error", evidence, "Start from an SFT checkpoint.")
    elif always("grad_norm", lambda norm: norm == 0) and always("accuracy", lambda share: share < 0.8):
        evidence = f"There was no gradient {since}, although many verdicts were wrong: each group earned one reward."
        remedy = "Raise --rollout.temperature, or start again with a lower learning rate."
        yield Finding("no_gradient", "error", evidence, remedy)
    if always("failure_rate", lambda share: share > 0.5):
        evidence = f"Most judgments failed {since}, so little is learned."
        yield Finding("judge_fails", "error", evidence, "train.log says why.")


def missing_gradient(stage: Stage) -> Finding | None:
    if not stage.train or any(record.get("grad_norm") != 0 for record in stage.train):
        return None
    equal_rewards = "Each prompt's samples all earned the same reward, and train's --pilot says why."
    remedy = equal_rewards if "reward" in stage.train[0] else "Check the targets."
    return Finding("no_gradient", "error", "No step had a gradient, so nothing was learned.", remedy)


def choices_in(groups: Iterable[Group]) -> list[Choice]:
    """Each verdict, in the order in which its own sample was shown the responses."""
    choices = []
    for number, group in enumerate(groups):
        pair, label = recover_pair(group.get("prompt", "")), read_label(group.get("label"))
        a, b = (sum(len(turn.content) for turn in side) for side in (pair.a, pair.b)) if pair else (0, 0)
        for sample in group["samples"]:
            picked, accuracy = sample.get("verdict"), sample["logs"].get("accuracy")
            if picked and (accuracy in (0, 1) or label):
                right = label if accuracy not in (0, 1) else picked if accuracy else "AB"[picked == "A"]
                # Position consistency swaps every second sample, whose right side is then not the group's label.
                longer = None if a == b else int((b > a) != (label not in (None, right)))
                prompt = pair.conversation if pair else group.get("prompt", number)
                choices.append(Choice(prompt, int(picked == "B"), int(right == "B"), longer))
    return choices


class Gain(NamedTuple):
    """A figure's mean in the first steps and in the last, and their difference."""

    key: str
    first: float
    last: float
    change: Estimate

    def __str__(self) -> str:
        level, change = (".3f", "+.3f") if self.key == "reward" else (".1%", "+.1%")
        verdict = "a gain" if self.change.low > 0 else "a loss" if self.change.high < 0 else "within noise"
        return (
            f"{_NAMES[self.key]} on training rollouts went from {self.first:{level}} to {self.last:{level}}, "
            f"which is {verdict} (95% interval {self.change.low:{change}} to {self.change.high:{change}})."
        )


def measure_gain(stage: Stage) -> Gain | None:
    """The first steps against the last. A prompt's samples are not independent, so each group counts as one draw."""
    if (key := _followed(stage)) is None or len(stage.train) < 2:
        return None
    ends, span = [], None if key == "reward" else (0, 1)
    for steps in compared_steps(stage.train):
        rows = [(n, sample) for n, group in enumerate(groups_of(stage.folder, steps)) for sample in group["samples"]]
        values = [sample["reward"] if key == "reward" else sample["logs"].get(key) for _, sample in rows]
        if (found := mean(values, (n for n, _ in rows), span=span)) is None or found.clusters < _FEWEST_PROMPTS:
            return None
        ends.append(found)
    return Gain(key, ends[0].mean, ends[1].mean, unpaired_difference(ends[1], ends[0]))


def _followed(stage: Stage) -> str | None:
    """A policy's reward from a judge is left out: it may be relative to its group, and then its mean never moves."""
    keys = ("accuracy", "reward") if stage.trains_judge else ("accuracy", "win_rate")
    return next((key for key in keys if stage.train and stage.train[-1].get(key) is not None), None)


def _failure(stage: Stage) -> Finding | None:
    return Finding("no_gradient", "error", stage.record.failure) if stage.record and stage.record.failure else None


def _truncation(stage: Stage) -> Finding | None:
    steps = compared_steps(stage.train)[1]
    cut = sum((step.get("samples") or 0) * (step.get("truncated") or 0) for step in steps)
    return truncation(round(cut), sum(step.get("samples") or 0 for step in steps), "--rollout.max_new_tokens")


def _from_rollouts(stage: Stage) -> Iterator[Finding]:
    with suppress(*DAMAGED):  # the page says which file is damaged
        steps = compared_steps(stage.train)[1] if stage.trains_judge else []
        found = diagnose(choices_in(groups_of(stage.folder, steps)))
        # A collapse in the last steps explains the biases of those just before them.
        yield from found if all(sign.code != "one_letter" for sign in _current_signs(stage)) else ()
        yield from filter(None, [stock_rubric(_own_rubrics(groups_of(stage.folder, steps)))])
        gain = measure_gain(stage)
        if gain and gain.change.low <= 0 and (gain.change.high < 0 or gain.last < _LITTLE_TO_GAIN):
            remedy = "Lower the learning rate" if gain.change.high < 0 else "Train for longer, or on more prompts"
            yield Finding("no_gain", "warning", str(gain), f"{remedy}, and measure on held-out data.")


def _own_rubrics(groups: Iterable[Group]) -> Iterator[tuple[Hashable, str]]:
    for group in groups:
        prompt = pair.conversation if (pair := recover_pair(group["prompt"])) else group["prompt"]
        rubrics = (sample.get("rubric") for sample in group["samples"])
        yield from ((prompt, rubric) for rubric in rubrics if rubric and rubric not in group["prompt"])


RULES = (_failure, missing_gradient, _current_signs, _truncation, _from_rollouts, drift, audit_findings)
