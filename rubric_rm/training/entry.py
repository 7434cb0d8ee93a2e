"""What `python -m rubric_rm.train_*` does: translate the flags, set up Ray, and run OpenRLHF's own script."""

from __future__ import annotations

import os
import runpy
import shlex
import socket
import sys
from contextlib import ExitStack, redirect_stdout
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError, exit_on_error
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.rewards.files import shipped_reward_files
from rubric_rm.runs.flags import (
    AGENT_FLAG,
    CONSISTENCY_FLAG,
    DATA_FLAG,
    KEEP_ORDER_FLAG,
    MODULES,
    REWARD_FLAG,
    Device,
    Flags,
    Trainer,
    image_limit,
    trains_policy,
    value_of,
)
from rubric_rm.runs.folder import RUN_FILE
from rubric_rm.runs.history import METRICS_FILE
from rubric_rm.training.checks.flags import checked_settings
from rubric_rm.training.checks.reward import load_reward_func
from rubric_rm.training.installation import require_openrlhf
from rubric_rm.training.launch.job import optimizer_variables, runtime_env
from rubric_rm.training.launch.outcome import require_learning
from rubric_rm.training.launch.ray_head import LOOPBACK_ONLY, NO_TELEMETRY, local_head
from rubric_rm.training.machine import AUTOSCALING_VARIABLE, CPU_NOTICE, DEVICE_VARIABLE, choose_device
from rubric_rm.training.patches import table
from rubric_rm.training.patches.table import Options
from rubric_rm.training.plan.dataset import open_data
from rubric_rm.training.plan.flags import (
    AUTO,
    AUTOCAST_FLAG,
    INTERVAL_FLAGS,
    consistency_form,
    fit_to_cpu,
    for_openrlhf,
    merge,
    read_flags,
    shares_prompts,
    to_arguments,
    yielding_to_config,
)
from rubric_rm.training.plan.model import without_leaky_packing
from rubric_rm.training.plan.policy import (
    check_reward_urls,
    dropped_settings,
    reward_config,
    trains_writer,
    with_cohort_agent,
)
from rubric_rm.training.plan.recipe import fitted, load_recipe
from rubric_rm.training.plan.settings import Settings, check_gpus, count_steps, gpus_needed, scaled_intervals

if TYPE_CHECKING:
    from rubric_rm.policy_rewards import PolicyRewardConfig


def main(trainer: Trainer) -> None:
    with exit_on_error():
        arguments = ["--help" if argument == "-h" else argument for argument in sys.argv[1:]]
        given = read_flags(trainer, arguments)
        dry_run = given.pop("dry-run", None) is not None
        # A cluster's head node may have no GPU of its own, but it shares the workers' packages.
        device = choose_device(gpus_elsewhere="RAY_ADDRESS" in os.environ and util.find_spec("vllm") is not None)
        flags = merge(_recipe_flags(given, device), given)
        check_reward_urls(flags)
        if dry_run:
            _rehearse(trainer, flags, device)
            print(shlex.join(to_arguments(flags)))
        else:
            _train(trainer, flags, given, device)


def _recipe_flags(given: Flags, device: Device) -> Flags:
    if "recipe" not in given:
        return {}
    flags = fitted(load_recipe(" ".join(given.pop("recipe"))), given, device).flags
    for notice in dropped_settings(flags, given):
        print(notice, file=sys.stderr)
    return yielding_to_config(flags, given)


def _rehearse(trainer: Trainer, flags: Flags, device: Device) -> None:
    """All that the run itself checks before Ray starts, and that its reward file loads."""
    if trainer == "ppo" and not flags.keys() & {REWARD_FLAG, AGENT_FLAG, "reward.model_name_or_path", "judge"}:
        print("Warning: no reward is named, and a run needs one. Add --remote_rm_url.", file=sys.stderr)
        flags = {**flags, REWARD_FLAG: ["flexible"]}
    flags = _completed(trainer, flags, device)
    try:
        require_openrlhf()
    except RubricRMError as error:
        print(f"Warning: the flags were not checked. {error}", file=sys.stderr)
        return
    checked_settings(trainer, flags)
    if (file := value_of(flags, REWARD_FLAG) or "").endswith(".py") and not trains_policy(trainer, flags):
        with redirect_stdout(sys.stderr):
            load_reward_func(file)


def _completed(trainer: Trainer, flags: Flags, device: Device) -> Flags:
    """The flags that will run, with every file that they name found."""
    flags = fit_to_cpu(trainer, flags) if device == "cpu" else dict(flags)
    if (reward := shipped_reward_files().get(value_of(flags, REWARD_FLAG) or "")) is not None:
        flags[REWARD_FLAG] = [str(reward)]
    if trains_policy(trainer, flags) and trainer == "ppo":
        flags = with_cohort_agent(flags)
    for name in (REWARD_FLAG, AGENT_FLAG):
        value = value_of(flags, name) or ""
        if value and not is_url(value) and not (value.endswith(".py") and Path(value).is_file()):
            raise RubricRMError(
                f"--{name} is {value}, and there is no such Python file. Give its absolute path, since a Ray job does "
                "not start in your folder."
            )
    return flags


def _train(trainer: Trainer, flags: Flags, given: Flags, device: Device) -> None:
    require_openrlhf()
    os.environ.update({**NO_TELEMETRY, DEVICE_VARIABLE: device})
    if "help" in flags:
        print("Also takes the older flat flags, --recipe NAME, --verbose_training, --verbose_directory and --dry-run.")
        if trainer == "ppo":
            print("For a policy: --policy, --judge J, --judge.config FILE and --judge.KEY VALUE.")
            print("--position_consistency [soft] pays a judge for being right in both orders.")
        print("--keep_order takes the rows as they are stored, without shuffling.")
        if trainer != "dpo":
            print(
                "--share_prompts true|false reads a prompt once for all its samples. It is on wherever it saves work."
            )
        _patch(Options(cpu=device == "cpu"))
        _run_script(trainer, {"help": []})
    if device == "cpu":
        print(CPU_NOTICE, flush=True)
    flags = without_leaky_packing(_completed(trainer, flags, device), given, print)
    settings = checked_settings(trainer, flags)
    flags |= _intervals(trainer, flags, settings)
    options = _patch_options(trainer, flags, settings, device)
    has_format = trains_writer(flags) or not trains_policy(trainer, flags)
    format = read_format(Path(value_of(flags, DATA_FLAG[trainer]) or "")) if has_format else None
    if options.run_folder:
        Path(options.run_folder).mkdir(parents=True, exist_ok=True)
        if format:
            write_format(format, Path(options.run_folder))
    os.environ.update(optimizer_variables(settings, device))
    _patch(options)
    with ExitStack() as stack:
        if trainer == "ppo":
            _join_ray(settings, reward_config(flags), device, stack)
        elif "RANK" not in os.environ:
            act_as_only_rank()
        _run_script(trainer, flags)
    if os.environ.get("RANK", "0") != "0":
        return
    if format:
        for checkpoint in (Path(settings.ckpt.output_dir), *Path(settings.ckpt.path).glob("*_hf")):
            write_format(format, checkpoint)
    # `train` judges its own runs. On a cluster without a shared disk, the metrics may be on another node.
    run = Path(options.run_folder)
    if options.run_folder and (run / METRICS_FILE).exists() and not (run / RUN_FILE).exists():
        require_learning(run, trainer, settings)


def _intervals(trainer: Trainer, flags: Flags, settings: Settings) -> Flags:
    """`train` has already put numbers in place of `auto`, and a job that is submitted by hand has not."""
    if DATA_FLAG[trainer] not in flags or all(flags.get(name) != [AUTO] for name in INTERVAL_FLAGS):
        return {}
    split = settings.data.prompt_split if trainer == "ppo" else settings.data.dataset_split
    try:
        parts = open_data(value_of(flags, DATA_FLAG[trainer]) or "", split).parts
    except RubricRMError:
        return {}  # OpenRLHF opens more kinds of source than we do, and reports the rest
    rows = min(sum(len(rows) for _, rows in parts), settings.data.max_samples)
    return scaled_intervals(flags, count_steps(trainer, settings, rows, int(os.environ.get("WORLD_SIZE", 1))))


def _patch_options(trainer: Trainer, flags: Flags, settings: Settings, device: Device) -> Options:
    folder, policy = value_of(flags, "verbose_directory") or settings.ckpt.output_dir, trains_policy(trainer, flags)
    return Options(
        cpu=device == "cpu",
        run_folder=str(Path(folder).resolve()) if "verbose_training" in flags else "",
        guard_rewards=policy or REWARD_FLAG in flags,
        policy_prompts=policy and trainer == "ppo",
        consistency=consistency_form(flags) if CONSISTENCY_FLAG in flags else "",
        share_prompts=shares_prompts(trainer, flags, device),
        images=image_limit(flags),
        keep_order=KEEP_ORDER_FLAG in flags,
        under_ray=trainer == "ppo",
        policy=policy,
        freeze_vision="actor.freeze_visual_encoder" in flags,
        cpu_autocast=device == "cpu" and AUTOCAST_FLAG in flags,
    )


def _patch(options: Options) -> None:
    table.require_targets(options)
    options.export()
    table.install()


def _run_script(trainer: Trainer, flags: Flags) -> None:
    sys.argv[1:] = to_arguments(for_openrlhf(trainer, flags))
    runpy.run_module(f"openrlhf.cli.{MODULES[trainer]}", run_name="__main__")


def _join_ray(settings: Settings, rewards: PolicyRewardConfig | None, device: Device, stack: ExitStack) -> None:
    if not os.environ.get("RAY_ADDRESS"):
        head = stack.enter_context(local_head(device, sum(gpus_needed(settings).values())))
        os.environ.update(head.client_environment, RAY_ADDRESS=head.gcs_address)
    import ray

    ray.init(address=os.environ["RAY_ADDRESS"], runtime_env=runtime_env(settings, rewards, device))
    stack.callback(ray.shutdown)
    if not os.environ.get(AUTOSCALING_VARIABLE):
        check_gpus(settings, int(ray.cluster_resources().get("GPU", 0)), "the Ray cluster", device)
    if rewards and settings.judge_gpus:
        from rubric_rm.policy_rewards.pool import judge_pool

        stack.enter_context(judge_pool(str(rewards.judge), rewards, on_gpu=device == "gpu"))


def act_as_only_rank() -> None:
    """Without these, DeepSpeed goes looking for MPI."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    os.environ.update(LOOPBACK_ONLY)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
