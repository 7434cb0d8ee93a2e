"""A user's own object, with no model behind it, is evaluated, ranks, is probed and serves."""

import json
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from rubric_rm import Failure, Judgment, RubricRMError
from rubric_rm.clients import Completion
from rubric_rm.evaluation import evaluate
from rubric_rm.policy_rewards import CohortJudge, PolicyRewardConfig, Verifier
from rubric_rm.probing import probe
from tests.conftest import REPOSITORY
from tests.evaluation.conftest import pairs, write_lines


class Longer:
    name = "the longer wins"
    calls = 0

    async def ask(self, pair, vote=0):
        self.calls += 1
        a, b = pair.a[-1].content, pair.b[-1].content
        if len(a) == len(b):
            return Judgment(failure=Failure.REFUSED), Completion(detail="equal lengths")
        return Judgment(verdict="A" if len(a) > len(b) else "B"), Completion()


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "pairs.jsonl", pairs(20))


def test_it_is_evaluated_and_resumes_under_its_name(data, tmp_path):
    judge = Longer()
    summary = evaluate(data, judge, tmp_path / "eval")
    assert (summary.score, summary.judge, judge.calls) == (25, "the longer wins", 40)
    assert evaluate(data, judge, tmp_path / "eval") == summary and judge.calls == 40
    judge.name = "another"
    with pytest.raises(RubricRMError, match="judge was 'the longer wins' and is 'another'"):
        evaluate(data, judge, tmp_path / "eval")


@pytest.mark.parametrize("strategy", ["all_pairs", "swiss"])
def test_it_ranks_a_cohort(strategy):
    cohorts = CohortJudge(Longer(), PolicyRewardConfig(comparison_strategy=strategy))
    rewards = cohorts.score("?", ["ccc", "a", "dddd", "bb"]).rewards
    assert rewards[2] > rewards[0] > rewards[3] > rewards[1]
    assert cohorts.score("?", ["a", "b"]).failures.keys() == {"refused"}


def test_it_is_probed(tmp_path):
    assert (
        "padding" in probe(write_lines(tmp_path / "pairs.jsonl", pairs(120)), Longer(), tmp_path / "probe").exploitable
    )


def test_it_serves():
    program = """
from rubric_rm.policy_rewards import PolicyRewardConfig
from rubric_rm.serving import serve
from tests.test_pair_judge import Longer
serve(PolicyRewardConfig(), judge=Longer(), port=0)
"""
    with subprocess.Popen(
        [sys.executable, "-uc", program], cwd=REPOSITORY, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            body = json.dumps({"query": ["Hi a", "Hi ccc"], "prompts": ["Hi ", "Hi "]}).encode()
            with urlopen(Request(f"{server.stdout.readline().strip()}/get_reward", body), timeout=30) as reply:
                assert json.load(reply)["rewards"] == [1, 5]
        finally:
            server.kill()


def test_what_needs_a_language_model_is_refused(data, tmp_path):
    for attempt, message in (
        (lambda: evaluate(data, object(), tmp_path / "eval"), "is no judge"),
        (lambda: evaluate(data, Longer(), tmp_path / "eval", benchmark="rewardbench2"), "judges pairs"),
        (lambda: evaluate(data, Longer(), tmp_path / "eval", rubric="Be brief"), "takes no rubric"),
        (lambda: CohortJudge(Longer(), PolicyRewardConfig(use_principle=True)), "principle"),
        (lambda: Verifier(Longer()), "needs a language model"),
    ):
        with pytest.raises(RubricRMError, match=message):
            attempt()
    with pytest.raises(ValueError, match="not 'tie'"):
        Judgment(verdict="tie")
