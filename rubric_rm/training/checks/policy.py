"""What only a run that trains a policy can get wrong: its judge, its reward and its labels."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import urlopen

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.rewards.files import policy_reward_files, shipped_name
from rubric_rm.rewards.grader import share_met
from rubric_rm.runs.flags import AGENT_FLAG, JUDGE_FLAG, REWARD_FLAG, Flags, image_limit, value_of
from rubric_rm.training.doctor.cluster import is_remote
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config
from rubric_rm.vision import sees_images

if TYPE_CHECKING:
    from rubric_rm.judging.judge import Judge
    from rubric_rm.policy_rewards import PolicyRewardConfig


def check_policy_reward(flags: Flags, samples_per_prompt: int, labels: list[tuple[str, object]]) -> None:
    """`labels` are some of the data's, each with its place."""
    from rubric_rm.policy_rewards.verifier.verifying import read_template

    reward, config = value_of(flags, AGENT_FLAG) or value_of(flags, REWARD_FLAG) or "", reward_config(flags)
    name = shipped_name(reward)
    if image_limit(flags) and (is_url(reward) or name in ("baseline", "criteria")):
        raise RubricRMError(
            "OpenRLHF sends no images to a reward file or server, so the judge would compare blind. Drop "
            "--remote_rm_url and give --judge, whose cohort comparison sees them."
        )
    if is_url(reward):
        if config:
            raise RubricRMError("The reward server has its own judge. Drop --judge, or drop --remote_rm_url.")
        _check_server(reward, samples_per_prompt)
        return
    if not Path(reward).is_file():
        raise RubricRMError(f"The reward file {reward} does not exist. Check --{REWARD_FLAG}.")
    if config is None:
        if name in (*policy_reward_files(), "cohort"):
            raise RubricRMError(f"This run needs --{JUDGE_FLAG}: a model folder, a hub id or an OpenAI-compatible URL.")
        _check_labels(name, labels)
        return
    with judge_here(config) as judge:
        if name != "criteria":
            judge.check_rubric("" if name == "writer" else config.rubric_for_pairs())
    if judge.is_scalar and name in ("criteria", "verifier"):
        raise RubricRMError(
            f"{judge.name} is a scalar reward model, and cannot answer the {name} reward's question. "
            f"Drop --{REWARD_FLAG}, or give a --judge that writes."
        )
    read_template(config)
    needs_sight = image_limit(flags) and name == "cohort" and not is_url(str(config.judge))
    if needs_sight and not sees_images(str(config.judge)):
        raise RubricRMError(f"The data has images, which {config.judge} cannot see. Use a vision-language --judge.")
    if name == "cohort" and samples_per_prompt < 2 and not judge.is_scalar:
        raise RubricRMError("A judge compares a prompt's samples. Set --rollout.n_samples_per_prompt to 2 or more.")
    _check_labels(name, labels)


def _check_labels(reward: str | None, labels: list[tuple[str, object]]) -> None:
    from rubric_rm.policy_rewards.baseline import read_baseline
    from rubric_rm.policy_rewards.row_rubrics import split_label
    from rubric_rm.policy_rewards.verifier.verifying import read_references

    read_label = {"verifier": read_references, "baseline": read_baseline, "grader": share_met}.get(reward or "")
    if read_label is None:
        return
    for place, label in labels:
        try:
            read_label(split_label(label)[0])
        except RubricRMError as error:
            raise RubricRMError(f"{place}: {error}") from None


def ask_judge_once(plan: Plan, *, load: bool) -> Iterator[str]:
    """A served judge is always asked, and a local one with `load`. A pool that cannot load stops its job."""
    from rubric_rm.policy_rewards.trial import try_judge

    config = reward_config(plan.flags)
    if config is None or not (load or is_url(str(config.judge))):
        return
    reward = shipped_name(value_of(plan.flags, AGENT_FLAG) or value_of(plan.flags, REWARD_FLAG))
    try:
        with judge_here(config, retries=1) as judge:
            warning = try_judge(judge, config, reward)
    except RubricRMError as error:
        if not (plan.address and is_remote(plan.address)):
            raise
        warning = f"Warning: the judge does not answer here, though it may on the cluster. {error}"
    yield from filter(None, [warning])


def judge_here(config: PolicyRewardConfig, **options: Any) -> Judge:
    """This finds the model or the server, and the format, without loading weights. vLLM may be on the workers only."""
    from rubric_rm.policy_rewards.loading import load_judge_with

    return load_judge_with(config.model_copy(update={"tensor_parallel_size": 1, "engine_args": {}}), **options)


def _check_server(urls: str, samples_per_prompt: int) -> None:
    """Only what `rubric-rm serve` says of itself counts: another server may have no /health, or be out of our reach."""
    url = urls.partition(",")[0]
    try:
        with urlopen(urljoin(url, "health"), timeout=10) as reply:
            health = json.load(reply)
        compares_cohorts, size = health["reward"] == "cohort", health["num_rollouts_per_prompt"]
    except HTTPError:
        return
    except (OSError, ValueError, LookupError, TypeError) as error:
        if isinstance(getattr(error, "reason", None), ConnectionRefusedError) and not os.environ.get("RAY_ADDRESS"):
            raise RubricRMError(f"Nothing listens at {urlsplit(url).netloc}. Start `rubric-rm serve` there.") from None
        return
    if compares_cohorts and "," in urls:
        raise RubricRMError(
            "OpenRLHF takes turns among reward URLs, which would split each cohort. Give one server all the judges."
        )
    if compares_cohorts and size != samples_per_prompt:
        raise RubricRMError(
            f"The server at {url} waits for cohorts of {size}, and this run samples {samples_per_prompt} for each "
            f"prompt. Start it with --cohort-size {samples_per_prompt}."
        )
