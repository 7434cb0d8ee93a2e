"""Each of these is refused before Ray starts, and before the run folder is made."""

import json
import shutil
import socket

import pytest

from rubric_rm import RubricRMError
from rubric_rm.training import installation
from rubric_rm.training.launch import review
from rubric_rm.training.launch import train as launch


@pytest.fixture
def refusal(tiny_model, greetings, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "start_job", lambda *_: pytest.fail("the job was started"))

    def run(*flags, recipe="grpo_kl_free", **options):
        options = {"model": tiny_model, "data": greetings, "out": tmp_path / "run", **options}
        with pytest.raises(RubricRMError) as caught:
            launch.train(recipe, flags=list(map(str, flags)), **options)
        assert not (tmp_path / "run").exists()
        return str(caught.value)

    return run


def published_layout(path, winners, long_row=None):
    """Rows as in Rubric-RM's own RL sets: two columns and no format record."""
    with path.open("w") as file:
        for number, winner in enumerate(winners, 1):
            text = "word " * (3000 if number == long_row else 5)
            print(json.dumps({"context_messages": [{"role": "user", "content": text}], "winner": winner}), file=file)
    return path


def test_a_published_set_passes_as_it_is(tiny_model, tmp_path):
    data = published_layout(tmp_path / "rows.jsonl", ["model_a", "model_b"] * 4)
    command = launch.train("grpo_kl_free", model=tiny_model, data=data, out=tmp_path / "run", dry_run=True).command
    assert str(data) in command and "--eval.dataset" not in command


def test_bad_label(refusal, tmp_path):
    message = refusal(data=published_layout(tmp_path / "rows.jsonl", ["model_a"] * 6 + ["tie"]))
    assert "rows.jsonl, row 7: the label is 'tie'" in message


def test_over_long_prompt(refusal, tmp_path):
    message = refusal(data=published_layout(tmp_path / "rows.jsonl", ["model_a"] * 8, long_row=3))
    assert "1 of 8 rows are longer than the 8770 tokens" in message and "row 3" in message


def test_a_large_dataset_is_sampled_and_its_long_rows_are_still_found(refusal, tiny_model, tmp_path, monkeypatch):
    def tokens():
        return launch.train("grpo_kl_free", model=tiny_model, data=data, out=tmp_path / "run", dry_run=True).plan.tokens

    texts = ["word " * (1 + number * 7 % 90) for number in range(400)]
    rows = [{"context_messages": [{"role": "user", "content": text}], "winner": "model_a"} for text in texts]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    exact = tokens()
    monkeypatch.setattr("rubric_rm.training.checks.data._ROWS_TO_SAMPLE", 40)
    assert tokens() == pytest.approx(exact, rel=0.02)
    # Fewer characters than the longest row before it, but more tokens.
    rows[396]["context_messages"][0]["content"] = "\u8a9e" * 400
    data.write_text(json.dumps(rows))
    assert "1 of 400 rows are longer" in (said := refusal("--prompt_max_len", 1000, data=data)) and "row 397" in said


def test_the_length_limit_is_exact(refusal, tiny_model, greetings, tmp_path):
    longest = int(refusal("--prompt_max_len", 10).split("the longest has ")[1].split()[0])
    assert "are longer" in refusal("--prompt_max_len", longest - 1)
    options = {"model": tiny_model, "data": greetings, "out": tmp_path / "run", "dry_run": True}
    assert (
        str(longest + 128) in launch.train("grpo_kl_free", flags=["--prompt_max_len", str(longest)], **options).command
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train.batch_size 6", "--train.batch_size (6) must be a positive multiple of --train.micro_batch_size"),
        ("--train.batch_size 12", "(16) must be a positive multiple of --train.batch_size (12)"),
        ("--rollout.micro_batch_size 3", "multiple of --rollout.micro_batch_size"),
        ("--data.max_samples 2", "2 rows do not fill one batch"),
        ("--data.max_len 100", "leaves no room for a prompt"),
        ("--label_key verdict", "has no column 'verdict'"),
        ("--data.prompt_split test", "has no split 'test'"),
        ("--remote_rm_url missing.py", "missing.py does not exist"),
        ("--remote_rm_url flexibel", "The reward flexibel does not exist"),
        ("--agent_func_path missing.py", "The agent file missing.py does not exist"),
        ("--data.max_samples 4 --actor.lr_warmup_ratio 0.1", "whose learning rate is 0 in the warm-up"),
        ("--critic.freezing_steps 1000", "would take no optimizer step"),
        ("--remote_rm_url evidence", "rejects a perfect judgment in the data's format"),
    ],
)
def test_flags_that_cannot_work(refusal, flags, message):
    assert message in refusal(*flags.split())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward_func(q, p, l): return 1 / 0", "ZeroDivisionError"),
        ("def reward_func(q, p, l): return [1.0, 2.0]", "must return {'rewards'"),
        ("def reward_func(q, p, l): return {'rewards': float('nan')}", "the reward is nan"),
        ("def reward_func(q, p, l): return {'rewards': 1, 'extra_logs': {'why': 'ok'}}", "'ok' is not a number"),
        ("def reward(q, p, l): ...", "define reward_func"),
        ("import not_installed", "ModuleNotFoundError"),
    ],
)
def test_reward_that_fails_on_one_sample(refusal, tmp_path, source, message):
    (tmp_path / "reward.py").write_text(source)
    assert message in refusal("--remote_rm_url", tmp_path / "reward.py")


def test_string_targets_that_would_crash_sft(refusal):
    assert "holds a string beside a message list" in refusal("--output_key", "winner", recipe="sft_direct")


def test_missing_inputs(refusal, tmp_path):
    assert "does not exist" in refusal(data=tmp_path / "nothing")
    assert "does not exist" in refusal(model=tmp_path / "nothing")


def test_a_comma_in_the_data_path(refusal, greetings, tmp_path):
    assert "splits --data.prompt_dataset at ','" in refusal(data=shutil.copytree(greetings, tmp_path / "a,b"))


def test_too_few_gpus(refusal, monkeypatch):
    monkeypatch.setattr(installation, "require_training_packages", lambda device: None)
    monkeypatch.setattr(review, "count_gpus", lambda: 2)
    assert "needs 8 GPUs (8 actor), but this machine has 2" in refusal(device="gpu")


def test_unreachable_cluster(refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Cannot reach the Ray dashboard" in refusal(address=f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(("version", "found"), [("0.6.1", "0.6.1 is installed"), (None, "it is not installed")])
def test_openrlhf_missing_or_another_version(refusal, monkeypatch, version, found):
    real = installation.metadata.version

    def pretend(name):
        return real(name) if name != "openrlhf" else version or real("no-such-package")

    monkeypatch.setattr(installation.metadata, "version", pretend)
    assert refusal() == f"Training needs OpenRLHF 0.11.2, but {found}. Run: rubric-rm doctor --install"
    assert installation.remedies("cpu")[-1][-2:] == ["--no-deps", "openrlhf==0.11.2"]
