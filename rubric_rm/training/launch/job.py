"""Start a plan's command: through `ray job submit` for PPO, and directly for the supervised trainers."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import rubric_rm
from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import AGENT_FLAG, REWARD_FLAG, value_of
from rubric_rm.training.doctor.cluster import AUTOSCALING_VARIABLE
from rubric_rm.training.doctor.device import DEVICE_VARIABLE
from rubric_rm.training.doctor.installation import activated_path
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.launch.ray_head import NO_TELEMETRY, RAY_COMMAND, local_head
from rubric_rm.training.plan.planning import Plan

_SHELL_SAFE = re.compile(r'[\w@%+=:,./"-]', re.ASCII)


@contextmanager
def start_job(plan: Plan, workers: int, log: Path, ray_options: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the running command. Leaving the block stops the job and all that was started for it."""
    environment = {**os.environ, **NO_TELEMETRY, DEVICE_VARIABLE: plan.device, "PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:
        if plan.trainer != "ppo":
            environment["PATH"] = activated_path()
            yield stack.enter_context(process_tree(plan.command, environment, log))
            return
        variables = {name: environment[name] for name in (DEVICE_VARIABLE, AUTOSCALING_VARIABLE) if name in environment}
        runtime_env: dict[str, object] = {"env_vars": variables}
        address = plan.address
        if address:
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            plan, runtime_env["working_dir"] = _stage(plan, staging), str(staging)
        else:
            head = stack.enter_context(local_head(plan.device, workers, plan.out))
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
    flags = dict(plan.flags)
    for name in (REWARD_FLAG, AGENT_FLAG):
        if (file := value_of(flags, name) or "").endswith(".py"):
            flags[name] = [Path(shutil.copy(file, folder)).name]
    return replace(plan, flags=flags)
