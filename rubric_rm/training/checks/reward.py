"""The reward of a run that trains a judge, tried before any model loads."""

from __future__ import annotations

import math
import runpy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.formats import get_format
from rubric_rm.rewards.files import judge_reward_files
from rubric_rm.rewards.openrlhf import RewardFunc, as_result
from rubric_rm.runs.flags import AGENT_FLAG, REWARD_FLAG, value_of
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.settings import Settings

_SAMPLE_PAIR = Pair.of("What is two plus two?", "It is four.", "It is five.", "A")


def check_judge_reward(plan: Plan, settings: Settings, labels: list[tuple[str, Any]]) -> Iterator[str]:
    """Yields warnings. `labels` are some of the data's, each with its place."""
    if agent := value_of(plan.flags, AGENT_FLAG):
        if not Path(agent).is_file():
            raise RubricRMError(f"The agent file {agent} does not exist. Check --{AGENT_FLAG}.")
        return
    reward = (value_of(plan.flags, REWARD_FLAG) or "").partition(",")[0]
    if reward.endswith(".py"):
        yield from _check_file(Path(reward), plan, settings, labels)
    elif reward and not is_url(reward):
        raise RubricRMError(
            f"The reward {reward} does not exist. Give --{REWARD_FLAG} a .py file, a URL, or one of "
            f"{', '.join(judge_reward_files())}."
        )


def load_reward_func(path: Path | str) -> RewardFunc:
    try:
        reward_func: RewardFunc = runpy.run_path(str(path))["reward_func"]
    except Exception as error:
        raise RubricRMError(f"The reward file {path} must load and define reward_func, but gave {error!r}.") from None
    return reward_func


def _check_file(path: Path, plan: Plan, settings: Settings, labels: list[tuple[str, Any]]) -> Iterator[str]:
    """Call the reward as a rollout will. OpenRLHF hides its exceptions and dies later of something else."""
    if not path.is_file():
        raise RubricRMError(f"The reward file {path} does not exist. Check --reward.remote_url.")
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
            filters_shares = settings.algo.dynamic_filtering_enable and settings.algo.dynamic_filtering_range[0] == 0
            if filters_shares and result.get("scores") is None:
                yield (
                    f"Warning: {path.name} returns no `scores`, so dynamic filtering drops each prompt whose mean "
                    "reward is 0 or less. If it pays -1 and 1, add --algo.dynamic_filtering_range -1 1."
                )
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
