"""A GPU machine's tools, played by shell scripts, and a pip that only notes what it is asked."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rubric_rm import RubricRMError
from rubric_rm.cli.main import app
from rubric_rm.training import installation, machine
from rubric_rm.training.entry import runtime_env
from rubric_rm.training.plan.settings import resolve_settings
from tests.conftest import REPOSITORY

TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"
WHEEL = f"flash_attn-2.8.3+cu130torch2.13-{TAG}-{TAG}-linux_x86_64.whl"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    def put(nvcc="13.2", driver="580.65.06", runs="13.0", capability="8.9"):
        if nvcc:
            script(tmp_path / "bin/nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'")
        answers = f"*driver_version*) echo {driver};; *compute_cap*) echo {capability};; *list*) echo 'GPU 0: X';;"
        script(tmp_path / "bin/nvidia-smi", f'case "$*" in {answers} *) echo "CUDA Version: {runs}";; esac')

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    for name in ("OMP_NUM_THREADS", "DS_SKIP_CUDA_CHECK", "MAX_JOBS", "FLASH_ATTN_CUDA_ARCHS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "_installed_gpus", lambda: 1)
    return put


@pytest.fixture
def pip_calls(tmp_path, monkeypatch):
    """Each call's arguments, then the variables that steer a build."""
    notes = tmp_path / "calls"
    script(tmp_path / "venv/python", f'echo "$* | $FLASH_ATTN_CUDA_ARCHS $MAX_JOBS $PATH" >> {notes}')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    return lambda: notes.read_text().splitlines() if notes.exists() else []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"nvcc": "12.4"}, r"nvcc: 12\.4 .*CUDA_HOME"),
        ({"nvcc": None}, "nvcc: none that runs"),
        ({"driver": "550.54.15", "runs": "12.4"}, r"driver: 550.*series 580"),
        ({"driver": "550.54.15", "runs": ""}, r"driver: 550.*series 580"),
        ({"capability": "7.5"}, "Ampere"),
    ],
)
def test_nothing_is_downloaded_for_a_machine_that_cannot_train(fault, message, tools, pip_calls):
    tools(**fault)
    with pytest.raises(RubricRMError, match=rf"(?s){message}.*RUBRIC_RM_DEVICE=cpu"):
        installation.install("gpu")
    assert pip_calls() == []


def test_an_old_driver_with_forward_compatibility_passes(tools):
    tools(driver="535.104.05", runs="13.2")
    assert {check.name: check.status for check in machine.check_gpu_tools()}["driver"] == "ok"


def test_doctor_and_train_refuse_another_major_version_of_nvcc(tools, pip_calls, monkeypatch):
    tools(nvcc="12.4")
    report = json.loads(CliRunner().invoke(app, ["doctor", "--device", "gpu", "--json"]).stdout)
    assert {check["name"]: check["status"] for check in report["checks"]}["nvcc"] == "failed"
    monkeypatch.setattr(installation, "survey", lambda _: [])
    with pytest.raises(RubricRMError, match=r"nvcc: 12\.4"):
        installation.require_training_packages("gpu")


@pytest.mark.parametrize(
    ("fact", "value", "message"), [("python_version", "3.13.0", "3.10 to 3.12"), ("machine", "aarch64", "x86-64")]
)
def test_a_platform_without_openrlhf_wheels_is_refused_at_once(fact, value, message, pip_calls, monkeypatch):
    monkeypatch.setattr(machine.platform, fact, lambda: value)
    monkeypatch.setattr(installation, "OPENRLHF_VERSION", "99")  # so it counts as missing
    for action in (lambda: installation.install("cpu"), installation.require_openrlhf):
        with pytest.raises(RubricRMError, match=message):
            action()
    assert pip_calls() == []


def test_flash_attn_is_built_in_parallel_for_the_card_after_a_notice(tools, pip_calls, tmp_path, monkeypatch):
    tools(capability="8.9")
    monkeypatch.setattr(installation, "usable_cores", lambda: 2)
    monkeypatch.setattr(installation, "_GIB_A_JOB", 1)
    notices = []
    installation.install("gpu", notify=lambda notice: notices.append((notice, pip_calls())))
    ((notice, calls_before),) = notices
    assert "sm_80, 2 at a time" in notice and "minutes" in notice and calls_before == []
    *_, vllm, build, openrlhf = pip_calls()
    assert "vllm==0.29.0" in vllm and "ninja" in vllm and "openrlhf[vllm]" in openrlhf
    assert f"--no-build-isolation flash-attn==2.8.3 | 80 2 {tmp_path}/venv:" in build


def test_a_matching_wheel_spares_the_build(tools, pip_calls):
    tools()
    for old, new in (("torch2.13", "torch2.8"), ("cu130", "cu12"), ("2.8.3", "2.7.4"), (TAG, "cp39"), (".whl", ".zip")):
        with pytest.raises(RubricRMError, match=r"Give a wheel of flash-attn 2\.8\.3 for torch 2\.13\.0, CUDA 13"):
            installation.install("gpu", f"https://wheels.example/{WHEEL.replace(old, new)}")
    assert pip_calls() == []
    installation.install("gpu", url := f"https://wheels.example/{WHEEL.replace('+', '%2B')}", notify=pytest.fail)
    assert url in pip_calls()[-2] and "flash-attn==" not in "".join(pip_calls())


def test_no_extra_needs_flash_attn():
    """Its setup imports torch, which the isolated build of a plain `pip install` lacks."""
    extras = (REPOSITORY / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2]
    assert not [name for name in ('"openrlhf', '"flash') if name in extras.partition("\n[project")[0]]


def worker_variables():
    flags = {"reward.remote_url": ["reward.py"], "ds.adam_offload": [], "actor.num_gpus_per_node": ["4"]}
    return runtime_env(resolve_settings("ppo", flags), {}, "gpu")["env_vars"]


@pytest.mark.slow
@pytest.mark.parametrize(("nvcc", "builds"), [("13.0", True), ("13.2", True), ("12.8", False)])
def test_deepspeed_accepts_any_minor_version_of_nvcc_in_the_workers(nvcc, builds, tools, tmp_path, monkeypatch):
    tools(nvcc=nvcc)
    monkeypatch.setenv("DS_SKIP_CUDA_CHECK", worker_variables().get("DS_SKIP_CUDA_CHECK", "0"))
    from deepspeed.ops.op_builder import builder

    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("torch.version.cuda", "13.0")
    if builds:
        assert builder.assert_no_cuda_mismatch()
    else:
        with pytest.raises(builder.CUDAMismatchException):
            builder.assert_no_cuda_mismatch()


def test_an_offloaded_optimizer_gets_its_share_of_the_cores(tools, monkeypatch):
    tools()
    monkeypatch.setattr("rubric_rm.training.machine.usable_cores", lambda: 64)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    for inherited, threads in (("1", "16"), ("5", "5")):
        monkeypatch.setenv("OMP_NUM_THREADS", inherited)
        assert worker_variables()["OMP_NUM_THREADS"] == threads


@pytest.fixture
def setup_script(tmp_path):
    """Runs setup.sh where python3 is 3.13. `good` is a supported Python, whose venv installs nothing."""
    shutil.copytree(REPOSITORY / "run_scripts", tmp_path / "run_scripts")
    script(tmp_path / "bin/python3", '[ "$1" = --version ] && echo Python 3.13.0')
    make = "/bin/mkdir -p .venv/bin && /bin/cp /bin/true .venv/bin/python && /bin/cp /bin/echo .venv/bin/rubric-rm"
    script(tmp_path / "good", f'[ "$1" = -c ] || {{ {make}; }}')
    for tool in ("bash", "dirname"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    return lambda: subprocess.run([tmp_path / "run_scripts/setup.sh"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("place", ["bin/python3.12", ".pyenv/versions/3.10.4/bin/python", "bin/uv"])
def test_setup_finds_or_fetches_a_supported_python(place, setup_script, tmp_path):
    script(tmp_path / place, f'exec {tmp_path}/good "$@"')
    done = setup_script()
    assert (done.returncode, done.stdout) == (0, "doctor --install\n"), done.stderr


def test_setup_says_at_once_what_to_do_without_one(setup_script, tmp_path):
    done = setup_script()
    assert done.returncode == 1 and "python3 is Python 3.13.0. Install one" in done.stderr
    assert not (tmp_path / ".venv").exists()
    script(tmp_path / ".venv/bin/python", Path(tmp_path, "bin/python3").read_text())
    assert "has Python 3.13.0" in setup_script().stderr
