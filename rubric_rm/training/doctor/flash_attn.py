"""How flash-attn gets installed. OpenRLHF imports it whatever the flags say, and the registry has only its source."""

from __future__ import annotations

import math
import os
import re
import sys
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import psutil
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from rubric_rm.core.errors import RubricRMError
from rubric_rm.training.doctor.machine import TORCH_VERSION, compute_capabilities, torch_cuda, usable_cores

VERSION = "2.8.3"
WHEEL_VARIABLE = "RUBRIC_RM_FLASH_ATTN_WHEEL"
# The only ones that its setup.py knows. Code for 80 also runs on 8.6 and 8.9.
_ARCHITECTURES = (80, 90, 100, 120)
_KERNELS = 72
_MINUTES_A_KERNEL, _GIB_A_JOB = 4, 6  # measured on a backward kernel, with nvcc 13.0


def install_command(wheel: str | None = None) -> list[str]:
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    if wheel:
        _check_wheel(wheel)
        return [*pip, wheel]
    # pip's cache would hand back a build for another card or torch, and without --verbose it shows only a spinner.
    options = ["--verbose", "--no-cache-dir", "--no-build-isolation"]
    variables = [f"{name}={value}" for name, value in _build_variables().items()]
    return ["env", *variables, *pip, *options, f"flash-attn=={VERSION}"]


def build_notice() -> str:
    variables = _build_variables()
    architectures, jobs = variables["FLASH_ATTN_CUDA_ARCHS"].split(";"), int(variables["MAX_JOBS"])
    minutes = math.ceil(_KERNELS / jobs) * len(architectures) * _MINUTES_A_KERNEL
    return (
        f"flash-attn's {_KERNELS} kernels will be compiled for sm_{', sm_'.join(architectures)}, {jobs} at a time, in "
        f"roughly {minutes} minutes. MAX_JOBS and FLASH_ATTN_CUDA_ARCHS change that. To skip it, set {WHEEL_VARIABLE} "
        f"to {_wanted_wheel()}, or RUBRIC_RM_DEVICE=cpu to train without the GPU."
    )


def _build_variables() -> dict[str, str]:
    present = {int(capability) * 10 for capability in compute_capabilities()}
    architectures = [name for name in _ARCHITECTURES if name in present] or _ARCHITECTURES
    jobs = max(min(usable_cores(), psutil.virtual_memory().available // 2**30 // _GIB_A_JOB), 1)
    defaults = {
        "FLASH_ATTN_CUDA_ARCHS": ";".join(map(str, architectures)),
        "MAX_JOBS": str(jobs),
        "NVCC_THREADS": "1",  # nvcc's threads go to architectures, and each takes as much memory as a job
        "FLASH_ATTENTION_FORCE_BUILD": "TRUE",  # or it looks for a CUDA 12 wheel, whatever torch was built for
    }
    variables = {name: os.environ.get(name) or value for name, value in defaults.items()}
    if not re.fullmatch(r"[1-9][0-9]*", variables["MAX_JOBS"]):
        raise RubricRMError(f"MAX_JOBS is {variables['MAX_JOBS']!r}. Give a number of compiler jobs, or unset it.")
    if not set(variables["FLASH_ATTN_CUDA_ARCHS"].split(";")) & set(map(str, _ARCHITECTURES)):
        raise RubricRMError(
            f"FLASH_ATTN_CUDA_ARCHS is {variables['FLASH_ATTN_CUDA_ARCHS']!r}, and flash-attn knows only "
            f"{';'.join(map(str, _ARCHITECTURES))}. Unset it. 80 also serves cards of 8.6 and 8.9."
        )
    return variables


def _check_wheel(wheel: str) -> None:
    """By its name, which is where builders note the torch and CUDA that pip knows nothing of."""
    is_url = "://" in wheel
    file = PurePosixPath(unquote(urlsplit(wheel).path) if is_url else wheel).name
    try:
        name, version, _, tags = parse_wheel_filename(file)
    except InvalidWheelFilename:
        raise RubricRMError(f"{file!r} is not a wheel. Give {_wanted_wheel()}.") from None
    torch, cuda = (re.search(pattern, version.local or "") for pattern in (r"torch(\d+\.\d+)", r"cu(\d\d)"))
    if (
        (name, version.public) != ("flash-attn", VERSION)
        or tags.isdisjoint(sys_tags())
        or (torch and not TORCH_VERSION.startswith(f"{torch[1]}."))
        or (cuda and not torch_cuda().startswith(cuda[1]))
    ):
        raise RubricRMError(f"{file} does not match. Give {_wanted_wheel()}.")
    if not is_url and not Path(wheel).is_file():
        raise RubricRMError(f"{wheel} does not exist. Give the wheel's full path, or its URL.")


def _wanted_wheel() -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"a wheel of flash-attn {VERSION} for torch {TORCH_VERSION}, CUDA {torch_cuda()} and Python {python}"
