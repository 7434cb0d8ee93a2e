"""Whether a run uses GPUs or CPU mode."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Device

DEVICE_VARIABLE = "RUBRIC_RM_DEVICE"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
CPU_NOTICE = "CPU mode (no GPU in use): OpenRLHF runs in float32, with a transformers engine in place of vLLM."


def choose_device(asked: str | None = None, *, gpus_elsewhere: bool = False) -> Device:
    """`asked`, else RUBRIC_RM_DEVICE, else a GPU if this machine or its cluster has one."""
    choice = asked if asked not in (None, "auto") else os.environ.get(DEVICE_VARIABLE) or "auto"
    if choice not in ("auto", "cpu", "gpu"):
        raise RubricRMError(f"--device or {DEVICE_VARIABLE} is {choice!r}. Use auto, cpu or gpu.")
    return "gpu" if choice == "gpu" or (choice == "auto" and (gpus_elsewhere or count_gpus())) else "cpu"


def count_gpus() -> int:
    """The NVIDIA GPUs that a process started from here would see, found without importing torch."""
    visible = os.environ.get(_VISIBLE)
    if visible is None:
        return _installed_gpus()
    names = [name for name in visible.split(",") if name.strip() not in ("", "-1")]
    return len(names) if _installed_gpus() else 0


@contextmanager
def on_one_gpu() -> Iterator[None]:
    """DeepSpeed's launcher takes every GPU that it sees, and a small batch does not divide among many."""
    visible, has_several = os.environ.get(_VISIBLE), count_gpus() > 1
    if has_several:
        os.environ[_VISIBLE] = (visible or "0").partition(",")[0]
    try:
        yield
    finally:
        if visible is None:
            os.environ.pop(_VISIBLE, None)
        else:
            os.environ[_VISIBLE] = visible


@cache
def _installed_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
