"""Loading a model through transformers, which would fill a gap in its weights with random numbers."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.core.errors import RubricRMError

_REWARD_HEADS = ("score.", "classifier.")


def load_weights(auto_class: Any, checkpoint: Checkpoint, *, with_head: bool = True, **options: Any) -> Any:
    """Without `with_head`, the reward head may be missing, since an adapter brings it."""
    import torch
    from transformers.utils import logging

    on_gpu = torch.cuda.is_available()
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()  # they would tear the caller's own
    logging.set_verbosity_error()  # its table of odd weights would stand above the error below
    try:
        model, report = auto_class.from_pretrained(
            checkpoint.source,
            revision=checkpoint.revision,
            trust_remote_code=False,
            # Most CPUs have no fast bfloat16.
            dtype="auto" if on_gpu else torch.float32,
            device_map="auto" if on_gpu and find_spec("accelerate") else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    # Other weights that are left over, such as a value head or a draft model's layers, do no harm.
    misfits = {
        "lacks": [name for name in report["missing_keys"] if with_head or not name.startswith(_REWARD_HEADS)],
        "has another shape for": [name for name, *_ in report["mismatched_keys"]],
        "has the unused head": [name for name in report["unexpected_keys"] if name.startswith(_REWARD_HEADS)],
    }
    for problem, names in misfits.items():
        if names:
            raise RubricRMError(
                f"The weights of {checkpoint.source} do not fit {type(model).__name__}: the checkpoint {problem} "
                f"{min(names)}{f' and {len(names) - 1} more' * (len(names) > 1)}, so its verdicts would be random. "
                "Check that its files are whole, and that `architectures` in config.json is the class that saved it."
            )
    if on_gpu and model.device.type == "cpu" and not find_spec("accelerate"):
        model.cuda()
    return model.eval()
