"""What goes wrong around a command: the disk, the folder, the hub, Ctrl-C and a second run."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare
from rubric_rm.data.difficulty import filter_by_difficulty
from rubric_rm.data.distillation import distill
from rubric_rm.evaluation import evaluate
from rubric_rm.probing import probe
from tests.hub_stand_in import HubStandIn
from tests.scripted_server import ScriptedServer, judgment, prefers_good

COMMAND = [sys.executable, "-m", "rubric_rm"]
JUDGED = {
    "eval": ["--split", "train", "--judge"],
    "distill": ["--judge"],
    "filter": ["--judge"],
    "probe": ["--only", "empty", "--split", "train", "--judge"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder, with spaces")
    rows = [{"prompt": f"Topic {n}?", "chosen": f"good {n**200}", "rejected": f"bad {n}"} for n in range(60)]
    (folder / "my pairs, new.json").write_text(json.dumps(rows))
    return prepare(folder / "my pairs, new.json", folder / "data, new", both_orders=True).out


def half_right(call):
    return judgment("A", reasoning="It is. " * 300) if "1?" in call.shown else prefers_good(call)


def on_a_small_disk(folder, options, *commands):
    """Each command's status and errors, with a tmpfs at `folder` that only they see."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    program = (
        "import json, subprocess, sys\n"
        "runs = [subprocess.run(command, capture_output=True, text=True) for command in json.loads(sys.argv[1])]\n"
        "print(json.dumps([(run.returncode, run.stderr) for run in runs]))"
    )
    steps = json.dumps([["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], *commands], default=str)
    done = subprocess.run(["unshare", "-rm", sys.executable, "-c", program, steps], capture_output=True, check=True)
    (status, said), *results = json.loads(done.stdout)
    if status:
        pytest.skip(f"cannot mount a tmpfs: {said}")
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prepare", *JUDGED])
def test_a_full_disk_is_named_and_the_command_finishes_once_there_is_room(name, data, tmp_path):
    with ScriptedServer(half_right) as server:
        judge = [*JUDGED[name], server.url] if name in JUDGED else []
        command = [*COMMAND, name, data, *judge, "--out", tmp_path / "out"]
        grow = ["mount", "-o", "remount,size=50m", tmp_path]
        size = "size=12k" if name == "prepare" else "size=100k"
        (status, said), _, again = on_a_small_disk(tmp_path, size, command, grow, command)
    assert status == 1 and "Traceback" not in said and "space" in said and str(tmp_path) in said, said
    assert again[0] == 0, again[1]


@pytest.mark.slow
def test_a_full_disk_is_named_when_openrlhf_meets_it(data, tiny_model, tmp_path):
    plain = shutil.copytree(data, tmp_path / "data")
    (disk := tmp_path / "disk").mkdir()
    command = [*COMMAND, "train", "sft_traces", "--model", tiny_model, "--data", plain, "--out", disk / "run"]
    flags = ["--device", "cpu", "--data.max_samples", "16", "--ckpt.save_steps", "1"]
    [(status, said)] = on_a_small_disk(disk, "size=200k", command + flags)
    assert status == 1 and "no space left" in said and "Traceback" not in said, said


@pytest.mark.slow
def test_a_read_only_folder_is_refused_before_any_call(data, tiny_model, tmp_path):
    plain = shutil.copytree(data, tmp_path / "data")
    (disk := tmp_path / "disk").mkdir()
    with ScriptedServer() as server:
        commands = [[name, data, *flags, server.url] for name, flags in JUDGED.items()]
        commands += [["prepare", data], ["demo"], ["train", "sft_traces", "--model", tiny_model, "--data", plain]]
        results = on_a_small_disk(disk, "ro", *([*COMMAND, *command, "--out", disk / "out"] for command in commands))
    for status, said in results:
        assert status == 1 and "Read-only file system. Choose another --out" in said and "Traceback" not in said, said
    assert not server.calls


@pytest.mark.slow
@pytest.mark.parametrize("name", JUDGED)
def test_a_second_run_is_refused_and_ctrl_c_loses_no_answer(name, data, tmp_path, rubric_rm):
    async def stalls(call):
        await asyncio.sleep(600 * (len(server.calls) > 20))
        return half_right(call)

    with ScriptedServer(stalls) as server:
        command = [name, data, *JUDGED[name], server.url, "--out", tmp_path / "out", "--concurrency", "1"]
        command += ["--temperature", "1"]  # so that a repeated question has a seed of its own
        with subprocess.Popen(
            [*COMMAND, *map(str, command)],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as first:
            try:
                while len(server.calls) <= 20:
                    assert first.poll() is None, first.stderr.read()
                    time.sleep(0.05)
                assert "Another run is writing" in rubric_rm(*command, ok=False).stderr
                first.send_signal(signal.SIGINT)
                said = first.communicate(timeout=30)[1]
            finally:
                first.kill()
        assert first.returncode == 130 and said.endswith("Interrupted.\n") and "Traceback" not in said, said
        server.script = half_right
        rubric_rm(*command)
    asked = [json.dumps(call.body) for call in server.calls]
    assert not set(asked[:20]) & set(asked[20:]) and asked[20] in asked[21:]


def test_paths_may_hold_spaces_and_commas(data, tmp_path):
    with ScriptedServer(half_right) as server, Judge.load(server.url, temperature=1) as judge:
        assert evaluate(data, judge, tmp_path / "eval, one").score > 50
        assert distill(data, judge, tmp_path / "traces, one").kept["blind"] > 50
        assert filter_by_difficulty(data, judge, tmp_path / "hard, one").pairs > 0
        assert probe(data, judge, tmp_path / "probe, one", only=["empty"]).accuracy > 50


@pytest.mark.parametrize(("refusal", "remedy"), [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (None, "(network|connection)")])
def test_a_gated_or_unreachable_model_is_named_with_the_remedy(refusal, remedy, data, tmp_path, monkeypatch):
    from rubric_rm.training.launch.train import train

    monkeypatch.setattr("time.sleep", lambda _: None)  # the hub's client waits between its tries
    monkeypatch.setenv("RUBRIC_RM_DEVICE", "cpu")
    plain = shutil.copytree(data, tmp_path / "data")
    attempts = [
        lambda: Judge.load("owner/model"),
        lambda: prepare(data, tmp_path / "out", tokenizer="owner/model"),
        lambda: prepare("owner/model", tmp_path / "out"),
        lambda: train("sft_traces", model="owner/model", data=plain, out=tmp_path / "out", address="local"),
    ]

    def fail():
        for attempt in attempts:
            with pytest.raises(RubricRMError, match=f"(?s)owner/model.*{remedy}"):
                attempt()

    with HubStandIn() as hub:
        hub.connect(monkeypatch, tmp_path)
        hub.refuse["owner/model"] = refusal
        if refusal:
            fail()
    if not refusal:
        fail()
    assert not (tmp_path / "out").exists()
