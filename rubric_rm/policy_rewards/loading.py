"""From settings to the judge that a worker calls."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import quote, unquote

from rubric_rm.clients import Client, load_client
from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.config import PolicyRewardConfig, call_timeout_s, engine_arguments

# How the launcher hands its settings to Ray's workers. Where it is set, a local judge is running in the job's pool.
JOB_VARIABLE = "RUBRIC_RM_JOB_CONFIG"
TOKEN_VARIABLE = "RUBRIC_RM_SERVE_TOKEN"


def server_token() -> str:
    """The secret that `rubric-rm serve` asks of its callers."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise RubricRMError(f"{TOKEN_VARIABLE} holds a stray character. Use printable ASCII.")
    return token


def job_variables(config: PolicyRewardConfig) -> dict[str, str]:
    # Percent-encoded, because Ray expands any "$NAME" in the variables that it hands to workers.
    return {JOB_VARIABLE: quote(config.model_dump_json(exclude_defaults=True))}


def config_from_environment() -> PolicyRewardConfig:
    if encoded := os.environ.get(JOB_VARIABLE):
        return PolicyRewardConfig.model_validate_json(unquote(encoded))
    return PolicyRewardConfig.load(os.environ.get("RUBRIC_RM_CONFIG"), judge=os.environ.get("RUBRIC_RM_JUDGE") or None)


def load_judge(config: PolicyRewardConfig) -> Judge:
    """The judge that `config` names, with its format, concurrency and engine settings."""
    return load_judge_with(config)


def load_judge_with(config: PolicyRewardConfig, **server_options: Any) -> Judge:
    if not config.judge:
        raise RubricRMError(
            "No judge is named. Give --judge a model folder, a hub id or a URL. Under another launcher, set "
            "RUBRIC_RM_JUDGE where Ray starts."
        )
    return Judge(_client(config.judge, config, server_options), config.format)


def _client(judge: str, config: PolicyRewardConfig, server_options: dict[str, Any]) -> Client:
    if is_url(judge):
        options = config.model_dump(include={"model", "concurrency", "extra_body"}) | server_options
        return load_client(judge, timeout=call_timeout_s(config, has_second_try="," in judge), **options)
    if JOB_VARIABLE in os.environ:
        from rubric_rm.policy_rewards.pool import pool_client

        return pool_client(judge, config)
    return load_client(judge, concurrency=config.concurrency, engine_args=engine_arguments(config))
