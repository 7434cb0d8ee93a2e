import pytest

from rubric_rm import RubricRMError
from rubric_rm.rewards.openrlhf import shipped_reward_files
from rubric_rm.runs.folder import RunRecord, claim, read_audits, read_run, record_audit
from rubric_rm.runs.history import append_metrics, read_metrics


def record(folder, fingerprint="abc", **flags):
    return RunRecord(
        **{"recipe": "r", "trainer": "ppo", "device": "cpu", "model": "m", "data": ["d"], "command": [], "steps": 4},
        data_fingerprint=fingerprint,
        flags={"ckpt.path": [str(folder / "checkpoints")], **{name: [value] for name, value in flags.items()}},
        versions={},
    )


def save_checkpoint(folder):
    (folder / "checkpoints/_actor").mkdir(parents=True)
    (folder / "checkpoints/_actor/latest").write_text("global_step2")


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(RubricRMError, match="holds other files"):
        claim(tmp_path, record(tmp_path))


def test_a_saved_run_resumes_only_with_the_same_data_and_settings(tmp_path):
    claim(tmp_path, record(tmp_path, **{"actor.adam.lr": "1"}))
    save_checkpoint(tmp_path)
    with pytest.raises(RubricRMError, match="fingerprint was abc, now xyz"):
        claim(tmp_path, record(tmp_path, "xyz", **{"actor.adam.lr": "1"}))
    with pytest.raises(RubricRMError, match="lr was 1, now unset"):
        claim(tmp_path, record(tmp_path))
    claim(tmp_path, record(tmp_path, **{"actor.adam.lr": "1", "train.micro_batch_size": "2"}))
    assert read_run(tmp_path).flags["train.micro_batch_size"] == ["2"]


def test_a_run_resumes_from_another_installation_but_not_with_another_reward(tmp_path):
    run, old = tmp_path / "run", tmp_path / "reward_functions/reward_function_strict.py"
    run.mkdir()
    claim(run, record(run, **{"reward.remote_url": str(old)}))
    save_checkpoint(run)
    strict, flexible = (
        record(run, **{"reward.remote_url": str(shipped_reward_files()[n])}) for n in ("strict", "flexible")
    )
    old.parent.mkdir()
    old.write_text("# edited")
    with pytest.raises(RubricRMError, match="other settings"):
        claim(run, strict)
    old.unlink()
    with pytest.raises(RubricRMError, match="other settings"):
        claim(run, flexible)
    claim(run, strict)
    assert read_run(run).flags == strict.flags


def test_a_run_that_saved_nothing_starts_again_and_keeps_what_it_had(tmp_path):
    claim(tmp_path, record(tmp_path))
    append_metrics(tmp_path, "train", 1, {"reward": 1})
    (tmp_path / "checkpoints/_actor/global_step1").mkdir(parents=True)  # cut short: there is no `latest`
    claim(tmp_path, record(tmp_path, "xyz"))
    assert read_metrics(tmp_path) == [] and not (tmp_path / "checkpoints").exists()
    assert read_metrics(tmp_path / "earlier_attempts/1")[0]["reward"] == 1


def test_a_run_that_starts_again_inherits_no_audit(tmp_path):
    audits = ("audit", "audits/second", "held_out/audit")
    claim(tmp_path, record(tmp_path))
    for name in audits:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "audit.json").write_text("{}")
        record_audit(tmp_path, tmp_path / name, 1, 2, [])
    for data in ("xyz", "another"):
        claim(tmp_path, record(tmp_path, data))
    assert read_audits(tmp_path) == {} and not any((tmp_path / name).exists() for name in audits)
    aside = tmp_path / "earlier_attempts/1"
    assert tuple(read_audits(aside)) == audits and all((aside / name / "audit.json").is_file() for name in audits)


def test_a_newer_run_folder_is_refused(tmp_path):
    record(tmp_path).model_copy(update={"version": 2}).save(tmp_path)
    with pytest.raises(RubricRMError, match="newer rubric-rm"):
        read_run(tmp_path)


def test_steps_taken_again_replace_the_lost_ones(tmp_path):
    for kind, step in (("train", 1), ("eval", 1), ("train", 2), ("train", 3), ("eval", 3)):
        append_metrics(tmp_path, kind, step, {"attempt": 1})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "tra')
    append_metrics(tmp_path, "train", 2, {"attempt": 2})
    assert [(step["step"], step["attempt"]) for step in read_metrics(tmp_path)] == [(1, 1), (2, 2)]
    assert [step["step"] for step in read_metrics(tmp_path, "eval")] == [1]
