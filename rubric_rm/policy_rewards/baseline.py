"""The reward for one response, from comparing it with a fixed baseline response."""

from __future__ import annotations

import math
from functools import partial

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.pair import Turns
from rubric_rm.judging.pair_judge import PairJudge
from rubric_rm.policy_rewards.calls import TEXT_FAILURES
from rubric_rm.policy_rewards.cohort.judging import CohortJudge
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Response, read_response
from rubric_rm.policy_rewards.row_rubrics import shown_rubric, split_label
from rubric_rm.rewards.scoring import Score

_WIDEST_GAP = 4
_OVERFLOW = Failure.CONTEXT_OVERFLOW.value
_SHORTEST = Response("No.")


class BaselineJudge:
    """Has the judge see the two in both orders."""

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig) -> None:
        # A circle of two is the pair in both orders.
        circle = {"comparison_strategy": "circular", "comparison_budget": None}
        self._cohorts = CohortJudge(judge, config.model_copy(update=circle))

    @property
    def outage(self) -> str | None:
        return self._cohorts.outage

    async def areward(self, prompt: Turns, response: Response, baseline: object) -> Score:
        """+1 for winning in both orders, and -1 for losing in both or making the judge fail. All else gives 0."""
        baseline, rubric = split_label(baseline)
        other = read_baseline(baseline)
        compare = partial(self._cohorts.ascore, prompt, rubric=shown_rubric(rubric, self._cohorts))
        result = await compare([response, other])
        gap = result.rewards[0] - result.rewards[1]
        # A scalar model's gap is in log-odds, so this is its probability of a win, from -1 to +1.
        reward = math.tanh(gap / 2) if self._cohorts._traits.is_scalar else min(max(gap / _WIDEST_GAP, -1.0), 1.0)
        is_at_fault, tokens = 0 in result.at_fault, result.tokens
        if not is_at_fault and _OVERFLOW in result.failures:
            # A long baseline leaves less than half of the room, and filling that must not cancel a loss.
            control = await compare([_SHORTEST, other])
            is_at_fault, tokens = not control.failures, tokens + control.tokens
        if is_at_fault:
            reward = -1.0
        elif result.failures:
            # One order shows only the judge's liking for a side. A loss stands if the text may have broken the other.
            may_be_its_doing = not result.at_fault and not result.failures.keys().isdisjoint(TEXT_FAILURES)
            reward = min(reward, 0.0) if may_be_its_doing else 0.0
        share = 0.5 if abs(reward) < 1e-9 else float(reward > 0)
        logs = {"win_rate": share, "failure_rate": result.metrics["failure_rate"], "judge_tokens": float(tokens)}
        return Score(reward, share, logs | {"broke_judge": float(is_at_fault)})


def read_baseline(label: object) -> Response:
    """A string, or a list of messages that ends in the response, as a prepared folder's `chosen` column does."""
    said = label if isinstance(label, list) else [label] if isinstance(label, dict) else None
    if said and all(isinstance(message, dict) for message in said):
        # The response is all that follows the last user turn, tool calls and results included.
        start = max((index + 1 for index, turn in enumerate(said) if turn.get("role") in ("system", "user")), default=0)
        if any(baseline := read_response(said[start:])):
            return baseline
    elif isinstance(text := said[-1] if said else label, str | int | float) and str(text).strip():
        return Response.of(str(text))
    raise RubricRMError(f"The baseline is {label!r:.60}. Give a response to compare with, in --data.label_key.")
