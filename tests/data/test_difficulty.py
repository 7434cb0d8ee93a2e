"""`rubric-rm filter`."""

import json

import pytest
from datasets import load_dataset

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare
from rubric_rm.data.difficulty import filter_by_difficulty
from tests.scripted_server import ScriptedServer, error, judgment


@pytest.fixture
def data(tmp_path):
    kinds = ["easy", "hard", "sided"] * 10
    rows = [{"prompt": f"{kind} {n}", "chosen": "good", "rejected": "bad"} for n, kind in enumerate(kinds)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    return prepare(tmp_path / "pairs.json", tmp_path / "data", both_orders=True, validation=0.2).out


def by_kind(call):
    is_a = "sided" in call.shown or (call.responses[0] == "good") == ("easy" in call.shown)
    return judgment("A" if is_a else "B")


def test_only_the_pairs_with_mixed_results_stay_and_held_out_rows_are_untouched(data, tmp_path, rubric_rm):
    with ScriptedServer(by_kind) as server:
        result = json.loads(
            rubric_rm("filter", data, "--judge", server.url, "--out", tmp_path / "out", "--json").stdout
        )
    old, new = (load_dataset(str(folder)) for folder in (data, tmp_path / "out"))
    assert list(new["train"]) == [row for row in old["train"] if "sided" in row["prompt"][0]["content"]]
    assert list(new["validation"]) == list(old["validation"])
    assert result["pairs"] + sum(result["dropped"].values()) == 24 and result["dropped"].keys() == {
        "always_right",
        "never_right",
    }
    assert len(server.calls) == 4 * 48 and len({call.body["seed"] for call in server.calls}) == 4 * 48
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out", "pairs.json"]


def test_a_lost_call_keeps_its_pair_until_it_is_made_and_no_other_is_repeated(data, tmp_path):
    with ScriptedServer() as server, Judge.load(server.url, temperature=1, retries=0, concurrency=1) as judge:
        server.script = lambda call: error(503) if "easy 0" in call.shown else by_kind(call)
        first = filter_by_difficulty(data, judge, tmp_path / "out")
        assert "8 calls never reached" in first.notes[0]
        server.script = by_kind
        assert filter_by_difficulty(data, judge, tmp_path / "out").pairs == first.pairs - 1
        again = filter_by_difficulty(data, judge, tmp_path / "out")
        assert len(server.calls) == 4 * 48 + 8 and again.pairs == first.pairs - 1 and again.accuracy
        with (
            Judge.load(server.url, model="other", temperature=1) as other,
            pytest.raises(RubricRMError, match="--overwrite"),
        ):
            filter_by_difficulty(data, other, tmp_path / "out")
        with pytest.raises(RubricRMError, match="the dataset itself"):
            filter_by_difficulty(data, judge, data, overwrite=True)
        with pytest.raises(RubricRMError, match="greedy"):
            filter_by_difficulty(data, Judge(judge.client), tmp_path / "greedy")


def test_a_dry_run_counts_the_calls_and_writes_nothing(data, tmp_path):
    with ScriptedServer(by_kind) as server, Judge.load(server.url, temperature=1) as judge:
        assert filter_by_difficulty(data, judge, tmp_path / "out", dry_run=True).calls == 4 * 48
    assert not server.calls and sorted(path.name for path in tmp_path.iterdir()) == ["data", "pairs.json"]
