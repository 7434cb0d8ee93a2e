# FORWARD
from rubric_rm.policy_rewards.trial import comparisons_per_cohort as comparisons_per_cohort
