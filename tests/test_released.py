"""Each command asks and writes what the last release did, and takes up that release's folders without a call."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.record_release import COMMANDS, run

RELEASE = Path(__file__).parent / "stored/84901e3"
# How a run is resumed may change. These hold its results.
RESULTS = (
    "labels.jsonl pairs.jsonl review.jsonl grades.jsonl rubrics.jsonl left_out.jsonl items.jsonl judgments.jsonl "
    "trials.jsonl training_pairs.jsonl passes.jsonl rejected.jsonl train.jsonl validation.jsonl held_out.jsonl"
)
PROSE = {"notes", "findings", "warnings", "readings", "detail"}
COST = {"calls", "reused", "estimate"}

# The release held a response out once for each criterion, and rounded its estimate of the tokens in another way.
MENDED = {"prepare_grader": {"held_out.jsonl"}, "distill": {"prompt_tokens"}}
NOT_STORED = {"filter": {"accuracy"}}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def results(folder):
    found = {
        path.name.partition("-")[0]: pyarrow.parquet.read_table(path).to_pylist() for path in folder.glob("data/*")
    }
    for path in filter(Path.is_file, (folder / name for name in RESULTS.split())):
        found[path.name] = [json.loads(line) for line in path.read_text().splitlines()]
    # These were written in the order of the replies.
    found.get("judgments.jsonl", []).sort(key=lambda line: (line["item"], line["shown"], line["vote"]))
    return found


def within(old, new, ignored):
    """`new` as far as `old` has it, since a later release may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: old[key] if key in ignored else within(old[key], new.get(key, "MISSING"), ignored) for key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [within(*both, ignored) for both in zip(old, new, strict=True)]
    return old if isinstance(old, float) and new == pytest.approx(old) else new


def check(name, printed, ignored):
    old = {"printed": json.loads((RELEASE / f"{name}.printed.json").read_text()), **results(RELEASE / name)}
    assert within(old, {"printed": printed, **results(Path(name))}, ignored) == old


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_asks_and_writes_what_it_did(name):
    shutil.rmtree(name)
    printed, requests = run(name)
    assert requests == (RELEASE / f"{name}.requests.jsonl").read_text().splitlines()
    check(name, printed, PROSE | MENDED.get(name, set()))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_folder_opens_whole_and_costs_no_call(name):
    printed, requests = run(name)
    assert requests == []
    check(name, printed, PROSE | COST | NOT_STORED.get(name, set()))
