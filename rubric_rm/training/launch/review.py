"""All that is checked and worked out before a run starts, the same for a dry run, a pilot and a real one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.runs.folder import earlier_run
from rubric_rm.training.checks.data import Checked, cautions, preflight
from rubric_rm.training.checks.flags import checked_settings
from rubric_rm.training.checks.memory import check_cpu_memory, check_gpu_memory, check_host_memory
from rubric_rm.training.checks.reward import ask_judge_once, policy_cautions
from rubric_rm.training.launch.forecast import Forecast, forecast
from rubric_rm.training.launch.job import Notify
from rubric_rm.training.machine import AUTOSCALING_VARIABLE, cluster_gpus, count_gpus
from rubric_rm.training.patches.prompts import reward_of
from rubric_rm.training.plan.flags import shares_prompts
from rubric_rm.training.plan.memory import Lengths, Workload
from rubric_rm.training.plan.model import ModelShape, load_tokenizer, read_shape
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.settings import Settings, check_gpus, gpus_needed, role_sizes, scaled_intervals, warms_up

Purpose = Literal["run", "dry_run", "pilot"]
_WARNING = "Warning: "


@dataclass(frozen=True)
class Reviewed:
    # With the flags that the rows have decided.
    plan: Plan
    settings: Settings
    checked: Checked
    forecast: Forecast


def review(plan: Plan, purpose: Purpose, progress: Progress, notify: Notify, *, check_memory: bool = True) -> Reviewed:
    warnings: list[str] = []

    def say(line: str) -> None:
        notify(line)
        warnings.extend([line.removeprefix(_WARNING)] * line.startswith(_WARNING))

    settings = checked_settings(plan.trainer, plan.flags)
    shapes = _shapes(plan, settings, purpose, say)
    tokenizer = _tokenizer(plan, settings, purpose, say)
    checked = preflight(plan, settings, tokenizer, progress)
    for caution in (*checked.cautions, *cautions(plan, settings, tokenizer)):
        say(caution)
    for caution in policy_cautions(plan, settings) if plan.has_policy_prompts else ():
        say(caution)
    plan = _settle_flags(plan, settings, checked, say)
    settings = checked_settings(plan.trainer, plan.flags)
    work = _workload(plan, settings, checked, shapes)
    earlier = earlier_run(plan.out)
    if not (purpose == "run" and earlier and earlier.finished):
        # A run that has reached a checkpoint has shown more than the estimate can.
        for warning in _hardware_warnings(plan, work, purpose, refuse=check_memory and earlier is None):
            say(_WARNING + warning)
        if plan.has_policy_prompts:
            progress("Asking the judge", 0, None)
            for line in ask_judge_once(plan, load=purpose == "dry_run" and plan.device == "cpu"):
                say(line)
    made = forecast(plan, settings, checked, work)
    # A run in CPU mode is a trial, which is expected to be short.
    for warning in made.warnings if purpose == "dry_run" or (purpose == "run" and plan.device == "gpu") else ():
        notify(_WARNING + warning)
    return Reviewed(plan, settings, checked, replace(made, warnings=warnings + made.warnings))


def check_hardware(plan: Plan, settings: Settings) -> None:
    """Refuse a real run for which there are too few GPUs, real or logical."""
    if plan.address and not os.environ.get(AUTOSCALING_VARIABLE):
        check_gpus(settings, cluster_gpus(plan.address), f"the cluster at {plan.address}", plan.device)
    elif plan.address or plan.device == "cpu":
        return
    elif plan.trainer == "ppo":
        check_gpus(settings, count_gpus(), "this machine", plan.device)
    elif not count_gpus():
        raise RubricRMError("SFT and DPO run on this machine's GPUs, and it has none. Add --device cpu, or --dry-run.")
    elif plan.hardware.gpus != count_gpus():
        raise RubricRMError(
            f"--gpus is {plan.hardware.gpus}, but SFT and DPO take all the GPUs that they see, which here are "
            f"{count_gpus()}. Choose among them with CUDA_VISIBLE_DEVICES."
        )


def _shapes(plan: Plan, settings: Settings, purpose: Purpose, say: Notify) -> dict[str, ModelShape | None]:
    """Each role's model. Reading it refuses one that is missing."""
    roles = role_sizes(settings) if plan.trainer == "ppo" else ["ref"] * (plan.trainer == "dpo")
    named = {role: getattr(getattr(settings, role), "model_name_or_path", None) for role in roles}
    shapes = {"actor": read_shape(plan.model)}
    for role, model in named.items():
        if model and model != plan.model:
            shapes[role] = read_shape(model, f"--{role}.model_name_or_path")
    folder = Path(plan.model)
    if folder.is_dir() and not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        message = f"{folder} has a config.json but no weights. Download the rest of the model before the run."
        if purpose != "dry_run":
            raise RubricRMError(message)
        say(_WARNING + message)
    return shapes


def _tokenizer(plan: Plan, settings: Settings, purpose: Purpose, say: Notify) -> Any:
    """A dry run is often made away from the cluster, without the right to download the model."""
    try:
        tokenizer = load_tokenizer(plan.model)
    except RubricRMError as error:
        if purpose != "dry_run":
            raise
        say(f"{_WARNING}lengths were not checked, and every row is taken to fill --data.max_len. {error}")
        return None
    if template := getattr(settings.data, "tokenizer_chat_template", None):
        tokenizer.chat_template = template  # as OpenRLHF's supervised trainers will
    return tokenizer


def _settle_flags(plan: Plan, settings: Settings, checked: Checked, say: Notify) -> Plan:
    flags = plan.flags | scaled_intervals(plan.flags, checked.schedule)
    if checked.left_over:
        say(f"Leaving out the last {checked.left_over} rows, so that the final batch splits evenly among the ranks.")
        flags["data.max_samples"] = [str(checked.rows)]
    warm_up, earlier = "actor." * (plan.trainer == "ppo") + "lr_warmup_ratio", earlier_run(plan.out)
    is_as_started = earlier is not None and earlier.flags.get(warm_up) == flags.get(warm_up)
    if checked.schedule.optimizer_steps == 1 and warms_up(plan.trainer, settings) and not is_as_started:
        if warm_up in flags:
            raise RubricRMError(
                "The run has one optimizer step, whose learning rate is 0 in the warm-up, so nothing would be "
                f"learned. Give --{warm_up} 0, or lower --train.batch_size ({settings.train.batch_size})."
            )
        say("The run has one optimizer step, so it goes without a warm-up, which would make that step's rate 0.")
        flags[warm_up] = ["0"]
    return replace(plan, flags=flags)


def _workload(
    plan: Plan, settings: Settings, checked: Checked, shapes: dict[str, ModelShape | None]
) -> Workload | None:
    known = {role: shape for role, shape in shapes.items() if shape}
    if known.keys() != shapes.keys():
        return None
    sizes, lengths = checked.sizes, None
    if sizes and plan.trainer != "ppo":
        lengths = Lengths(sizes.longest, sizes.longest_target)
    # A user's agent may take many turns, up to --data.max_len.
    elif sizes and settings.rollout.max_new_tokens and (reward_of(settings) or not settings.train.agent_func_path):
        lengths = Lengths(sizes.longest + settings.rollout.max_new_tokens, settings.rollout.max_new_tokens)
    shares = shares_prompts(plan.trainer, plan.flags, plan.device)
    return Workload(plan.trainer, settings, known.pop("actor"), lengths, plan.device, plan.hardware.gpus, shares, known)


def _hardware_warnings(plan: Plan, work: Workload | None, purpose: Purpose, *, refuse: bool) -> Iterator[str]:
    if work is None:
        yield "memory was not estimated, because the model's config does not give its layers, width and heads."
    elif purpose == "pilot":
        if plan.device == "cpu":
            check_cpu_memory(work, refuse=refuse, roles=("engine",))
    elif plan.device == "gpu":
        needed = sum(gpus_needed(work.settings).values()) if plan.trainer == "ppo" else 0
        if not plan.address and 0 < count_gpus() < needed:
            yield f"The run needs {needed} GPUs, and this machine has {count_gpus()}."
        # A guess at the card may stop a plan, but not a run.
        is_guess = plan.hardware.is_assumed and (purpose == "run" or plan.address is not None)
        yield from check_gpu_memory(work, plan.hardware, refuse=refuse and not is_guess)
        if count_gpus() and not plan.is_remote:
            yield from check_host_memory(work)
    elif not plan.is_remote and (warning := check_cpu_memory(work, refuse=refuse)) and purpose == "dry_run":
        yield warning
