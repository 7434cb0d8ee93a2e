"""All that is checked and worked out before a run starts, the same for a dry run, a pilot and a real one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from rubric_rm.analysis.findings import Finding
from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.runs.folder import earlier_run
from rubric_rm.runs.live_audit import LiveAudit
from rubric_rm.training.checks.data import Checked, check_data
from rubric_rm.training.checks.memory import check_memory
from rubric_rm.training.checks.reward import try_judge
from rubric_rm.training.launch.forecast import Forecast, forecast
from rubric_rm.training.launch.job import Notify
from rubric_rm.training.machine import AUTOSCALING_VARIABLE, cluster_gpus, count_gpus
from rubric_rm.training.plan.flags import shares_prompts
from rubric_rm.training.plan.memory import Lengths, Workload
from rubric_rm.training.plan.model import ModelShape, load_tokenizer, read_shape
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import users_agent
from rubric_rm.training.plan.settings import check_gpus, role_sizes, scaled_intervals, warms_up

Purpose = Literal["run", "dry_run", "pilot"]
_Say = Callable[[Finding], None]


@dataclass(frozen=True)
class Reviewed:
    # With the flags that the rows have decided.
    plan: Plan
    checked: Checked
    # None for a model whose dimensions are unknown.
    work: Workload | None
    forecast: Forecast


def review(plan: Plan, purpose: Purpose, progress: Progress, notify: Notify, *, trust_estimate: bool) -> Reviewed:
    warnings: list[str] = []

    def say(finding: Finding) -> None:
        notify(f"Warning: {finding}" if finding.severity == "warning" else finding)
        warnings.extend([finding] * (finding.severity == "warning"))

    shapes = _shapes(plan, purpose, say)
    checked = check_data(plan, _tokenizer(plan, purpose, say), progress)
    for finding in checked.findings:
        say(finding)
    plan = _settle_flags(plan, checked, say)
    work, earlier = _workload(plan, checked, shapes), earlier_run(plan.out)
    if not (purpose == "run" and earlier and earlier.finished):
        # A run that has reached a checkpoint has shown more than the estimate can.
        for finding in _hardware_findings(plan, work, purpose, refuse=trust_estimate and earlier is None):
            say(finding)
        if plan.has_policy_prompts:
            progress("Asking the judge", 0, None)
            for finding in try_judge(plan, load=purpose == "dry_run" and plan.device == "cpu"):
                say(finding)
            # A remote cluster may reach a judge that this machine cannot.
            if (audit := LiveAudit.of(plan.flags)) and not plan.is_remote:
                audit.check(ask=is_url(audit.judge), resumed=plan.out if earlier else None)
    made = forecast(plan, checked, work)
    # A run in CPU mode is a trial, which is expected to be short.
    for warning in made.warnings if purpose == "dry_run" or (purpose == "run" and plan.device == "gpu") else ():
        notify(f"Warning: {warning}")
    return Reviewed(plan, checked, work, replace(made, warnings=warnings + made.warnings))


def check_hardware(plan: Plan) -> None:
    """Refuse a real run for which there are too few GPUs, real or logical."""
    if plan.address and not os.environ.get(AUTOSCALING_VARIABLE):
        check_gpus(plan.settings, cluster_gpus(plan.address), f"the cluster at {plan.address}", plan.device)
    elif plan.address or plan.device == "cpu":
        return
    elif plan.trainer == "ppo":
        check_gpus(plan.settings, count_gpus(), "this machine", plan.device)
    elif plan.gpus > count_gpus():
        raise RubricRMError(
            f"SFT and DPO run on this machine's GPUs. The run is planned for {plan.gpus}, and it has "
            f"{count_gpus() or 'none'}. Lower --gpus, or add --device cpu or --dry-run."
        )


def _shapes(plan: Plan, purpose: Purpose, say: _Say) -> dict[str, ModelShape | None]:
    """Each role's model. Reading it refuses one that is missing."""
    shapes = {"actor": read_shape(plan.model)}
    for role in role_sizes(plan.settings) if plan.trainer == "ppo" else ["ref"] * (plan.trainer == "dpo"):
        if (model := getattr(getattr(plan.settings, role), "model_name_or_path", None)) and model != plan.model:
            shapes[role] = read_shape(model, f"--{role}.model_name_or_path")
    folder = Path(plan.model)
    if folder.is_dir() and not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        evidence = f"{folder} has a config.json but no weights."
        finding = Finding("no_weights", "warning", evidence, "Download the rest of the model before the run.")
        if purpose != "dry_run":
            raise RubricRMError(finding)
        say(finding)
    return shapes


def _tokenizer(plan: Plan, purpose: Purpose, say: _Say) -> Any:
    """A dry run is often made away from the cluster, without the right to download the model."""
    try:
        tokenizer = load_tokenizer(plan.model)
    except RubricRMError as error:
        if purpose != "dry_run":
            raise
        evidence = "The lengths were not checked, so the memory is for rows that fill --data.max_len."
        say(Finding("no_tokenizer", "warning", evidence, str(error)))
        return None
    if template := getattr(plan.settings.data, "tokenizer_chat_template", None):
        tokenizer.chat_template = template  # as OpenRLHF's supervised trainers will
    return tokenizer


def _settle_flags(plan: Plan, checked: Checked, say: _Say) -> Plan:
    flags = plan.flags | scaled_intervals(plan.flags, checked.schedule)
    if checked.left_over:
        note = f"Leaving out the last {checked.left_over} rows, so that the final batch splits evenly among the ranks."
        say(Finding("rows_left_out", "note", note))
        flags["data.max_samples"] = [str(checked.rows)]
    warm_up, earlier = "actor." * (plan.trainer == "ppo") + "lr_warmup_ratio", earlier_run(plan.out)
    is_as_started = earlier is not None and earlier.flags.get(warm_up) == flags.get(warm_up)
    if checked.schedule.optimizer_steps == 1 and warms_up(plan.trainer, plan.settings) and not is_as_started:
        if warm_up in flags:
            raise RubricRMError(
                "The run has one optimizer step, whose learning rate is 0 in the warm-up, so nothing would be "
                f"learned. Give --{warm_up} 0, or lower --train.batch_size ({plan.settings.train.batch_size})."
            )
        note = "The run has one optimizer step, so it goes without a warm-up, which would make that step's rate 0."
        say(Finding("no_warm_up", "note", note))
        flags[warm_up] = ["0"]
    return replace(plan, flags=flags)


def _workload(plan: Plan, checked: Checked, shapes: dict[str, ModelShape | None]) -> Workload | None:
    known = {role: shape for role, shape in shapes.items() if shape}
    if known.keys() != shapes.keys():
        return None
    settings, sizes, lengths = plan.settings, checked.sizes, None
    if sizes and plan.trainer != "ppo":
        lengths = Lengths(sizes.longest, sizes.longest_target)
    # OpenRLHF lets a user's agent write up to --data.max_len, whatever --rollout.max_new_tokens says.
    elif sizes and settings.rollout.max_new_tokens and not users_agent(plan.flags):
        lengths = Lengths(sizes.longest + settings.rollout.max_new_tokens, settings.rollout.max_new_tokens)
    shares = shares_prompts(plan.trainer, plan.flags, plan.device)
    return Workload(plan.trainer, settings, known.pop("actor"), lengths, plan.device, plan.hardware.gpus, shares, known)


def _hardware_findings(plan: Plan, work: Workload | None, purpose: Purpose, *, refuse: bool) -> Iterator[Finding]:
    on_gpu = plan.device == "gpu"
    if work is None:
        evidence = "Memory and time were not estimated, because the model's config does not give its sizes."
        yield Finding("not_estimated", "warning", evidence)
    elif purpose == "pilot":
        yield from () if on_gpu else check_memory(work, plan.hardware, refuse=refuse, roles=("engine",))
    elif on_gpu:
        if not plan.address and 0 < count_gpus() < plan.gpus:
            evidence = f"The run needs {plan.gpus} GPUs, and this machine has {count_gpus()}."
            yield Finding("too_few_gpus", "warning", evidence, f"Add --gpus {count_gpus()}.")
        # A guess at the card may stop a plan, but not a run.
        is_guess = plan.hardware.is_assumed and (purpose == "run" or plan.address is not None)
        is_here = bool(count_gpus()) and not plan.is_remote
        yield from check_memory(work, plan.hardware, refuse=refuse and not is_guess, is_here=is_here)
    elif not plan.is_remote:
        findings = list(check_memory(work, plan.hardware, refuse=refuse))
        yield from findings if purpose == "dry_run" else ()
