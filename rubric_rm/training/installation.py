"""Whether OpenRLHF and what it needs are installed and work, and the commands that mend them."""

from __future__ import annotations

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import psutil
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Device
from rubric_rm.training.machine import (
    TORCH_VERSION,
    Check,
    check_gpu_tools,
    check_platform,
    cluster_address,
    cluster_gpus,
    compute_capabilities,
    installed_torch_cuda,
    is_remote,
    torch_cuda,
    usable_cores,
)

OPENRLHF_VERSION, FLASH_ATTN_VERSION = "0.11.2", "2.8.3"
_FLASH_ATTN, _VLLM = f"flash-attn=={FLASH_ATTN_VERSION}", "vllm==0.29.0"
# What OpenRLHF and vLLM pin for a GPU. They install these themselves, given their own requirements.
_GPU_PINS = ("ray==2.55.0", "deepspeed==0.19.6", "transformers==5.15.0", f"torch=={TORCH_VERSION}", _VLLM, _FLASH_ATTN)
# OpenRLHF reads `wandb.api.api_key`, which wandb has announced that it will remove.
_WANDB = "wandb<0.33"
WHEEL_VARIABLE = "RUBRIC_RM_FLASH_ATTN_WHEEL"
# The only ones that flash-attn's setup.py knows. Code for 80 also runs on 8.6 and 8.9.
_ARCHITECTURES = (80, 90, 100, 120)
_KERNELS = 72
_MINUTES_A_KERNEL, _GIB_A_JOB = 4, 6  # measured on a backward kernel, with nvcc 13.0
_LIBRARIES = "LD_LIBRARY_PATH"
_IMPORT_SECONDS = 180
_CUDA = (
    "import torch; torch.ones(1, device='cuda').sum().item(); "
    "print(f'{torch.version.cuda}, {torch.cuda.get_device_name()}')"
)


@dataclass(frozen=True)
class Package:
    name: str
    wanted: str
    installed: str | None
    ok: bool


def survey(device: Device) -> list[Package]:
    """Each package that training on `device` needs, OpenRLHF first."""
    needs = _cpu_requirements() if device == "cpu" else (*_GPU_PINS, _WANDB)
    return [_package(Requirement(line)) for line in (f"openrlhf=={OPENRLHF_VERSION}", *needs)]


def prerequisites(device: Device) -> list[Check]:
    """What no installation can mend. An OpenRLHF that is there already, built by hand perhaps, needs no wheel."""
    return [*([] if survey(device)[0].ok else check_platform()), *(check_gpu_tools() if device == "gpu" else [])]


def remedies(device: Device, flash_attn_wheel: str | None = None) -> list[list[str]]:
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
            commands.append(_flash_attn_command(flash_attn_wheel))
        if missing:
            commands.append([*pip, "install", _WANDB, f"openrlhf[vllm]=={OPENRLHF_VERSION}"])
    if commands and not _package(Requirement("pip")).ok:  # uv's environments come without it
        commands.insert(0, [sys.executable, "-m", "ensurepip"])
    return commands


def install(device: Device, flash_attn_wheel: str | None = None, notify: Callable[[str], None] = print) -> None:
    _require(prerequisites(device), "Nothing was installed, since training would fail here.")
    commands = remedies(device, flash_attn_wheel)
    if any(_FLASH_ATTN in command for command in commands):
        notify(_build_notice())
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
        lines = [f"  {check.name}: {check.found}. {check.remedy}" for check in failed]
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


def _flash_attn_command(wheel: str | None = None) -> list[str]:
    """OpenRLHF imports flash-attn whatever the flags say, and the registry has only its source."""
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    if wheel:
        _check_wheel(wheel)
        return [*pip, wheel]
    # pip's cache would hand back a build for another card or torch, and without --verbose it shows only a spinner.
    options = ["--verbose", "--no-cache-dir", "--no-build-isolation"]
    variables = [f"{name}={value}" for name, value in _build_variables().items()]
    return ["env", *variables, *pip, *options, f"flash-attn=={FLASH_ATTN_VERSION}"]


def _build_notice() -> str:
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
        (name, version.public) != ("flash-attn", FLASH_ATTN_VERSION)
        or tags.isdisjoint(sys_tags())
        or (torch and not TORCH_VERSION.startswith(f"{torch[1]}."))
        or (cuda and not torch_cuda().startswith(cuda[1]))
    ):
        raise RubricRMError(f"{file} does not match. Give {_wanted_wheel()}.")
    if not is_url and not Path(wheel).is_file():
        raise RubricRMError(f"{wheel} does not exist. Give the wheel's full path, or its URL.")


def _wanted_wheel() -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"a wheel of flash-attn {FLASH_ATTN_VERSION} for torch {TORCH_VERSION}, CUDA {torch_cuda()} and Python {python}"
    )


def check_health(device: Device, address: str | None = None) -> list[Check]:
    checks = [_tried("Ray", "import ray; print(ray.__version__)", "Run: rubric-rm doctor --install")]
    if device == "gpu":
        rebuild = shlex.join(_flash_attn_command())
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


def _tried(name: str, program: str, remedy: str) -> Check:
    """In a process of its own, since a library that was built for another torch can crash the interpreter."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=_IMPORT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return Check(name, "failed", f"no answer in {_IMPORT_SECONDS} s", remedy)
    said = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2][:300]
    return (
        Check(name, "failed", said or f"status {done.returncode}", remedy)
        if done.returncode
        else Check(name, "ok", said)
    )


def _cluster(address: str) -> Check:
    try:
        return Check("cluster", "ok", f"{address}, {cluster_gpus(address)} GPUs")
    except RubricRMError as error:
        found, _, remedy = str(error).partition("\n")
        return Check("cluster", "failed", found, remedy)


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
