"""Watches OpenRLHF's trainers from inside their processes, and writes what they do to the run folder.

No wrapper here changes a rollout, a reward or a gradient. Only an audit can stop a run.
"""

from __future__ import annotations

import inspect
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.policy_rewards.base import split_judged
from rubric_rm.runs import history
from rubric_rm.runs.folder import read_audits
from rubric_rm.training.patches.rewards import Output, split_episodes
from rubric_rm.training.patches.table import current_options

_Call = Callable[..., Any]
# Only a Hugging Face copy that holds this file is ever removed, so those that were written to be kept stay.
MARKER = ".rotates"
_EXPORT = re.compile(r"(best_)?global_step(\d+)_hf")


def _after_step(step: _Call, trainer: Any, args: Any, kwargs: Any) -> Any:
    run = _run()
    format = None if current_options().policy else read_format(run) or get_format("rubric")
    groups = _groups(args[0], trainer.tokenizer, trainer.args.rollout.n_samples_per_prompt, format)
    status, number = step(*args, **kwargs)
    summary = history.summarise(groups)
    status["zero_variance_groups"] = summary["zero_variance"]  # for wandb and TensorBoard, which skip a None
    if current_options().is_verbose:
        history.save_rollouts(run, number, groups)
    figures = {
        "entropy": _entropy(args[0]),
        # Without a reference model OpenRLHF logs a KL of 0, which it has not measured.
        "kl": status.get("kl") if trainer.args.algo.kl.init_coef > 0 else None,
        "grad_norm": status.get("actor_grad_norm"),
        "optimizer_steps": status.get("optimizer_steps", 0),  # an actor that is still frozen reports nothing
    }
    if figures["entropy"] is not None:
        status["entropy"] = figures["entropy"]
    history.append_metrics(run, "train", number, {**summary, **figures, "trainer": _numbers(status)})
    return status, number


def count_optimizer_steps(train: _Call, trainer: Any, args: Any, kwargs: Any) -> Any:
    """Of the whole run so far, since a checkpoint restores DeepSpeed's count."""
    return {**train(*args, **kwargs), "optimizer_steps": trainer.actor.model.global_steps}


class _HeldOutLogs(dict[str, Any]):
    """OpenRLHF's figures, with the samples behind them. In an asynchronous run they are sent to another process."""

    samples: Sequence[Any] = ()


def add_held_out_accuracy(compute: _Call, _: None, args: Any, kwargs: Any) -> Any:
    # OpenRLHF's own pass1 is the mean reward, and it leaves out a reward's extra logs.
    logs, samples = _HeldOutLogs(compute(*args, **kwargs)), args[1]
    for key in ("accuracy", "format"):
        if samples and key in samples[0].info:
            logs[f"eval_{key}"] = fmean(sample.info[key].item() for sample in samples)
    if current_options().policy and current_options().is_verbose:
        logs.samples = samples
    return logs


def _after_evaluation(save_best: _Call, trainer: Any, args: Any, kwargs: Any) -> Any:
    """An audit comes after the step's checkpoint, so a run that it stops loses nothing."""
    run, logs, number, faults = _run(), _numbers(args[0]), args[1], list[str]()
    figures: history.Metrics = {key: logs[f"eval_{key}"] for key in ("accuracy", "format") if f"eval_{key}" in logs}
    if groups := _groups(args[0].samples, trainer.tokenizer, trainer.args.eval.n_samples_per_prompt, None):
        history.save_rollouts(run / history.HELD_OUT_FOLDER, number, groups)
        figures["reward"] = history.summarise(groups)["reward"]
    try:
        if groups and current_options().audit:
            from rubric_rm.runs.live_audit import LiveAudit

            figures["audit_score"], faults = LiveAudit.model_validate_json(current_options().audit).run(run)
    finally:
        history.append_metrics(run, "eval", number, {**figures, "trainer": logs})
    if faults:
        raise RubricRMError(f"At step {number}: {faults[0]}")
    return save_best(*args, **kwargs)


def watch_trainer(init: _Call, trainer: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    step, save_best = trainer.train_step, trainer.save_best_checkpoint
    trainer.train_step = lambda *args, **kwargs: _after_step(step, trainer, args, kwargs)
    trainer.save_best_checkpoint = lambda *args, **kwargs: _after_evaluation(save_best, trainer, args, kwargs)


def after_supervised_step(log: _Call, trainer: Any, args: Any, kwargs: Any) -> Any:
    if trainer.strategy.is_rank_0():
        logs = _numbers(args[3])
        figures = {"loss": logs.get("loss_mean"), "grad_norm": logs.get("grad_norm"), "optimizer_steps": args[1]}
        history.append_metrics(_run(), "train", args[1], {**figures, "trainer": logs})
    return log(*args, **kwargs)


def after_save(save: _Call, strategy: Any, args: Any, kwargs: Any) -> Any:
    result = save(*args, **kwargs)
    if strategy.is_rank_0():
        saved, ckpt = Path(args[2]), strategy.args.ckpt
        if format := read_format(_run()):
            write_format(format, saved)
        if saved.parent == Path(ckpt.path) and current_options().is_verbose:
            rotate_exports(saved, ckpt.max_num, [audit["best_step"] for audit in read_audits(_run()).values()])
    return result


def _run() -> Path:
    # A job without a run folder records in a temporary one, which its driver has made on one node only.
    (folder := Path(current_options().run_folder)).mkdir(parents=True, exist_ok=True)
    return folder


async def ask_for_logprobs(execute: _Call, _: Any, args: Any, kwargs: Any) -> Any:
    # The loss reads them only with importance-sampling correction, which asks for them itself.
    if current_options().is_verbose:
        inspect.signature(execute).bind(*args, **kwargs).arguments["sampling_params"].logprobs = 1
    return await execute(*args, **kwargs)


def _entropy(samples: list[Any]) -> float | None:
    """The mean surprise of the sampled tokens estimates the policy's entropy, and costs no pass of the model."""
    if any(sample.rollout_log_probs is None for sample in samples):  # a user's own agent may return none
        return None
    surprise = -sum(float(sample.rollout_log_probs[sample.action_mask.bool()].sum()) for sample in samples)
    return surprise / max(sum(int(sample.action_mask.sum()) for sample in samples), 1)


def _groups(samples: Sequence[Any], tokenizer: Any, size: int, format: Format | None) -> list[dict[str, Any]]:
    """OpenRLHF keeps a prompt's samples next to each other, and groups them by position as this does."""
    return [_group(samples[start : start + size], tokenizer, format) for start in range(0, len(samples), size)]


def _group(samples: Sequence[Any], tokenizer: Any, format: Format | None) -> dict[str, Any]:
    prompt, saved = samples[0].prompts[0], [_sample(sample, tokenizer, format) for sample in samples]
    group = {"prompt": prompt, "label": split_judged(samples[0].labels[0])[0], "samples": saved}
    if (options := current_options()).agent:
        opening, pieces = split_episodes([_as_output(sample, tokenizer) for sample in samples], tokenizer)
        group["samples"] = [sample | {"segments": segments} for sample, segments in zip(saved, pieces, strict=True)]
        if opening and opening != prompt and not options.images:  # whose tokens would fill the opening
            group |= {"prompt": opening, "dataset_prompt": prompt}
    return group


def _as_output(sample: Any, tokenizer: Any) -> Output:
    """OpenRLHF keeps only a mask of the action ranges, in which an end token alone parts two actions that touch."""
    tokens, end = sample.sequences[0].tolist(), getattr(tokenizer, "eos_token_id", None)
    ranges: list[tuple[int, int]] = []
    for place in (sample.action_mask[0].nonzero().flatten() + 1).tolist():
        goes_on = ranges and ranges[-1][1] == place and tokens[place - 1] != end
        start = ranges.pop()[0] if goes_on else place
        ranges.append((start, place + 1))
    return {"observation_tokens": tokens, "action_ranges": ranges}


def _sample(sample: Any, tokenizer: Any, format: Format | None) -> dict[str, Any]:
    tokens = sample.sequences[0, 1:][sample.action_mask[0].bool()].tolist()
    completion = tokenizer.decode(tokens, skip_special_tokens=False)
    judgment = format.parse(completion, sample.prompts[0]) if format else None
    judged = split_judged(sample.labels[0])[1]
    return {
        "completion": completion,
        "tokens": len(tokens),
        "truncated": bool(sample.truncated.item()),
        **({"verdict": judgment.verdict, "flaw": judgment.flaw, "rubric": judgment.rubric} if judgment else {}),
        "reward": None if sample.rewards is None else sample.rewards.item(),
        "logs": {key: float(value.item()) for key, value in sample.info.items() if value.numel() == 1},
        **({"judged": judged} if judged else {}),
    }


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in logs.items() if isinstance(value, int | float)}


def rotate_exports(saved: Path, keep: int, best_steps: Collection[int] = ()) -> None:
    """After `saved` is complete, leave the latest `keep` of its kind, or of the best models only itself.

    OpenRLHF removes old DeepSpeed checkpoints, but keeps every Hugging Face copy that `--ckpt.save_hf` writes. Those of
    the `best_steps` by audits stay, so that they can be exported.
    """
    if not (own := _EXPORT.fullmatch(saved.name)):
        return
    (saved / MARKER).touch()
    matches = (_EXPORT.fullmatch(marker.parent.name) for marker in saved.parent.glob(f"*/{MARKER}"))
    others = [match for match in matches if match and match[1] == own[1] and match[0] != saved.name]
    others.sort(key=lambda match: int(match[2]), reverse=True)
    for match in others[0 if own[1] else max(keep - 1, 0) :]:
        if int(match[2]) not in best_steps:
            shutil.rmtree(saved.parent / match[0])
