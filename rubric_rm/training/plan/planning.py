"""From a recipe and a user's choices to the exact command that trains."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.sources import output_rows
from rubric_rm.rewards.openrlhf import shipped_reward_files
from rubric_rm.runs.flags import (
    AGENT_FLAG,
    DATA_FLAG,
    IMAGES_FLAG,
    MODEL_FLAG,
    MODULES,
    REWARD_FLAG,
    Device,
    Flags,
    Trainer,
    trains_policy,
    value_of,
)
from rubric_rm.runs.folder import CHECKPOINTS_FOLDER, MODEL_FOLDER, earlier_run
from rubric_rm.training.machine import Hardware, choose_device, cluster_address, free_ports, is_remote
from rubric_rm.training.plan import prompts
from rubric_rm.training.plan.dataset import TrainingData, open_data, source_names
from rubric_rm.training.plan.flags import fit_to_cpu, merge, shares_prompts, to_arguments, yielding_to_config
from rubric_rm.training.plan.model import without_leaky_packing
from rubric_rm.training.plan.policy import (
    check_judge_urls,
    check_reward_urls,
    dropped_settings,
    reward_config,
    with_audit,
    with_cohort_agent,
)
from rubric_rm.training.plan.recipe import Recipe, fitted
from rubric_rm.training.plan.settings import Settings, check_gpus, gpus_needed, resolve_settings, scaled_layout

Notify = Callable[[str], None]
_TEMPLATED: Flags = {"data.apply_chat_template": []}
_COLUMNS: dict[Trainer, Flags] = {
    "ppo": {"data.input_key": ["context_messages"], "data.label_key": ["winner"]},
    "sft": {"data.input_key": ["context_messages"], "data.output_key": ["target"]},
    "dpo": {"data.prompt_key": ["prompt"], "data.chosen_key": ["chosen"], "data.rejected_key": ["rejected"]},
}
# A job does not start in the user's folder, so these must be absolute.
_INPUT_PATHS = (
    *MODEL_FLAG.values(),
    "critic.model_name_or_path",
    "ref.model_name_or_path",
    "reward.model_name_or_path",
    AGENT_FLAG,
    "audit.format",
    "audit.judge",
    "audit.rubric",
    "judge",
    "judge.config",
    "judge.format",
    "judge.rubric_file",
    "judge.verifier_template",
)
_INPUT_PATH_LISTS = (*DATA_FLAG.values(), "eval.dataset", REWARD_FLAG)
_OUTPUT_PATHS = ("ckpt.output_dir", "ckpt.path", "logger.tensorboard_dir", "judge.log_dir", "audit.out")


@dataclass(frozen=True)
class Plan:
    recipe: str
    trainer: Trainer
    flags: Flags
    device: Device
    data: TrainingData
    out: Path
    # An existing Ray cluster's dashboard. Without one, a private head is started.
    address: str | None
    # What the plan decided that the user did not say.
    notices: tuple[str, ...] = ()
    hardware: Hardware = field(default_factory=Hardware)

    @cached_property
    def settings(self) -> Settings:
        return resolve_settings(self.trainer, self.flags)

    @property
    def gpus(self) -> int:
        """Real ones, or under Ray in CPU mode logical ones."""
        return sum(gpus_needed(self.settings).values()) if self.trainer == "ppo" else self.hardware.gpus

    @cached_property
    def port(self) -> int:
        """For DeepSpeed's launcher, whose default is the same for every run on the machine."""
        return free_ports(1)[0]

    @property
    def is_remote(self) -> bool:
        return self.address is not None and is_remote(self.address)

    @property
    def model(self) -> str:
        return self.flags[MODEL_FLAG[self.trainer]][0]

    @property
    def trains_policy(self) -> bool:
        return trains_policy(self.trainer, self.flags)

    @property
    def has_policy_prompts(self) -> bool:
        return self.trainer == "ppo" and self.trains_policy

    @property
    def checkpoint(self) -> Path:
        return Path(self.flags["ckpt.output_dir"][0])

    @property
    def command(self) -> list[str]:
        """The command as a user would type it."""
        module, arguments = f"rubric_rm.{MODULES[self.trainer]}", to_arguments(self.flags)
        if self.trainer == "ppo":
            address = [f"--address={self.address}"] if self.address else []
            python = "python" if self.is_remote else sys.executable
            return ["ray", "job", "submit", *address, "--", python, "-m", module, *arguments]
        if self.device == "gpu":
            return ["deepspeed", f"--master_port={self.port}", "--module", module, *arguments]
        return [sys.executable, "-m", module, *arguments]


def make_plan(recipe: Recipe, overrides: Flags, out: Path, device: str | None, address: str | None) -> Plan:
    """Later wins: what the dataset implies, the recipe, the run folder's layout, `overrides`, what a CPU needs."""
    trainer, out = recipe.trainer, out.resolve()
    address = cluster_address(address) if trainer == "ppo" else None
    chosen = choose_device(device, gpus_elsewhere=address is not None and is_remote(address))
    recipe = fitted(recipe, overrides, chosen, out)
    recipe_flags = yielding_to_config(recipe.flags, overrides)
    asked = {**recipe_flags, **overrides}
    for flag, option in ((MODEL_FLAG[trainer], "--model"), (DATA_FLAG[trainer], "--data")):
        if not value_of(asked, flag):
            raise RubricRMError(f"The recipe {recipe.name} needs {option}.")
    split = value_of(asked, "data.prompt_split") or value_of(asked, "data.dataset_split") or "train"
    sources, has_prompts = asked[DATA_FLAG[trainer]][0], trainer == "ppo" and trains_policy(trainer, merge(asked))
    if has_prompts:
        # The folder that `rubrics` writes stands for its rows.
        files = ",".join(str(output_rows(Path(name).expanduser()) or name) for name in source_names(sources))
        overrides = {**overrides, DATA_FLAG[trainer]: [files]}
        found = prompts.found_fields(merge(recipe_flags), overrides)
        data = prompts.open_prompts(merge(_TEMPLATED, recipe_flags, found, overrides), files, split)
    else:
        data, found = open_data(sources, split), {}
    notices = [f"Reading the data with --{flag} {name}." for flag, (name,) in found.items()]
    notices += dropped_settings(recipe.flags, overrides)
    layout = {
        "ckpt.output_dir": [str(out / MODEL_FOLDER)],
        "ckpt.path": [str(out / CHECKPOINTS_FOLDER)],
        "ckpt.load_enable": [],
        "logger.tensorboard_dir": [str(out / "tensorboard")],
        "logger.wandb.run_name": [out.name],
    }
    flags = merge(_implied(trainer, data, asked), recipe_flags, found, layout, overrides)
    flags.update(verbose_training=[], verbose_directory=[str(out)])
    flags = completed(trainer, flags, chosen, {*recipe.users_flags, *overrides}, notices.append)
    return Plan(recipe.name, trainer, _with_absolute_paths(flags), chosen, data, out, address, tuple(notices))


def completed(trainer: Trainer, flags: Flags, device: Device, given: Collection[str], notify: Notify) -> Flags:
    """The flags that will run, also in a job that is submitted by hand. `given` are those that the user has set."""
    check_reward_urls(flags)
    check_judge_urls(flags)
    shares_prompts(trainer, flags, device)  # refuses a bad value before anything starts
    if reward := shipped_reward_files().get(value_of(flags, REWARD_FLAG) or ""):
        flags = flags | {REWARD_FLAG: [str(reward)]}
    if trainer == "ppo" and trains_policy(trainer, flags):
        flags = with_audit(with_cohort_agent(flags))
    return fit_to_cpu(trainer, flags) if device == "cpu" else without_leaky_packing(flags, given, notify)


def resized(plan: Plan, gpus: int, given: Flags, notify: Notify) -> Plan:
    """Give each role of an RL run its share of `gpus`. Batch sizes stay, so the same is learned.

    A layout that the user has `given`, or that a checkpoint was saved on, is only held against that number.
    """
    factor, config = Fraction(gpus, plan.gpus), reward_config(plan.flags)
    layout = scaled_layout(plan.settings, factor) or {}
    if layout and config and plan.settings.judge_gpus:
        replicas = config.replicas * factor
        layout = layout | {"judge.replicas": int(replicas)} if replicas.denominator == 1 else {}
    if factor != 1 and not (given.keys() & layout or earlier_run(plan.out)):
        plan = replace(plan, flags=plan.flags | {name: [str(size)] for name, size in layout.items()})
    check_gpus(plan.settings, gpus, "--gpus", plan.device)
    if plan.gpus < gpus:
        notify(f"The run keeps its layout, and takes {plan.gpus} of the {gpus} GPUs.")
    return plan


def _implied(trainer: Trainer, data: TrainingData, asked: Flags) -> Flags:
    flags = {**_COLUMNS[trainer], **_TEMPLATED}
    most_images = max(data.image_counts(value_of(asked, "data.image_key") or "images"))
    if trainer != "ppo" and most_images:
        raise RubricRMError(
            f"OpenRLHF's {MODULES[trainer]} takes no images, and would train blind. Use multimodal_grpo or "
            "multimodal_ppo, from a model that can already write the format."
        )
    if trainer == "sft" and data.format and data.format.writes_rubric_first:
        # Both of the judge's turns are trained.
        return {"data.input_key": ["transcript"], "data.multiturn": [], **_TEMPLATED}
    if trainer != "ppo":
        return flags
    images = {IMAGES_FLAG: [str(most_images)]} if most_images else {}
    if trains_policy(trainer, asked):
        # No held-out split either: rewards within a group have the same mean however good the policy is.
        return {"data.input_key": ["prompt"], **_TEMPLATED, **images}
    flags[REWARD_FLAG] = [data.format.reward if data.format else "flexible"]
    if data.held_out and value_of(asked, "eval.steps") not in (None, "-1"):
        flags.update({"eval.dataset": asked[DATA_FLAG[trainer]], "eval.split": [data.held_out]})
    return flags | images


def _with_absolute_paths(flags: Flags) -> Flags:
    flags = dict(flags)
    for name in (*_INPUT_PATHS, *_INPUT_PATH_LISTS, *_OUTPUT_PATHS):
        if not (value := value_of(flags, name)):
            continue
        is_list = name in _INPUT_PATH_LISTS
        parts = value.split(",") if is_list and not os.path.exists(value) else [value]  # noqa: PTH110
        paths = [_absolute(part, always=name in _OUTPUT_PATHS) for part in parts]
        separators = "," if name == REWARD_FLAG else ",@" if is_list else ""
        for path in paths:
            if path.startswith("/") and (found := next((sign for sign in separators if sign in path), None)):
                raise RubricRMError(
                    f"OpenRLHF splits --{name} at {found!r}, so it cannot open {path}. "
                    "Move it, or give a symbolic link to it whose path has no such sign."
                )
        flags[name] = [",".join(paths)]
    return flags


def _absolute(value: str, *, always: bool) -> str:
    """Hub ids and URLs stay as they are."""
    path = Path(value).expanduser()
    return os.path.abspath(path) if always or os.path.exists(path) else value  # noqa: PTH100, PTH110
