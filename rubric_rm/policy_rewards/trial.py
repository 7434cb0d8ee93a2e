"""One real question to a run's judge, before the run depends on it."""

from __future__ import annotations

from functools import partial

from rubric_rm.clients.loop import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Message, Pair
from rubric_rm.core.rubric import Rubric
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import traits_of
from rubric_rm.policy_rewards.calls import DEADLINE, JudgeCalls
from rubric_rm.policy_rewards.cohort.grading import pair_scorer
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.criteria import CriteriaReward
from rubric_rm.policy_rewards.verifier.verifying import Verifier

_QUESTION, _RIGHT, _WRONG = "What is two plus two?", "It is four.", "It is five."
_CRITERION = "Says that the sum is four."
_LONGEST_WAIT_S = 180
_NO_ANSWER = ("unreachable", DEADLINE)


def try_judge(judge: Judge, config: PolicyRewardConfig, reward: str | None) -> str | None:
    """Raises if no answer comes. One that cannot be read may be chance, so for that a warning is returned."""
    once = {"genrm_parse_retries": 0, "log_dir": None, "math_verify": False, "outage_timeout_s": _LONGEST_WAIT_S}
    config = config.model_copy(update={**once, "judge_timeout_s": min(config.judge_timeout_s, _LONGEST_WAIT_S)})
    failure, said = _ask(judge, config, reward)
    if failure in _NO_ANSWER:
        raise RubricRMError(
            f"The judge {judge.name} gave no answer to a trial question ({failure}{said and ': '}{said:.300}). "
            "Start it or mend it, and check --judge."
        )
    return failure and (
        f"Warning: the judge's answer to a trial question was of no use ({failure}). It wrote {said[-300:]!r}. If "
        "that is usual, every reward will fail: check --judge.format and --judge.max_new_tokens."
    )


def _ask(judge: Judge, config: PolicyRewardConfig, reward: str | None) -> tuple[str | None, str]:
    """The failure, if any, and what the judge or its server said."""
    if reward == "verifier":
        checked = Verifier(judge, config).verify(_QUESTION, _RIGHT, "4")
        return checked.failure, checked.judge_output
    if reward == "criteria":
        asked = (Message("user", _QUESTION),), _RIGHT, Rubric.of(_CRITERION)
        graded = run_sync(CriteriaReward(judge, config)._grade(*asked))
        return graded.failure, graded.completion.detail
    calls, pair = (
        JudgeCalls(judge, config),
        Pair.of(_QUESTION, _RIGHT, _WRONG, rubric=_CRITERION if traits_of(judge).needs_rubric else None),
    )
    answer = run_sync(calls.ask_in_time(partial(pair_scorer(judge, config).score, pair, 0, None), _QUESTION))
    # What a reward file of the user's own asks, and how it reads the reply, is unknown.
    failure = answer.failure if reward or answer.failure in _NO_ANSWER else None
    return failure, answer.completion.detail or answer.completion.full_text
