# FORWARD
from rubric_rm.policy_rewards.verification import read_references as read_references
from rubric_rm.policy_rewards.verification import read_template as read_template
