# FORWARD
from rubric_rm.rewards.openrlhf import COHORT_AGENT as COHORT_AGENT
from rubric_rm.rewards.openrlhf import judge_reward_files as judge_reward_files
from rubric_rm.rewards.openrlhf import policy_reward_files as policy_reward_files
from rubric_rm.rewards.openrlhf import shipped_name as shipped_name
from rubric_rm.rewards.openrlhf import shipped_reward_files as shipped_reward_files
