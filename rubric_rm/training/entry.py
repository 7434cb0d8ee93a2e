"""What `python -m rubric_rm.train_*` does: translate the flags, set up Ray, and run OpenRLHF's own script."""

from __future__ import annotations

import json
import os
import runpy
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from importlib import util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rubric_rm.core.errors import RubricRMError, exit_on_error
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.policy_rewards.loading import job_variables, local_model
from rubric_rm.rewards.openrlhf import COHORT_AGENT, shipped_reward_files
from rubric_rm.runs.findings import closing_lines
from rubric_rm.runs.flags import (
    AGENT_FLAG,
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
from rubric_rm.runs.live_audit import LiveAudit
from rubric_rm.training import machine
from rubric_rm.training.checks.flags import check_flags
from rubric_rm.training.checks.reward import load_reward_func
from rubric_rm.training.installation import require_openrlhf
from rubric_rm.training.launch.advice import require_learning
from rubric_rm.training.launch.ray_head import LOOPBACK_ONLY, NO_TELEMETRY, local_head
from rubric_rm.training.patches import table
from rubric_rm.training.patches.table import OPTIONS_VARIABLE, Options
from rubric_rm.training.plan import policy, prompts
from rubric_rm.training.plan.dataset import open_data
from rubric_rm.training.plan.flags import (
    AUTO,
    AUTOCAST_FLAG,
    INTERVAL_FLAGS,
    PROMPTS_FLAG,
    consistency_form,
    for_openrlhf,
    merge,
    read_flags,
    shares_prompts,
    to_arguments,
    yielding_to_config,
)
from rubric_rm.training.plan.planning import completed
from rubric_rm.training.plan.recipe import fitted, load_recipe
from rubric_rm.training.plan.settings import (
    Settings,
    check_gpus,
    count_steps,
    gpus_needed,
    resolve_settings,
    scaled_intervals,
)

_HELP = """Also takes the older flat flags, --recipe NAME, --verbose_training, --verbose_directory and --dry-run.
--keep_order takes the rows as they are stored, without shuffling.
--share_prompts true|false reads a prompt once for all its samples, except in DPO. It is on wherever it saves work.
In RL, --position_consistency [soft] pays a judge for being right in both orders.
For a policy: --policy, --judge J, --judge.config FILE, --judge.KEY VALUE and --audit.KEY VALUE."""
# OpenRLHF sets these when it is the one to call ray.init.
_WORKER_DEFAULTS = {"TOKENIZERS_PARALLELISM": "true", "NCCL_DEBUG": "WARN", "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}
_THREADS, _JOB_CONFIG = "OMP_NUM_THREADS", "RAY_JOB_CONFIG_JSON_ENV_VAR"


def main(trainer: Trainer) -> None:
    with exit_on_error():
        given = read_flags(trainer, ["--help" if argument == "-h" else argument for argument in sys.argv[1:]])
        dry_run, name = given.pop("dry-run", None) is not None, given.pop("recipe", None)
        # A cluster's head node may have no GPU of its own, but it shares the workers' packages.
        device = machine.choose_device(
            gpus_elsewhere="RAY_ADDRESS" in os.environ and util.find_spec("vllm") is not None
        )
        recipe = {} if name is None else fitted(load_recipe(" ".join(name)), given, device).flags
        for notice in policy.dropped_settings(recipe, given):
            _say(notice)
        asked = merge(yielding_to_config(recipe, given), given)
        flags = completed(trainer, asked, device, given, _say)
        if dry_run:
            _rehearse(trainer, flags)
            print(shlex.join(to_arguments(asked)))
            return
        require_openrlhf()
        os.environ.update({**NO_TELEMETRY, machine.DEVICE_VARIABLE: device})
        if "help" in flags:
            print(_HELP)
            _patch(Options(cpu=device == "cpu"))
            _run_script(trainer, {"help": []})
        with TemporaryDirectory(prefix="rubric-rm-") as scratch:
            _train(trainer, flags, device, scratch)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _rehearse(trainer: Trainer, flags: Flags) -> None:
    """All that the run itself checks before Ray starts, and that its reward file loads."""
    if trainer == "ppo" and not flags.keys() & {REWARD_FLAG, AGENT_FLAG, "reward.model_name_or_path", "judge"}:
        _say("Warning: No reward is named, and a run needs one. Add --remote_rm_url.")
        flags = {**flags, REWARD_FLAG: [str(shipped_reward_files()["flexible"])]}
    try:
        require_openrlhf()
    except RubricRMError as error:
        _say(f"Warning: The flags were not checked. {error}")
        return
    check_flags(trainer, flags, resolve_settings(trainer, flags))
    if (file := value_of(flags, REWARD_FLAG) or "").endswith(".py") and not trains_policy(trainer, flags):
        with redirect_stdout(sys.stderr):
            load_reward_func(file)


def _train(trainer: Trainer, flags: Flags, device: Device, scratch: str) -> None:
    """Without --verbose_training the metrics go to `scratch`, so that the run is still checked for learning."""
    if device == "cpu":
        print(machine.CPU_NOTICE, flush=True)
    check_flags(trainer, flags, settings := resolve_settings(trainer, flags))
    has_prompts = trainer == "ppo" and trains_policy(trainer, flags)
    flags |= _from_the_data(trainer, flags, settings, has_prompts=has_prompts)
    options = _patch_options(trainer, flags, settings, device, scratch)
    has_format = policy.trains_writer(flags) or not trains_policy(trainer, flags)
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
        folder = Path(value_of(flags, "verbose_directory") or settings.ckpt.path, prompts.PROMPTS_FOLDER).resolve()
        prompts.write_prompts(flags, folder, data := prompts.open_prompts(flags, sources, split))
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
    flags = flags | prompts.file_flags(flags)
    if policy.judged_reward(flags) and policy.reward_config(flags):
        flags.pop(REWARD_FLAG, None)
        # An uploaded folder is each worker's working directory, but need not have the same path on every node.
        is_uploaded = "working_dir" in _jobs_runtime_env() and COHORT_AGENT.is_relative_to(Path.cwd())
        flags[AGENT_FLAG] = [str(COHORT_AGENT.relative_to(Path.cwd()) if is_uploaded else COHORT_AGENT)]
    return flags


def _patch_options(trainer: Trainer, flags: Flags, settings: Settings, device: Device, scratch: str) -> Options:
    folder, is_policy = value_of(flags, "verbose_directory") or settings.ckpt.output_dir, trains_policy(trainer, flags)
    return Options(
        cpu=device == "cpu",
        run_folder=str(Path(folder).resolve()) if "verbose_training" in flags else scratch,
        is_verbose="verbose_training" in flags,
        guard_rewards=is_policy or REWARD_FLAG in flags,
        policy_prompts=value_of(flags, PROMPTS_FLAG) or "",
        consistency=consistency_form(flags),
        share_prompts=shares_prompts(trainer, flags, device),
        images=image_limit(flags),
        keep_order=KEEP_ORDER_FLAG in flags,
        dpo=trainer == "dpo",
        under_ray=trainer == "ppo",
        policy=is_policy,
        agent=is_policy and bool(policy.users_agent(flags)),
        freeze_vision="actor.freeze_visual_encoder" in flags,
        cpu_autocast=device == "cpu" and AUTOCAST_FLAG in flags,
        audit=audit.model_dump_json() if (audit := LiveAudit.of(flags)) else "",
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
    if not os.environ.get(machine.AUTOSCALING_VARIABLE):
        check_gpus(settings, int(ray.cluster_resources().get("GPU", 0)), "the Ray cluster", device)
    if settings.judge_gpus and (rewards := policy.reward_config(flags)):
        from rubric_rm.policy_rewards.pool import judge_pool

        stack.enter_context(judge_pool(str(local_model(rewards)), rewards, on_gpu=device == "gpu"))


def act_as_only_rank() -> None:
    """Without these, DeepSpeed goes looking for MPI."""
    (port,) = machine.free_ports(1)
    os.environ.update(LOOPBACK_ONLY)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def optimizer_variables(settings: Settings, device: Device) -> dict[str, str]:
    """For DeepSpeed's Adam, which is compiled on first use, and runs on the host's cores if offloaded."""
    if device == "cpu":
        return {}
    variables, given = machine.deepspeed_variables(), dict(os.environ)
    if settings.ds.adam_offload:
        # Ray would give each rank one thread, and DeepSpeed's launcher would give each rank every core.
        ranks = max(machine.count_gpus(), getattr(getattr(settings, "actor", None), "num_gpus_per_node", 1))
        variables[_THREADS] = str(max(machine.usable_cores() // ranks, 1))
        if _JOB_CONFIG in given and given.get(_THREADS) == "1":
            del given[_THREADS]  # a job inherits Ray's 1 from the actor that starts it
    return {name: given.get(name, value) for name, value in variables.items()}


def runtime_env(settings: Settings, flags: Flags, device: Device) -> dict[str, Any]:
    """What the driver hands to Ray for its workers."""
    variables = {name: os.environ.get(name, default) for name, default in _WORKER_DEFAULTS.items()}
    passed_on = (*NO_TELEMETRY, machine.DEVICE_VARIABLE, OPTIONS_VARIABLE)
    variables.update({name: os.environ[name] for name in passed_on if name in os.environ})
    variables.update(optimizer_variables(settings, device))
    if rewards := policy.reward_config(flags):
        variables.update(job_variables(rewards, policy.judged_reward(flags) or "cohort", policy.users_agent(flags)))
    # Ray refuses a variable that both the job and its driver set, even to the same value.
    taken = _jobs_runtime_env().get("env_vars", {})
    return {
        "env_vars": {name: value for name, value in variables.items() if name not in taken},
        "worker_process_setup_hook": "rubric_rm.training.patches.table.install",
    }


def _jobs_runtime_env() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {}))
