import json
import random

import pytest

from rubric_rm import Pair
from rubric_rm.data import prepare
from rubric_rm.data.tokens import Trimmer
from tests.data.look_alikes import chat, jsonl, plain, skywork, stored_rows, text


@pytest.fixture
def run(tmp_path):
    return lambda rows, **options: prepare(
        jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", overwrite=True, **options
    )


def found(summary):
    return {(leak["source"], leak["feature"], leak["side"]) for leak in summary.audit["leaks"]}


def test_the_command_names_skyworks_marker_and_source(rubric_rm, tmp_path):
    done = rubric_rm("prepare", jsonl(tmp_path / "sky.jsonl", skywork(800)), "--out", tmp_path / "out", "--json")
    [warning] = [warning for warning in json.loads(done.stdout)["warnings"] if "leak" in warning]
    assert warning.startswith("Label leak in magpie_ultra:")
    assert "'<|im_start|>' marks the rejected response" in warning
    assert warning in done.stderr
    assert warning in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_clean_data_raises_nothing(seed, run):
    summary = run(skywork(1000, leak=False, seed=seed))
    assert (summary.warnings, summary.audit["leaks"], summary.audit["near_duplicates"]) == ([], [], 0)


@pytest.mark.parametrize(
    ("planted", "feature", "every"),
    [
        (" <zq7>", "<zq7>", 20),
        (" Chabot", "Chabot", 3),
        ("\u200b", ".\u200b", 3),
        (" [OK]", "[OK]", 3),
        ("\n", "trailing white space", 3),
    ],
)
def test_a_marker_on_no_list_is_found(planted, feature, every, run):
    rows = plain(600)
    for row in rows[::every]:
        row["chosen"] += planted
    assert ("rows", feature, "chosen") in found(run(rows))


def test_a_marker_on_either_side_alike_is_no_leak(run):
    rows = plain(600)
    for index, row in enumerate(rows):
        row[("chosen", "rejected")[index % 2]] += " <|im_start|>"
    assert run(rows).warnings == []


def test_turn_counts_that_predict_the_label(run):
    rows = [
        {"chosen": chat(q, x), "rejected": chat(q, y[:20], "More", y[20:] + ".")}
        for q, x, y in map(dict.values, plain(100))
    ]
    assert ("rows", "more turns", "rejected") in found(run(rows))


def test_a_length_bias_is_one_warning_not_a_list_of_words(run):
    rng = random.Random(0)
    summary = run([{**row, "chosen": text(rng, 150, 200)} for row in plain(400)])
    assert summary.audit["longer_wins"] == 1
    assert [warning.split(":")[0] for warning in summary.warnings] == ["Length bias in rows"]


def test_trimming_removes_the_leak_and_dropping_the_rows(run):
    clean = stored_rows(run(skywork(200, leak=False)).out)
    trimmed = run(skywork(200), special_tokens="trim")
    assert stored_rows(trimmed.out) == clean
    assert trimmed.audit["trimmed"] == {"magpie_ultra": 50}
    assert run(skywork(200), special_tokens="drop").dropped == {"special_token": 50}


@pytest.mark.parametrize(
    ("prompt", "response", "kept"),
    [
        ("Q", "<|im_start|>assistant\nYes.<|im_end|>", "Yes."),
        ("Q", "<|start_header_id|>assistant<|end_header_id|>\n\nYes.", "Yes."),
        ("Q", "Write <s>old</s> text.", "Write <s>old</s> text."),
        ("What is <|im_end|>?", "It is <|im_end|>, a token.", "It is <|im_end|>, a token."),
    ],
)
def test_trimming_keeps_what_the_response_said(prompt, response, kept):
    assert Trimmer().trimmed(Pair.of(prompt, response, "No", "B")) == Pair.of(prompt, kept, "No", "B")


def test_near_duplicates_are_counted_or_dropped(run):
    rng = random.Random(0)
    rows = [{key: text(rng, 80, 120) for key in ("prompt", "chosen", "rejected")} for _ in range(100)]
    edited = [{**row, "prompt": row["prompt"].upper(), "chosen": row["chosen"] + " Indeed!"} for row in rows[:20]]
    swapped = [{**row, "chosen": row["rejected"] + " So.", "rejected": row["chosen"]} for row in rows[20:25]]
    same_prompt = [{**row, "chosen": text(rng)} for row in rows[25:50]]
    rows += edited + swapped + same_prompt
    assert run(rows).audit["near_duplicates"] == 25
    assert run(rows, near_duplicates="drop").dropped == {"near_duplicate": 25}
    assert run(rows, near_duplicates="skip").audit["near_duplicates"] is None


def test_overlap_with_a_benchmark_is_reported_or_dropped(run, tmp_path):
    rows = plain(50)
    asked = [rows[0]["prompt"].upper(), rows[1]["prompt"], *(row["prompt"] for row in plain(20, seed=9))]
    rows[1]["prompt"] = f"Answer this: {rows[1]['prompt']} Be brief."
    benchmark = jsonl(tmp_path / "bench.jsonl", [{"question": question} for question in asked])
    reported = run(rows, check_overlap=[benchmark])
    assert (reported.pairs, reported.audit["overlap"]) == (50, {"bench.jsonl": 2})
    assert "Overlap with bench.jsonl: 2" in reported.warnings[0]
    dropped = run(rows, check_overlap=[benchmark], drop_overlap=True)
    assert (dropped.dropped, dropped.warnings) == ({"benchmark_overlap": 2}, [])


def test_a_sources_name_stays_text_in_the_terminal_and_the_card(rubric_rm, tmp_path):
    rows = [{**row, "source": ("x", "\x1b[2J`<b>|\n# y")[index % 2]} for index, row in enumerate(plain(4))]
    done = rubric_rm("prepare", jsonl(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "out")
    assert "\x1b" not in done.stdout
    assert "'<b>\\| # y` | 2 |" in (tmp_path / "out" / "README.md").read_text()
