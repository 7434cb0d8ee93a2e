"""Checks, launches and watches OpenRLHF's own trainers. The only package that imports OpenRLHF."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rubric_rm.training.launch.train import Forecast, Pilot, Trained, train

__all__ = ["Forecast", "Pilot", "Trained", "train"]


def __getattr__(name: str) -> Any:
    # Ray's workers import parts of this package, and must not load the launcher with them.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("rubric_rm.training.launch.train"), name)
