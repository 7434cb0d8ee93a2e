"""From settings to the judge and the reward that a worker calls, and those rewards as OpenRLHF's reward files."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import quote, unquote

from rubric_rm.clients import Client, Sampling, load_client
from rubric_rm.clients.base import run_sync
from rubric_rm.clients.loading import is_url
from rubric_rm.core.episode import Episode
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_response
from rubric_rm.core.pair import Prompt
from rubric_rm.core.transcripts import conversation_of
from rubric_rm.judging.asking import gather
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.tuned import is_tuned, load_tuned, models_of
from rubric_rm.policy_rewards.base import Reward, split_label
from rubric_rm.policy_rewards.baseline import BaselineReward, WriterReward
from rubric_rm.policy_rewards.calls import logger
from rubric_rm.policy_rewards.config import PolicyRewardConfig, call_timeout_s, engine_arguments
from rubric_rm.policy_rewards.criteria import CriteriaReward
from rubric_rm.policy_rewards.groups import CohortJudge
from rubric_rm.policy_rewards.verification import ExtraKeys, Verifier
from rubric_rm.rewards.completion import extract_completion
from rubric_rm.rewards.openrlhf import RewardFunc, shape_scores

_Maker = Callable[[Any, PolicyRewardConfig], Reward]
REWARDS: dict[str, _Maker] = {
    "cohort": CohortJudge,
    "criteria": CriteriaReward,
    "verifier": Verifier,
    "baseline": BaselineReward,
    "writer": WriterReward,
}
# How the launcher hands its settings to Ray's workers. Where it is set, a local judge is running in the job's pool.
JOB_VARIABLE = "RUBRIC_RM_JOB_CONFIG"
REWARD_VARIABLE, AGENT_VARIABLE = "RUBRIC_RM_REWARD", "RUBRIC_RM_AGENT"
TOKEN_VARIABLE = "RUBRIC_RM_SERVE_TOKEN"


def server_token() -> str:
    """The secret that `rubric-rm serve` asks of its callers."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise RubricRMError(f"{TOKEN_VARIABLE} holds a stray character. Use printable ASCII.")
    return token


def job_variables(config: PolicyRewardConfig, reward: str = "cohort", agent: str | None = None) -> dict[str, str]:
    """`reward` is the one that the executor pays, and `agent` the file of the user's own agent."""
    # Percent-encoded, because Ray expands any "$NAME" in the variables that it hands to workers.
    encoded = quote(config.model_dump_json(exclude_defaults=True))
    return {JOB_VARIABLE: encoded, REWARD_VARIABLE: reward, AGENT_VARIABLE: quote(agent or "")}


def config_from_environment() -> PolicyRewardConfig:
    if encoded := os.environ.get(JOB_VARIABLE):
        return PolicyRewardConfig.model_validate_json(unquote(encoded))
    return PolicyRewardConfig.load(os.environ.get("RUBRIC_RM_CONFIG"), judge=os.environ.get("RUBRIC_RM_JUDGE") or None)


def load_judge(config: PolicyRewardConfig, **server_options: Any) -> Judge:
    """The judge that `config` names, with its format, concurrency and engine settings."""
    if not config.judge:
        raise RubricRMError(
            "No judge is named. Give --judge a model folder, a hub id or a URL. Under another launcher, set "
            "RUBRIC_RM_JUDGE where Ray starts."
        )
    load = partial(_client, config)
    options = config.model_dump(include={"model", "extra_body"}) | server_options
    if is_tuned(config.judge):
        return load_tuned(config.judge, config.format, Sampling(), load, **options)
    return Judge(load(config.judge, **options), config.format)


def local_model(config: PolicyRewardConfig) -> str | None:
    """The model that a training run's pool must hold. None if all of the judge is behind URLs."""
    local = [model for model in models_of(str(config.judge)) if not is_url(model)]
    if len(local) > 1:
        raise RubricRMError(
            f"{config.judge} has two local models, and a run's pool holds one. Serve one, and tune again."
        )
    return local[0] if local else None


def _client(config: PolicyRewardConfig, location: str, **server_options: Any) -> Client:
    if is_url(location):
        timeout = call_timeout_s(config, has_second_try="," in location)
        return load_client(location, concurrency=config.concurrency, timeout=timeout, **server_options)
    if JOB_VARIABLE in os.environ:
        from rubric_rm.policy_rewards.pool import pool_client

        return pool_client(location, config)
    return load_client(location, concurrency=config.concurrency, engine_args=engine_arguments(config))


def make_reward(name: str, judge: Any, config: PolicyRewardConfig) -> Reward:
    if name not in REWARDS:
        raise RubricRMError(f"There is no reward {name!r}. Choose one of {', '.join(REWARDS)}.")
    return REWARDS[name](judge, config)


def make_verifier_reward(
    config: PolicyRewardConfig | None = None, *, extra_keys: ExtraKeys | None = None
) -> RewardFunc:
    """A `reward_func` that pays 1 for a response that gives the label's reference answer, and otherwise 0.

    Without `config`, the judge is the one given to `rubric-rm train`, or else in RUBRIC_RM_JUDGE and RUBRIC_RM_CONFIG.
    """
    return _reward_func(config, partial(Verifier, extra_keys=extra_keys))


def make_baseline_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays from -1 to +1 for how a response compares with the one in the label."""
    return _reward_func(config, BaselineReward)


def make_criteria_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays a response's score on the weighted criteria in the label."""
    return _reward_func(config, CriteriaReward)


def make_writer_reward(config: PolicyRewardConfig | None = None) -> RewardFunc:
    """A `reward_func` that pays 1 for a rubric with which the judge gets the label's pair right in both orders."""
    return _reward_func(config, WriterReward)


def read_query(query: str, prompt: str) -> tuple[Prompt, Episode]:
    """The prompt and the response in what OpenRLHF sends to a reward file or server."""
    return Prompt(conversation_of(prompt)), read_response(extract_completion(query, prompt), prompt=prompt)


def read_sample(prompt: Any, completion: Any, row: Mapping[str, Any], opens_think: bool) -> tuple[Prompt, Episode]:
    """The same from another trainer, whose prompt is rendered text or messages, and whose `row` may have images."""
    turns, text = (conversation_of(prompt), prompt) if isinstance(prompt, str) else (prompt, "")
    images = row.get("images") or list(filter(None, [row.get("image")]))
    return Prompt.of(turns, images), read_response(completion, prompt=text, opens_think=opens_think)


def _reward_func(config: PolicyRewardConfig | None, make: _Maker) -> RewardFunc:
    # Loading waits for the first call, so that importing a reward file needs no judge. Calls come from many threads.
    loading = threading.Lock()

    @cache
    def load() -> Reward:
        settings = config or config_from_environment()
        return make(load_judge(settings), settings)

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[object]) -> Any:
        try:
            with loading:
                reward = load()
            samples = zip(queries, prompts, labels, strict=True)
            work = [reward.pay_one(*read_query(query, prompt), split_label(label)) for query, prompt, label in samples]
            return shape_scores(run_sync(gather(work)))
        except RubricRMError as error:
            logger.error("%s", error)  # OpenRLHF's own launcher hides it, and stops a step later with another message
            raise

    return reward_func
