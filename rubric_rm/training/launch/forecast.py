"""What a run will do and cost, as `train --dry-run` prints it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.policy_rewards.loading import local_model
from rubric_rm.runs.flags import SHARING_FLAG
from rubric_rm.training.checks.data import Checked
from rubric_rm.training.checks.flags import prompts_that_split_evenly
from rubric_rm.training.plan.hours import Duration, Measured
from rubric_rm.training.plan.memory import GIB, Workload, disk_gib, engine_gib, estimate_memory
from rubric_rm.training.plan.model import read_shape
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config, users_agent

_FEWEST_ROLLOUTS = 10
_JUDGE_REPLY = 4096
_CHARACTERS_A_TOKEN = 4  # for the time, where there is no tokenizer


@dataclass(frozen=True)
class Forecast:
    """With dynamic filtering the counts are upper bounds. A figure that could not be worked out is None."""

    rows: int
    rollouts: int
    optimizer_steps: int
    checkpoints: int
    evaluations: int
    # The most that checkpoints and models take at one time.
    disk_gib: float | None
    judge_calls_per_step: int
    # The `longest_row` and `mean_row`, `data` for all passes over the rows, and `generated` at most. A row of DPO
    # counts with one response in the first two.
    tokens: dict[str, int | None]
    gpus: int
    card_gib: float | None
    # Each role's estimated peak on one of its GPUs. In CPU mode, the tensors of its process.
    gpu_memory_gib: dict[str, float]
    warnings: list[str]
    # Whether prompts are shared (`enabled`), and the share of the actor's tokens that this saves (`tokens_saved`).
    sharing: dict[str, Any] = field(default_factory=dict)
    # The least and the most, on what `assumptions` says.
    hours: tuple[float, float] | None = None
    gpu_hours: tuple[float, float] | None = None
    assumptions: str | None = None

    def lines(self) -> list[str]:
        """For people. The warnings have been printed already."""
        tokens, peaks = self.tokens, ", ".join(f"{role} {peak:.1f}" for role, peak in self.gpu_memory_gib.items())
        where = f"on each of {self.gpus} x {self.card_gib:g} GiB" if self.card_gib else "in CPU mode"
        saved = self.sharing.get("tokens_saved")
        facts = {
            "Rows": f"{self.rows:,}",
            "Rollouts": self.rollouts and f"{self.rollouts:,}",
            "Optimizer steps": f"{self.optimizer_steps:,}",
            "Checkpoints": f"{self.checkpoints:,}",
            "Evaluations": f"{self.evaluations:,}",
            "Disk": self.disk_gib is not None and f"about {self.disk_gib:,.1f} GiB for checkpoints and models",
            "Judge calls": self.judge_calls_per_step and f"{self.judge_calls_per_step:,} a step",
            "Tokens of data": tokens["data"]
            and f"{tokens['data']:,}, with {tokens['mean_row']:,} in a mean row and {tokens['longest_row']:,} at most",
            "Tokens generated": tokens["generated"] and f"at most {tokens['generated']:,}",
            "Shared prompts": saved and f"save about {saved:.0%} of the actor's tokens (--{SHARING_FLAG})",
            "Peak memory": peaks and f"{peaks} GiB, estimated, {where}",
        }
        return [*(f"{name:<18}{fact}" for name, fact in facts.items() if fact), *self.time_lines()]

    def time_lines(self) -> list[str]:
        if not self.hours:
            return []
        scale, unit = (60, "minutes") if self.hours[1] < 2 else (1, "hours")
        time = f"{_span(self.hours, scale)} {unit}" + (
            f", or {_span(self.gpu_hours)} GPU-hours" if self.gpu_hours else ""
        )
        return [f"{'Time':<18}{time}", f"{'Assumed':<18}{self.assumptions}"]


def _span(ends: tuple[float, float], scale: float = 1) -> str:
    return " to ".join(f"{float(f'{end * scale:.2g}'):,g}" for end in ends)


def forecast(plan: Plan, checked: Checked, work: Workload | None, measured: Measured | None = None) -> Forecast:
    """`work` is None for a model whose dimensions are unknown."""
    settings, schedule, is_ppo, on_gpu = plan.settings, checked.schedule, plan.trainer == "ppo", plan.device == "gpu"
    checkpoints = schedule.steps // settings.ckpt.save_steps if settings.ckpt.save_steps > 0 else 0
    # SFT and DPO evaluate once an epoch unless told otherwise.
    unasked = 0 if is_ppo else settings.train.max_epochs
    evaluations = schedule.steps // settings.eval.steps if settings.eval.steps > 0 else unasked
    evaluations *= bool(settings.eval.dataset)
    peaks, tokens = estimate_memory(work, plan.hardware.card_gib) if work else {}, _tokens(plan, checked)
    row = tokens["mean_row"] or checked.characters / checked.rows / _CHARACTERS_A_TOKEN
    limit = max(_output_limit(plan, row), 1)
    duration = work and Duration(work, schedule, checked.rows, row, limit, plan.hardware.card_gib, measured)
    hours = duration.hours() if duration else None
    made = Forecast(
        rows=checked.rows,
        rollouts=schedule.rollouts,
        optimizer_steps=schedule.optimizer_steps,
        checkpoints=checkpoints,
        evaluations=evaluations,
        disk_gib=disk_gib(work, checkpoints, keeps_best=is_ppo and evaluations > 0) if work else None,
        judge_calls_per_step=round(checked.calls_per_prompt * settings.rollout.batch_size) if is_ppo else 0,
        tokens=tokens,
        gpus=plan.gpus if on_gpu else 0,
        card_gib=plan.hardware.card_gib if on_gpu else None,
        gpu_memory_gib=peaks | (_judge_memory(plan) if on_gpu and settings.judge_gpus else {}),
        warnings=[],
        sharing={
            "enabled": bool(work and work.shares),
            "tokens_saved": round(duration.saving(), 3) if duration and is_ppo else None,
        },
        hours=hours,
        gpu_hours=(hours[0] * plan.gpus, hours[1] * plan.gpus) if hours and on_gpu else None,
        assumptions=duration.assumptions() if duration else None,
    )
    return replace(made, warnings=[Finding(code, "warning", *words) for code, *words in _warnings(plan, made)])


def _tokens(plan: Plan, checked: Checked) -> dict[str, int | None]:
    settings, rows, sizes, is_ppo = plan.settings, checked.rows, checked.sizes, plan.trainer == "ppo"
    passes = settings.train.num_episodes if is_ppo else settings.train.max_epochs
    samples = passes * rows * settings.rollout.n_samples_per_prompt if is_ppo else 0
    return {
        "longest_row": sizes.longest if sizes else None,
        "mean_row": round(sizes.total / rows / (2 if plan.trainer == "dpo" else 1)) if sizes else None,
        "data": passes * sizes.total if sizes else None,
        "generated": samples * _output_limit(plan, sizes.total / rows if sizes else 0),
    }


def _output_limit(plan: Plan, row_tokens: float) -> int:
    if plan.trainer != "ppo":
        return 0
    limit = None if users_agent(plan.flags) else plan.settings.rollout.max_new_tokens
    return int(limit or plan.settings.data.max_len - row_tokens)


def _judge_memory(plan: Plan) -> dict[str, float]:
    with suppress(RubricRMError):
        if (config := reward_config(plan.flags)) and (shape := read_shape(str(local_model(config)), "--judge")):
            # vLLM fits its context to the card, which must hold a prompt, two responses and the judge's reply.
            most, given = plan.settings.data.max_len, config.engine_args.get("max_model_len")
            needed = most + (plan.settings.rollout.max_new_tokens or most) + (config.max_new_tokens or _JUDGE_REPLY)
            context = given if isinstance(given, int) and given > 0 else needed
            return {"judge": engine_gib(shape, context, config.tensor_parallel_size)}
    return {}


def _warnings(plan: Plan, made: Forecast) -> Iterator[tuple[str, str, str]]:
    """Each as its code, its evidence and its remedy."""
    settings = plan.settings
    if 0 < made.rollouts < _FEWEST_ROLLOUTS:
        count = f"{made.rollouts} rollout{'s' * (made.rollouts > 1)}"
        evidence = f"{made.rows:,} rows make only {count}, so the model is seldom sampled after it has changed."
        remedy = f"Lower --rollout.batch_size ({settings.rollout.batch_size:,}), or raise --train.num_episodes."
        yield "few_rollouts", evidence, remedy
    if not made.checkpoints:
        evidence = "No checkpoint is saved on the way, so a stopped run starts again."
        yield "no_checkpoint", evidence, "Add --ckpt.save_steps auto."
    if plan.trainer == "ppo" and not plan.trains_policy and not made.evaluations:
        remedy = "Add --eval.steps auto." if plan.data.held_out else "Prepare the data with --validation 0.02."
        yield "no_evaluation", "No evaluation on held-out pairs is made.", remedy
    if plan.trainer == "ppo" and settings.algo.dynamic_filtering_enable:
        evidence = (
            "Dynamic filtering drops prompts whose mean score is at an end of its range, so the counts are upper "
            "bounds, and the learning rate's schedule will not reach its end."
        )
        yield "filtering", evidence, "--pilot 64 measures the share that is kept."
        if not settings.train.dynamic_batch_enable and (prompts := prompts_that_split_evenly(settings)) > 1:
            evidence = (
                f"Unless filtering leaves a last rollout of a multiple of {prompts} prompts, its ranks will hang."
            )
            yield "uneven_rollout", evidence, "Add --train.dynamic_batch_enable, or lower both micro-batch sizes."
    if plan.flags.keys() & {"data.prompt_probs", "data.dataset_probs"}:
        yield "mixing", "Mixing by probabilities repeats rows, so the run will be longer than these counts say.", ""
    if made.card_gib and (judge := made.gpu_memory_gib.get("judge", 0)) > made.card_gib:
        evidence = f"Unless it is quantized, the judge needs {judge:.0f} GiB a GPU."
        yield "judge_memory", evidence, "Raise --judge.tensor_parallel_size."
    free = shutil.disk_usage(next(path for path in (plan.out, *plan.out.parents) if path.exists())).free / GIB
    if made.disk_gib and made.disk_gib > free:
        evidence = f"Checkpoints and models take about {made.disk_gib:,.0f} GiB, and {plan.out} has {free:,.0f} free."
        yield "disk", evidence, "Choose another --out, or lower --ckpt.max_num."
