"""A training run's folder: its report, its audit and its exported model. Nothing here needs OpenRLHF."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rubric_rm.runs.auditing import Audit, audit
    from rubric_rm.runs.exporting import Exported, export
    from rubric_rm.runs.report import Report, write_report

__all__ = ["Audit", "Exported", "Report", "audit", "export", "write_report"]
_MODULES = {"auditing": ("Audit", "audit"), "exporting": ("Exported", "export"), "report": ("Report", "write_report")}


def __getattr__(name: str) -> Any:
    # Ray's workers import this package to record their steps, and must not load the rest with it.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
