"""Train, evaluate and use judge models that write a rubric before they name the better response."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rubric_rm.core.criterion import Criterion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Judgment, Message, Pair
from rubric_rm.core.rubric import Rubric

if TYPE_CHECKING:
    from rubric_rm.judging.grader import Grade, Grader
    from rubric_rm.judging.judge import Judge, PairJudge
    from rubric_rm.judging.tournament import Best, Comparison

__version__ = "0.1.0"
__all__ = [
    "Best",
    "Comparison",
    "Criterion",
    "Failure",
    "Grade",
    "Grader",
    "Judge",
    "Judgment",
    "Message",
    "Pair",
    "PairJudge",
    "Rubric",
    "RubricRMError",
]

# torch's threads wait for each other by spinning. By default they spin for so long that one other busy program makes a
# model on a CPU twenty times as slow. OpenMP reads this when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def __getattr__(name: str) -> Any:
    # Every rollout worker imports this package for its reward, and must not pay for the model clients.
    if name in __all__:
        module = "grader" if name.startswith("Grade") else "judge"
        return getattr(import_module(f"{__name__}.judging.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
