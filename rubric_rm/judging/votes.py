# FORWARD
from rubric_rm.judging.schedules import STOPPED_VOTES as STOPPED_VOTES
from rubric_rm.judging.schedules import mean_over_orders as mean_over_orders
from rubric_rm.judging.schedules import rounds_needed as rounds_needed
from rubric_rm.judging.schedules import share_of_votes as share_of_votes
from rubric_rm.judging.schedules import vote_for_first as vote_for_first
from rubric_rm.judging.schedules import winner as winner
