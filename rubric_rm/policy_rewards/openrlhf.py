"""The rewards that need one sample only, in OpenRLHF's calling convention for reward files."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any

from rubric_rm.clients.loop import run_sync
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.baseline import BaselineJudge
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.criteria import CriteriaReward
from rubric_rm.policy_rewards.loading import config_from_environment, load_judge
from rubric_rm.policy_rewards.responses import Response, conversation_of, written_response
from rubric_rm.policy_rewards.verifier.verifying import ExtraKeys, Verifier
from rubric_rm.policy_rewards.writer import WriterReward
from rubric_rm.rewards.completion import extract_completion
from rubric_rm.rewards.openrlhf import RewardFunc, shape_scores
from rubric_rm.rewards.scoring import Score

SampleScorer = Verifier | BaselineJudge | CriteriaReward
# From a query, its prompt and its label.
_Scoring = Callable[[str, str, object], Awaitable[Score]]
_Builder = Callable[[Judge, PolicyRewardConfig], _Scoring]


def make_verifier_reward(
    config: PolicyRewardConfig | None = None, *, extra_keys: ExtraKeys | None = None
) -> RewardFunc:
    """A `reward_func` that pays 1 for a response that gives the label's reference answer, and otherwise 0.

    Without `config`, the judge is the one given to `rubric-rm train`, or else in RUBRIC_RM_JUDGE and RUBRIC_RM_CONFIG.
    """
    return _reward_func(config, _of_responses(partial(Verifier, extra_keys=extra_keys)))


def make_baseline_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays from -1 to +1 for how a response compares with the one in the label."""
    return _reward_func(config, _of_responses(BaselineJudge))


def make_criteria_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays a response's score on the weighted criteria in the label."""
    return _reward_func(config, _of_responses(CriteriaReward))


def make_writer_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays 1 for a rubric with which the judge gets the label's pair right in both orders."""

    def build(judge: Judge, settings: PolicyRewardConfig) -> _Scoring:
        score = WriterReward(judge, settings).areward
        return lambda query, prompt, label: score(prompt, extract_completion(query, prompt), label)

    return _reward_func(config, build)


def response_in(query: str, prompt: str) -> Response:
    return written_response(extract_completion(query, prompt), prompt)


def _of_responses(scorer: Callable[[Judge, PolicyRewardConfig], SampleScorer]) -> _Builder:
    def build(judge: Judge, settings: PolicyRewardConfig) -> _Scoring:
        score = scorer(judge, settings).areward
        return lambda query, prompt, label: score(conversation_of(prompt), response_in(query, prompt), label)

    return build


def _reward_func(config: PolicyRewardConfig | None, build: _Builder) -> RewardFunc:
    # Loading waits for the first call, so that importing a reward file needs no judge. Calls come from many threads.
    loading = threading.Lock()

    @cache
    def scorer() -> _Scoring:
        settings = config or config_from_environment()
        return build(load_judge(settings), settings)

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[object]) -> Any:
        with loading:
            score = scorer()
        calls = [score(*sample) for sample in zip(queries, prompts, labels, strict=True)]

        async def score_all() -> list[Score]:
            return await asyncio.gather(*calls)

        return shape_scores(run_sync(score_all()))

    return reward_func
