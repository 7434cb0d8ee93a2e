"""Whether a run would learn, by a pilot's samples, and whether one that ended without an error has learned."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rubric_rm.analysis.diagnosis import Choice, collapse
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.formats import Format
from rubric_rm.rewards.scoring import read_label
from rubric_rm.runs.flags import Trainer
from rubric_rm.runs.history import Group, Metrics, optimizer_steps, read_metrics, summarise
from rubric_rm.training.plan.settings import Settings, warms_up

Advice = Literal["go_ahead", "cold_start", "raise_limit", "collapsed", "no_signal"]
_Sample = dict[str, Any]

_MOST_CUT, _LEAST_WELL_FORMED, _LEAST_GRADIENT, _SOLVED = 0.25, 0.2, 0.1, 0.9
_FEW_PROMPTS = 16
_OPENING_TAG = re.compile(r"\s*(<\w+)")

# These take a sample's advantage from the other samples of its prompt.
_BY_GROUP = ("group_norm", "dr_grpo", "rloo", "reinforce_baseline")


@dataclass(frozen=True)
class Pilot:
    """Shares run from 0 to 1, and are None where the run has no such thing."""

    advice: Advice
    reason: str
    prompts: int
    samples: int
    well_formed: float | None
    accuracy: float | None
    # Of the samples with a verdict, those that name A.
    verdict_a: float | None
    truncated: float
    # The prompts whose samples do not all earn the same, and that dynamic filtering would keep.
    groups_with_gradient: float
    reward: float
    # One sample in full: `prompt`, `label`, `output`, `parse`, `reward` and the reward's `logs`.
    example: dict[str, Any]

    def lines(self) -> list[str]:
        example = self.example
        shares = {
            "Well-formed": self.well_formed,
            "Accuracy": self.accuracy,
            "Verdicts for A": self.verdict_a,
            "Truncated": self.truncated,
            "Groups with a gradient": self.groups_with_gradient,
        }
        parse = ", ".join(f"{key} {value!r}" for key, value in (example["parse"] or {}).items())
        logs = ", ".join(f"{key} {value:g}" for key, value in example["logs"].items())
        return [
            *("--- Prompt", example["prompt"], "--- Output", example["output"]),
            *(("--- Parse", parse) if parse else ()),
            *("--- Reward", f"{example['reward']:g} with the label {example['label']!r}" + f" ({logs})" * bool(logs)),
            f"--- All {self.samples} samples of {self.prompts} prompts",
            *(f"{name:<24}{share:.0%}" for name, share in shares.items() if share is not None),
            f"{'Mean reward':<24}{self.reward:.3f}",
            self.reason,
        ]


def assess(
    groups: list[Group], format: Format | None, *, is_recorded: bool = True, kept: Sequence[float] | None = None
) -> Pilot:
    """`format` is None for a policy. One that the data does not record is a guess, and only the reward is believed.

    `kept` is the range of dynamic filtering.
    """
    samples = [sample for group in groups for sample in group["samples"]]
    if not all(math.isfinite(sample["reward"]) for sample in samples):
        raise RubricRMError("The reward is not a finite number for some samples, which would ruin the run. Mend it.")
    if format:
        for sample in samples:
            judgment = format.parse(sample["completion"], sample["prompt"])
            sample.update(verdict=judgment.verdict, flaw=judgment.flaw, rubric=judgment.rubric)
    figures = summarise(groups)
    logged = [sample["logs"]["format"] for sample in samples if "format" in sample["logs"]]
    figures["format"] = fmean(logged) if logged else figures["format"] if is_recorded or figures["format"] else None
    if (
        figures["accuracy"] is None
        and figures["verdict_a"] is not None
        and all(read_label(s["label"]) for s in samples)
    ):
        figures["accuracy"] = fmean(sample["verdict"] == read_label(sample["label"]) for sample in samples)
    # With one sample a prompt, as in PPO, an advantage comes from the differences between prompts.
    differ = float(len({sample["reward"] for sample in samples}) > 1)
    figures["differ"] = differ if figures["zero_variance"] is None else 1 - figures["zero_variance"]
    figures["gradient"] = fmean(_is_trained_on(c["samples"], kept) for c in groups) if kept else figures["differ"]
    advice, reason = _advise(figures, groups, format)
    # A sample like most of the others, and not a lucky one.
    shown = sorted(samples, key=lambda sample: sample["reward"])[len(samples) // 2]
    return Pilot(
        advice=advice,
        reason=reason + f" {len(groups)} prompts are few, so try --pilot 64." * (len(groups) < _FEW_PROMPTS),
        prompts=len(groups),
        samples=len(samples),
        well_formed=figures["format"],
        accuracy=figures["accuracy"],
        verdict_a=figures["verdict_a"],
        truncated=figures["truncated"],
        groups_with_gradient=figures["gradient"],
        reward=figures["reward"],
        example={
            "prompt": shown["prompt"],
            "label": shown["label"],
            "output": shown["completion"],
            "parse": {key: shown[key] for key in ("verdict", "flaw", "rubric")} if format else None,
            "reward": shown["reward"],
            "logs": {key: value for key, value in shown["logs"].items() if math.isfinite(value)},
        },
    )


def _is_trained_on(group: list[_Sample], kept: Sequence[float]) -> bool:
    scores = [sample["score"] for sample in group]
    is_kept = None in scores or kept[0] < fmean(scores) < kept[1]
    return is_kept and len({sample["reward"] for sample in group}) > 1


def _advise(figures: dict[str, Any], groups: list[Group], format: Format | None) -> tuple[Advice, str]:
    samples = [sample for group in groups for sample in group["samples"]]
    gradient, well_formed = figures["gradient"], figures["format"]
    if (figures.get("failure_rate") or 0) > 0.5:
        return "no_signal", (
            f"No signal: {figures['failure_rate']:.0%} of the judge's calls gave no verdict. Check --judge.format and "
            "--judge.max_new_tokens."
        )
    cut = _cut(samples) if well_formed is None else _cut_on_the_way(samples, format)
    if len(cut) > _MOST_CUT * len(samples):
        return "raise_limit", (
            f"Raise a limit: {figures['truncated']:.0%} of the outputs were cut off, the longest at "
            f"{max(sample['tokens'] for sample in samples)} tokens. Raise --rollout.max_new_tokens and --data.max_len."
        )
    # A user's own reward, which logs no format, may pay for another layout.
    pays_otherwise = gradient >= _LEAST_GRADIENT and all("format" not in sample["logs"] for sample in samples)
    if well_formed is not None and well_formed < _LEAST_WELL_FORMED and not pays_otherwise:
        return "cold_start", (
            f"Cold-start first: {well_formed:.0%} of the outputs are well-formed, so RL would have "
            f"{'little' if gradient else 'no'} signal. Train sft_traces on this data or on a teacher's traces, and "
            "give --model its result."
        )
    choices = [
        Choice(number, "AB".index(sample["verdict"]), "AB".index(label), None)
        for number, group in enumerate(groups)
        for sample in group["samples"]
        if sample.get("verdict") and (label := read_label(sample["label"]))
    ]
    if collapsed := collapse(choices):
        return "collapsed", (
            f"{collapsed.evidence} Cold-start on both orders of each pair (`prepare --both-orders`), go back to an "
            "earlier checkpoint, or add --position_consistency soft."
        )
    if gradient >= _LEAST_GRADIENT:
        return "go_ahead", f"Go ahead: {gradient:.0%} of the groups would give a gradient. Repeat this without --pilot."
    cause = "Check the reward on the sample above, or raise --rollout.temperature or --rollout.n_samples_per_prompt."
    if figures["differ"] >= _LEAST_GRADIENT:
        cause = (
            f"The rewards differ in {figures['differ']:.0%}, but dynamic filtering drops those whose mean score is not "
            "inside --algo.dynamic_filtering_range. Widen it, or add --algo.dynamic_filtering_enable false."
        )
    elif (figures["accuracy"] or 0) >= _SOLVED:
        cause = "The model is right already, so it needs harder rows: `rubric-rm filter` finds them."
    elif (figures.get("tie_rate") or 0) >= _SOLVED:
        cause = "The judge ties nearly every pair, as a collapsed one does. Check it with `rubric-rm eval`."
    return "no_signal", f"No signal: {gradient:.0%} of the groups would give a gradient. {cause}"


def _cut(samples: list[_Sample]) -> list[_Sample]:
    return [sample for sample in samples if sample["truncated"] and not sample["logs"].get("format")]


def _cut_on_the_way(samples: list[_Sample], format: Format | None) -> list[_Sample]:
    """Those that more tokens might have saved. A model that ignores the layout runs into any limit."""
    if format and (opening := _OPENING_TAG.match(format.target(Pair.of("?", "a", "b", "A")))):
        return [sample for sample in _cut(samples) if _has_begun(sample, opening[1])]
    ended = [sample.get("verdict") or sample["logs"].get("format") for sample in samples if not sample["truncated"]]
    return [] if len(ended) >= len(samples) / 10 and not any(ended) else _cut(samples)


def _has_begun(sample: _Sample, opening: str) -> bool:
    text = sample["completion"].strip()
    is_thinking = "<think>" in sample["prompt"][-20:] + text and "</think>" not in text
    return is_thinking or opening in text or (bool(text) and opening.startswith(text))


def require_learning(run: Path, trainer: Trainer, settings: Settings, *, require_gradient: bool = True) -> None:
    """OpenRLHF logs a step, and saves the model, whether or not the optimizer did anything."""
    history = read_metrics(run)
    taken, is_filtered = optimizer_steps(history), trainer == "ppo" and settings.algo.dynamic_filtering_enable
    if taken <= warms_up(trainer, settings):
        found = "only one optimizer step, whose learning rate is 0 in the warm-up" if taken else "no optimizer step"
        cause = f"Lower --train.batch_size ({settings.train.batch_size}), or give more rows."
        if is_filtered:
            cause = (
                f"Dynamic filtering kept {sum(step['samples'] for step in history)} samples, since the others' rewards "
                f"did not differ within a prompt, and a step takes {settings.train.batch_size}. Lower "
                "--train.batch_size, or add --algo.dynamic_filtering_enable false. --pilot 64 shows the rewards."
            )
        raise RubricRMError(f"Nothing was learned: the run took {found}. {cause}")
    key = "policy_loss" if trainer == "ppo" else "loss_mean"
    trained = [step["trainer"] for step in history if key in step["trainer"]]
    if trained and not math.isfinite(loss := trained[-1][key]):
        raise RubricRMError(f"Training diverged: the last loss is {loss}. Lower the learning rate, and start again.")
    if require_gradient and trainer == "ppo" and trained and _had_no_advantage(trained, settings):
        raise RubricRMError(
            "Nothing was learned: no sample had an advantage, because each prompt's samples all earned the same "
            "reward. `rubric-rm train` with --pilot 32 says why, and what to change."
        )


def _had_no_advantage(steps: list[Metrics], settings: Settings) -> bool:
    """From the rewards after length penalties. Rounding, a KL loss or a critic gives such a run a gradient too."""
    if settings.algo.advantage.estimator in _BY_GROUP:
        return all(step.get("group_reward_std") == 0 for step in steps)
    is_flat = all(step.get("rollout/reward_std") == 0 for step in steps)
    return is_flat and len({step["rollout/reward_mean"] for step in steps}) == 1
