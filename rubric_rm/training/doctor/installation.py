"""Whether OpenRLHF and what it needs are installed, and the commands that mend it."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Device
from rubric_rm.training.doctor import flash_attn
from rubric_rm.training.doctor.machine import (
    TORCH_VERSION,
    Check,
    check_gpu_tools,
    check_platform,
    installed_torch_cuda,
)

OPENRLHF_VERSION = "0.11.2"
_FLASH_ATTN, _VLLM = f"flash-attn=={flash_attn.VERSION}", "vllm==0.29.0"
# What OpenRLHF and vLLM pin for a GPU. They install these themselves, given their own requirements.
_GPU_PINS = ("ray==2.55.0", "deepspeed==0.19.6", "transformers==5.15.0", f"torch=={TORCH_VERSION}", _VLLM, _FLASH_ATTN)


@dataclass(frozen=True)
class Package:
    name: str
    wanted: str
    installed: str | None
    ok: bool


def survey(device: Device) -> list[Package]:
    """Each package that training on `device` needs, OpenRLHF first."""
    needs = _cpu_requirements() if device == "cpu" else _GPU_PINS
    return [_package(Requirement(line)) for line in (f"openrlhf=={OPENRLHF_VERSION}", *needs)]


def prerequisites(device: Device) -> list[Check]:
    """What no installation can mend. An OpenRLHF that is there already, built by hand perhaps, needs no wheel."""
    return [*([] if survey(device)[0].ok else check_platform()), *(check_gpu_tools() if device == "gpu" else [])]


def cures(device: Device, flash_attn_wheel: str | None = None) -> list[list[str]]:
    """The commands that install what is missing or has the wrong version."""
    missing = {package.name for package in survey(device) if not package.ok}
    pip = [sys.executable, "-m", "pip"]
    commands = []
    if device == "cpu":
        if missing - {"openrlhf"}:
            commands.append([*pip, "install", *_cpu_requirements()])
        if "openrlhf" in missing:
            commands.append([*pip, "install", "--no-deps", f"openrlhf=={OPENRLHF_VERSION}"])
    else:
        if installed_torch_cuda() == "":  # pip would take this CPU build for the pinned one
            commands.append([*pip, "uninstall", "--yes", "torch"])
        if commands or missing & {"torch", "vllm", "flash-attn"}:
            commands.append([*pip, "install", _VLLM, "setuptools", "wheel", "ninja"])
        # It is compiled against torch, so a new torch needs a new build.
        if flash_attn_wheel or missing & {"torch", "flash-attn"}:
            commands.append(flash_attn.install_command(flash_attn_wheel))
        if missing:
            commands.append([*pip, "install", f"openrlhf[vllm]=={OPENRLHF_VERSION}"])
    if commands and not _package(Requirement("pip")).ok:  # uv's environments come without it
        commands.insert(0, [sys.executable, "-m", "ensurepip"])
    return commands


def install(device: Device, flash_attn_wheel: str | None = None, notify: Callable[[str], None] = print) -> None:
    _require(prerequisites(device), "Nothing was installed, since training would fail here.")
    commands = cures(device, flash_attn_wheel)
    if any(_FLASH_ATTN in command for command in commands):
        notify(flash_attn.build_notice())
    for command in commands:
        # Without our ninja on PATH, torch compiles one file at a time.
        if subprocess.run(command, env={**os.environ, "PATH": activated_path()}, check=False).returncode:
            shown = shlex.join(word.partition("?")[0] for word in command)  # a wheel's URL may be signed
            raise RubricRMError(f"This failed, for the reason above: {re.sub(r'://[^/ ]*@', '://', shown)}")


def require_openrlhf() -> Path:
    """The folder of the installed OpenRLHF, which must be the pinned version."""
    package = _package(Requirement(f"openrlhf=={OPENRLHF_VERSION}"))
    spec = util.find_spec("openrlhf")
    if not package.ok or spec is None or spec.origin is None:
        _require(check_platform(), "Training cannot be installed here.")
        found = f"{package.installed} is installed" if package.installed else "it is not installed"
        raise RubricRMError(f"Training needs OpenRLHF {OPENRLHF_VERSION}, but {found}. Run: rubric-rm doctor --install")
    return Path(spec.origin).parent


def require_training_packages(device: Device) -> None:
    require_openrlhf()
    missing = [package.name for package in survey(device) if package.installed is None]
    if missing:
        raise RubricRMError(
            f"Training on a {device.upper()} needs {', '.join(missing)}. Run: rubric-rm doctor --install"
        )
    if device == "gpu":
        _require(check_gpu_tools(), "Training on this machine's GPUs would fail once the model had loaded.")


def activated_path() -> str:
    """DeepSpeed's launcher, and the ninja that it builds with, are beside our interpreter, which may be off PATH."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def _require(checks: list[Check], consequence: str) -> None:
    if failed := [check for check in checks if check.status == "failed"]:
        lines = [f"  {check.name}: {check.found}. {check.cure}" for check in failed]
        if not any(check.name in ("Python", "platform") for check in failed):
            lines.append("To run the demo or a small model without the GPU, set RUBRIC_RM_DEVICE=cpu.")
        raise RubricRMError("\n".join([consequence, *lines]))


def _cpu_requirements() -> list[str]:
    lines = [line.partition(";") for line in metadata.requires("rubric-rm") or ()]
    return [requirement.strip() for requirement, _, marker in lines if marker.strip() == 'extra == "cpu"']


def _package(requirement: Requirement) -> Package:
    wanted = str(requirement.specifier)
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return Package(requirement.name, wanted, None, ok=False)
    return Package(requirement.name, wanted, version, requirement.specifier.contains(version, prereleases=True))
