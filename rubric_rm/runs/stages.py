"""The runs that a folder stands for, and what each has recorded so far."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.folder import RUN_FILE, RunRecord, read_run
from rubric_rm.runs.history import METRICS_FILE, Metrics, read_metrics
from rubric_rm.runs.signs import warning_signs

_DEMO_STAGES = ("verdicts", "sft", "grpo")
# More steps than `warning_signs` looks at, and few enough that asking it at every step stays linear.
_LOOK_BACK = 8


@dataclass(frozen=True)
class Sign:
    """A warning sign as it read when last seen. It is `current` if that was at the latest step."""

    name: str
    message: str
    first_step: int
    current: bool

    def __str__(self) -> str:
        when = "Warning" if self.current else "Earlier, but no longer"
        return f"{when}: {self.message} First seen at step {self.first_step}."


@dataclass(frozen=True)
class Stage:
    folder: Path
    # A trainer that was started by hand with --verbose_training leaves metrics and rollouts, but no record.
    record: RunRecord | None
    train: list[Metrics]
    held_out: list[Metrics]

    @classmethod
    def read(cls, folder: Path) -> Stage:
        record = read_run(folder) if (folder / RUN_FILE).exists() else None
        return cls(folder, record, read_metrics(folder), read_metrics(folder, "eval"))

    @property
    def name(self) -> str:
        return self.record.recipe if self.record else self.folder.resolve().name

    @property
    def step(self) -> int:
        return int(self.train[-1]["step"]) if self.train else 0

    @property
    def status(self) -> str:
        if self.record is None:
            return f"at step {self.step:,}"
        if self.record.finished:
            return f"finished after {self.step:,} steps"
        if self.record.failure:
            return f"failed after {self.step:,} steps"
        return f"at step {self.step:,} of {self.record.steps:,}, still running or stopped"

    @cached_property
    def signs(self) -> list[Sign]:
        """Every sign that the run has shown at any step."""
        found: dict[str, Sign] = {}
        most_rubrics: list[Metrics] = []  # whether rubrics have stopped depends on all that came before
        for end, record in enumerate(self.train, 1):
            start = max(end - _LOOK_BACK, 0)
            if start:
                most_rubrics = [max([*most_rubrics, self.train[start - 1]], key=lambda r: r.get("has_rubric") or 0)]
            for name, message in warning_signs(most_rubrics + self.train[start:end]).items():
                first_step = found[name].first_step if name in found else record["step"]
                found[name] = Sign(name, message, first_step, current=end == len(self.train))
        return list(found.values())


def find_runs(folder: Path) -> list[Path]:
    """`folder` itself, or the stages of the demo that it holds, in the order in which they train."""
    if _is_run(folder):
        return [folder]
    if stages := [folder / name for name in _DEMO_STAGES if _is_run(folder / name)]:
        return stages
    if not folder.exists():
        raise RubricRMError(f"{folder} does not exist. Give the --out of `rubric-rm train` or `rubric-rm demo`.")
    nearby = sorted(path.parent for path in folder.glob(f"*/{RUN_FILE}"))[:5]
    nearby += [parent for parent in folder.absolute().parents[:2] if _is_run(parent)]
    guess = f" Did you mean {' or '.join(map(str, nearby))}?" if nearby else ""
    raise RubricRMError(
        f"{folder} is not a training run: it has no {RUN_FILE}. Give the --out of `rubric-rm train` or "
        f"`rubric-rm demo`.{guess}"
    )


def _is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file() or (folder / METRICS_FILE).is_file()
