"""The flags of a run that trains a policy against a judge: which reward pays, and how it is set up."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from rubric_rm.clients.loading import KEY_VARIABLES, SECOND_KEY_VARIABLE, is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.policy_rewards import PolicyRewardConfig
from rubric_rm.policy_rewards.loading import local_model
from rubric_rm.rewards.openrlhf import COHORT_AGENT, policy_reward_files, shipped_name, shipped_reward_files
from rubric_rm.runs.flags import AGENT_FLAG, JUDGE_FLAG, REWARD_FLAG, Flags, is_judge_flag, value_of
from rubric_rm.training.plan.flags import AUTO, yielding_to_config

_SAMPLES_FOLDER = "verifier"
_HOST = re.compile(r"[\w-]+(?:\.[\w-]+)*\.?|[\da-f:.]+")


def _shipped(reward: str | None) -> str | None:
    """Which shipped reward this is: by its name, its path or, for a copy such as a cluster is sent, its content."""
    if (name := shipped_name(reward)) or not (reward and reward.endswith(".py") and Path(reward).is_file()):
        return name
    files = {**shipped_reward_files(), "cohort": COHORT_AGENT}
    return next((name for name, file in files.items() if filecmp.cmp(file, reward, shallow=False)), None)


def users_agent(flags: Flags) -> str | None:
    agent = value_of(flags, AGENT_FLAG)
    return None if _shipped(agent) else agent


def reward_name(flags: Flags) -> str | None:
    """The shipped reward that pays a policy. A judge compares each group's samples where no other is named."""
    if REWARD_FLAG in flags and not _shipped(value_of(flags, AGENT_FLAG)):
        return _shipped(value_of(flags, REWARD_FLAG))
    return None if users_agent(flags) and not any(map(is_judge_flag, flags)) else "cohort"


def judged_reward(flags: Flags) -> str | None:
    """`reward_name`, if that reward asks a judge. All of those are paid through our agent, which sees whole groups."""
    return name if (name := reward_name(flags)) in (*policy_reward_files(), "cohort") else None


def trains_writer(flags: Flags) -> bool:
    """Such a run has a judge as a policy's has, but its model is later asked in the format of its data."""
    return reward_name(flags) == "writer"


def with_cohort_agent(flags: Flags) -> Flags:
    """A policy run that names no reward gets our agent, which compares each group's samples."""
    if users_agent(flags) and REWARD_FLAG in flags and judged_reward(flags) in (None, "writer"):
        raise RubricRMError(
            f"OpenRLHF takes an agent's own rewards, so with --{AGENT_FLAG} it would never call "
            f"{value_of(flags, REWARD_FLAG)}. Call that from the agent and drop --{REWARD_FLAG}, or use the criteria, "
            "verifier or baseline reward, which is added to the agent's own."
        )
    return flags if REWARD_FLAG in flags or AGENT_FLAG in flags else {**flags, AGENT_FLAG: [str(COHORT_AGENT)]}


def with_audit(flags: Flags) -> Flags:
    """An audited run is evaluated whenever it is saved, and keeps models to export. Its reward picks no best one."""
    if "audit.judge" not in flags:
        return flags
    every = flags.get("eval.steps") or flags.get("ckpt.save_steps") or [AUTO]
    every = [AUTO] if every == ["-1"] else every
    flags = {"ckpt.best_metric_key": ["none"], "eval.steps": every, **flags, "ckpt.save_hf": []}
    return flags | {"ckpt.save_steps": every} if value_of(flags, "ckpt.save_steps") in (None, "-1", AUTO) else flags


def dropped_settings(recipe: Flags, given: Flags) -> Iterator[str]:
    """What to tell a user whose `--judge.config` takes the place of the recipe's judge settings."""
    kept = {**yielding_to_config(recipe, given), **given}
    if not (dropped := [name for name in recipe if name not in kept]):
        return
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
    given = {
        name.removeprefix("judge."): " ".join(values) or True for name, values in flags.items() if is_judge_flag(name)
    }
    return PolicyRewardConfig.load(str(given.pop("config", "")), **given)


def pool_gpus(flags: Flags) -> int:
    """The GPUs, real or logical, that the judge's own pool takes."""
    config = reward_config(flags)
    return config.replicas * config.tensor_parallel_size if config and local_model(config) else 0


def check_judge_urls(flags: Flags) -> None:
    """A judge that only the cluster reaches is not loaded here, but its URL is printed and saved all the same."""
    for flag, key_variable in ((JUDGE_FLAG, KEY_VARIABLES[0]), ("audit.judge", SECOND_KEY_VARIABLE)):
        for url in filter(is_url, map(str.strip, ",".join(flags.get(flag, ())).split(","))):
            from rubric_rm.clients.server import base_url

            base_url(url, key_variable, f"--{flag}")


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
