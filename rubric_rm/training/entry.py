"""What `python -m rubric_rm.train_*` does: translate the flags, set up Ray, and run OpenRLHF's own script."""

from __future__ import annotations

import json
import os
import runpy
import shlex
import socket
import sys
from contextlib import ExitStack, redirect_stdout
from importlib import util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError, exit_on_error
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.rewards.files import COHORT_AGENT, shipped_reward_files
from rubric_rm.runs.findings import closing_lines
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
from rubric_rm.training.checks.flags import check_flags
from rubric_rm.training.installation import require_openrlhf
from rubric_rm.training.launch.outcome import require_learning
from rubric_rm.training.launch.ray_head import LOOPBACK_ONLY, NO_TELEMETRY, local_head
from rubric_rm.training.machine import (
    AUTOSCALING_VARIABLE,
    CPU_NOTICE,
    DEVICE_VARIABLE,
    choose_device,
    count_gpus,
    deepspeed_variables,
    usable_cores,
)
from rubric_rm.training.patches import table
from rubric_rm.training.patches.table import OPTIONS_VARIABLE, Options
from rubric_rm.training.plan.dataset import open_data, prompt_files, source_names
from rubric_rm.training.plan.flags import (
    AUTO,
    AUTOCAST_FLAG,
    INTERVAL_FLAGS,
    PROMPTS_FLAG,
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
    judged_reward,
    reward_config,
    trains_writer,
    users_agent,
    with_cohort_agent,
)
from rubric_rm.training.plan.recipe import fitted, load_recipe
from rubric_rm.training.plan.settings import (
    Settings,
    check_gpus,
    count_steps,
    gpus_needed,
    resolve_settings,
    scaled_intervals,
)

# OpenRLHF sets these when it is the one to call ray.init.
_WORKER_DEFAULTS = {"TOKENIZERS_PARALLELISM": "true", "NCCL_DEBUG": "WARN", "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}
_THREADS, _JOB_CONFIG = "OMP_NUM_THREADS", "RAY_JOB_CONFIG_JSON_ENV_VAR"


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
            with TemporaryDirectory(prefix="rubric-rm-") as scratch:
                _train(trainer, flags, given, device, scratch)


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
    check_flags(trainer, flags, resolve_settings(trainer, flags))
    if (file := value_of(flags, REWARD_FLAG) or "").endswith(".py") and not trains_policy(trainer, flags):
        from rubric_rm.training.checks.reward import load_reward_func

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


def _train(trainer: Trainer, flags: Flags, given: Flags, device: Device, scratch: str) -> None:
    """Without --verbose_training the metrics go to `scratch`, so that the run is still checked for learning."""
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
    check_flags(trainer, flags, settings := resolve_settings(trainer, flags))
    has_prompts = trainer == "ppo" and trains_policy(trainer, flags)
    flags |= _from_the_data(trainer, flags, settings, has_prompts=has_prompts)
    options = _patch_options(trainer, flags, settings, device, scratch)
    has_format = trains_writer(flags) or not trains_policy(trainer, flags)
    format = read_format(Path(value_of(flags, DATA_FLAG[trainer]) or "")) if has_format else None
    (run := Path(options.run_folder)).mkdir(parents=True, exist_ok=True)
    if format:
        write_format(format, run)
    os.environ.update(optimizer_variables(settings, device))
    _patch(options)
    with ExitStack() as stack:
        if trainer == "ppo":
            _join_ray(settings, flags, device, stack)
        elif "RANK" not in os.environ:
            act_as_only_rank()
        _run_script(trainer, _for_a_policy(flags) if has_prompts else flags)
    if os.environ.get("RANK", "0") != "0":
        return
    if format:
        for checkpoint in (Path(settings.ckpt.output_dir), *Path(settings.ckpt.path).glob("*_hf")):
            write_format(format, checkpoint)
    # `train` judges its own runs. On a cluster without a shared disk, the metrics may be on another node.
    if (run / METRICS_FILE).exists() and not (run / RUN_FILE).exists():
        require_learning(run, trainer, settings)
        print(*closing_lines(run), sep="\n")


def _from_the_data(trainer: Trainer, flags: Flags, settings: Settings, *, has_prompts: bool) -> Flags:
    """What `train` has settled already, and a job that is submitted by hand has not: a policy's samples, and `auto`."""
    sources, found = value_of(flags, DATA_FLAG[trainer]), Flags()
    split = settings.data.prompt_split if trainer == "ppo" else settings.data.dataset_split
    if sources and has_prompts and PROMPTS_FLAG not in flags:
        from rubric_rm.training.plan.prompts import PROMPTS_FOLDER, open_prompts, write_prompts

        folder = Path(value_of(flags, "verbose_directory") or settings.ckpt.path, PROMPTS_FOLDER).resolve()
        write_prompts(flags, folder, data := open_prompts(flags, sources, split))
        found[PROMPTS_FLAG] = [str(folder)]
    elif sources and [AUTO] in map(flags.get, INTERVAL_FLAGS):
        try:
            data = open_data(sources, split)
        except RubricRMError:
            return {}  # OpenRLHF opens more kinds of source than we do, and reports the rest
    else:
        return {}
    rows, ranks = min(len(data), settings.data.max_samples), int(os.environ.get("WORLD_SIZE", 1))
    return found | scaled_intervals(flags, count_steps(trainer, settings, rows, ranks))


def _for_a_policy(flags: Flags) -> Flags:
    """OpenRLHF is given the files of samples in place of the data, and our agent in place of a reward with a judge."""
    flags = dict(flags)
    for flag in flags.keys() & {DATA_FLAG["ppo"], "eval.dataset"}:
        flags[flag] = [",".join(prompt_files(flag, len(source_names(flags[flag][0]))))]
    if judged_reward(flags) and reward_config(flags):
        flags.pop(REWARD_FLAG, None)
        # An uploaded folder is each worker's working directory, but need not have the same path on every node.
        is_uploaded = "working_dir" in _jobs_runtime_env() and COHORT_AGENT.is_relative_to(Path.cwd())
        flags[AGENT_FLAG] = [str(COHORT_AGENT.relative_to(Path.cwd()) if is_uploaded else COHORT_AGENT)]
    return flags


def _patch_options(trainer: Trainer, flags: Flags, settings: Settings, device: Device, scratch: str) -> Options:
    folder, policy = value_of(flags, "verbose_directory") or settings.ckpt.output_dir, trains_policy(trainer, flags)
    return Options(
        cpu=device == "cpu",
        run_folder=str(Path(folder).resolve()) if "verbose_training" in flags else scratch,
        is_verbose="verbose_training" in flags,
        guard_rewards=policy or REWARD_FLAG in flags,
        policy_prompts=value_of(flags, PROMPTS_FLAG) or "",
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


def _join_ray(settings: Settings, flags: Flags, device: Device, stack: ExitStack) -> None:
    if not os.environ.get("RAY_ADDRESS"):
        head = stack.enter_context(local_head(device, sum(gpus_needed(settings).values())))
        os.environ.update(head.client_environment, RAY_ADDRESS=head.gcs_address)
    import ray

    ray.init(address=os.environ["RAY_ADDRESS"], runtime_env=runtime_env(settings, flags, device))
    stack.callback(ray.shutdown)
    if not os.environ.get(AUTOSCALING_VARIABLE):
        check_gpus(settings, int(ray.cluster_resources().get("GPU", 0)), "the Ray cluster", device)
    if settings.judge_gpus and (rewards := reward_config(flags)):
        from rubric_rm.policy_rewards.loading import local_model
        from rubric_rm.policy_rewards.pool import judge_pool

        stack.enter_context(judge_pool(str(local_model(rewards)), rewards, on_gpu=device == "gpu"))


def act_as_only_rank() -> None:
    """Without these, DeepSpeed goes looking for MPI."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    os.environ.update(LOOPBACK_ONLY)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def optimizer_variables(settings: Settings, device: Device) -> dict[str, str]:
    """For DeepSpeed's Adam, which is compiled on first use, and runs on the host's cores if offloaded."""
    if device == "cpu":
        return {}
    variables, given = deepspeed_variables(), dict(os.environ)
    if settings.ds.adam_offload:
        # Ray would give each rank one thread, and DeepSpeed's launcher would give each rank every core.
        ranks = max(count_gpus(), getattr(getattr(settings, "actor", None), "num_gpus_per_node", 1))
        variables[_THREADS] = str(max(usable_cores() // ranks, 1))
        if _JOB_CONFIG in given and given.get(_THREADS) == "1":
            del given[_THREADS]  # a job inherits Ray's 1 from the actor that starts it
    return {name: given.get(name, value) for name, value in variables.items()}


def runtime_env(settings: Settings, flags: Flags, device: Device) -> dict[str, Any]:
    """What the driver hands to Ray for its workers."""
    variables = {name: os.environ.get(name, default) for name, default in _WORKER_DEFAULTS.items()}
    passed_on = (*NO_TELEMETRY, DEVICE_VARIABLE, OPTIONS_VARIABLE)
    variables.update({name: os.environ[name] for name in passed_on if name in os.environ})
    variables.update(optimizer_variables(settings, device))
    if rewards := reward_config(flags):
        from rubric_rm.policy_rewards.loading import job_variables

        variables.update(job_variables(rewards, judged_reward(flags) or "cohort", users_agent(flags)))
    # Ray refuses a variable that both the job and its driver set, even to the same value.
    taken = _jobs_runtime_env().get("env_vars", {})
    return {
        "env_vars": {name: value for name, value in variables.items() if name not in taken},
        "worker_process_setup_hook": "rubric_rm.training.patches.table.install",
    }


def _jobs_runtime_env() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {}))
