"""The GPUs that a run is planned for: this machine's, those that the user names, or those that the recipe states."""

from __future__ import annotations

import math
import os
import re
import subprocess
from dataclasses import dataclass

from rubric_rm.core.errors import RubricRMError
from rubric_rm.training.doctor.device import count_gpus

_USUAL_CARD_GIB = 80


@dataclass(frozen=True)
class Hardware:
    # How many GPUs SFT or DPO runs on. A run under Ray names its own.
    gpus: int = 1
    card_gib: float = _USUAL_CARD_GIB
    # Whether the card's size was neither given nor measured.
    is_assumed: bool = True


def find_hardware(
    gpus: int | None, card_gib: float | None, stated: tuple[int | None, float | None], *, is_here: bool
) -> Hardware:
    """`stated` are the recipe's number and size of GPUs. `is_here` says that the run is not for a cluster elsewhere."""
    if gpus is not None and gpus < 1:
        raise RubricRMError(f"--gpus is {gpus}. Give 1 or more.")
    if card_gib is not None and not 0 < card_gib < math.inf:
        raise RubricRMError(f"--gpu-memory is {card_gib:g}. Give one GPU's memory in GiB, such as 80.")
    present = count_gpus() if is_here else 0
    known = card_gib or (_smallest_card_gib() if present else None)
    return Hardware(gpus or present or stated[0] or 1, known or stated[1] or _USUAL_CARD_GIB, is_assumed=not known)


def _smallest_card_gib() -> float | None:
    """None where nvidia-smi does not say, as for a MIG slice or unified memory."""
    visible = [f"--id={names}"] if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) else []
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits", *visible]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    sizes = re.findall(r"^\s*(\d+)(?: MiB)?\s*$", listing, re.MULTILINE)
    return round(min(map(int, sizes)) / 1024, 1) if sizes else None
