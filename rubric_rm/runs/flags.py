"""A run's resolved flags, as its record stores them and its workers read them."""

from __future__ import annotations

from typing import Literal

from rubric_rm.core.errors import RubricRMError

Device = Literal["cpu", "gpu"]
Trainer = Literal["ppo", "sft", "dpo"]
# A flag's name without its dashes, to its values. A switch has none, and "false" takes a flag away when merged.
Flags = dict[str, list[str]]

MODULES: dict[Trainer, str] = {"ppo": "train_ppo_ray", "sft": "train_sft", "dpo": "train_dpo"}
MODEL_FLAG: dict[Trainer, str] = {
    "ppo": "actor.model_name_or_path",
    "sft": "model.model_name_or_path",
    "dpo": "model.model_name_or_path",
}
DATA_FLAG: dict[Trainer, str] = {"ppo": "data.prompt_dataset", "sft": "data.dataset", "dpo": "data.dataset"}
# Ours, not OpenRLHF's. The names are Rubric-RM's.
RECORDING_FLAGS = ("verbose_training", "verbose_directory")
# Ours too. `--policy` marks a run that trains no judge; `--judge` and `--judge.KEY` set up its reward, and imply it.
POLICY_FLAG, JUDGE_FLAG = "policy", "judge"
AUDIT_PREFIX = "audit."  # ours: a second judge scores a policy's held-out answers
KEEP_ORDER_FLAG = "keep_order"  # ours: the rows are taken as they are stored
CONSISTENCY_FLAG = "position_consistency"  # ours, for judges
SHARING_FLAG = "share_prompts"  # ours too
# OpenRLHF's, but its script would refuse it beside a critic, so it is put back after that check.
IMAGES_FLAG = "data.max_images_per_prompt"
REWARD_FLAG, AGENT_FLAG = "reward.remote_url", "train.agent_func_path"
# OpenRLHF prints this flag and uploads it with the run's config, but only logs in with it when WANDB_API_KEY is unset.
WANDB_FLAG, WANDB_PLACEHOLDER = "logger.wandb.key", "from-environment"


def value_of(flags: Flags, name: str) -> str | None:
    return next(iter(flags.get(name, ())), None)


def is_judge_flag(name: str) -> bool:
    return name.partition(".")[0] == JUDGE_FLAG


def trains_policy(trainer: Trainer, flags: Flags) -> bool:
    return trainer == "dpo" or (trainer == "ppo" and (POLICY_FLAG in flags or any(map(is_judge_flag, flags))))


def image_limit(flags: Flags) -> int:
    limit = value_of(flags, IMAGES_FLAG) or "0"
    if not limit.isdecimal():
        raise RubricRMError(f"--{IMAGES_FLAG} is {limit!r}. Give a whole number.")
    return int(limit)
