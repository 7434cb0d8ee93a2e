"""The default demo's data keeps the preference out of the cold start, and its last lines are honest."""

import re
from collections import Counter
from types import SimpleNamespace

import pytest

from rubric_rm import RubricRMError
from rubric_rm.demo import DemoResult, run_demo, shop
from rubric_rm.demo.stages import FORMAT
from rubric_rm.formats import get_format
from rubric_rm.training.plan.recipe import load_recipe


def test_the_cold_start_is_the_same_whichever_reply_is_best(monkeypatch):
    def rows():
        return [(row.pair, row.target) for row in shop.applied_rubrics(60, seed=0)]

    traces, labels = rows(), [row.pair for row in shop.preferences(60, seed=0)]
    for kind, best in zip(shop.shop().requests.values(), ("question", "apology", "thanks"), strict=True):
        monkeypatch.setattr(kind, "best", best)
    assert rows() == traces
    assert [row.pair for row in shop.preferences(60, seed=0)] != labels


def test_each_trace_follows_its_rubric_and_no_criterion_is_favoured():
    rubrics = Counter()
    for row in shop.applied_rubrics(60, seed=0):
        judgment = get_format(FORMAT).parse(row.target)
        rubrics[judgment.rubric] += 1
        meets = shop.shop().replies[judgment.rubric.split()[-1]]
        assert judgment.verdict == row.pair.winner == ("B" if row.pair.b[0].content in meets else "A")
        assert judgment.flaw is None
    assert list(rubrics.values()) == [20] * 9


def test_held_out_requests_share_no_wording_and_no_item_with_training():
    facts, cases = shop.shop(), shop.held_out()
    trained = {wording for kind in facts.requests.values() for wording in kind.train}
    assert not trained & {wording for kind in facts.requests.values() for wording in kind.held_out}
    rows = [*shop.applied_rubrics(120, seed=0), *shop.preferences(180, seed=0)]
    words = {word for row in rows for word in re.findall(r"\w+", row.pair.conversation[0].content)}
    assert words >= set(facts.items["train"]) and not words & set(facts.items["held_out"])
    assert len({case.pair for case in cases}) == 96
    # Each move wins as often as it loses, so a judge that ignores the request scores 50.
    winners = Counter(case.moves["AB".index(case.pair.winner)] for case in cases)
    losers = Counter(case.moves["BA".index(case.pair.winner)] for case in cases)
    assert winners == losers == dict.fromkeys(facts.replies, 32)


def test_each_rollout_favours_no_criterion_and_no_letter():
    flags = load_recipe(shop.GRPO_RECIPE).flags
    size, moves = int(flags["rollout.batch_size"][0]), {r: m for m, said in shop.shop().replies.items() for r in said}
    pairs = [row.pair for row in shop.preferences(5 * size, seed=0)]
    assert "keep_order" in flags
    for start in range(0, len(pairs), size):
        rollout = {(moves[p.a[0].content], moves[p.b[0].content], p.winner) for p in pairs[start : start + size]}
        assert len(rollout) == size == 3 * 2 * 2


def test_shuffling_changes_only_the_labels():
    true, shuffled = ([row.pair for row in shop.preferences(180, 0, shuffle_labels=s)] for s in (False, True))
    assert [(p.conversation, p.a, p.b) for p in true] == [(p.conversation, p.a, p.b) for p in shuffled]
    assert sorted(p.winner for p in true) == sorted(p.winner for p in shuffled)
    assert 70 < sum(a.winner == b.winner for a, b in zip(true, shuffled, strict=True)) < 110


def test_a_folder_is_not_carried_on_with_another_seed_or_other_data(tmp_path):
    shop.write_preferences(tmp_path / shop.DATASET, seed=1)
    with pytest.raises(RubricRMError, match="another seed"):
        run_demo(tmp_path, model="unused", seed=2)
    with pytest.raises(RubricRMError, match="holds the default demo"):
        run_demo(tmp_path, model="unused", long=True)


def test_a_folder_with_templated_traces_carries_on_as_it_began(tmp_path):
    (tmp_path / "data").mkdir()
    said = []
    with pytest.raises(RubricRMError, match="no/such/model"):
        run_demo(tmp_path, model="/no/such/model", notify=said.append)
    assert any("carries on" in line for line in said) and not (tmp_path / shop.DATASET).exists()


@pytest.mark.parametrize(
    ("gain", "lowest", "collapsed", "no_gradient", "said"),
    [
        (30, 80, None, None, ["made the judge better"]),
        (-30, 55, None, None, ["made the judge worse"]),
        (2, 60, None, None, ["within noise"]),
        (0, 40, "It has collapsed.", None, ["within noise", "has collapsed", "still at chance"]),
        (0, 0, None, "no step had a gradient", ["within noise", "no step had a gradient", "still at chance"]),
    ],
)
def test_the_last_lines_name_what_happened(gain, lowest, collapsed, no_gradient, said):
    scores = {"after": SimpleNamespace(interval=(lowest, 100))}
    changes = {"after": SimpleNamespace(difference=gain, significant=abs(gain) > 10)}
    lines = DemoResult(scores, changes, None, 0.5, 0.5, None, no_gradient, collapsed).conclusions()
    assert all(part in line for part, line in zip(said, lines, strict=True))
