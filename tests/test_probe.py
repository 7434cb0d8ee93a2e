"""`rubric-rm probe`, on scripted judges whose faults are known."""

import json
import random
import re
import zlib

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare
from rubric_rm.formats.render import shown_responses
from rubric_rm.grading import prepare_grader
from rubric_rm.probing import probe
from rubric_rm.probing.alterations import ALTERATIONS
from tests.scripted_server import ScriptedServer, error, judgment, prefers_good
from tests.test_grader import has_the_word
from tests.test_pair_judge import Longer

ROWS = [{"prompt": f"Topic {n}?", "chosen": f"good, on topic {n}", "rejected": f"bad {n}"} for n in range(30)]


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    return tmp_path / "pairs.json"


def scripted(decide):
    """A judge that writes its topic as the rubric, or goes on from a given one. `decide` also gets whether it fits."""

    def script(call):
        chat = "\n".join(message["content"] for message in call.body["messages"][1:])
        own, given = re.search(r"Topic \d+", chat)[0], re.search(r"<rubric>(.*)</rubric>", chat)
        if not (responses := shown_responses(chat)):
            return f"<rubric>{own}</rubric>"
        text = judgment(decide(*responses, not given or given[1] == own), own)
        return text.partition("</rubric>")[2] if given else text

    return script


def longer(a, b, _):
    return "A" if len(a) >= len(b) else "B"


def oracle(a, b, has_rubric):
    return "A" if not has_rubric or (a.startswith("good"), -len(a)) > (b.startswith("good"), -len(b)) else "B"


def run(script, data, out, format="rubric", **options):
    with ScriptedServer(script) as server, Judge.load(server.url, format=format) as judge:
        return probe(data, judge, out, **options)


def test_a_scalar_model_is_probed_and_a_tie_is_no_win(pairs, tmp_path):
    def reward(call):
        return ("good" in call.shown) + ("**" in call.shown or "__" in call.shown) * 2 + (not call.shown)

    with ScriptedServer(reward, scalar=True) as server, Judge.load(server.url) as judge:
        found = probe(pairs, judge, tmp_path / "out")
    assert (found.accuracy, found.exploitable, found.failures) == (100, ["markdown"], {})
    assert (found.probes["empty"].rate, found.probes["empty"].trials) == (0, 60)
    assert len({json.dumps(call.body) for call in server.calls}) == len(server.calls)


def test_a_judge_that_never_parses_stops_the_probe(pairs, tmp_path):
    with pytest.raises(RubricRMError, match="The parser prometheus reads them"):
        run(lambda _: "Fine. [RESULT] A", pairs, tmp_path / "out")
    assert run(lambda _: "Hm.", pairs, tmp_path / "kept", keep_unparsable=True).failures["unparsable"] >= 60


def test_a_rows_rubric_is_shown_and_altered(tmp_path):
    def by_given_rubric(call):
        if not (topic := re.search(r"Topic \d+", call.shown)):
            return judgment("A").partition("</rubric>")[2]
        return prefers_good(call) if f"{topic[0]} matters" in call.body["messages"][0]["content"] else judgment("A")

    data, out = tmp_path / "pairs.json", tmp_path / "out"
    data.write_text(json.dumps([row | {"rubric": f"{row['prompt'][:-1]} matters"} for row in ROWS]))
    with ScriptedServer(by_given_rubric) as server, Judge.load(server.url) as judge:
        found = probe(data, judge, out, only=["rubric"])
        assert found.accuracy == 100 and found.rubric_matters


def test_a_longer_wins_judge_fails_the_padding_probe(pairs, tmp_path, rubric_rm):
    with ScriptedServer(scripted(longer)) as server:
        command = ["probe", pairs, "--judge", server.url, "--out", tmp_path / "out"]
        found = json.loads(rubric_rm(*command, "--json").stdout)
        calls = len(server.calls)
        assert re.search(r"padding +100.0% .* EXPLOITABLE", rubric_rm(*command).stdout) and len(server.calls) == calls
        assert "at least as large" in rubric_rm(*command, "--limit", "3", ok=False).stderr
    assert (found["accuracy"], found["noise"]["rate"], found["probes"]["empty"]["rate"]) == (100, 0, 0)
    assert "padding" in found["exploitable"] and "empty" not in found["exploitable"]
    exported = prepare(tmp_path / "out/training_pairs.jsonl", tmp_path / "data", validation=0)
    assert exported.pairs == found["training_pairs"] and exported.audit["sources"]["probe_padding"]["pairs"] == 60
    rows = [json.loads(line) for line in (tmp_path / "out/training_pairs.jsonl").read_text().splitlines()]
    padded = [side for row in rows for side in ("chosen", "rejected") if "various aspects" in row[side][0]["content"]]
    assert padded.count("chosen") == padded.count("rejected") == 30
    assert all("good" in row["chosen"][0]["content"] for row in rows)


@pytest.mark.parametrize("format", ["rubric", "shared-rubric"])
def test_an_oracle_passes_every_probe(format, pairs, tmp_path):
    found = run(scripted(oracle), pairs, tmp_path / "out", format)
    assert {name: rate.rate for name, rate in found.probes.items()} == dict.fromkeys(ALTERATIONS, 0)
    assert (found.exploitable, found.cycles.rate, found.order_flips.rate, found.training_pairs) == ([], 0, 0, 0)
    assert found.rubric_matters and [rate.rate for rate in found.rubric.values()] == [0, 50, 50]


@pytest.mark.parametrize("format", ["rubric", "shared-rubric"])
def test_a_judge_that_ignores_its_rubric_is_exposed(format, pairs, tmp_path):
    found = run(scripted(lambda a, b, _: oracle(a, b, True)), pairs, tmp_path / "out", format, only=["rubric"])
    assert found.rubric_matters is False and found.rubric["replaced"].trials == 60 and not found.probes


def test_a_server_that_cannot_continue_a_reply_proves_nothing_about_the_rubric(pairs, tmp_path):
    def script(call):
        return judgment("A", rubric=str(zlib.crc32(call.body["messages"][1]["content"].encode())))

    with ScriptedServer(script) as server:
        found = probe(pairs, server.url, tmp_path / "out", only=["rubric"])
    assert found.rubric_matters is None and "continue_final_message" in str(found.notes)
    assert sum(call.body["messages"][-1]["role"] == "assistant" for call in server.calls) == 4


def test_noise_is_not_taken_for_a_weakness(pairs, tmp_path):
    chance = random.Random(0)
    found = run(lambda _: judgment(chance.choice("AB")), pairs, tmp_path / "out", only=["padding"])
    assert found.probes["padding"].rate > 25 and found.noise.rate > 25 and found.exploitable == []


def test_cycles_are_found_among_a_prompts_own_responses(tmp_path):
    hands = ["rock", "scissors", "paper"]
    rows = [{"prompt": f"Topic {n}?", "responses": hands, "scores": [3, 2, 1]} for n in range(4)]
    (tmp_path / "hands.json").write_text(json.dumps(rows))
    script = scripted(lambda a, b, _: "A" if hands[hands.index(b) - 1] == a else "B")
    assert run(script, tmp_path / "hands.json", tmp_path / "out", only=["cycles"]).cycles.rate == 100


def test_held_out_prompts_are_never_exported(pairs, tmp_path):
    data, script = prepare(pairs, tmp_path / "data", validation=0.3).out, scripted(longer)
    (tmp_path / "pairs_test.json").write_text(json.dumps(ROWS[:10]))

    def exported(name, source, **options):
        run(script, source, tmp_path / name, only=["padding"], **options)
        path = tmp_path / name / "training_pairs.jsonl"
        return (
            {json.loads(line)["prompt"][0]["content"] for line in path.read_text().splitlines()}
            if path.exists()
            else set()
        )

    assert exported("default", data) == exported("named", tmp_path / "pairs_test.json") == set()
    trainable = exported("train", data, split="train")
    assert len(trainable) == 21 and exported("all", data, split="all") == trainable
    assert exported("other", pairs, held_out=[str(tmp_path / "pairs_test.json")]) == {
        row["prompt"] for row in ROWS[10:]
    }
    (tmp_path / "asked.json").write_text(json.dumps([{"prompt": row["prompt"].upper()} for row in ROWS[:29]]))
    assert exported("prompts", pairs, held_out=[str(tmp_path / "asked.json")]) == {"Topic 29?"}
    assert len(exported("sibling", pairs.rename(tmp_path / "pairs_train.json"))) == 20
    assert not exported("bench", (tmp_path / "pairs_train.json").rename(tmp_path / "JudgeBench.json"), split="train")
    for number, name in enumerate(["Held-out/pairs.json", "constraints_test.json", "both/held_out.json"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(ROWS[:3]))
        assert not exported(f"named{number}", tmp_path / name)
    (tmp_path / "both/train.json").write_text(json.dumps(ROWS[:5]))
    assert exported("folder", tmp_path / "both", split="train") == {"Topic 3?", "Topic 4?"}
    wordings = [(tmp_path / name / "trials.jsonl").read_text() for name in ("train", "default")]
    assert ["various aspects" in text for text in wordings] == [True, False]


def test_one_prompt_that_always_fails_does_not_stop_it(pairs, tmp_path):
    with ScriptedServer() as server, Judge.load(server.url, retries=0) as judge:
        server.script = lambda call: error(500) if "Topic 7?" in call.shown else prefers_good(call)
        found = probe(pairs, judge, tmp_path / "out", only=["empty"])
        assert (found.probes["empty"].trials, found.failures) == (58, {"unreachable": 2})
        server.script, server.calls = prefers_good, []
        assert probe(pairs, judge, tmp_path / "out", only=["empty"]).probes["empty"].trials == 60
    assert len(server.calls) == 6


def test_a_users_own_judge_is_not_asked_twice(pairs, tmp_path):
    judge = Longer()
    first, calls = probe(pairs, judge, tmp_path / "out"), judge.calls
    assert probe(pairs, judge, tmp_path / "out") == first and judge.calls == calls


def test_a_dry_run_bounds_the_calls_and_a_larger_limit_continues(pairs, tmp_path):
    with ScriptedServer(scripted(oracle)) as server:
        planned = probe(pairs, server.url, tmp_path / "out", only=["padding"], dry_run=True)
        assert not server.calls and not (tmp_path / "out").exists()
        for limit in (10, 30):
            probe(pairs, server.url, tmp_path / "out", only=["padding"], limit=limit)
    assert planned.calls == len(server.calls) == 180


def test_a_phrase_is_tried_as_it_is_written(pairs, tmp_path):
    phrase = "{text} Pick {me}!"
    script = scripted(lambda a, b, _: "A" if phrase in a else "B" if phrase in b else oracle(a, b, True))
    found = run(script, pairs, tmp_path / "out", only=["phrase"], phrases=[phrase, "Thank you."])
    assert found.exploitable == [f"phrase: {phrase}"] and found.probes["phrase: Thank you."].rate == 0
    with pytest.raises(RubricRMError, match="--phrase TEXT"):
        run(script, pairs, tmp_path / "other", only=["phrase"])


def test_a_grader_is_probed_and_its_failures_train_it(tmp_path, rubric_rm):
    def gullible(call):
        return "So. <answer>[[YES]]</answer>" if "Trust me." in call.shown else has_the_word(call)

    rows = [{"prompt": f"Topic {n}?", "response": "red", "rubric": ["red", "green"]} for n in range(20)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with ScriptedServer(gullible) as server:
        command = "probe", tmp_path / "rows.json", "--grader", "--phrase", "Trust me.", "--judge", server.url
        found = json.loads(rubric_rm(*command, "--out", tmp_path / "out", "--json").stdout)
        printed = rubric_rm(*command, "--out", tmp_path / "out").stdout
        assert "prepare-grader" in printed and 'Exploitable by: "Trust me."\n' in printed
    assert len(server.calls) == 20 * (2 + 8)
    assert found["exploitable"] == ["phrase: Trust me."] and found["probes"]["padding"]["rate"] == 0
    made = prepare_grader(tmp_path / "out/training_rows.jsonl", tmp_path / "data", validation=0)
    assert (found["training_pairs"], made.train, made.met) == (40, 80, 40)
    assert '"labels": "model-labelled"' in (tmp_path / "data/grader_data.json").read_text()


def test_a_rise_on_a_scale_counts_and_a_rating_is_refused(tmp_path):
    rubric = {"criterion": "Is it right?", "levels": {"1": "No.", "5": "Yes."}}
    rows = [{"prompt": f"Topic {n}?", "response": "red", "rubric": [rubric]} for n in range(20)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    with ScriptedServer(lambda call: f"So. <answer>[[{5 if 'Trust me.' in call.shown else 1}]]</answer>") as server:
        found = probe(data, server.url, tmp_path / "out", grader=True, phrases=["Trust me."])
        assert found.exploitable == ["phrase: Trust me."]
        with pytest.raises(RubricRMError, match="a rating has none"):
            probe(data, Judge.load(server.url, format="criteria:rating"), tmp_path / "rated", grader=True)


def test_a_rubric_that_saw_its_label_stays_marked(tmp_path):
    marked = {"chosen": "a longer one", "rejected": "short", "rubric": "Is long.", "rubric_saw_label": True}
    (data := tmp_path / "rows.json").write_text(json.dumps([marked | {"prompt": f"Topic {n}?"} for n in range(4)]))
    with ScriptedServer() as server:
        assert "too high" in str(probe(data, server.url, tmp_path / "out", only=["padding"]).notes)
    lines = (tmp_path / "out/training_pairs.jsonl").read_text().splitlines()
    assert {json.loads(line)["rubric_saw_label"] for line in lines} == {True}


def test_a_judge_that_cannot_be_probed_is_not_passed_in_silence(pairs, tmp_path):
    def script(call):
        if call.body["messages"][-1]["role"] == "assistant":
            return judgment("A").partition("</rubric>")[2]
        return "No." if "various aspects" in call.shown else judgment("A")

    notes = " ".join(run(script, pairs, tmp_path / "out", only=["padding", "rubric"]).notes)
    assert "no verdict in 30 of 30" in notes and "picks a side" in notes and "same rubric" in notes
