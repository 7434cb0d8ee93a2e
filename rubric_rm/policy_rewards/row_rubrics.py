# FORWARD
from rubric_rm.policy_rewards.base import split_label as split_label
from rubric_rm.policy_rewards.base import unused_rubrics as unused_rubrics
from rubric_rm.policy_rewards.base import with_rubric as with_rubric
