# FORWARD
from rubric_rm.policy_rewards.baseline import writer_sample as writer_sample
