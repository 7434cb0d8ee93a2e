# FORWARD
from rubric_rm.training.patches.image_critic import HEAD_FILE as HEAD_FILE
from rubric_rm.training.patches.image_critic import ImageCritic as ImageCritic
