"""`tune` keeps what helps, says what does not, and writes a judge that the other commands take."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from rubric_rm import Judge, RubricRMError
from rubric_rm.cli.main import app
from rubric_rm.formats.render import shown_responses
from rubric_rm.policy_rewards import CohortJudge, PolicyRewardConfig, load_judge
from rubric_rm.store import CallLimitError
from rubric_rm.tuning import tune
from rubric_rm.tuning.fitting import Judged, cascade_threshold
from tests.scripted_server import ScriptedServer, prefers_longer, with_logprobs
from tests.store.files import write_rows
from tests.tuning.house_rule import Scripted, reply, sigmoid, write_pairs

SAMPLE = Path(__file__).parents[1] / "stored/v1/tuned"


def command(*words):
    done = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def served(script):
    def answer(call):
        said = script(call.body["messages"])
        return said if isinstance(said, str) else with_logprobs(said)

    return ScriptedServer(answer)


def write_margins(path, count=400):
    """Each response states a quality, and the label follows their gap as Bradley and Terry have it."""
    draw, rows = random.Random(0), []
    for n in range(count):
        a, b = draw.gauss(0, 1.5), draw.gauss(0, 1.5)
        a, b = (a, b) if draw.random() < sigmoid(a - b) else (b, a)
        rows.append({"prompt": f"Question {n}?", "chosen": f"{a:.3f} it is", "rejected": f"{b:.3f} it is"})
    return write_rows(path, rows)


def by_margin(scale=1, bias=0):
    def script(messages):
        a, b = (float(text.split()[0]) for text in shown_responses(messages[-1]["content"]))
        return sigmoid(scale * (a - b) + bias)

    return script


def test_it_finds_a_house_rule_and_the_folder_is_a_judge(tmp_path):
    pairs, out = write_pairs(tmp_path / "pairs.jsonl", 200), tmp_path / "tuned"
    with served(reply) as server:
        planned = command("tune", pairs, "--judge", server.url, "--out", out, "--dry-run")
        assert not server.calls and not out.exists()
        tuned = command("tune", pairs, "--judge", server.url, "--out", out)
        assert planned["calls"] / 2 < tuned["calls"] == len(server.calls) <= planned["calls"]
        assert "rulebook" in tuned["kept"] and tuned["is_better"] and tuned["change"] >= 15
        assert (out / "rulebook.md").read_text() == "- A response with sources wins.\n"
        assert command("tune", pairs, "--judge", server.url, "--out", out) == tuned | {
            "calls": 0,
            "reused": tuned["calls"],
        }
        fresh = write_pairs(tmp_path / "fresh.jsonl", 20, seed=1)
        assert command("eval", fresh, "--judge", out, "--out", tmp_path / "eval")["score"] == 100
        assert command("label", fresh, "--judge", out, "--out", tmp_path / "labels")["agreement"] == 100
        as_guideline = ["--judge", server.url, "--format", f"guideline:{out}/rulebook.md"]
        assert command("eval", fresh, *as_guideline, "--out", tmp_path / "guided")["score"] == 100
        with load_judge(config := PolicyRewardConfig(judge=str(out))) as judge:
            rewards = CohortJudge(judge, config).score("Why?", ["sources", "a longer answer"]).rewards
        assert rewards[0] > rewards[1]
        (out / "rulebook.md").write_text("- A response with jokes wins.\n")
        with Judge.load(out) as judge:
            assert judge.compare("Why?", "jokes", "sources and more").verdict == "A"
        with pytest.raises(RubricRMError, match="was edited, and would be written over"):
            command("tune", pairs, "--judge", server.url, "--out", out)


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_give_no_gain(seed, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.jsonl", 100, seed, random_labels=True)
    tuned = tune(pairs, Judge(Scripted()), tmp_path / "out", only=["rulebook"])
    assert (tuned.kept, tuned.is_better, tuned.change) == ([], False, 0)
    assert "chance can explain" in tuned.parts["rulebook"] and not (tmp_path / "out/rulebook.md").exists()


def test_a_stopped_run_repeats_no_call(tmp_path):
    pairs, whole, stopped = write_pairs(tmp_path / "pairs.jsonl", 100), Scripted(), Scripted()
    expected = tune(pairs, Judge(whole), tmp_path / "whole")
    for calls in (50, 300):
        with pytest.raises(CallLimitError):
            tune(pairs, Judge(stopped), tmp_path / "stopped", max_calls=calls)
    assert tune(pairs, Judge(stopped), tmp_path / "stopped").after == expected.after
    assert stopped.calls == whole.calls


def test_calibration_undoes_overconfidence_and_a_liking_for_one_place(tmp_path):
    with served(by_margin(scale=3, bias=2)) as server:
        flags = ["--judge", server.url, "--only", "calibration", "--extra-body", '{"api_key": "made-up-secret"}']
        tuned = command("tune", write_margins(tmp_path / "pairs.jsonl"), *flags, "--out", tmp_path / "out")
        assert tuned["kept"] == ["calibration"] and tuned["after"]["brier"] < tuned["before"]["brier"]
        assert not any(b"made-up" in file.read_bytes() for file in tmp_path.glob("out/**/*.*"))
        with pytest.raises(RubricRMError, match="tuned with api_key in --extra-body"):
            Judge.load(tmp_path / "out")
        with Judge.load(tmp_path / "out", extra_body={"api_key": "made-up-secret"}) as judge:
            assert judge.compare("Q", "1", "0", probabilities=True).probability == pytest.approx(sigmoid(1), abs=0.06)
            assert judge.compare("Q", "0", "0.4").verdict == "B"  # which the raw judge gives to A


def test_a_calibrated_reward_model_still_scores_each_response(tmp_path):
    def reward(call):
        return 4 * float(call.shown.split()[0]) if call.shown.endswith("it is") else 0

    with ScriptedServer(reward, scalar=True) as server:
        flags = ["--judge", server.url, "--format", "scalar", "--out", tmp_path / "out"]
        assert command("tune", write_margins(tmp_path / "pairs.jsonl"), *flags)["kept"] == ["calibration"]
        with Judge.load(tmp_path / "out") as judge:
            assert judge.rewards("Q", ["1 it is", "0 it is"]) == [4, 0]
            chance = judge.compare("Q", "1 it is", "0 it is", probabilities=True).probability
    assert chance == pytest.approx(sigmoid(1), abs=0.06)


def test_a_cascade_asks_the_dear_judge_only_where_the_cheap_one_is_unsure(tmp_path, monkeypatch):
    monkeypatch.setenv("RUBRIC_RM_API_KEY", "for-the-dear-one")
    with served(by_margin()) as dear, served(by_margin(bias=0.1)) as cheap:
        flags = ["--judge", dear.url, "--cheap", cheap.url, "--only", "cascade", "--out", tmp_path / "out"]
        tuned = command("tune", write_margins(tmp_path / "pairs.jsonl", 200), *flags)
        assert tuned["kept"] == ["cascade"] and tuned["after"]["dear"] < 50 and tuned["change"] > -3
        asked = len(dear.calls), len(cheap.calls)
        with Judge.load(tmp_path / "out") as judge:
            assert judge.compare("Q", "3", "0", both_orders=True).verdict == "A"
            assert (len(dear.calls), len(cheap.calls)) == (asked[0], asked[1] + 2)
            judge.compare("Q", "1 even", "1 as well", both_orders=True)
            assert (len(dear.calls), len(cheap.calls)) == (asked[0] + 2, asked[1] + 4)
    assert not any("Authorization" in call.headers for call in cheap.calls)


def test_a_cheap_judge_that_is_sure_and_wrong_is_refused(tmp_path):
    dear, cheap = Judge(Scripted("dear", by_margin())), Judge(Scripted("cheap", by_margin(scale=-3)))
    tuned = tune(write_margins(tmp_path / "pairs.jsonl", 200), dear, tmp_path / "out", cheap=cheap, only=["cascade"])
    assert tuned.kept == [] and "is refused" in tuned.parts["cascade"] and tuned.after["dear"] == 100


def test_the_cascade_on_recorded_probabilities(shared_data):
    rows = list(map(json.loads, (shared_data / "recorded/judge_probabilities.jsonl").read_text().splitlines()))

    def judged(name):
        p = np.array([row["probs"][name][row["human"] - 1] / sum(row["probs"][name]) for row in rows])
        yes = np.ones(len(p), bool)
        return Judged(np.arange(len(p)), np.stack([p, 1 - p], 1), yes, ~yes, yes, ~yes)

    cheap, dear, results = judged("mistral-7b-instruct"), judged("gpt-4-turbo"), []
    for seed in range(100):
        fitting, held_out = np.split(np.random.default_rng(seed).permutation(len(rows)), [325])
        threshold = cascade_threshold(cheap[fitting], dear[fitting], 0.02) or 2
        is_sure = np.abs(cheap[held_out].probability - 0.5) + 0.5 >= threshold
        results.append([1 - is_sure.mean(), np.mean((dear[held_out].right - cheap[held_out].right) * is_sure)])
    calls, loss = np.mean(results, 0)
    assert calls <= 0.5 and loss <= 0.01


def test_chatgpt_is_refused_as_the_cheap_judge_of_gpt_4_on_llmbar(shared_data, tmp_path):
    def replay(name):
        lines = list(map(json.loads, (shared_data / f"replays/llmbar/{name}_Vanilla.jsonl").read_text().splitlines()))

        def script(messages):
            number, side = shown_responses(messages[-1]["content"])[0].split()
            winner = lines[int(number)]["original" if side == "1" else "swapped"]["winner"]
            return "No verdict." if winner is None else float(winner == side)

        return lines, Judge(Scripted(name, script, gives_probabilities=False))

    (lines, dear), (_, cheap) = replay("GPT-4"), replay("ChatGPT")
    rows = [
        {"prompt": f"Item {n}", "chosen": f"{n} {line['label']}", "rejected": f"{n} {3 - line['label']}"}
        for n, line in enumerate(lines)
    ]
    tuned = tune(write_rows(tmp_path / "pairs.jsonl", rows), dear, tmp_path / "out", cheap=cheap, only=["cascade"])
    assert tuned.before["score"] > 75 and tuned.kept == [] and "is refused" in tuned.parts["cascade"]


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (30, {}, "30 prompts with a labelled pair, and tune needs 40"),
        (50, {"only": ["rules"]}, "--only has 'rules'"),
        (50, {"only": ["rulebook,cascade"]}, "Name it with --cheap"),
    ],
)
def test_bad_input_is_refused_before_any_call(count, options, message, tmp_path):
    with pytest.raises(RubricRMError, match=message):
        tune(write_pairs(tmp_path / "pairs.jsonl", count), Judge(client := Scripted()), tmp_path / "out", **options)
    assert not client.calls and not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.*have changed since")
def test_a_stored_folder_opens(tmp_path):
    record = shutil.copytree(SAMPLE, tmp_path / "tuned") / "tuned_judge.json"
    with served(reply) as dear, served(lambda _: 0.5) as cheap:
        saved = json.loads(record.read_text())
        for part, server in zip(saved["parts"], (cheap, dear), strict=True):
            part["judge"] = server.url
        record.write_text(json.dumps(saved))
        with Judge.load(record.parent) as judge:
            assert judge.compare("Why?", "a longer answer", "sources").verdict == "B"
        assert (len(cheap.calls), len(dear.calls)) == (2, 1)
        (record.parent / "rulebook.md").write_text("- A response with jokes wins.\n")
        with pytest.warns(UserWarning, match="calibration and cascade are off"), Judge.load(record.parent) as judge:
            assert judge.compare("Why?", "sources, at length", "jokes").verdict == "B" and len(cheap.calls) == 2
        record.write_text(json.dumps(saved | {"version": 2}))
        with pytest.raises(RubricRMError, match="newer rubric-rm"):
            Judge.load(record.parent)


def test_replies_without_a_verdict_are_named_and_teach_no_rule(tmp_path):
    rows = [{"prompt": f"Question {n}?", "chosen": "a longer one", "rejected": "short"} for n in range(60)]
    with ScriptedServer(lambda call: "Hm." if "0?" in call.shown else prefers_longer(call)) as server:
        tuned = tune(write_rows(tmp_path / "rows.jsonl", rows), server.url, tmp_path / "out", only=["rulebook"])
    assert "no mistake" in tuned.parts["rulebook"] and "had no verdict (unparsable)" in str(tuned.notes)
