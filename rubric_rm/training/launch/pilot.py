"""`train --pilot N`: sample some of a run's prompts as the run would, and train nothing."""

from __future__ import annotations

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.formats import get_format
from rubric_rm.policy_rewards.loading import JOB_VARIABLE, job_variables
from rubric_rm.rewards.openrlhf import COHORT_AGENT
from rubric_rm.training import installation
from rubric_rm.training.checks.data import Row, rows_of
from rubric_rm.training.launch.advice import Pilot, assess
from rubric_rm.training.launch.job import failure_reason
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.launch.ray_head import NO_TELEMETRY
from rubric_rm.training.machine import DEVICE_VARIABLE, count_gpus
from rubric_rm.training.patches import pilot as worker
from rubric_rm.training.patches.sharing import only_advantages_count
from rubric_rm.training.patches.table import Options
from rubric_rm.training.plan.flags import AUTOCAST_FLAG, consistency_form
from rubric_rm.training.plan.hours import Measured, Seconds
from rubric_rm.training.plan.memory import Workload
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import judged_reward, reward_config, users_agent

# Of one card, for the model and for a local judge, which here have to share it.
_SHARE_BESIDE_JUDGE = 0.45


def check_pilot(plan: Plan) -> None:
    settings = plan.settings
    if plan.trainer != "ppo":
        raise RubricRMError(f"--pilot tries an RL run's reward, and {plan.recipe} is supervised. Use --dry-run.")
    if not settings.reward.remote_url:
        raise RubricRMError("--pilot scores with a reward file, server or agent. Give --reward.remote_url.")
    if plan.device == "gpu" and count_gpus() < (needed := settings.vllm.tensor_parallel_size):
        raise RubricRMError(
            f"A pilot samples on this machine, and needs {needed} of its GPUs, but it has {count_gpus()}. Run it on "
            "a node of the cluster, or add --device cpu for a small model."
        )
    installation.require_training_packages(plan.device)


def run_pilot(plan: Plan, work: Workload | None, prompts: int, rows: int, progress: Progress) -> tuple[Pilot, Measured]:
    """The prompts are drawn at random from the first `rows`, which the run will take."""
    algo, places = plan.settings.algo, random.Random(plan.settings.train.seed).sample(range(rows), min(prompts, rows))
    wanted = set(places)
    drawn = [row for place, row in enumerate(islice(rows_of(plan), max(places) + 1)) if place in wanted]
    with tempfile.TemporaryDirectory() as folder:
        groups = _sample(plan, _request(plan, drawn) | _timing(plan, work), Path(folder), progress)
        timed = Path(folder, worker.SECONDS_FILE)
        seconds = Seconds(**json.loads(timed.read_bytes())) if timed.exists() else None
    measured = Measured(fmean(sample["tokens"] for group in groups for sample in group["samples"]), seconds)
    format = None if plan.trains_policy else plan.data.format or get_format("rubric")
    kept = algo.dynamic_filtering_range if algo.dynamic_filtering_enable else None
    return assess(groups, format, is_recorded=plan.data.format is not None, kept=kept), measured


def _sample(plan: Plan, request: dict[str, Any], folder: Path, progress: Progress) -> list[dict[str, Any]]:
    (folder / worker.REQUEST_FILE).write_text(json.dumps(request, default=str), encoding="utf-8")
    results, log = folder / worker.GROUPS_FILE, folder / "pilot.log"
    results.touch()
    with process_tree([sys.executable, "-m", worker.__name__, str(folder)], _environment(plan, folder), log) as job:
        while job.returncode is None:
            progress("Sampling the pilot's prompts", results.read_bytes().count(b"\n"), len(request["rows"]))
            with suppress(subprocess.TimeoutExpired):
                job.wait(timeout=1)
    if job.returncode:
        kept = shutil.copy(log, tempfile.mkdtemp(prefix="rubric-rm-"))
        raise RubricRMError(f"The pilot stopped. {failure_reason(log, 0).removeprefix('Error: ')}\nSee {kept}.")
    return sorted(map(json.loads, results.read_bytes().splitlines()), key=lambda group: group["index"])


def _request(plan: Plan, rows: list[Row]) -> dict[str, Any]:
    settings = plan.settings
    rollout, images = settings.rollout, settings.data.max_images_per_prompt
    is_judged = plan.has_policy_prompts and judged_reward(plan.flags)
    return {
        "rows": [{"prompt": row.values[0], "label": row.label, "images": row.images or None} for row in rows],
        "samples": rollout.n_samples_per_prompt,
        "rollout_size": rollout.batch_size,
        "agent": str(COHORT_AGENT) if is_judged else settings.train.agent_func_path,
        "reward": settings.reward.remote_url,
        "chat_template": settings.data.apply_chat_template,
        "input_template": settings.data.input_template,
        "sampling": {
            "temperature": rollout.temperature,
            "top_p": rollout.top_p,
            "max_tokens": rollout.max_new_tokens,
            "min_tokens": 1,
            "skip_special_tokens": False,
        },
        "engine": {
            "model": plan.model,
            "seed": settings.train.seed,
            "max_model_len": settings.data.max_len,
            "dtype": "bfloat16",
            "trust_remote_code": True,
            "tensor_parallel_size": settings.vllm.tensor_parallel_size,
            **({"gpu_memory_utilization": _SHARE_BESIDE_JUDGE} if settings.judge_gpus else {}),
            **({"limit_mm_per_prompt": {"image": images}} if images else {}),
        },
    }


def _timing(plan: Plan, work: Workload | None) -> dict[str, Any]:
    """A pilot's few samples would leave a GPU idle, so speed is measured only on a CPU, and for whole text models."""
    settings = plan.settings
    if not work or plan.device == "gpu" or work.model.vision_parameters or settings.ds.lora.rank:
        return {"training": None}
    is_one_step = settings.rollout.batch_size * settings.rollout.n_samples_per_prompt == settings.train.batch_size
    passes = {"micro_batch": settings.train.micro_batch_size, "shares": work.shares}
    return {
        "training": passes | {"autocasts": AUTOCAST_FLAG in plan.flags},
        "skips_flat_groups": is_one_step and only_advantages_count(settings),
    }


def _environment(plan: Plan, folder: Path) -> dict[str, str]:
    on_cpu = plan.device == "cpu"
    variables = {**os.environ, **NO_TELEMETRY, DEVICE_VARIABLE: plan.device, "PATH": installation.activated_path()}
    variables |= Options(cpu=on_cpu, guard_rewards=True, consistency=consistency_form(plan.flags)).as_variable()
    if on_cpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    # A verifier keeps its samples in the run's folder, which a pilot must leave unused.
    if config := reward_config({**plan.flags, "verbose_directory": [str(folder)]}):
        if plan.settings.judge_gpus and not on_cpu:
            share = {"gpu_memory_utilization": _SHARE_BESIDE_JUDGE}
            config = config.model_copy(update={"engine_args": config.engine_args | share})
        (folder / "judge.json").write_text(config.model_dump_json(exclude_unset=True), encoding="utf-8")
        variables |= {"RUBRIC_RM_CONFIG": str(folder / "judge.json"), "RUBRIC_RM_JUDGE": str(config.judge)}
        variables |= job_variables(config, judged_reward(plan.flags) or "cohort", users_agent(plan.flags))
        del variables[JOB_VARIABLE]  # which would have the judge looked for in a job's pool
    return variables
