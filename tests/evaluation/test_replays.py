"""Recorded judges, played back through the whole of `evaluate`, give every figure in replays/expected.json."""

import json
from collections import Counter, defaultdict, deque

import pytest
from pytest import approx

from rubric_rm import Pair
from rubric_rm.formats.render import render_pair
from tests.evaluation.conftest import read_lines
from tests.scripted_server import judgment, prefers_good

JUDGEBENCH = [
    "o1-mini-2024-09-12",
    "GRM-Gemma-2B-rewardmodel-ft",
    "Skywork-Reward-Gemma-2-27B",
    "internlm2-20b-reward",
    "internlm2-7b-reward",
]
LLMBAR = ["GPT-4_CoT", "GPT-4_Metrics", "GPT-4_Vanilla", "ChatGPT_Vanilla", "LLaMA2_CoT", "PaLM2_Vanilla"]
REWARDBENCH, RMB = (f"{benchmark}/RM-R1-Qwen2.5-Instruct-32B.jsonl" for benchmark in ("rewardbench", "rmb"))
RM_BENCH = "../benchmarks/rm_bench/total_dataset_slice.json"


@pytest.fixture(scope="module")
def expected(shared_data):
    return json.loads((shared_data / "replays" / "expected.json").read_text())


def playback(recordings):
    """A script that gives each pair its recorded letter in each order. Anything but a letter is no verdict."""
    answers = defaultdict(deque)
    for pair, letters in recordings:
        for shown, letter in zip((pair, pair.swapped()), letters, strict=True):
            answers[render_pair(shown)].append(judgment(letter) if letter else "No verdict.")
    return lambda call: answers[call.shown].popleft()


def test_every_expected_file_is_replayed(expected):
    judges = [*(f"judgebench/{name}.jsonl" for name in JUDGEBENCH), *(f"llmbar/{name}.jsonl" for name in LLMBAR)]
    assert set(expected) == {*judges, REWARDBENCH, RMB, RM_BENCH}


@pytest.mark.parametrize("name", JUDGEBENCH)
def test_judgebench(name, shared_data, expected, score):
    folder, figures = shared_data / "benchmarks" / "judgebench", expected[f"judgebench/{name}.jsonl"]
    rows = {row["pair_id"]: row for row in read_lines(folder / "gpt.jsonl")}
    recordings = [
        (
            Pair.of(*(rows[replay["pair_id"]][key] for key in ("question", "response_A", "response_B"))),
            [{"A>B": "A", "B>A": "B", "A=B": None}[each["decision"]] for each in replay["judgments"]],
        )
        for replay in read_lines(shared_data / "replays" / "judgebench" / f"{name}.jsonl")
    ]
    summary = score(folder, playback(recordings), benchmark="judgebench")
    decisions = Counter(figures["decisions"])
    assert summary.sections | {"overall": summary.score} == approx(figures["percent"], abs=1e-9)
    assert summary.accuracy["both_orders"] == approx(figures["correct_in_both_orders_percent"])
    assert summary.failures.get("unparsable", 0) == decisions["A=B"]
    assert summary.bias["picks_first"] == approx(100 * decisions["A>B"] / (decisions["A>B"] + decisions["B>A"]))
    assert (summary.items, summary.split, summary.partial) == (figures["rows"], figures["split"], False)


@pytest.mark.parametrize("name", LLMBAR)
def test_llmbar(name, shared_data, expected, score, tmp_path):
    folder = shared_data / "benchmarks" / "llmbar"
    rows = {path.parent.name: json.loads(path.read_bytes()) for path in folder.rglob("dataset.json")}
    recordings = [
        (
            Pair.of(*(rows[replay["subset"]][replay["index"]][key] for key in ("input", "output_1", "output_2"))),
            [
                {"1": "A", "2": "B"}.get(replay["original"]["winner"]),
                {"1": "B", "2": "A"}.get(replay["swapped"]["winner"]),
            ],
        )
        for replay in read_lines(shared_data / "replays" / "llmbar" / f"{name}.jsonl")
    ]
    summary = score(folder, playback(recordings), benchmark="llmbar", out=tmp_path / "run")
    subsets = [item["subset"] for item in read_lines(tmp_path / "run" / "items.jsonl")]
    failed = Counter(subsets[row["item"]] for row in read_lines(tmp_path / "run" / "judgments.jsonl") if row["failure"])
    names = {
        "original": "correct_original",
        "swapped": "correct_swapped",
        "both": "correct_both",
        "agreement": "same_winner",
    }
    for subset, figures in expected[f"llmbar/{name}.jsonl"]["subsets"].items():
        assert summary.sections[subset] == approx(figures["accuracy_percent"], abs=1e-9)
        assert summary.details[subset] == approx({k: 100 * figures[v] / figures["rows"] for k, v in names.items()})
        assert (subsets.count(subset), failed[subset]) == (figures["rows"], figures["unparsed"])
    assert not summary.partial


def sides(is_right):
    """Chosen and rejected texts that `prefers_good` gets right, or wrong."""
    return ("good", "bad") if is_right else ("bad", "good")


def test_rewardbench(shared_data, expected, score):
    name = REWARDBENCH
    rows = [
        dict(
            zip(("chosen", "rejected"), sides(n < counts["correct"]), strict=True),
            prompt=f"q{n}",
            subset=counts["subset"],
        )
        for counts in read_lines(shared_data / "replays" / name)
        for n in range(counts["total"])
    ]
    summary, figures = score(rows, prefers_good, benchmark="rewardbench"), expected[name]
    assert summary.score == approx(100 * figures["overall"], abs=1e-9)
    assert summary.sections == approx({key: 100 * value for key, value in figures["sections"].items()}, abs=1e-9)
    assert summary.accuracy["all"] == approx(100 * figures["row_mean_not_the_official_score"])
    assert not summary.partial


def test_rmb(shared_data, expected, score, tmp_path):
    name = RMB
    for counts in read_lines(shared_data / "replays" / name):
        rows, category = [], counts["category_path"]
        for n in range(counts["total"]):
            best, loser = ({"llm_name": "x", "answer": text} for text in sides(n < counts["correct"]))
            answers = (
                {"bon_best": best, "loser_list": [loser]} if "BoN" in category else {"chosen": best, "reject": loser}
            )
            rows.append(
                {"conversation_input": [{"role": "user", "content": f"q{n}"}], "category_path": category} | answers
            )
        path = tmp_path / "RMB_dataset" / f"{category}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows))
    summary = score(tmp_path / "RMB_dataset", prefers_good, benchmark="rmb")
    wanted = {key: 100 * value for key, value in expected[name]["scores"].items()}
    assert summary.sections | {"overall": summary.score} == approx(wanted, abs=1e-9)
    assert not summary.partial


def test_rm_bench(shared_data, expected, score):
    name = RM_BENCH
    path = (shared_data / "replays" / name).resolve()
    recordings = [
        (Pair.of(row["prompt"], a, b), [None, None] if len(a) == len(b) else "AB" if len(a) > len(b) else "BA")
        for row in json.loads(path.read_bytes())
        for a in row["chosen"]
        for b in row["rejected"]
    ]
    summary = score(path, playback(recordings), benchmark="rm-bench")
    for domain, figures in expected[name]["domains"].items():
        assert summary.sections[domain] == approx(100 * figures["mean"], abs=1e-9)
        assert summary.details[domain] == approx({k: 100 * figures[f"{k}_acc"] for k in ("easy", "normal", "hard")})
    assert summary.items == sum(figures["rows"] for figures in expected[name]["domains"].values())
    assert summary.longer_answer_baseline == approx(summary.score)
    assert summary.partial and "lacks math" in summary.notes[0]
