"""Synthetic inputs that once gave a wrong result with status 0, each through its command and a scripted judge."""

import itertools
import json
import math
from pathlib import Path

import pyarrow.parquet
import pytest
from aiohttp import web
from typer.testing import CliRunner

from rubric_rm import RubricRMError
from rubric_rm.cli.main import app
from tests.scripted_server import ScriptedServer, error, judgment
from tests.serving.running import Served

CASES = Path(__file__).parent / "cases/faults"
OTHER = {"A": "B", "B": "A"}
both = pytest.mark.parametrize("variant", ["", "v"])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def case(name):
    """By its number, with a "v" for the variant."""
    return next(path for path in CASES.glob(f"{name[:2]}-*") if (".variant" in path.name) == name.endswith("v"))


def better(call):
    return "A" if call.shown.find("GOOD") <= call.shown.find("BAD") else "B"


def honest(call):
    if "[Response A]" in call.shown:
        return judgment(better(call))
    if "[[YES]]" not in call.body["messages"][0]["content"]:
        top = 3 if "half right" in call.shown and "one slip" not in call.shown else 5
        return f"By the levels.\n<answer>[[{1 if 'BAD' in call.shown else top}]]</answer>"
    criterion = call.shown.rpartition("[Criterion]")[2]
    is_met = ("wrong" in criterion) == ("BAD" in call.shown)
    return f"I checked.\n<answer>[[{'YES' if is_met else 'NO'}]]</answer>"


def with_alternatives(call, own=0.55, other=0.45, more=()):
    letter = better(call)
    before, _, after = judgment(letter).rpartition(letter)
    top = [(letter, math.log(own)), (OTHER[letter], math.log(other)), *more] if own else []
    steps = [
        {"token": token, "top_logprobs": [{"token": t, "logprob": p} for t, p in top if token == letter]}
        for token in (before, letter, after)
    ]
    choice = {"message": {"content": judgment(letter)}, "finish_reason": "stop", "logprobs": {"content": steps}}
    return web.json_response({"choices": [choice]})


def run(line, script=honest, **options):
    """What the command prints, and all that the judge was shown."""
    name, data, *flags = line.split()
    with ScriptedServer(script, **options) as server:
        flags += ["--validation", "0"] if name == "prepare" else ["--judge", server.url, "--retries", "1"]
        done = CliRunner().invoke(
            app, [name, str(case(data)), *flags, "--out", "out", "--json"], catch_exceptions=False
        )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout), "\n".join(
        m["content"] for call in server.calls for m in call.body.get("messages", ())
    )


def lines(name):
    return [json.loads(line) for line in Path("out", name).read_text().splitlines()]


@pytest.mark.parametrize(
    ("line", "seen", "unseen"),
    [
        ("grade 01", ["Answer in French.", "opens at seven"], []),
        ("label 01v", ["Roman numerals"], []),
        ("grade 02", ["Gives 100 C"], []),
        ("grade 02v", ["States a price"], []),
        ("grade 04", ["Oak."], ["I could say"]),
        ("grade 04v", ["Eel."], ["I could say"]),
        ("grade 05v", ["Hello.\nHello."], ['"value"']),
        ("grade 12", ["Says six."], ["let me"]),
        ("grade 12v", ["Spell cat."], []),
        ("grade 13", ["two lines?"], []),
        ("grade 13v --column rubric=score_rubric --mode rating", ["Right, with its unit."], []),
    ],
)
def test_what_the_judge_is_shown(line, seen, unseen):
    shown = run(line)[1]
    assert [text for text in seen + unseen if text in shown] == seen


@pytest.mark.parametrize(
    ("line", "column"), [("grade 08 --column response=actual_output", "retrieval_context"), ("label 08v", "chunks")]
)
def test_passages_are_shown_or_named(line, column):
    printed, shown = run(line)
    assert "weekdays" in shown or "survey" in shown or column in " ".join(printed["notes"])


@pytest.mark.parametrize("line", ["grade 03 --mode levels", "grade 03v --mode levels", "grade 10", "grade 10v"])
def test_the_right_answer_earns_all_and_the_wrong_one_nothing(line):
    run(line)
    assert {row["id"]: row["score"] for row in lines("grades.jsonl")} == {"good": 1, "bad": 0}


@pytest.mark.parametrize(
    ("line", "remedy"), [("grade 03", "--mode levels"), ("grade 03v", "--mode levels"), ("prepare 19", "--column")]
)
def test_what_is_ambiguous_stops_with_its_remedy(line, remedy):
    with pytest.raises(RubricRMError, match=remedy):
        run(line)


@pytest.mark.parametrize(
    ("line", "winners"),
    [
        ("05", {"Name a tree.": "Oak."}),
        ("07 --column label=preference.responses", {"Name a tree.": "Oak."}),
        ("07v --column label=preference.responses", {"Name a fish.": "Eel."}),
        ("18", {"Name a tree.": "Oak.", "Name a fish.": "Eel."}),
        ("18v", {"What is 2 + 2?": "Four.", "What is 3 x 3?": "Nine."}),
        ("20", {"Name a tree.": "Oak. GOOD", "Name a fish.": "Cod. GOOD"}),
    ],
)
def test_which_response_is_chosen(line, winners):
    run(f"prepare {line}")
    rows = pyarrow.parquet.read_table(next(Path("out/data").iterdir())).to_pylist()
    assert {row["prompt"][-1]["content"]: row["chosen"][-1]["content"] for row in rows} == winners


@pytest.mark.parametrize(
    ("name", "figures", "probability"),
    [
        ("06", {"more": [("C", None)]}, pytest.approx(0.55)),
        ("06v", {"own": 0}, None),
        ("11", {"own": math.nan}, None),
        ("11v", {"other": math.nan}, None),
    ],
)
def test_a_missing_probability_is_no_certainty(name, figures, probability):
    printed, _ = run(f"label {name} --min-confidence 0.9", lambda call: with_alternatives(call, **figures))
    assert printed["pairs"] == 0 and (probability is not None or "probabilit" in " ".join(printed["notes"]))
    assert all((row["verdict"], row["probability"]) == ("A", probability) for row in lines("labels.jsonl"))


@pytest.mark.parametrize("line", ["grade 09", "label 09v"])
def test_a_verdict_that_is_taken_back_is_not_scored(line):
    def retracts(call):
        if "[Response A]" in call.shown:
            return f"{judgment(OTHER[better(call)])}\nNo, the other.\n\nFinal answer: {better(call)}"
        return "It has a figure. <answer>[[YES]]</answer> But a wrong one.\n\n**Answer: NO**"

    with pytest.raises(RubricRMError, match="could be read"):
        run(line, retracts)


@both
def test_a_server_that_fails_only_on_log_probabilities_is_asked_without(variant):
    said = "Internal Server Error" if variant else "Out of range float values are not JSON compliant"
    printed, _ = run(f"label 14{variant}", lambda call: error(500, said) if call.body.get("logprobs") else honest(call))
    assert printed["decided"] == printed["rows"]


@both
def test_one_404_after_good_replies_is_tried_again(variant):
    calls = itertools.count()
    printed, _ = run(
        f"label 15{variant} --concurrency 1", lambda call: error(404) if next(calls) == 3 else honest(call)
    )
    assert printed["decided"] == printed["rows"]


@both
def test_squashed_rewards_are_remarked_on(variant):
    def squashed(call):
        return 1.0 if variant else 0.9997 if "GOOD" in json.dumps(call.body) else 0.9526

    assert "activation" in " ".join(run(f"label 16{variant} --format scalar", squashed, scalar=True)[0]["notes"])


@pytest.mark.slow
@both
def test_a_word_that_ends_in_judgment_is_no_verdict(variant, tmp_path):
    given = json.loads(case(f"17{variant}").read_text())
    with (
        ScriptedServer(lambda _: given["judge_replies"]) as server,
        Served(server.url, tmp_path, "--reward", "verifier") as served,
    ):
        rewards = served.call("/get_reward", given["request"])[1]["rewards"]
    assert rewards in (given["expected_reward"], [given["expected_reward"]])
