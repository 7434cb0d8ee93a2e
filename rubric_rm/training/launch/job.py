"""Start a plan's command, through `ray job submit` for RL and directly otherwise, and follow it to its end."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import rubric_rm
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.rewards.openrlhf import COHORT_AGENT
from rubric_rm.runs.findings import live_findings
from rubric_rm.runs.flags import AGENT_FLAG, REWARD_FLAG, value_of
from rubric_rm.runs.folder import LOG_FILE
from rubric_rm.runs.history import METRICS_FILE, Metrics, read_metrics
from rubric_rm.training.installation import activated_path
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.launch.ray_head import NO_TELEMETRY, RAY_COMMAND, local_head
from rubric_rm.training.machine import AUTOSCALING_VARIABLE, DEVICE_VARIABLE, first_gpus
from rubric_rm.training.patches.sharing import NOTICE
from rubric_rm.training.plan.flags import PROMPTS_FLAG
from rubric_rm.training.plan.planning import Notify as Notify
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.prompts import PROMPTS_FOLDER, write_prompts

_SHELL_SAFE = re.compile(r'[\w@%+=:,./"-]', re.ASCII)
_LEVELS = ("loss", "reward", "audit_score")
_SHARES = ("accuracy", "both_right", "format", "verdict_a", "win_rate", "tie_rate", "failure_rate", "zero_variance")
_DIAGNOSTICS = ("kl", "entropy", "grad_norm")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OUR_ERROR = f"{RubricRMError.__module__}.{RubricRMError.__name__}: "
_ERROR_LINE = re.compile(r"^(?:\(.*?\) |\[rank\d+\]: )?((?:[\w.]*(?:Error|Exception)\b[\w()]*): .+)", re.MULTILINE)


@contextmanager
def start_job(plan: Plan, log: Path, ray_options: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the running command. Leaving the block stops the job and all that was started for it."""
    environment = {**os.environ, **NO_TELEMETRY, DEVICE_VARIABLE: plan.device, "PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:
        if plan.trainer != "ppo":
            environment.update(first_gpus(plan.gpus) if plan.device == "gpu" else {}, PATH=activated_path())
            yield stack.enter_context(process_tree(plan.command, environment, log))
            return
        if plan.has_policy_prompts:
            folder = plan.out / PROMPTS_FOLDER
            write_prompts(plan.flags, folder, plan.data)
            plan = replace(plan, flags={**plan.flags, PROMPTS_FLAG: [str(folder)]})
        variables = {name: environment[name] for name in (DEVICE_VARIABLE, AUTOSCALING_VARIABLE) if name in environment}
        runtime_env: dict[str, object] = {"env_vars": variables}
        address = plan.address
        if address:
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            plan, runtime_env["working_dir"] = _stage(plan, staging), str(staging)
        else:
            head = stack.enter_context(local_head(plan.device, plan.gpus, plan.out))
            address = head.dashboard_url
            environment.update(head.client_environment)
        # Ray prefers these variables to --address.
        environment.update(RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address)
        job_id = f"rubric-rm-{uuid.uuid4().hex[:12]}"
        options = [f"--submission-id={job_id}", f"--runtime-env-json={json.dumps(runtime_env)}", *ray_options]
        entrypoint = map(quote_for_ray, plan.command[plan.command.index("--") + 1 :])
        command = [*RAY_COMMAND, "job", "submit", *options, "--", *entrypoint]
        job = stack.enter_context(process_tree(command, environment, log))
        try:
            yield job
        finally:
            if plan.address and job.poll() != 0:
                # A job outlives the client that submitted it.
                subprocess.run([*RAY_COMMAND, "job", "stop", job_id], env=environment, capture_output=True, check=False)


def quote_for_ray(argument: str) -> str:
    """Escape `argument` so that the job receives it unchanged.

    `ray job submit` joins its arguments by Windows' rules and hands the line to a POSIX shell, where `$` or `;` in a
    path would be run. Those rules escape double quotes, and add a pair around an argument that has a space or a tab.
    """
    if not re.search(r"[ \t]", argument):
        return "".join(c if _SHELL_SAFE.match(c) else "\\'" if c == "'" else f"'{c}'" for c in argument)
    if re.search(r'\\("|\Z)', argument):
        raise RubricRMError(f"`ray job submit` cannot carry {argument!r}. Remove its spaces or its backslashes.")
    return re.sub(r"[$`\\]", r"\\\g<0>", argument)


def _stage(plan: Plan, folder: Path) -> Plan:
    """Put this package and the reward file in the folder that Ray uploads and starts every worker in."""
    package = Path(rubric_rm.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    # The job knows a shipped reward by comparing it with these. A wheel holds them inside the package.
    if not COHORT_AGENT.is_relative_to(package):
        shutil.copytree(COHORT_AGENT.parent, folder / COHORT_AGENT.parent.name, ignore=shutil.ignore_patterns("__*"))
    flags = dict(plan.flags)
    for name in (REWARD_FLAG, AGENT_FLAG):
        if (file := value_of(flags, name) or "").endswith(".py"):
            flags[name] = [Path(shutil.copy(file, folder)).name]
    return replace(plan, flags=flags)


def follow(
    job: subprocess.Popen[bytes], run: Path, steps: int, progress: Progress, notify: Notify, log_start: int = 0
) -> int:
    """Report each step until the job ends, and return its exit status."""
    seen = {kind: read_metrics(run, kind) for kind in ("train", "eval")}
    size, stage, done = _size(run), "Starting OpenRLHF", 0
    warned: set[str] = set()
    first: tuple[int, float] | None = None  # the step that was seen first, and when
    while True:
        with suppress(subprocess.TimeoutExpired):
            job.wait(timeout=1)
        if size != (size := _size(run)):
            train, held_out = read_metrics(run), read_metrics(run, "eval")
            for record in _unseen(train, seen["train"]):
                stage, done = "Training", record["step"]
                first = first or (train[-1]["step"], time.monotonic())
                if "reward" in record or done % max(steps // 10, 1) == 0:
                    notify(f"step {done}/{steps}  {_describe(record)}{_time_left(*first, done, steps)}")
            for record in _unseen(held_out, seen["eval"]):
                notify(f"step {record['step']}/{steps}  held-out {_describe(record)}")
            seen = {"train": train, "eval": held_out}
            for finding in live_findings(run):
                if finding.code not in warned:
                    warned.add(finding.code)
                    notify(f"Warning: {finding}")
        # A worker decides on sharing before its first step.
        if "sharing" not in warned and (done > 1 or job.returncode is not None):
            warned.add("sharing")
            if notice := _sharing_notice(run / LOG_FILE, log_start):
                notify(notice)
        progress(stage, done, steps if done else None)
        if job.returncode is not None:
            return job.returncode


def _time_left(first_step: int, first_seen: float, done: int, steps: int) -> str:
    """At the pace since the first step, which leaves out the start and includes evaluations and saving."""
    if not first_step < done < steps:
        return ""
    minutes = math.ceil((time.monotonic() - first_seen) / (done - first_step) * (steps - done) / 60)
    return f"  {minutes} min left" if minutes < 120 else f"  {minutes / 60:.1f} h left"


def _describe(record: Metrics) -> str:
    styles = dict.fromkeys(_LEVELS, ".3f") | dict.fromkeys(_SHARES, ".0%") | dict.fromkeys(_DIAGNOSTICS, ".2g")
    return "  ".join(f"{key} {record[key]:{style}}" for key, style in styles.items() if record.get(key) is not None)


def failure_reason(log: Path, start: int) -> str:
    """The last error that the log holds after byte `start`, or else its last lines."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 200_000))
        text = _COLOURS.sub("", file.read().decode(errors="replace")).replace("\r", "\n")
    errors = [line.removeprefix(_OUR_ERROR) for line in _ERROR_LINE.findall(text)]
    return errors[-1][:1000] if errors else "\n".join(text.strip().splitlines()[-5:])[-1000:]


def _sharing_notice(log: Path, start: int) -> str | None:
    with log.open("rb") as file:
        file.seek(start)
        found = re.search(f"{NOTICE}.*?instead\\.", file.read().decode(errors="replace"))
    return found[0] if found else None


def _unseen(records: list[Metrics], seen: list[Metrics]) -> list[Metrics]:
    known = {record["step"]: record for record in seen}
    return [record for record in records if repr(known.get(record["step"])) != repr(record)]  # NaN != NaN


def _size(run: Path) -> int:
    return (run / METRICS_FILE).stat().st_size if (run / METRICS_FILE).exists() else 0
