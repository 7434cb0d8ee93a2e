"""What the training checks call until they use `Reward`'s own methods."""

from typing import Any

from rubric_rm.policy_rewards.loading import make_reward


def try_judge(judge: Any, config: Any, reward: str | None) -> str | None:
    warning = make_reward(reward or "cohort", judge, config).trial()
    return reward and warning


def comparisons_per_cohort(judge: Any, config: Any, size: int) -> int:
    return make_reward("cohort", judge, config).calls("", size)
