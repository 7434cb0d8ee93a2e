"""A judge as the reward for a policy: by comparison, by a reference answer or by criteria. And for a rubric writer."""

from rubric_rm.core.episode import Response
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.criteria import CriteriaReward
from rubric_rm.policy_rewards.groups import CohortJudge, CohortRewards
from rubric_rm.policy_rewards.loading import (
    load_judge,
    make_baseline_reward,
    make_criteria_reward,
    make_verifier_reward,
    make_writer_reward,
)
from rubric_rm.policy_rewards.verification import Verification, Verifier

__all__ = [
    "CohortJudge",
    "CohortRewards",
    "CriteriaReward",
    "PolicyRewardConfig",
    "Response",
    "Verification",
    "Verifier",
    "load_judge",
    "make_baseline_reward",
    "make_criteria_reward",
    "make_verifier_reward",
    "make_writer_reward",
]
