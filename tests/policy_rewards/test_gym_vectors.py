"""Results recorded from NeMo Gym's own functions. Where ours differ, docs/policy-rewards.md says so."""

import json

import pytest

from rubric_rm import RubricRMError
from rubric_rm.core.messages import read_response
from rubric_rm.formats import get_format
from rubric_rm.judging.schedules import Graded, mean_scores, schedule, score_metrics
from rubric_rm.policy_rewards import PolicyRewardConfig, Response
from rubric_rm.policy_rewards.groups import shaped_rewards
from tests.conftest import REPOSITORY

CASES = [json.loads(line) for line in (REPOSITORY / "tests/cases/genrm-compare-vectors.jsonl").read_text().splitlines()]
DIFFERENT = {
    "v007": {"pairs": [[0, 1], [2, 0], [0, 3], [1, 2], [3, 1], [2, 3]]},
    "v013": {"parsed": True, "score_1": 5, "score_2": 1, "ranking": 1},
    "v014": {"parsed": True, "score_1": 5, "score_2": 4, "ranking": 3},
    "v022": {"parsed": False, "score_1": 3, "score_2": 3, "ranking": 3.5},
}


def cases(kind):
    chosen = [case for case in CASES if case["kind"] == kind]
    rows = [(case["input"], DIFFERENT.get(case["id"], case["expected"]), case["id"]) for case in chosen]
    return pytest.mark.parametrize(("given", "expected", "name"), rows, ids=[case["id"] for case in chosen])


def test_only_quirks_differ():
    quirks = {case["id"] for case in CASES if case["quirk"]}
    assert len(CASES) == 60 and {*DIFFERENT, "v037", "v049"} <= quirks


@cases("pairs")
def test_schedules(given, expected, name):
    if expected.get("error"):
        with pytest.raises(RubricRMError):
            schedule(given["strategy"], given["n"])
    else:
        assert [[i, j] for i, j, _ in schedule(given["strategy"], given["n"])] == expected["pairs"]


@cases("parse")
def test_parsing(given, expected, name):
    grades = get_format("genrm").grades(given["text"])
    defaults = (given["default_score"], given["default_score"], given["default_ranking"])
    values = [value or default for value, default in zip(grades or [None] * 3, defaults, strict=True)]
    assert [grades is not None, *values] == [expected[key] for key in ("parsed", "score_1", "score_2", "ranking")]


@cases("aggregate")
def test_aggregation(given, expected, name):
    comparisons = [Graded(**fields) for fields in given["comparisons"]]
    responses = [read_response(Response(**fields)) for fields in given["responses"]]
    scores = mean_scores(len(responses), comparisons)
    rewards = shaped_rewards(scores, responses, PolicyRewardConfig(**given["config"]))
    assert score_metrics(comparisons) == pytest.approx(expected["metrics"], abs=1e-9)
    if name == "v037":  # the response that was never compared gets the others' mean
        assert rewards == [*expected["rewards"][:2], sum(expected["rewards"][:2]) / 2]
    elif name == "v049":  # the Chinese answer is as plain as the English one, and only the emoji costs
        assert rewards == pytest.approx([5 + 1 / 3, 3 + 1 / 3, 1 - 2 / 3])
    else:
        assert rewards == pytest.approx(expected["rewards"], abs=1e-9)
        assert [given["config"]["default_score"] if s is None else s for s in scores] == pytest.approx(
            expected["base_scores"], abs=1e-9
        )
