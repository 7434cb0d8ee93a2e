import base64
import hashlib
import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from rubric_rm.training import machine
from rubric_rm.training.installation import OPENRLHF_VERSION, require_openrlhf


def test_openrlhf_matches_its_wheel_record():
    assert metadata.version("openrlhf") == OPENRLHF_VERSION
    recorded = {file.locate().resolve(): file.hash for file in metadata.files("openrlhf") if file.suffix == ".py"}
    assert set(require_openrlhf().resolve().rglob("*.py")) <= set(recorded) and len(recorded) > 50
    for path, expected in recorded.items():
        digest = hashlib.new(expected.mode, path.read_bytes()).digest()
        assert base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == expected.value, path


def test_doctor(rubric_rm):
    report = json.loads(rubric_rm("doctor", "--json").stdout)
    assert report["ok"] and {"openrlhf", "ray", "deepspeed", "torch"} <= {p["name"] for p in report["packages"]}


def test_doctor_names_the_cure_for_a_flash_attn_built_for_another_torch(rubric_rm, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    (tmp_path / "torch.py").write_text("raise RuntimeError('The NVIDIA driver on your system is too old')")
    said = rubric_rm("doctor", "--device", "gpu", ok=False, env={"PYTHONPATH": str(tmp_path)}).stdout
    assert re.search(r"flash-attn +failed: ImportError: undefined symbol.*\n.*--no-build-isolation flash-attn", said)
    assert re.search(r"CUDA +failed: .* too old\n.*nvidia-smi", said) and "Not ready" in said


def test_nothing_of_cpu_mode_loads_on_a_gpu(tmp_path, monkeypatch):
    """Follows the entry point to where OpenRLHF's script would take over, with Ray left out."""
    monkeypatch.setenv("RUBRIC_RM_DEVICE", "gpu")
    program = """
import sys
from rubric_rm.training import entry
entry._join_ray = lambda *_: None
entry._run_script = lambda _, flags: print(flags["ds.zero_stage"], flags["vllm.num_engines"])
entry.main("ppo")
print([name for name in sys.modules if name.startswith(("rubric_rm.training.patches.cpu", "vllm", "flash_attn"))])
"""
    flags = ["--recipe", "grpo_kl_free", "--remote_rm_url", "flexible", "--verbose_training", "--save_path", tmp_path]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True, check=True)
    assert done.stdout == "['3'] ['8']\n[]\n"


@pytest.mark.parametrize(("visible", "inside"), [(None, "0"), ("3,5", "3")])
def test_the_demo_keeps_to_one_of_several_gpus(visible, inside, monkeypatch):
    monkeypatch.setattr(machine, "_installed_gpus", lambda: 8)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    with machine.on_one_gpu():
        assert (os.environ["CUDA_VISIBLE_DEVICES"], machine.count_gpus()) == (inside, 1)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
