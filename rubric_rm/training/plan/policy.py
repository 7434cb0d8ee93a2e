"""The flags of a run that trains a policy against a judge."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import RUBRIC_COLUMNS
from rubric_rm.rewards.files import COHORT_AGENT
from rubric_rm.runs.flags import AGENT_FLAG, REWARD_FLAG, Flags, is_judge_flag, value_of
from rubric_rm.training.patches.prompts import GYM_PROMPT, reward_name
from rubric_rm.training.plan.dataset import TrainingData
from rubric_rm.training.plan.flags import yielding_to_config

if TYPE_CHECKING:
    from rubric_rm.policy_rewards import PolicyRewardConfig

_SAMPLES_FOLDER = "verifier"
# Our own name for each field, then verl's and NeMo Gym's.
_PROMPT_FIELDS = ("prompt", GYM_PROMPT)
_REFERENCE_FIELDS = ("reference", "reward_model.ground_truth", "expected_answer")
_LABEL_FIELDS: dict[str, tuple[str, ...]] = {"verifier": _REFERENCE_FIELDS, "criteria": RUBRIC_COLUMNS}
_HOST = re.compile(r"[\w-]+(?:\.[\w-]+)*\.?|[\da-f:.]+")


def with_cohort_agent(flags: Flags) -> Flags:
    """A policy run that names no reward gets cohort comparison."""
    agent = value_of(flags, AGENT_FLAG)
    if agent and not reward_name(agent) and (REWARD_FLAG in flags or any(map(is_judge_flag, flags))):
        raise RubricRMError(
            f"OpenRLHF takes an agent's own rewards, so with --{AGENT_FLAG} the judge would never be asked. Drop the "
            f"agent, or drop --judge and --{REWARD_FLAG} and let the agent give the rewards."
        )
    return flags if REWARD_FLAG in flags or AGENT_FLAG in flags else {**flags, AGENT_FLAG: [str(COHORT_AGENT)]}


def trains_writer(flags: Flags) -> bool:
    """Such a run has a judge as a policy's has, but its model is later asked in the format of its data."""
    return reward_name(value_of(flags, REWARD_FLAG)) == "writer"


def found_fields(data: TrainingData, recipe: Flags, given: Flags) -> Flags:
    """Where the data keeps its prompts and references, if that is not where we would and no flag says."""
    asked, found = {"data.input_key": [_PROMPT_FIELDS[0]], **recipe, **given}, {}
    reward = reward_name(value_of(asked, REWARD_FLAG))
    references = _LABEL_FIELDS.get(reward or "", _REFERENCE_FIELDS if "data.label_key" in recipe else ())
    for flag, names in (("data.input_key", _PROMPT_FIELDS), ("data.label_key", references)):
        # A recipe that names a column of its own means that one.
        may_differ = flag not in given and value_of(recipe, flag) in (None, *names[:1])
        if may_differ and (name := next(filter(data.has_field, names), None)) and name != value_of(asked, flag):
            found[flag] = [name]
    return found


def dropped_settings(recipe: Flags, given: Flags) -> Iterator[str]:
    """What to tell a user whose `--judge.config` takes the place of the recipe's judge settings."""
    kept = {**yielding_to_config(recipe, given), **given}
    if not (dropped := [name for name in recipe if name not in kept]):
        return
    from rubric_rm.policy_rewards import PolicyRewardConfig

    config, recipes, changes = _load_config(kept), _load_config(recipe), []
    for name in dropped:
        key, value = name.removeprefix("judge."), " ".join(recipe[name]) or "true"
        if key not in PolicyRewardConfig.model_fields:
            changes.append(f"--{name} {value}")
        elif key not in config.model_fields_set or getattr(config, key) != getattr(recipes, key):
            changes.append(f"--{name} {value} (now {getattr(config, key)})")
    if changes:
        yield f"--judge.config replaces the recipe's {', '.join(changes)}. To keep one, give it as a flag."


def reward_config(flags: Flags) -> PolicyRewardConfig | None:
    """`--judge.config FILE`, under `--judge` and each `--judge.KEY`. None for a run without a judge of its own."""
    if not any(map(is_judge_flag, flags)):
        return None
    config = _load_config(flags)
    if (run := value_of(flags, "verbose_directory")) and not config.log_dir:
        config = config.model_copy(update={"log_dir": str(Path(run, _SAMPLES_FOLDER).resolve())})
    return config if config.judge else None


def _load_config(flags: Flags) -> PolicyRewardConfig:
    from rubric_rm.policy_rewards import PolicyRewardConfig

    given = {
        name.removeprefix("judge."): " ".join(values) or True for name, values in flags.items() if is_judge_flag(name)
    }
    return PolicyRewardConfig.load(str(given.pop("config", "")), **given)


def pool_gpus(flags: Flags) -> int:
    """The GPUs, real or logical, that the judge's own pool takes."""
    config = reward_config(flags)
    if config is None or is_url(str(config.judge)):
        return 0
    return config.replicas * config.tensor_parallel_size


def check_reward_urls(flags: Flags) -> None:
    """OpenRLHF prints its arguments, and aiohttp prints a malformed URL whole, with the token that we put in it."""
    for url in filter(is_url, (value_of(flags, REWARD_FLAG) or "").split(",")):
        if "@" in url.split("/")[2] or "token=" in url.partition("?")[2]:
            raise RubricRMError(
                "The reward URL holds a secret, and OpenRLHF prints its arguments. Remove it, and set "
                "RUBRIC_RM_SERVE_TOKEN where Ray starts."
            )
        try:
            is_valid = urlsplit(url).port != 0 and bool(_HOST.fullmatch(urlsplit(url).hostname or ""))
        except ValueError:
            is_valid = False
        if not is_valid:
            raise RubricRMError(f"The reward URL {url} is malformed. Write it as http://HOST:PORT/get_reward.")
