import json
import math

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.labelling import label
from rubric_rm.readers import read_pairs
from rubric_rm.runs.history import read_metrics
from tests.scripted_server import ScriptedServer, error, judgment, quality, rewards_length, with_logprobs
from tests.store.files import read_rows, write_rows


def leans_first(call):
    """It says A every time, and is only a little less sure when B is better."""
    a, b = map(quality, call.responses)
    return with_logprobs(1 / (1 + math.exp(-3 - (a - b) / 4)))


def by_quality(call):
    a, b = map(quality, call.responses)
    return with_logprobs(1 / (1 + math.exp(b - a)))


def pair(a, b, **fields):
    return {"prompt": f"{a} or {b}?", "response_a": f"{a} first", "response_b": f"{b} second", **fields}


@pytest.fixture
def server():
    with ScriptedServer(by_quality) as running:
        yield running


@pytest.fixture
def labelled(server, tmp_path):
    def run(data, judge=None, **options):
        path = write_rows(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        with Judge.load(server.url, retries=0, **judge or {}) as loaded:
            summary = label(path, loaded, tmp_path / "out", **options)
        return summary, *(read_rows(tmp_path / f"out/{name}.jsonl") for name in ("labels", "pairs", "review"))

    return run


def test_a_judge_that_leans_hard_still_puts_every_pair_on_the_right_side(labelled, server, tmp_path):
    server.script, sides = leans_first, [(a, b) for a in range(6) for b in range(6) if a != b]
    summary, lines, _, _ = labelled([pair(*both) for both in sides])
    assert [(line["verdict"], line["probability"] > 0.5) for line in lines] == [("AB"[a < b], a > b) for a, b in sides]
    assert lines[0]["rubric"] == "Is correct." and summary.win_rate.estimate == pytest.approx(50)
    kept = [row.pair for row in read_pairs(str(tmp_path / "out"))]
    assert len(kept) == 30 and all(p.winner == "A" and quality(p.a[0].content) > quality(p.b[0].content) for p in kept)


def test_without_probabilities_such_a_judge_gives_ties_and_the_run_says_why(labelled, server):
    server.script = lambda _: judgment("A")
    summary, lines, pairs, _ = labelled([pair(1, 2, prompt=f"{n}?") for n in range(12)])
    assert {line["verdict"] for line in lines} == {"tie"} and not pairs and "follows the order" in summary.notes[-1]


def test_a_threshold_keeps_only_confident_pairs_and_changing_it_is_free(labelled):
    data = [pair(5, 4), pair(1, 6)]
    assert len(labelled(data)[2]) == 2
    summary, lines, (kept,), _ = labelled(data, min_confidence=0.9)
    assert (summary.calls, len(lines), kept["chosen"]) == (0, 2, [{"role": "assistant", "content": "6 second"}])
    with pytest.raises(RubricRMError, match=r"from 0\.5 to 1"):
        labelled(data, min_confidence=90)


def test_every_row_gets_a_line_and_one_order_alone_is_no_verdict(labelled, server):
    server.script = lambda call: "Hm." if call.responses[0].startswith("7") else by_quality(call)
    summary, lines, pairs, _ = labelled(
        [pair(2, 1), pair(1, 7), pair(1, 1, response_b="1 first"), {"id": "x", "prompt": "?"}]
    )
    assert [(line["verdict"], line["failure"]) for line in lines] == [
        ("A", None),
        (None, "unparsable"),
        ("tie", None),
        (None, "missing_responses"),
    ]
    assert (lines[3]["id"], len(pairs), summary.calls, summary.failures) == ("x", 1, 4, {"unparsable": 1})


def test_failures_never_let_a_liking_for_one_position_decide(labelled, server):
    server.script = lambda call: error(503) if call.responses[0].startswith("7") else judgment("A")
    summary, lines, pairs, _ = labelled([pair(1, 2), {"prompt": "?", "responses": ["1", "7", "1"]}])
    assert [(line["verdict"], line["failure"]) for line in lines] == [("tie", None), (None, "unreachable")]
    assert not pairs and "1 calls never reached the judge" in summary.notes[0]


def test_a_failed_vote_does_not_outweigh_its_order(labelled, server):
    server.script = lambda _: "Hm." if len(server.calls) == 1 else judgment("A")
    (line,) = labelled([pair(1, 2)], {"temperature": 1}, votes=3, probabilities=False)[1]
    assert (line["verdict"], line["probability"]) == ("tie", 0.5)


def test_votes_that_stopped_early_are_noted_and_the_rest_cost_only_themselves(labelled):
    early, whole = (labelled([pair(1, 9)], {"temperature": 1}, votes=5, all_votes=every)[0] for every in (False, True))
    assert (early.calls, whole.calls, whole.notes) == (6, 4, []) and "--all-votes" in early.notes[0]


def test_empty_and_equal_responses_keep_their_labels_and_make_no_training_pair(labelled, server):
    server.script = lambda call: with_logprobs(0.1 if call.responses[0] else 0.9)
    data = [pair(1, 2, response_b="", winner="A"), pair(1, 2, response_a=""), pair(1, 1, response_b="1 first")]
    summary, lines, pairs, review = labelled([*data, data[2] | {"winner": "B"}, pair(1, 2, response_b=None)])
    assert [(line["verdict"], line.get("label")) for line in lines[:4]] == [
        ("B", "A"),
        ("A", None),
        ("tie", None),
        ("tie", "B"),
    ]
    assert (pairs, len(review), summary.win_rate.labels, summary.skipped) == ([], 1, 2, {"missing_responses": 1})


def test_responses_under_their_systems_names_are_labelled_by_name(labelled):
    data = [{"prompt": "?", "responses": {"new": "5", "old": "1"}, "winner": name} for name in ("old", "tie", "A")]
    _, lines, (kept,), _ = labelled(data)
    assert [line.get("label") or line["failure"] for line in lines] == ["B", "tie", "unknown_label"]
    assert (kept["chosen"][0]["content"], kept["labelled_by"]) == ("1", "data")


def test_the_wrong_parser_stops_the_run(labelled, server):
    server.script = lambda _: "The first is better. [[A]]"
    with pytest.raises(RubricRMError, match="mt-bench"):
        labelled([pair(1, 2, prompt=f"{n}?") for n in range(500)])
    assert len(server.calls) < 300


def test_doubtful_labels_are_listed_from_the_least_likely_and_never_flipped(labelled):
    data = [
        pair(3, 4, winner="A"),
        pair(1, 2),
        pair(8, 1, winner="B"),
        pair(5, 1, winner="A"),
        pair(2, 6, winner="tie"),
    ]
    summary, lines, pairs, review = labelled(data)
    assert [line["label"] for line in lines] == ["A", None, "B", "A", "tie"]
    assert [(line["chosen"][0]["content"][0], line["labelled_by"]) for line in pairs] == [
        ("3", "data"),
        ("2", "judge"),
        ("1", "data"),
        ("5", "data"),
    ]
    assert [line["id"] for line in review] == ["data:3", "data:1"] and summary.agreement == pytest.approx(100 / 3)


def test_a_table_with_some_labels_and_chosen_and_rejected_rows(labelled, tmp_path):
    (tmp_path / "data.csv").write_text("question,answer 1,answer 2,gold\nQ,1,2,2\nR,5,3,\nS,1,4,1\n")
    _, lines, _, review = labelled(tmp_path / "data.csv", columns={"label": "gold"})
    assert [line["label"] for line in lines] == ["B", None, "A"] and review[0]["place"].endswith("row 4")
    (tmp_path / "data.csv").write_text("prompt,chosen,rejected\nQ,1,2\n")
    summary = labelled(tmp_path / "data.csv")[0]
    assert (summary.to_review, summary.win_rate, summary.calls) == (1, None, 0)


def test_scores_with_decimal_commas_are_labels(labelled, tmp_path):
    (tmp_path / "data.csv").write_text("prompt;a;b;score_a;score_b\nQ;1;2;4,333;3,667\nR;1;2;0,5;1,5\nS;1;2;;\n")
    assert [line["label"] for line in labelled(tmp_path / "data.csv")[1]] == ["A", "B", None]


def test_scores_that_cannot_be_read_are_not_dropped_in_silence(labelled):
    summary, lines, _, _ = labelled([pair(1, 2, score_a="about 4", score_b=3), pair(1, 3, score_a=4, score_b=3)])
    assert [line["label"] for line in lines] == [None, "A"] and "count as unlabelled" in str(summary.notes)


def test_a_rows_rubric_reaches_the_judge_and_the_pairs(labelled, server):
    data = [pair(1, 2), pair(3, 2, rubrics=[{"criterion": "Rhymes."}], rubric_saw_label=True)]
    _, _, pairs, _ = labelled(data)
    assert sum("Rhymes." in str(call.body) for call in server.calls) == 2
    assert [(line["rubric"], line["rubric_saw_label"]) for line in pairs] == [("", False), ("1. Rhymes.", True)]


@pytest.mark.parametrize(("options", "most_calls"), [({}, 26), ({"comparison_strategy": "all_pairs"}, 56)])
def test_a_list_is_ranked_and_its_ends_make_a_pair(options, most_calls, labelled):
    summary, (line,), (kept,), _ = labelled([{"prompt": "?", "responses": [*"31806257", "0", None]}], **options)
    assert (line["verdict"], line["ranking"][0], line["ranking"][-1]) == ("C", 2, 8) and summary.calls <= most_calls
    assert line["scores"][3] == line["scores"][8] and line["scores"][9] is None
    assert (kept["chosen"][0]["content"], kept["rejected"][0]["content"]) == ("8", "0")


def test_a_rated_list_keeps_its_ratings(labelled):
    _, _, pairs, review = labelled([{"prompt": "?", "responses": ["1", "2", "3"], "scores": [9, 1, 5]}])
    assert [line["chosen"][0]["content"] for line in pairs] == ["1", "1", "3"]
    assert [line["id"] for line in review] == ["data:1/AC", "data:1/AB"]


def test_a_scalar_model_is_asked_once_for_each_response(tmp_path):
    data = write_rows(
        tmp_path / "d.jsonl", [{"prompt": "?", "responses": {f"m{n}": "x" * n for n in range(1, 9)}}, pair(1, 2)]
    )
    with ScriptedServer(rewards_length, scalar=True) as server:
        first, again = (label(data, server.url, tmp_path / "out") for _ in range(2))
    assert (first.calls, again.calls, list(first.systems)) == (10, 0, [f"m{n}" for n in range(8, 0, -1)])


def test_a_win_rate_follows_a_system_from_side_to_side(labelled):
    data = [pair(9, 0, model_a="new", model_b="old"), pair(0, 9, model_a="old", model_b="new ")]
    rate = labelled(data)[0].win_rate
    assert (rate.system, rate.method) == ("new", "judge") and rate.interval[0] < 50 < 99 < rate.estimate
    summary = labelled([*data, pair(1, 2, model_a="new", model_b="Old")])[0]
    assert summary.win_rate is None and "'new' and 'Old'" in summary.notes[-1]


def test_the_recorded_ppi_estimate_through_the_command(shared_data, rubric_rm, server, tmp_path):
    recorded = read_rows(shared_data / "recorded/judge_probabilities.jsonl")

    def script(call):
        number, side = map(int, call.responses[0].split())
        chances = recorded[number]["probs"]["gpt-4-turbo"]
        return with_logprobs(chances[side] / sum(chances))

    server.script = script
    data = [
        {"prompt": f"{n}?", "response_1": f"{n} 0", "response_2": f"{n} 1"}
        | ({"human": each["human"]} if n < 100 else {})
        for n, each in enumerate(recorded)
    ]
    arguments = "--judge", server.url, "--out", tmp_path / "o", "--column", "label=human", "--json"
    rate = json.loads(rubric_rm("label", write_rows(tmp_path / "d.jsonl", data), *arguments).stdout)["win_rate"]
    found = rate["weight"], rate["estimate"] / 100, rate["standard_error"] / 100
    assert found == pytest.approx((0.476573, 0.539975, 0.043365), abs=1e-6)


def test_recorded_vicuna_verdicts_through_the_command(shared_data, rubric_rm, server, tmp_path):
    recorded = read_rows(shared_data / "recorded/all_pairs_vicuna.jsonl")
    (tmp_path / "prompt.txt").write_text("{prompt}\n[One]\n{response_a}\n[Two]\n{response_b}\n[End]")

    def script(call):
        (row, first), (_, second) = (map(int, line.split()) for line in call.shown.splitlines()[-4::2])
        return {1: "[[A]]", 2: "[[B]]", 3: "[[C]]", None: "Unclear."}[recorded[row]["verdicts"][first][second]]

    server.script = script
    data = [each | {"responses": [f"{n} {k}" for k in range(8)]} for n, each in enumerate(recorded)]
    arguments = (
        "label",
        write_rows(tmp_path / "d.jsonl", data),
        "--judge",
        server.url,
        "--out",
        tmp_path / "o",
        "--json",
    )
    arguments += "--format", f"custom:mt-bench:{tmp_path / 'prompt.txt'}"
    swiss = json.loads(rubric_rm(*arguments).stdout)
    assert next(iter(swiss["systems"])) == "gpt-4" and swiss["calls"] <= 80 * 26
    systems = json.loads(rubric_rm(*arguments, "--comparison-strategy", "all_pairs").stdout)["systems"]
    expected = {"gpt-4": 91.5, "guanaco-65b": 54.7, "guanaco-30b": 50.1, "vicuna-13b": 47.5, "gpt-3.5": 46.4}
    expected |= {"guanaco-13b": 39.0, "bard": 37.0, "guanaco-7b": 33.7}
    assert [(name, round(system["score"], 1)) for name, system in systems.items()] == list(expected.items())


@pytest.mark.slow
def test_trls_dpo_takes_the_pairs_as_they_are(labelled, tiny_model, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import load_dataset

    labelled([pair(1, 2, source="s", rubric="1. Is right."), pair(4, 3)])
    rows = load_dataset("json", data_files=str(tmp_path / "out/pairs.jsonl"), split="train", cache_dir=str(tmp_path))
    config = trl.DPOConfig(
        str(tmp_path / "dpo"), max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
    )
    result = trl.DPOTrainer(str(tiny_model), args=config, train_dataset=rows).train()
    assert result.global_step == 1 and result.training_loss == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.slow
def test_openrlhfs_dpo_takes_the_pairs_as_they_are_and_trains_on_them_prepared(
    labelled, tiny_model, rubric_rm, tmp_path
):
    from openrlhf.datasets.reward_dataset import preprocess_data
    from transformers import AutoTokenizer

    _, _, pairs, _ = labelled([pair(a, b) for a in range(5) for b in range(5) if a != b])
    render = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template
    prompt, chosen, rejected, _ = preprocess_data(
        pairs[0], prompt_key="prompt", apply_chat_template=render, is_dpo=True
    )
    assert "0 or 1?" in prompt and "1 second" in chosen and "0 first" in rejected
    rubric_rm("prepare", tmp_path / "out", "--out", tmp_path / "prepared")
    rubric_rm("train", "dpo", "--model", tiny_model, "--data", tmp_path / "prepared", "--out", tmp_path / "dpo")
    assert read_metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.parametrize("first_turn", [0, 1])
def test_an_unlabelled_row_is_judged_at_its_turn_like_a_labelled_one(first_turn, labelled, server):
    def side(*answers):
        return [[question, answer] for question, answer in zip(("One?", "Two?"), answers, strict=True)]

    server.script = lambda _: judgment("A")
    chats = {"conversation_a": side("a1", "a2"), "conversation_b": side("b1", "b2")}
    summary = labelled([chats | {"turn": first_turn}, chats | {"turn": first_turn + 1, "winner": "A"}])[0]
    assert sorted("Two?" in call.shown for call in server.calls) == [False, False, True, True]
    assert f"'turn' is the turn that a vote is on, from {first_turn}. Later turns are left out." in summary.notes


@pytest.mark.parametrize("label", [{}, {"winner": "A"}])
def test_a_long_text_that_the_judge_does_not_see_is_named(label, labelled):
    summary = labelled([pair(2, 1, transcript="The board met. " * 9, **label)])[0]
    assert "The judge does not see 'transcript'. --column context=NAME shows it." in summary.notes


def test_a_row_that_the_judge_fails_on_keeps_its_label_in_the_win_rate(labelled, server):
    server.script = lambda call: error(400, "maximum context length") if "long" in call.shown else by_quality(call)
    rows = [pair(1, 2, prompt=f"{n}?", winner="B") for n in range(15)]
    rows += [pair(2, 1, prompt=f"long {n}?", winner="A") for n in range(15)]
    rate = labelled(rows)[0].win_rate
    assert (rate.estimate, rate.method, rate.pairs) == (50, "labels", 30) and rate.judge_alone < 30


def test_a_new_threshold_reads_no_reply_again_and_gives_what_a_whole_run_gives(labelled, tmp_path):
    data = [
        {"prompt": "?"},
        pair(5, 4),
        pair(1, 6, source="s"),
        {"prompt": "?", "responses": [*"123"], "scores": [1, 2, 3]},
    ]
    labelled(data, min_confidence=0.99)
    log = (tmp_path / "out/calls.jsonl").rename(tmp_path / "calls.jsonl")
    quick = labelled(data, min_confidence=0.8)
    log.replace(tmp_path / "out/calls.jsonl")
    whole = labelled(data, min_confidence=0.8)
    assert json.dumps(quick[0].to_json()) == json.dumps(whole[0].to_json()) and quick[1:] == whole[1:]
    assert (quick[0].calls, quick[0].pairs) == (0, 2)
    data[1] = pair(5, 4, winner="B")
    assert labelled(data)[2][0]["chosen"][0]["content"] == "4 second"


def test_a_missing_probability_is_null_is_counted_and_passes_no_threshold(labelled, server):
    server.script = lambda call: (
        judgment("AB"[call.responses[0] < call.responses[1]]) if "7" in call.shown else by_quality(call)
    )
    data = [pair(9, 0), pair(7, 0), pair(7, 1, winner="A")]
    summary, lines, pairs, _ = labelled(data)
    assert [(line["verdict"], line["probability"] is None) for line in lines] == [
        ("A", False),
        ("A", True),
        ("A", True),
    ]
    assert [line["confidence"] is None for line in pairs] == [False, True, True] and summary.without_probability == 2
    summary, _, pairs, _ = labelled(data, min_confidence=0.5)
    assert len(pairs) == 1 and "without a probability: 2." in str(summary.notes)


def test_failed_rows_that_could_move_the_win_rate_give_its_bounds(labelled, server, rubric_rm, tmp_path):
    server.script = lambda call: "Hm." if "0 or 9" in call.shown else by_quality(call)
    systems = {"model_a": "new", "model_b": "old"}
    data = [pair(a, 9 - a, prompt=f"{a} or {9 - a}, {n}?", **systems) for n in range(40) for a in (9, 0)]
    summary = labelled(data)[0]
    assert (summary.win_rate.estimate, summary.win_rate.interval, summary.systems["new"]["score"]) == (None,) * 3
    assert summary.win_rate.bounds == pytest.approx((50, 100), abs=0.1)
    printed = rubric_rm("label", tmp_path / "data.jsonl", "--judge", server.url, "--out", tmp_path / "out").stdout
    assert "between 50.0 and 100.0" in printed
    assert labelled(data[::2] + data[1:2])[0].win_rate.estimate > 99


def test_failed_rows_that_could_move_the_agreement_give_its_bounds(labelled, server):
    server.script = lambda call: "Hm." if "0 or 9" in call.shown else by_quality(call)
    summary = labelled([pair(a, 9 - a, prompt=f"{a} or {9 - a}, {n}?", winner="A") for n in range(40) for a in (9, 0)])[
        0
    ]
    assert (summary.agreement, summary.agreement_bounds) == (None, (50, 100))


def test_a_probability_that_is_only_a_share_of_votes_is_noted(labelled, server):
    server.script = lambda call: judgment("AB"[call.responses[0] < call.responses[1]])
    summary = labelled([pair(9, 0)], {"temperature": 1}, votes=2, min_confidence=0.99)[0]
    assert "is a share of votes" in summary.notes[0]


def test_a_dry_run_draws_no_conclusion_from_its_stand_in_replies(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [pair(n, 9) for n in range(9)])
    with ScriptedServer(rewards_length, scalar=True) as server:
        estimate = label(data, server.url, tmp_path / "out", dry_run=True)
    assert estimate.calls == 18 and len(estimate.notes) == 1


def test_the_budget_bounds_the_calls_for_a_scored_list(labelled):
    row = {"prompt": "?", "responses": [f"{n % 10} {n}" for n in range(64)], "scores": list(range(64))}
    summary = labelled([row], comparison_budget=100)[0]
    assert summary.calls <= 100 and "labelled pairs were not checked" in str(summary.notes)


@pytest.mark.parametrize("judge", [{}, {"format": "shared-rubric"}])
def test_a_dry_run_counts_later_rounds_and_stages(judge, labelled, server, tmp_path):
    server.script = lambda call: by_quality(call) if "[Response A]" in call.shown else "<rubric>1. Is right.</rubric>"
    data = write_rows(tmp_path / "d.jsonl", [pair(1, 2), {"prompt": "?", "responses": [*"31806257"]}])
    with Judge.load(server.url, **judge) as loaded:
        estimate = label(data, loaded, tmp_path / "out", dry_run=True)
    assert not server.calls and not (tmp_path / "out").exists()
    assert estimate.calls == pytest.approx(labelled(data, judge)[0].calls, abs=2)
