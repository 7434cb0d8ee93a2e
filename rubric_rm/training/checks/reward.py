"""A run's reward, tried before any model loads: a judge's reward file, or a policy's judge, labels and rubrics."""

from __future__ import annotations

import json
import math
import os
import runpy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import urlopen

from rubric_rm.analysis.findings import Finding
from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError, error_at
from rubric_rm.core.pair import Pair
from rubric_rm.formats import get_format
from rubric_rm.policy_rewards import PolicyRewardConfig
from rubric_rm.policy_rewards.base import Reward
from rubric_rm.policy_rewards.loading import load_judge, local_model, make_reward
from rubric_rm.rewards.grader import share_met
from rubric_rm.rewards.openrlhf import RewardFunc, as_result
from rubric_rm.runs.flags import AGENT_FLAG, JUDGE_FLAG, REWARD_FLAG, image_limit, value_of
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import judged_reward, reward_config, reward_name
from rubric_rm.vision import sees_images

# Each with its place.
_Labels = list[tuple[str, Any]]
_LABELS_TO_TRY = 1000
_SAMPLE_PAIR = Pair.of("What is two plus two?", "It is four.", "It is five.", "A")


def check_judge_reward(plan: Plan, labels: _Labels) -> Iterator[Finding]:
    reward = "" if AGENT_FLAG in plan.flags else (value_of(plan.flags, REWARD_FLAG) or "").partition(",")[0]
    if reward.endswith(".py"):
        yield from _check_file(Path(reward), plan, _distinct(labels)[:_LABELS_TO_TRY])


def _distinct(labels: _Labels) -> _Labels:
    first: dict[str, tuple[str, Any]] = {}
    for place, label in labels:
        first.setdefault(repr(label), (place, label))
    return list(first.values())


def load_reward_func(path: Path | str) -> RewardFunc:
    try:
        reward_func: RewardFunc = runpy.run_path(str(path))["reward_func"]
    except Exception as error:
        raise RubricRMError(f"The reward file {path} must load and define reward_func, but gave {error!r}.") from None
    return reward_func


def _check_file(path: Path, plan: Plan, labels: _Labels) -> Iterator[Finding]:
    """Call the reward as a rollout will. OpenRLHF hides its exceptions and dies later of something else."""
    format = plan.data.format or get_format("rubric")
    prompt = "".join(f"{message['content']}\n" for message in format.messages(_SAMPLE_PAIR))
    query, reward_func = prompt + format.target(_SAMPLE_PAIR), load_reward_func(path)
    for place, label in labels:
        try:
            with warnings.catch_warnings(record=True):
                result = as_result(reward_func([query], [prompt], [label]))
            reward = _number(result["rewards"])
            logs = {key: _number(value) for key, value in (result.get("extra_logs") or {}).items()}
            if not math.isfinite(reward):
                raise ValueError(f"the reward is {reward}")
        except Exception as error:
            raise RubricRMError(
                f"The reward file {path} fails on one sample with the label {label!r} ({place}): {error!r}. "
                "reward_func(queries, prompts, labels) must return {'rewards': a finite number}."
            ) from None
        if "bad_label" not in logs:
            algo = plan.settings.algo
            if algo.dynamic_filtering_enable and algo.dynamic_filtering_range[0] == 0 and result.get("scores") is None:
                evidence = f"{path.name} returns no `scores`, so filtering drops each prompt whose mean is 0 or less."
                remedy = "If it pays -1 and 1, add --algo.dynamic_filtering_range -1 1."
                yield Finding("no_scores", "warning", evidence, remedy)
            return  # not one of our judge rewards, so any label may be valid
        if logs["bad_label"]:
            raise RubricRMError(
                f"{place}: the label is {label!r}, but {path.name} needs model_a or model_b. "
                "`rubric-rm prepare` converts labels and drops ties; --data.label_key names the column."
            )
        if plan.data.format and not logs["format"]:
            raise RubricRMError(
                f"{path.name} rejects a perfect judgment in the data's format, {format.name}, so every sample "
                f"would lose. Use --reward.remote_url {format.reward}."
            )


def _number(value: Any) -> float:
    if isinstance(value, list):
        (value,) = value
    if isinstance(value, str):
        raise TypeError(f"{value!r} is not a number")
    return float(value)


def check_policy_reward(plan: Plan, labels: _Labels, say: Callable[[Finding], None]) -> float:
    """Read every label as the reward will, and return the judge's mean calls for a prompt's samples."""
    name, config, samples = (
        judged_reward(plan.flags),
        reward_config(plan.flags),
        plan.settings.rollout.n_samples_per_prompt,
    )
    if is_url(urls := value_of(plan.flags, REWARD_FLAG) or ""):
        if image_limit(plan.flags):
            raise RubricRMError("OpenRLHF sends no images to a reward server. Drop --remote_rm_url, and give --judge.")
        if config:
            raise RubricRMError("The reward server has its own judge. Drop --judge, or drop --remote_rm_url.")
        _check_server(urls, samples, plan.settings.eval.dataset and plan.settings.eval.n_samples_per_prompt)
    if name and not config:
        raise RubricRMError(f"This run needs --{JUDGE_FLAG}: a model folder, a hub id or an OpenAI-compatible URL.")
    if not (name and config):
        for place, label in labels if reward_name(plan.flags) == "grader" else ():
            with error_at(place):
                share_met(label)
        return samples if config else 0  # a reward that is not ours is taken to make one call for each
    if image_limit(plan.flags) and (model := local_model(config)) and not sees_images(model):
        raise RubricRMError(f"The data has images, which {config.judge} cannot see. Use a vision-language --judge.")
    with _reward_here(name, config) as reward:
        if samples < 2 and getattr(reward, "needs_group", False):
            raise RubricRMError("A judge compares a prompt's samples. Set --rollout.n_samples_per_prompt to 2 or more.")
        notes: dict[str | None, None] = {}
        for place, label in _distinct(labels):
            with error_at(place):
                notes[reward.note(label)] = None
        for note in filter(None, notes):
            say(Finding("rubrics", "note", note))
        return fmean(reward.calls(label, samples) for _, label in labels[:: len(labels) // _LABELS_TO_TRY + 1])


def try_judge(plan: Plan, *, load: bool) -> Iterator[Finding]:
    """Ask a served judge one question, and a local one with `load`. A pool that cannot load stops its job."""
    config = reward_config(plan.flags)
    if config is None or (local_model(config) and not load):
        return
    try:
        with _reward_here(judged_reward(plan.flags) or "cohort", config, retries=1) as reward:
            if warning := reward.trial():
                yield Finding("trial", "warning", warning)
    except RubricRMError as error:
        if not plan.is_remote:
            raise
        yield Finding("trial", "warning", "The judge does not answer here, though it may on the cluster.", str(error))


@contextmanager
def _reward_here(name: str, config: PolicyRewardConfig, **options: Any) -> Iterator[Reward]:
    """This finds the model or the server, and the format, without loading weights. vLLM may be on the workers only."""
    here = config.model_copy(update={"tensor_parallel_size": 1, "engine_args": {}, "log_dir": None})
    with load_judge(here, **options) as judge:
        yield make_reward(name, judge, here)


def _check_server(urls: str, samples_per_prompt: int, held_out_samples: int | None) -> None:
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
            "OpenRLHF takes turns among reward URLs, which would split each group. Give one server all the judges."
        )
    if compares_cohorts and size != samples_per_prompt:
        raise RubricRMError(
            f"The server at {url} waits for groups of {size}, and this run samples {samples_per_prompt} for each "
            f"prompt. Start it with --cohort-size {samples_per_prompt}."
        )
    if compares_cohorts and held_out_samples and size != held_out_samples:
        raise RubricRMError(
            f"The server at {url} waits for groups of {size}, and evaluation samples {held_out_samples} for each "
            f"prompt. Pass --eval.n_samples_per_prompt {size}."
        )
