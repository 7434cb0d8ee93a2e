"""Whether what is installed also works: the machine, CUDA, flash-attn and Ray."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Device
from rubric_rm.training.doctor import flash_attn
from rubric_rm.training.doctor.cluster import cluster_address, cluster_gpus, is_remote
from rubric_rm.training.doctor.installation import prerequisites
from rubric_rm.training.doctor.machine import Check

_LIBRARIES = "LD_LIBRARY_PATH"
_IMPORT_SECONDS = 180
_CUDA = (
    "import torch; torch.ones(1, device='cuda').sum().item(); "
    "print(f'{torch.version.cuda}, {torch.cuda.get_device_name()}')"
)


def check_health(device: Device, address: str | None = None) -> list[Check]:
    checks = [_tried("Ray", "import ray; print(ray.__version__)", "Run: rubric-rm doctor --install")]
    if device == "gpu":
        rebuild = shlex.join(flash_attn.install_command())
        checks += [
            _tried(
                "CUDA", _CUDA, "Check that nvidia-smi shows the GPU and CUDA 13, and run: rubric-rm doctor --install"
            ),
            _tried("flash-attn", "import flash_attn; print(flash_attn.__version__)", f"Build it again: {rebuild}"),
        ]
    address = cluster_address(address)
    if address and checks[0].status == "ok":
        checks.append(_cluster(address))
    return [*prerequisites(device), *checks, *_local_nodes(are_used=address is not None and not is_remote(address))]


def _tried(name: str, program: str, cure: str) -> Check:
    """In a process of its own, since a library that was built for another torch can crash the interpreter."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=_IMPORT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return Check(name, "failed", f"no answer in {_IMPORT_SECONDS} s", cure)
    said = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2][:300]
    return (
        Check(name, "failed", said or f"status {done.returncode}", cure) if done.returncode else Check(name, "ok", said)
    )


def _cluster(address: str) -> Check:
    try:
        return Check("cluster", "ok", f"{address}, {cluster_gpus(address)} GPUs")
    except RubricRMError as error:
        found, _, cure = str(error).partition("\n")
        return Check("cluster", "failed", found, cure)


def _local_nodes(*, are_used: bool) -> Iterator[Check]:
    """A job inherits its environment from the raylet, so what works in this shell may not load there."""
    ours = os.environ.get(_LIBRARIES, "")
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):  # gone, or another user's
            if process.info["name"] != "raylet" or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if _folders(theirs := process.environ().get(_LIBRARIES, "")) == _folders(ours):
                yield Check(_LIBRARIES, "ok", f"as in the Ray node with pid {process.pid}")
                continue
            yield Check(
                _LIBRARIES,
                "failed" if are_used else "warning",
                f"{ours!r} here, but {theirs!r} in the Ray node with pid {process.pid}",
                "Jobs get the node's value, and may load other CUDA libraries than this shell does. Stop that node and "
                "start it again from this shell, or unset RAY_ADDRESS to train on a private head.",
            )


def _folders(variable: str) -> list[Path]:
    """Their order counts, and repeats do not."""
    return list(dict.fromkeys(Path(entry) for entry in variable.split(os.pathsep) if entry))
