# FORWARD
from rubric_rm.formats.render import recover_pair as recover_pair
from rubric_rm.formats.render import render_pair as render_pair
from rubric_rm.formats.render import shown_responses as shown_responses
from rubric_rm.formats.render import swap_responses as swap_responses
