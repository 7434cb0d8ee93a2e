"""The machine that trains: its GPUs, its cluster, and what pip cannot supply, such as a driver and compilers.

Nothing here imports torch or downloads anything, so it works before any installation.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from unittest import mock
from urllib.parse import urlsplit

import psutil

from rubric_rm.core.errors import RubricRMError, explained
from rubric_rm.runs.flags import Device

DEVICE_VARIABLE = "RUBRIC_RM_DEVICE"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
CPU_NOTICE = "CPU mode (no GPU in use): OpenRLHF runs in float32, with a transformers engine in place of vLLM."
_USUAL_CARD_GIB = 80
AUTOSCALING_VARIABLE = "RUBRIC_RM_AUTOSCALING"
_DEFAULT_GCS_PORT, _DEFAULT_DASHBOARD_PORT = 6379, 8265
TORCH_VERSION = "2.13.0"
SKIP_CUDA_CHECK = "DS_SKIP_CUDA_CHECK"
_PINNED_CUDA = "13.0"  # of the torch that vLLM's wheel asks for
_OLDEST_DRIVER = {12: 525, 13: 580}
_PYTHONS = ("3.10", "3.11", "3.12")


def choose_device(asked: str | None = None, *, gpus_elsewhere: bool = False) -> Device:
    """`asked`, else RUBRIC_RM_DEVICE, else a GPU if this machine or its cluster has one."""
    choice = asked if asked not in (None, "auto") else os.environ.get(DEVICE_VARIABLE) or "auto"
    if choice not in ("auto", "cpu", "gpu"):
        raise RubricRMError(f"--device or {DEVICE_VARIABLE} is {choice!r}. Use auto, cpu or gpu.")
    return "gpu" if choice == "gpu" or (choice == "auto" and (gpus_elsewhere or count_gpus())) else "cpu"


def count_gpus() -> int:
    """The NVIDIA GPUs that a process started from here would see, found without importing torch."""
    return len(_visible_gpus())


def first_gpus(count: int) -> dict[str, str]:
    """The variable that keeps a process to that many GPUs. DeepSpeed's launcher takes every one that it sees."""
    return {_VISIBLE: ",".join(_visible_gpus()[:count])} if count_gpus() > count else {}


def on_one_gpu() -> AbstractContextManager[Any]:
    """For a small batch, which does not divide among many."""
    return mock.patch.dict(os.environ, first_gpus(1)) if count_gpus() > 1 else nullcontext()


def _visible_gpus() -> list[str]:
    names = os.environ.get(_VISIBLE, ",".join(map(str, range(_installed_gpus())))).split(",")
    return [name for name in names if name.strip() not in ("", "-1")] if _installed_gpus() else []


@cache
def _installed_gpus() -> int:
    return sum(line.startswith("GPU ") for line in _output("nvidia-smi", "--list-gpus").splitlines())


@dataclass(frozen=True)
class Hardware:
    # How many GPUs SFT or DPO runs on. A run under Ray names its own.
    gpus: int = 1
    card_gib: float = _USUAL_CARD_GIB
    # Whether the card's size was neither given nor measured.
    is_assumed: bool = True


def find_hardware(
    gpus: int | None, card_gib: float | None, stated: tuple[int | None, float | None], *, is_here: bool
) -> Hardware:
    """`stated` are the recipe's number and size of GPUs. `is_here` says that the run is not for a cluster elsewhere."""
    present = count_gpus() if is_here else 0
    known = card_gib or (_smallest_card_gib() if present else None)
    return Hardware(gpus or present or stated[0] or 1, known or stated[1] or _USUAL_CARD_GIB, is_assumed=not known)


def _smallest_card_gib() -> float | None:
    """None where nvidia-smi does not say, as for a MIG slice or unified memory."""
    visible = [f"--id={names}"] if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) else []
    listing = _output("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits", *visible)
    sizes = re.findall(r"^\s*(\d+)(?: MiB)?\s*$", listing, re.MULTILINE)
    return round(min(map(int, sizes)) / 1024, 1) if sizes else None


def cluster_address(asked: str | None) -> str | None:
    """The dashboard URL from `--address` or Ray's own variables, or None where no cluster is named."""
    address = asked or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    try:
        url = urlsplit(address if "://" in address else f"http://{'127.0.0.1' if address == 'auto' else address}")
        port = url.port
    except ValueError:
        url = None
    if url is None or url.scheme not in ("http", "https") or not url.hostname or url.username:
        raise RubricRMError(
            "--address or RAY_ADDRESS must be the Ray dashboard's URL, such as http://127.0.0.1:8265, without a "
            "password. Ray reads a token from RAY_AUTH_TOKEN."
        )
    if "://" not in address and port in (None, _DEFAULT_GCS_PORT):
        return f"http://{url.hostname}:{_DEFAULT_DASHBOARD_PORT}"
    return url.geturl().rstrip("/")


def is_remote(address: str) -> bool:
    return urlsplit(address).hostname not in ("127.0.0.1", "localhost", "::1")


def cluster_gpus(address: str) -> int:
    """The GPUs, real or logical, of the cluster's live nodes."""
    from ray.util.state import list_nodes

    remedy = "Start the cluster, or leave out --address and unset RAY_ADDRESS to train on this machine."
    with explained(f"Cannot reach the Ray dashboard at {address}", remedy):
        nodes: Any = list_nodes(address=address, filters=[("state", "=", "ALIVE")], limit=10_000, timeout=30)
    return int(sum(node.resources_total.get("GPU", 0) for node in nodes))


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    found: str
    remedy: str = ""


def check_platform() -> list[Check]:
    """OpenRLHF has wheels for a few platforms, and no source archive."""
    version = platform.python_version()
    python = Check("Python", "ok", version)
    if version.rpartition(".")[0] not in _PYTHONS:
        remedy = (
            f"OpenRLHF needs Python {_PYTHONS[0]} to {_PYTHONS[-1]}. In a clone, run_scripts/setup.sh finds or fetches "
            "one. Or install rubric-rm in an environment from `uv venv --seed --python 3.11`."
        )
        python = Check("Python", "failed", version, remedy)
    system = f"{platform.system()} {platform.machine()}"
    if system == "Linux x86_64":
        return [python, Check("platform", "ok", system)]
    remedy = "OpenRLHF has wheels for Linux on x86-64 alone, so train there. Data and served judges work here."
    return [python, Check("platform", "failed", system, remedy)]


def check_gpu_tools() -> list[Check]:
    return [*_driver(), _nvcc(), _host_compiler()]


def torch_cuda() -> str:
    """The CUDA version of the torch that training will use: the installed one if pip would keep it."""
    return installed_torch_cuda() or _PINNED_CUDA


def installed_torch_cuda() -> str | None:
    """Empty for a CPU build, and None where the pinned version is not installed."""
    try:
        torch = metadata.distribution("torch")
        source = Path(str(torch.locate_file("torch/version.py"))).read_text(encoding="utf-8")
    except (metadata.PackageNotFoundError, OSError):
        return None
    return _first(r"(?m)^cuda\b.*?(\d+\.\d+)", source) if torch.version.partition("+")[0] == TORCH_VERSION else None


def compute_capabilities() -> list[float]:
    return sorted(set(map(float, re.findall(r"(?m)^\s*(\d{1,2}\.\d)\s*$", _query("compute_cap")))))


def deepspeed_variables() -> dict[str, str]:
    """DeepSpeed accepts any minor version of CUDA 10 to 12 for its offloaded Adam, but has no such entry for 13."""
    release = _nvcc_release(_find_nvcc())
    # A cluster's head may have no toolkit, while its workers do.
    is_compatible = not release or _major(release) == _major(torch_cuda())
    return {SKIP_CUDA_CHECK: "1"} if is_compatible else {}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1


def _driver() -> list[Check]:
    needed = _major(torch_cuda())
    if not (version := _first(r"(\d{3,}\.\d+(?:\.\d+)?)", _query("driver_version"))):
        return [Check("driver", "warning", "nvidia-smi shows none", f"The GPU nodes need one for CUDA {needed}.")]
    # With NVIDIA's forward-compatibility package, as in its containers, an older driver runs a newer CUDA.
    highest = _first(r"CUDA (?:UMD )?Version: *(\d+\.\d+)", _output("nvidia-smi"))
    oldest = _OLDEST_DRIVER.get(needed, 0)
    checks = [Check("driver", "ok", version)]
    if _major(highest) < needed if highest else _major(version) < oldest:
        remedy = f"vLLM and torch are built for CUDA {needed}. Install an NVIDIA driver of series {oldest} or later."
        checks = [Check("driver", "failed", version, remedy)]
    if (capabilities := compute_capabilities()) and capabilities[-1] < 8:
        remedy = "flash-attn and bf16 need 8.0 or more: an Ampere card, such as an A100 or an RTX 3090, or a later one."
        checks.append(Check("GPU", "failed", f"compute capability {capabilities[-1]}", remedy))
    return checks


def _nvcc() -> Check:
    nvcc, wanted = _find_nvcc(), torch_cuda()
    release = _nvcc_release(nvcc)
    if release and _major(release) == _major(wanted):
        return Check("nvcc", "ok", f"{release} at {nvcc}")
    others = sorted(Path("/usr/local").glob(f"cuda-{_major(wanted)}*/bin/nvcc"))
    remedy = (
        f"Run: export CUDA_HOME={others[-1].parents[1]}"
        if others
        else f"Install the CUDA {_major(wanted)} toolkit, in any minor version, and set CUDA_HOME to its folder."
    )
    return Check(
        "nvcc",
        "warning" if os.environ.get(SKIP_CUDA_CHECK) == "1" else "failed",
        f"{release} at {nvcc}" if release else f"none that runs at {nvcc}",
        f"flash-attn and DeepSpeed's Adam are compiled against a torch for CUDA {wanted}. {remedy}",
    )


def _host_compiler() -> Check:
    if not (compiler := shutil.which(os.environ.get("CXX") or "c++")):
        return Check("C++", "failed", "no compiler", "Install one, as with `apt install g++`.")
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        return Check("C++", "failed", f"no {header}", "Install Python's headers, as with `apt install python3-dev`.")
    return Check("C++", "ok", compiler)


def _find_nvcc() -> str:
    """Where torch looks, in its order."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def _nvcc_release(nvcc: str) -> str:
    return _first(r"release (\d+\.\d+)", _output(nvcc, "-V"))


def _query(field: str) -> str:
    return _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _first(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


def _major(version: str) -> int:
    return int(version.partition(".")[0])
