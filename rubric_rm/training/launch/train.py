"""`rubric-rm train`: plan, check, start OpenRLHF and see it through."""

from __future__ import annotations

import platform
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rubric_rm import __version__
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import NO_SPACE, is_nearly_full, locked
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.formats.registry import write_format
from rubric_rm.runs.findings import closing_lines
from rubric_rm.runs.flags import DATA_FLAG, MODEL_FLAG
from rubric_rm.runs.folder import LOG_FILE, RunRecord, claim, saved_step
from rubric_rm.runs.history import optimizer_steps, read_metrics
from rubric_rm.training import installation
from rubric_rm.training.checks.flags import check_flags
from rubric_rm.training.launch.advice import Pilot as Pilot
from rubric_rm.training.launch.advice import require_learning
from rubric_rm.training.launch.forecast import Forecast as Forecast
from rubric_rm.training.launch.forecast import forecast
from rubric_rm.training.launch.job import Notify, failure_reason, follow, start_job
from rubric_rm.training.launch.pilot import check_pilot, run_pilot
from rubric_rm.training.launch.review import Purpose, Reviewed, check_hardware, review
from rubric_rm.training.machine import CPU_NOTICE, find_hardware
from rubric_rm.training.plan.flags import read_flags
from rubric_rm.training.plan.model import read_shape
from rubric_rm.training.plan.planning import make_plan, resized
from rubric_rm.training.plan.policy import trains_writer
from rubric_rm.training.plan.recipe import Recipe, load_recipe

_THIS_MACHINES = "this machine's, else the recipe's"


@dataclass(frozen=True)
class Trained:
    """What `train` did, or would do. `command` is OpenRLHF's command line."""

    command: list[str]
    device: str
    # The Hugging Face model folder. A dry run or a pilot does not create it.
    checkpoint: Path
    # None only for a dry run without OpenRLHF, whose defaults it rests on.
    plan: Forecast | None = None
    pilot: Pilot | None = None
    # Those really taken.
    optimizer_steps: int = 0
    dry_run: bool = False

    def lines(self) -> list[str]:
        """What the command ends with."""
        planned = [*(self.plan.lines() if self.plan else ()), shlex.join(self.command)] if self.dry_run else []
        if self.pilot and self.plan:
            return [*(planned or self.plan.time_lines()), *self.pilot.lines()]
        return planned or [f"The model is in {self.checkpoint}"]


@options.checked
def train(
    recipe: Annotated[
        str | Recipe, argument("RECIPE", "A name that `rubric-rm recipes` lists, or your own YAML file.")
    ],
    *,
    data: Annotated[
        options.PathLike | None,
        options.data("Give a folder from `prepare` or `distill`, a hub id, or for a policy a file of prompts."),
    ] = None,
    out: options.ResumedOut,
    model: Annotated[options.PathLike | None, options.model(default="the recipe's")] = None,
    flags: Sequence[str] = (),
    device: options.Device = "auto",
    address: Annotated[
        str | None,
        Option("URL", "Run on the Ray cluster with this dashboard.", default="RAY_ADDRESS, else a private local one"),
    ] = None,
    ray_options: Sequence[str] = (),
    dry_run: Annotated[
        bool, options.dry_run("It makes every check, and prints the steps, the hours, the memory and the command.")
    ] = False,
    pilot: Annotated[
        int | None,
        Option("N", "Sample this many prompts, say whether the rewards give RL a signal, and train nothing.", least=1),
    ] = None,
    gpu_memory: Annotated[
        float | None, Option("GIB", "Plan for GPUs with this much memory.", default=_THIS_MACHINES, least=1)
    ] = None,
    gpus: Annotated[
        int | None,
        Option("N", "Resize the recipe to this many GPUs.", default="the recipe's; for SFT and DPO all here", least=1),
    ] = None,
    skip_memory_check: Annotated[bool, switch("Go on although the estimate says that the run cannot fit.")] = False,
    require_gradient: bool = True,
    progress: Progress = no_progress,
    notify: Notify = print,
) -> Trained:
    """Run a recipe into the folder `out`, or resume it there. `flags` are OpenRLHF's, and override the recipe's.

    Without `require_gradient`, a run whose rewards never differed is reported and does not fail.
    """
    recipe = load_recipe(recipe) if isinstance(recipe, str) else recipe
    named = {MODEL_FLAG[recipe.trainer]: model, DATA_FLAG[recipe.trainer]: data}
    overrides = {**{name: [str(value)] for name, value in named.items() if value}, **read_flags(recipe.trainer, flags)}
    names_gpus = gpu_memory is not None or gpus is not None
    if names_gpus and device == "cpu":
        raise RubricRMError("--gpu-memory and --gpus plan for GPUs. Drop them, or drop --device cpu.")
    plan = make_plan(recipe, overrides, Path(out), "gpu" if names_gpus else device, address)
    if plan.device == "gpu":
        stated = recipe.gpus, recipe.gpu_memory_gib
        plan = replace(plan, hardware=find_hardware(gpus, gpu_memory, stated, is_here=not plan.is_remote))
    for notice in (*[CPU_NOTICE] * (plan.device == "cpu"), *plan.notices):
        notify(notice)
    try:
        installation.require_openrlhf()
    except RubricRMError as error:
        if not dry_run or pilot is not None:
            raise
        read_shape(plan.model)
        notify(f"Warning: There is no plan, and the flags and the data were not checked. {error}")
        return Trained(plan.command, plan.device, plan.checkpoint, dry_run=True)
    check_flags(plan.trainer, plan.flags, plan.settings)
    if gpus and plan.trainer == "ppo":
        plan = resized(plan, gpus, overrides, notify)
    if pilot is not None:
        check_pilot(plan)
    elif not dry_run:
        check_hardware(plan)
        if not plan.is_remote:
            installation.require_training_packages(plan.device)
    purpose: Purpose = "dry_run" if dry_run else "run" if pilot is None else "pilot"
    reviewed = review(plan, purpose, progress, notify, trust_estimate=not skip_memory_check)
    plan = reviewed.plan
    trained = Trained(plan.command, plan.device, plan.checkpoint, reviewed.forecast, dry_run=dry_run)
    if pilot is not None:
        found, measured = run_pilot(plan, reviewed.work, pilot, reviewed.checked.rows, progress)
        narrowed = forecast(plan, reviewed.checked, reviewed.work, measured)
        return replace(trained, pilot=found, plan=replace(narrowed, warnings=reviewed.forecast.warnings))
    if dry_run:
        return trained
    record = _record(reviewed)
    with locked(plan.out):
        if claim(plan.out, record):
            notify(f"{plan.out} has already finished.")
        else:
            _run(reviewed, record, ray_options, progress, notify)
            try:
                require_learning(plan.out, plan.trainer, plan.settings, require_gradient=require_gradient)
            except RubricRMError as error:
                record.model_copy(update={"failure": str(error)}).save(plan.out)
                raise
            record.model_copy(update={"finished": True}).save(plan.out)
    history = read_metrics(plan.out)
    if "algo.dynamic_filtering_enable" in plan.flags and optimizer_steps(history) < reviewed.forecast.optimizer_steps:
        notify(
            f"Dynamic filtering dropped some groups, so the run took {len(history)} of its {record.steps} steps, and "
            f"{optimizer_steps(history)} of its {reviewed.forecast.optimizer_steps} optimizer steps."
        )
    for line in closing_lines(plan.out):
        notify(line)
    return replace(trained, optimizer_steps=optimizer_steps(history))


def _record(reviewed: Reviewed) -> RunRecord:
    plan = reviewed.plan
    packages = {package.name: package.installed for package in installation.survey(plan.device) if package.installed}
    return RunRecord(
        recipe=plan.recipe,
        trainer=plan.trainer,
        device=plan.device,
        model=plan.model,
        data=[source for source, _ in plan.data.parts],
        data_fingerprint=reviewed.checked.fingerprint,
        flags=plan.flags,
        command=plan.command,
        versions={"python": platform.python_version(), "rubric-rm": __version__, **packages},
        steps=reviewed.checked.schedule.steps,
    )


def _run(reviewed: Reviewed, record: RunRecord, ray_options: Sequence[str], progress: Progress, notify: Notify) -> None:
    plan = reviewed.plan
    if plan.data.format and (not plan.trains_policy or trains_writer(plan.flags)):
        write_format(plan.data.format, plan.out)
    if step := saved_step(record):
        notify(f"Resuming from {step}.")
    log = plan.out / LOG_FILE
    with log.open("a", encoding="utf-8") as file:
        file.write(f"$ {shlex.join(plan.command)}\n")
        start = file.tell()
    for line in reviewed.forecast.lines() if plan.device == "gpu" else ():
        notify(line)
    notify(f"Running the {plan.recipe} recipe, {record.steps} steps. OpenRLHF's own output goes to {log}")
    progress("Starting OpenRLHF", 0, None)
    with start_job(plan, log, ray_options) as job:
        status = follow(job, plan.out, record.steps, progress, notify, start)
    if status and is_nearly_full(plan.out):
        raise RubricRMError(f"Training stopped, unable to write to {plan.out}. {NO_SPACE}")
    if status or not (plan.checkpoint / "config.json").exists():
        reason = failure_reason(log, start) if status else f"No model appeared in {plan.checkpoint}. Is it shared?"
        raise RubricRMError(
            f"Training stopped. {reason}\nSee {log}. The same command resumes from the last checkpoint."
        )
