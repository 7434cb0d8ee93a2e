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
from pathlib import Path
from typing import Any

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.formats import get_format
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.runs.history import Cohort
from rubric_rm.training import installation
from rubric_rm.training.launch.advice import Pilot, assess
from rubric_rm.training.launch.job import failure_reason
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.launch.ray_head import NO_TELEMETRY
from rubric_rm.training.machine import DEVICE_VARIABLE, count_gpus
from rubric_rm.training.patches import pilot as worker
from rubric_rm.training.patches.prompts import as_written, policy_sample
from rubric_rm.training.patches.table import Options
from rubric_rm.training.plan.flags import consistency_form
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config
from rubric_rm.training.plan.settings import Settings

# Of one card, for the model and for a local judge, which here have to share it.
_SHARE_BESIDE_JUDGE = 0.45


def check_pilot(plan: Plan, settings: Settings, prompts: int) -> None:
    if prompts < 1:
        raise RubricRMError(f"--pilot is {prompts}. Give the number of prompts to sample, such as 32.")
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


def run_pilot(plan: Plan, settings: Settings, prompts: int, rows: int, progress: Progress) -> Pilot:
    """The prompts are drawn at random from the first `rows`, which the run will take."""
    request = _request(plan, settings, _draw(plan, settings, prompts, rows))
    with tempfile.TemporaryDirectory() as folder:
        cohorts = _sample(plan, request, Path(folder), progress)
    format = None if plan.trains_policy else plan.data.format or get_format("rubric")
    kept = settings.algo.dynamic_filtering_range if settings.algo.dynamic_filtering_enable else None
    return assess(cohorts, format, is_recorded=plan.data.format is not None, kept=kept)


def _sample(plan: Plan, request: dict[str, Any], folder: Path, progress: Progress) -> list[Cohort]:
    (folder / worker.REQUEST_FILE).write_text(json.dumps(request, default=str), encoding="utf-8")
    results, log = folder / worker.COHORTS_FILE, folder / "pilot.log"
    results.touch()
    with process_tree([sys.executable, "-m", worker.__name__, str(folder)], _environment(plan, folder), log) as job:
        while job.returncode is None:
            progress("Sampling the pilot's prompts", results.read_bytes().count(b"\n"), len(request["rows"]))
            with suppress(subprocess.TimeoutExpired):
                job.wait(timeout=1)
    if job.returncode:
        kept = shutil.copy(log, tempfile.mkdtemp(prefix="rubric-rm-"))
        raise RubricRMError(f"The pilot stopped. {failure_reason(log, 0).removeprefix('Error: ')}\nSee {kept}.")
    return sorted(map(json.loads, results.read_bytes().splitlines()), key=lambda cohort: cohort["index"])


def _draw(plan: Plan, settings: Settings, prompts: int, rows: int) -> list[dict[str, Any]]:
    places = [(part, index) for _, part in plan.data.parts for index in range(min(len(part), rows))][:rows]
    drawn, keys = [], settings.data
    for part, index in random.Random(settings.train.seed).sample(places, min(prompts, rows)):
        row = part[index]
        if plan.has_policy_prompts:
            prompt, label = policy_sample(row, settings)
        else:
            prompt, label = row[keys.input_key], row[keys.label_key] if keys.label_key else ""
        drawn.append({"prompt": prompt, "label": label, "images": as_written(row).get(keys.image_key)})
    return drawn


def _request(plan: Plan, settings: Settings, rows: list[dict[str, Any]]) -> dict[str, Any]:
    rollout, images = settings.rollout, settings.data.max_images_per_prompt
    return {
        "rows": rows,
        "samples": rollout.n_samples_per_prompt,
        "agent": settings.train.agent_func_path,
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


def _environment(plan: Plan, folder: Path) -> dict[str, str]:
    on_cpu, consistency = plan.device == "cpu", consistency_form(plan.flags) if CONSISTENCY_FLAG in plan.flags else ""
    variables = {**os.environ, **NO_TELEMETRY, DEVICE_VARIABLE: plan.device, "PATH": installation.activated_path()}
    variables |= Options(cpu=on_cpu, guard_rewards=True, consistency=consistency).as_variable()
    if on_cpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    # A verifier keeps its samples in the run's folder, which a pilot must leave unused.
    if config := reward_config({**plan.flags, "verbose_directory": [str(folder)]}):
        if not (on_cpu or is_url(str(config.judge))):
            share = {"gpu_memory_utilization": _SHARE_BESIDE_JUDGE}
            config = config.model_copy(update={"engine_args": config.engine_args | share})
        (folder / "judge.json").write_text(config.model_dump_json(exclude_unset=True), encoding="utf-8")
        variables |= {"RUBRIC_RM_CONFIG": str(folder / "judge.json"), "RUBRIC_RM_JUDGE": str(config.judge)}
    return variables
