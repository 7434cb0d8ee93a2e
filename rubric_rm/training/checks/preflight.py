# FORWARD
from rubric_rm.training.plan.model import load_tokenizer as load_tokenizer
