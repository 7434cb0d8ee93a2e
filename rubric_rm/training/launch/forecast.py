"""What a run will do and cost, as `train --dry-run` prints it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rubric_rm.core.errors import RubricRMError
from rubric_rm.training.checks.data import Checked
from rubric_rm.training.checks.flags import prompts_that_split_evenly
from rubric_rm.training.checks.reward import judge_calls_per_prompt
from rubric_rm.training.plan.memory import GIB, Footprint, Workload, engine_gib, estimate_memory
from rubric_rm.training.plan.model import read_shape
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config
from rubric_rm.training.plan.settings import Settings, gpus_needed, role_sizes

_FEWEST_ROLLOUTS = 10
_JUDGE_REPLY = 4096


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

    def lines(self) -> list[str]:
        """For people. The warnings have been printed already."""
        tokens, peaks = self.tokens, ", ".join(f"{role} {peak:.1f}" for role, peak in self.gpu_memory_gib.items())
        where = f"on each of {self.gpus} x {self.card_gib:g} GiB" if self.card_gib else "in CPU mode"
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
            "Peak memory": peaks and f"{peaks} GiB, estimated, {where}",
        }
        return [f"{name:<18}{fact}" for name, fact in facts.items() if fact]


def forecast(plan: Plan, settings: Settings, checked: Checked, work: Workload | None) -> Forecast:
    """`work` is None for a model whose dimensions are unknown."""
    schedule, is_ppo, on_gpu = checked.schedule, plan.trainer == "ppo", plan.device == "gpu"
    checkpoints = schedule.steps // settings.ckpt.save_steps if settings.ckpt.save_steps > 0 else 0
    # SFT and DPO evaluate once an epoch unless told otherwise.
    unasked = 0 if is_ppo else settings.train.max_epochs
    evaluations = schedule.steps // settings.eval.steps if settings.eval.steps > 0 else unasked
    evaluations *= bool(settings.eval.dataset)
    calls = judge_calls_per_prompt(plan, settings) * settings.rollout.batch_size if plan.has_policy_prompts else 0
    peaks = estimate_memory(work, plan.hardware.card_gib) if work else {}
    made = Forecast(
        rows=checked.rows,
        rollouts=schedule.rollouts,
        optimizer_steps=schedule.optimizer_steps,
        checkpoints=checkpoints,
        evaluations=evaluations,
        disk_gib=round(_disk(work, checkpoints, keeps_best=is_ppo and evaluations > 0) / GIB, 3) if work else None,
        judge_calls_per_step=calls,
        tokens=_tokens(plan, settings, checked),
        gpus=0 if not on_gpu else sum(gpus_needed(settings).values()) if is_ppo else plan.hardware.gpus,
        card_gib=plan.hardware.card_gib if on_gpu else None,
        gpu_memory_gib=peaks | (_judge_memory(plan, settings) if on_gpu and settings.judge_gpus else {}),
        warnings=[],
    )
    return replace(made, warnings=[*_schedule_warnings(plan, settings, made), *_room_warnings(plan, made)])


def _tokens(plan: Plan, settings: Settings, checked: Checked) -> dict[str, int | None]:
    rows, sizes, is_ppo = checked.rows, checked.sizes, plan.trainer == "ppo"
    passes, generated = settings.train.num_episodes if is_ppo else settings.train.max_epochs, 0
    if is_ppo:
        each = settings.rollout.max_new_tokens or settings.data.max_len - (sizes.total // rows if sizes else 0)
        generated = passes * rows * settings.rollout.n_samples_per_prompt * each
    return {
        "longest_row": sizes.longest if sizes else None,
        "mean_row": round(sizes.total / rows / (2 if plan.trainer == "dpo" else 1)) if sizes else None,
        "data": passes * sizes.total if sizes else None,
        "generated": generated,
    }


def _disk(work: Workload, checkpoints: int, *, keeps_best: bool) -> float:
    ckpt, total = work.settings.ckpt, 0.0
    kept = min(checkpoints, ckpt.max_num) + (keeps_best and ckpt.best_metric_key != "none")
    for role in {"actor", "critic"} & set(role_sizes(work.settings) if work.trainer == "ppo" else ["actor"]):
        own = Footprint(work.others.get(role, work.model), work.settings, work.device == "gpu")
        # ZeRO-3 rebuilds the weights that it trains from their float32 copy.
        weights = own.model.parameters - (own.trainable if work.settings.ds.zero_stage == 3 else 0)
        total += 0 if ckpt.disable_ds else kept * (own.width * weights + own.optimizer_width * own.trainable)
        exported = own.trainable if work.settings.ds.lora.rank else own.model.parameters
        total += (1 + kept * ckpt.save_hf) * own.width * exported if role == "actor" else 0
    return total


def _judge_memory(plan: Plan, settings: Settings) -> dict[str, float]:
    with suppress(RubricRMError):
        if (config := reward_config(plan.flags)) and (shape := read_shape(str(config.judge), "--judge")):
            # vLLM fits its context to the card, which must hold a prompt, two responses and the judge's reply.
            longest = settings.data.max_len + (settings.rollout.max_new_tokens or settings.data.max_len)
            given = config.engine_args.get("max_model_len")
            context = (
                given if isinstance(given, int) and given > 0 else longest + (config.max_new_tokens or _JUDGE_REPLY)
            )
            return {"judge": engine_gib(shape, context, config.tensor_parallel_size)}
    return {}


def _schedule_warnings(plan: Plan, settings: Settings, made: Forecast) -> Iterator[str]:
    if 0 < made.rollouts < _FEWEST_ROLLOUTS:
        yield (
            f"{made.rows:,} rows make only {made.rollouts} rollout{'s' * (made.rollouts > 1)}, so the model is seldom "
            f"sampled after it has changed. Lower --rollout.batch_size ({settings.rollout.batch_size:,}), or raise "
            "--train.num_episodes."
        )
    if not made.checkpoints:
        yield "No checkpoint is saved on the way, so a stopped run starts again. Add --ckpt.save_steps auto."
    if plan.trainer == "ppo" and not plan.trains_policy and not made.evaluations:
        remedy = "Add --eval.steps auto" if plan.data.held_out else "Prepare the data with --validation 0.02"
        yield f"No evaluation on held-out pairs is made. {remedy}."
    if plan.trainer == "ppo" and settings.algo.dynamic_filtering_enable:
        yield (
            "Dynamic filtering drops prompts whose mean score is at an end of its range, so the counts are upper "
            "bounds, and the learning rate's schedule will not reach its end. --pilot 64 measures the "
            "share that is kept."
        )
        if not settings.train.dynamic_batch_enable and (prompts := prompts_that_split_evenly(settings)) > 1:
            yield (
                f"Unless filtering leaves the last rollout a multiple of {prompts} prompts, its ranks will wait for "
                "each other for ever. Add --train.dynamic_batch_enable, or lower both micro-batch sizes."
            )
    if "data.prompt_probs" in plan.flags or "data.dataset_probs" in plan.flags:
        yield "Mixing by probabilities repeats rows, so the run will be longer than these counts say."


def _room_warnings(plan: Plan, made: Forecast) -> Iterator[str]:
    if made.card_gib and (judge := made.gpu_memory_gib.get("judge", 0)) > made.card_gib:
        yield f"Unless it is quantized, the judge needs {judge:.0f} GiB a GPU. Raise --judge.tensor_parallel_size."
    free = shutil.disk_usage(next(path for path in (plan.out, *plan.out.parents) if path.exists())).free / GIB
    if made.disk_gib and made.disk_gib > free:
        yield (
            f"Checkpoints and models take about {made.disk_gib:,.0f} GiB, and {plan.out} has {free:,.0f} free. Choose "
            "another --out, or lower --ckpt.max_num."
        )
