"""The table of patches is whole, and a run stops when OpenRLHF no longer has a name in it."""

import json
import shutil
from dataclasses import fields

import pytest

from rubric_rm.training.installation import require_openrlhf
from rubric_rm.training.patches import table
from rubric_rm.training.patches.table import Options


def test_every_target_and_every_wrapper_exists():
    table.require_targets(Options(**{field.name: True for field in fields(Options)}))
    for patch in table.patches():
        assert patch.wrapper is None or callable(table.function_of(patch.wrapper))
        assert patch.reason.endswith(".") and patch.retired_by.endswith(".")


def test_doctor_prints_the_table(rubric_rm):
    said, listed = (rubric_rm("doctor", "--patches", *flag).stdout for flag in ([], ["--json"]))
    for patch in json.loads(listed)["patches"]:
        assert all(patch[key] in " ".join(said.split()) for key in ("target", "applies", "reason", "retired_by"))


def rename_method(package):
    path = package / "trainer/sft_trainer.py"
    path.write_text(path.read_text().replace("save_logs_and_checkpoints", "log_and_save"))


def rename_module(package):
    (package / "trainer/dpo_trainer.py").rename(package / "trainer/preference_trainer.py")


@pytest.mark.parametrize(
    ("rename", "missing"),
    [
        (rename_method, "openrlhf.trainer.sft_trainer:SFTTrainer.save_logs_and_checkpoints"),
        (rename_module, "openrlhf.trainer.dpo_trainer:DPOTrainer.save_logs_and_checkpoints"),
    ],
)
def test_a_renamed_target_stops_the_run_with_its_name(rename, missing, rubric_rm, tiny_model, greetings, tmp_path):
    """The installed files stay as they are: a scratch copy comes first on the path."""
    rename(shutil.copytree(require_openrlhf(), tmp_path / "changed/openrlhf"))
    options = ["--model", tiny_model, "--data", greetings, "--out", tmp_path / "run"]
    done = rubric_rm("train", "demo_sft", *options, ok=False, env={"PYTHONPATH": str(tmp_path / "changed")})
    assert f"{missing} is missing" in done.stderr and not (tmp_path / "run/metrics.jsonl").exists()
