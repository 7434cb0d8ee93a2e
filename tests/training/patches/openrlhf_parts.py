"""Parts of OpenRLHF whose packages import flash-attn, which a CPU run stands in for only inside its own processes."""

import sys
from unittest import mock

from rubric_rm.training.patches.cpu import install_flash_attn


def value_loss():
    before = set(sys.modules)
    install_flash_attn()
    try:
        with mock.patch.dict("os.environ", DS_ACCELERATOR="cpu"):
            from openrlhf.models import ValueLoss
    finally:
        for name in [name for name in set(sys.modules) - before if name.startswith("flash_attn")]:
            del sys.modules[name]
    return ValueLoss(0.5)
