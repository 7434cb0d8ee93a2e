"""What holds for one command holds for all: the text that a judge sees, and what an outage or a changed file does."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rubric_rm import RubricRMError
from rubric_rm.cli.main import app
from rubric_rm.data import prepare
from tests.record_release import reply
from tests.scripted_server import ScriptedServer, completion, error
from tests.store.files import write_rows

COMMANDS = {
    "eval": "pairs.jsonl",
    "probe": "pairs.jsonl --only padding",
    "label": "pairs.jsonl",
    "grade": "answers.jsonl",
    "rubrics": "pairs.jsonl",
    "distill": "pairs.jsonl",
    "filter": "prepared --samples 3",
    "tune": "pairs.jsonl --only calibration",
    "answer": "answers.jsonl",
}
# The ten answered calls of an outage may be any of the first 41, and it takes 32 lost ones after the last of them.
ROWS = 75


def answer(call):
    return completion(reply(call.body)["message"]["content"])


def words(name, url, out="out"):
    model = "--policy" if name == "answer" else "--judge"
    return [name, *COMMANDS[name].split(), model, url, "--out", out, "--retries", "0", "--json"]


def run(*arguments):
    done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def result(printed):
    return {key: value for key, value in printed.items() if key not in ("calls", "reused", "estimate", "notes")}


def asked(calls):
    return [json.dumps(call.body) for call in calls]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [{"prompt": f"Topic {n}?", "chosen": f"Quality 7, {n}", "rejected": f"Quality 2, {n}"} for n in range(ROWS)]
    write_rows(Path("pairs.jsonl"), pairs)
    answers = [{"prompt": row["prompt"], "response": row["chosen"], "rubric": ["Is good"]} for row in pairs]
    write_rows(Path("answers.jsonl"), answers)
    prepare("pairs.jsonl", "prepared", validation=0)


@pytest.mark.parametrize("name", COMMANDS)
def test_an_outage_stops_a_command_and_it_resumes_to_the_same_result(name):
    with ScriptedServer(answer) as server:
        expected, whole = run(*words(name, server.url)), asked(server.calls)
        Path("out").rename("undisturbed")
        server.calls.clear()
        server.script = lambda call: answer(call) if len(server.calls) <= 10 else error(503)
        with pytest.raises(RubricRMError, match=r"is unreachable.*run the same command"):
            run(*words(name, server.url))
        answered, server.script = asked(server.calls[:10]), answer
        time.sleep(0.05)  # for calls that were on their way
        server.calls.clear()
        assert result(run(*words(name, server.url))) == result(expected)
        assert sorted(answered + asked(server.calls)) == sorted(whole)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_dry_run_counts_the_calls_and_a_cap_holds_them(name):
    with ScriptedServer(answer) as server:
        before = set(Path().iterdir())
        planned = run(*words(name, server.url), "--dry-run")
        assert not server.calls and set(Path().iterdir()) == before and planned["prompt_tokens"] > 0
        with pytest.raises(RubricRMError, match="--max-calls"):
            run(*words(name, server.url), "--max-calls", "25")
        assert len(server.calls) == 25
        assert run(*words(name, server.url))["calls"] == len(server.calls) - 25
        # `probe` asks twice on purpose, to measure the judge's noise.
        assert len(set(asked(server.calls))) == len(server.calls) or name == "probe"
        assert len(server.calls) <= planned["calls"] <= 2 * len(server.calls)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_that_changes_during_a_run_stops_it(name):
    source = Path(COMMANDS[name].split()[0])
    file = next(source.glob("data/*")) if source.is_dir() else source

    def rewrites(call):
        if len(server.calls) == 5:
            file.write_bytes(file.read_bytes().partition(b"\n")[0])
        return answer(call)

    with ScriptedServer(rewrites) as server, pytest.raises(RubricRMError, match="changed during the run"):
        run(*words(name, server.url))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_command_loses_no_answer(name):
    async def stalls(call):
        await asyncio.sleep(600 * (len(server.calls) > 20))
        return answer(call)

    with ScriptedServer(stalls) as server:
        command = [sys.executable, "-m", "rubric_rm", *words(name, server.url), "--concurrency", "1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as killed:
            try:
                while len(server.calls) <= 20:
                    assert killed.poll() is None, killed.stderr.read()
                    time.sleep(0.05)
                time.sleep(0.2)  # the next call may go out before the last reply is saved
            finally:
                killed.kill()
        server.script = answer
        run(*words(name, server.url))
        resumed = len(server.calls) - 21
        server.calls.clear()
        run(*words(name, server.url, "undisturbed"))
    assert resumed == len(server.calls) - 20
