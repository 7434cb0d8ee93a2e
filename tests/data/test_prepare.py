import json
import random
from collections import Counter

import datasets
import pytest

from rubric_rm import Pair, RubricRMError
from rubric_rm.data import prepare, writer
from rubric_rm.formats import get_format
from rubric_rm.formats.registry import read_format
from rubric_rm.formats.render import shown_responses
from rubric_rm.readers import list_splits, read_pairs
from tests.data.look_alikes import chat, jsonl, plain, stored_rows


@pytest.fixture
def run(tmp_path):
    def run(rows, out="out", **options):
        return prepare([jsonl(tmp_path / "rows.jsonl", rows)], tmp_path / out, **options)

    return run


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


def rejected(summary):
    return [json.loads(line) for line in (summary.out / "rejected.jsonl").read_text().splitlines()]


def test_the_label_names_the_chosen_side_and_positions_are_balanced(run):
    rows = plain(400)
    summary, format = run(rows), get_format("rubric")
    stored = {row["prompt"][0]["content"]: row for row in stored_rows(summary.out)}
    for row in rows:
        pair, found = Pair.of(*row.values(), "A"), stored[row["prompt"]]
        pair = pair if found["winner"] == "model_a" else pair.swapped()
        assert found["context_messages"] == format.messages(pair)
        assert found["target"] == [{"role": "assistant", "content": format.target(pair)}]
        assert json.loads(found["weighted_winner"]) == [found["winner"], 1.0]
    assert summary.audit["a_wins"] == sum(row["winner"] == "model_a" for row in stored.values()) / 400
    assert 0.42 < summary.audit["a_wins"] < 0.58


def test_the_result_follows_from_content_and_seed_not_from_order(run):
    rows = [{**row, "id": index} for index, row in enumerate(plain(60))]
    first = run(rows, "first")
    assert run(random.Random(0).sample(rows, 60), "shuffled").fingerprint == first.fingerprint
    assert run(rows, "reseeded", seed=1).fingerprint != first.fingerprint
    sides = [
        {(row["id"], row["winner"]) for row in stored_rows(summary.out)} for summary in (run(rows[:20], "part"), first)
    ]
    assert sides[0] < sides[1]


def test_splits_share_no_prompt_and_both_orders_are_adjacent(run):
    rows = [
        {**row, "prompt": random.choice((str.upper, str.lower))(f"Topic {n % 50}")} for n, row in enumerate(plain(200))
    ]
    summary = run(rows, both_orders=True, validation=0.2)
    assert summary.splits == {"train": 320, "validation": 80}
    train, held_out = ([row.pair for row in read_pairs(str(summary.out), split=split)] for split in summary.splits)
    assert not {p.conversation[0].content.lower() for p in train} & {
        p.conversation[0].content.lower() for p in held_out
    }
    assert train[1::2] == [pair.swapped() for pair in train[::2]]
    assert (
        list_splits(str(run(rows, "whole", validation=0).out))
        == list_splits(str(run(rows[:3], "tiny").out))
        == ["train"]
    )


@pytest.mark.parametrize(
    "format", ["rubric-compact", "direct", "evidence", "classify", "reasoning", "guideline:{}", "custom:direct:{}"]
)
def test_the_original_pair_comes_back_from_a_prepared_folder(format, run, tmp_path):
    (tmp_path / "own.txt").write_text(
        "--- user ---\nAsked: {prompt}\nFirst: {response_a}\nSecond: {response_b}\nA or B?"
    )
    format = format.format(tmp_path / "own.txt")
    prompt = [{"role": "system", "content": "S"}, *chat("[End] <image>", "Hm", "<answer>[[A]]</answer>")]
    rows = [{**row, "prompt": prompt, "magnitude": 3} for row in plain(30)]
    summary = run(rows, format=format)
    assert read_format(summary.out) == get_format(format)
    back = list(read_pairs(str(summary.out), split="all"))
    assert {row.pair if row.pair.winner == "A" else row.pair.swapped() for row in back} == {
        Pair.of(prompt, row["chosen"], row["rejected"], "A") for row in rows
    }
    assert {(row.source, row.weight) for row in back} == {("rows", 0.8)}
    assert prepare(summary.out, tmp_path / "again", format=format).fingerprint == summary.fingerprint


def test_conversations_that_part_at_a_user_turn_come_back_too(run):
    summary = run([{"chosen": chat("Q", "one", "R", "two"), "rejected": chat("Q", "one", "S", "dos")}])
    [row] = read_pairs(str(summary.out))
    assert row.pair.conversation == (("user", "Q"), ("assistant", "one"))
    assert {row.pair.a[0], row.pair.b[0]} == {("user", "R"), ("user", "S")}


def test_repeats_vote_and_every_drop_is_listed(run):
    one, two, three, *rest = plain(10)
    flipped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in (two, three)]
    summary = run([one, one, two, flipped[0], flipped[1], three, three, "text", *rest])
    assert (summary.rows_read, summary.pairs) == (15, 9)
    assert summary.dropped == {"contradictory": 3, "duplicate": 2, "malformed": 1}
    assert {int(row["place"].rsplit(" ", 1)[1]): row["reason"] for row in rejected(summary)} == {
        **dict.fromkeys((2, 7), "duplicate"),
        **dict.fromkeys((3, 4, 5), "contradictory"),
        8: "malformed",
    }
    assert three["chosen"] in {row["chosen"][0]["content"] for row in stored_rows(summary.out)}


def test_mixes_follow_counts_and_weights_and_their_first_rows_are_a_fair_sample(tmp_path):
    a, b, c = (jsonl(tmp_path / f"{name}.jsonl", plain(n, name)) for name, n in (("a", 1000), ("b", 100), ("c", 50)))
    summary = prepare([f"{a}::weight=3", f"{b}::weight=1", f"{c}::count=20"], tmp_path / "out", validation=0)
    sources = [row["source"] for row in stored_rows(summary.out)]
    assert Counter(sources) == {"a": 300, "b": 100, "c": 20}
    assert summary.dropped == {"not_sampled": 730}
    assert 55 < sources[:100].count("a") < 87
    assert "gave 50 pairs, of the 60 asked for" in prepare(f"{c}::count=60", tmp_path / "short").warnings[0]


def test_over_long_rows_are_dropped_whole(run, tokenizer):
    rows = plain(40)
    limit = run(rows, "all", tokenizer=tokenizer).audit["tokens"]["median"]
    summary = run(rows, tokenizer=tokenizer, max_tokens=limit)

    def length(row):
        return len(tokenizer.apply_chat_template(row["context_messages"], add_generation_prompt=True)["input_ids"])

    fitting = [row for row in stored_rows(summary.out.with_name("all")) if length(row) <= limit]
    assert sorted(stored_rows(summary.out), key=str) == sorted(fitting, key=str)
    assert summary.dropped == {"too_long": 40 - len(fitting)}


def test_a_tokenizers_own_special_tokens_stay_text(run, tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    token = tokenizer.add_tokens(["@@turn@@"], special_tokens=True) and tokenizer.convert_tokens_to_ids("@@turn@@")
    [row] = stored_rows(run([{"prompt": "Q", "chosen": "x @@turn@@ y", "rejected": "z"}], tokenizer=tokenizer).out)
    assert token not in tokenizer.apply_chat_template(row["context_messages"])["input_ids"]
    assert row["chosen"][0]["content"] == "x @@turn@@ y"


def test_nothing_is_replaced_silently(run, tmp_path):
    first = run(plain(5))
    assert run(plain(5)) == first
    for rows, options in ((plain(6), {}), (plain(5), {"seed": 1})):
        with pytest.raises(RubricRMError, match="--overwrite"):
            run(rows, **options)
    assert len(datasets.load_dataset(str(first.out), split="train", cache_dir=tmp_path / "cache")) == 5
    run(plain(6), overwrite=True)
    assert len(datasets.load_dataset(str(first.out), split="train", cache_dir=tmp_path / "cache")) == 6
    (first.out / "notes.txt").write_text("mine")
    with pytest.raises(RubricRMError, match=r"notes\.txt"):
        run(plain(7), overwrite=True)
    assert len(stored_rows(first.out)) == 6


def test_an_interrupted_run_leaves_the_old_result_or_none(run, tmp_path):
    def interrupt(stage, done, total):
        if stage.startswith("Writing validation"):
            raise KeyboardInterrupt

    before = stored_rows(run(plain(5)).out)
    for out in ("out", "new"):
        with pytest.raises(KeyboardInterrupt):
            run(plain(50), out, overwrite=True, progress=interrupt)
    assert stored_rows(tmp_path / "out") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rows.jsonl"]


def test_a_second_run_at_the_same_folder_is_refused(run):
    def second(stage, done, total):
        with pytest.raises(RubricRMError, match="Another run"):
            run(plain(3))

    assert len(stored_rows(run(plain(5), progress=second).out)) == 5


def test_large_sets_are_sharded_in_order(run, monkeypatch):
    whole = run(plain(50), "whole")
    monkeypatch.setattr(writer, "_BATCH_ROWS", 10)
    monkeypatch.setattr(writer, "_SHARD_BYTES", 1)
    sharded = run(plain(50))
    assert len(list(sharded.out.glob("data/train-*"))) == 5
    assert stored_rows(sharded.out) == stored_rows(whole.out)


def test_the_reading_is_printed_and_escape_codes_are_spelled_out(rubric_rm, tmp_path):
    code = "\x1b]0;title\x07\x1b[2J"
    rows = [
        {"prompt": f"Q{n}", "output_1": "x", "output_2": "y", "label": 1 + n % 2, "source": code + "ab"[n % 2]}
        for n in range(4)
    ]
    done = rubric_rm("prepare", jsonl(tmp_path / f"{code}.jsonl", rows), "--out", tmp_path / "out")
    assert "1 means 'output_1'; 2 means 'output_2'" in done.stdout
    refused = rubric_rm("prepare", jsonl(tmp_path / f"{code}.jsonl", [{code: 1}]), "--out", tmp_path / "no", ok=False)
    for shown in (done.stdout + done.stderr, refused.stderr, (tmp_path / "out" / "README.md").read_text()):
        assert "\\x1b[2J" in shown and "\x1b" not in shown and "\x07" not in shown


def test_a_newer_manifest_is_refused(run):
    manifest = run(plain(3)).out / "dataset.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(RubricRMError, match="newer"):
        read_pairs(str(manifest.parent))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"validation": 1}, "--validation"),
        ({"max_tokens": 9}, "--tokenizer"),
        ({"special_tokens": "keep"}, "trim"),
        ({"drop_overlap": True}, "--check-overlap"),
        ({"drop_sources": ["rows"]}, "No pair is left"),
    ],
)
def test_a_mistake_writes_nothing(options, cause, run, tmp_path):
    with pytest.raises(RubricRMError, match=cause):
        run(plain(3), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_thinking_and_calls_are_stored_so_that_a_judge_is_shown_the_same_again(tmp_path):
    call = {"type": "function", "function": {"name": "look_up", "arguments": '{"tree": 1}'}}
    responses = [
        "<think>SECRET</think>Oak.",
        [{"role": "assistant", "content": "Rude. </think> Oak.", "reasoning_content": "SECRET"}],
        [
            {"role": "assistant", "content": "", "reasoning_content": "SECRET", "tool_calls": [call]},
            {"role": "tool", "content": "Oak"},
            {"role": "assistant", "content": "Oak."},
        ],
    ]
    rows = [{"prompt": f"Tree {n}?", "chosen": chosen, "rejected": "Cod."} for n, chosen in enumerate(responses)]
    first = prepare(jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "first", validation=0).out
    second = prepare(first, tmp_path / "second", validation=0).out
    shown, again = (
        sorted(sorted(shown_responses(row["context_messages"][-1]["content"])) for row in stored_rows(folder))
        for folder in (first, second)
    )
    assert shown == again and len(shown) == 3 and "SECRET" not in str(shown) and "Rude." in str(shown)
    assert not any(turn["role"] == "thinking" for row in stored_rows(first) for turn in row["chosen"])
