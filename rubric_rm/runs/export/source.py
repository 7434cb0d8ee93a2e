"""Where a run's models and inputs are now, wherever the run was when it recorded them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import value_of
from rubric_rm.runs.folder import CHECKPOINTS_FOLDER, MODEL_FOLDER, RUN_FILE, RunRecord, read_run
from rubric_rm.runs.stages import Stage

_SAVED_STEP = re.compile(r"(?:best_)?global_step(\d+)_hf")


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord

    @classmethod
    def read(cls, folder: Path) -> Run:
        return cls(folder, read_run(folder))

    @cached_property
    def _stage(self) -> Stage:
        return Stage.read(self.folder)

    @property
    def last_step(self) -> int:
        return self._stage.step or self.record.steps

    def until(self, step: int) -> Stage:
        """The run's history, less what came after `step`."""
        train, held_out = ([r for r in part if r["step"] <= step] for part in (self._stage.train, self._stage.held_out))
        return replace(self._stage, train=train, held_out=held_out)

    def locate(self, recorded: str) -> Path:
        """What lay inside the run moved with it. What lay outside is where it was, or else as near as it was."""
        path, origin = Path(recorded), value_of(self.record.flags, "verbose_directory")
        if origin is None or not path.is_absolute():
            return path
        if path.is_relative_to(origin):
            return self.folder / path.relative_to(origin)
        moved = Path(os.path.normpath(self.folder.resolve() / os.path.relpath(path, origin)))
        return moved if moved.exists() and not path.exists() else path

    def model_folder(self, step: int | None) -> Path:
        final = self._output("ckpt.output_dir", MODEL_FOLDER)
        checkpoints = self._output("ckpt.path", CHECKPOINTS_FOLDER).glob("*_hf/config.json")
        saved = {
            int(match[1]): path.parent for path in checkpoints if (match := _SAVED_STEP.fullmatch(path.parent.name))
        }
        if step in saved:
            return saved[step]
        if step is None and self.record.failure:
            raise RubricRMError(
                f"{self.folder} failed. {self.record.failure} To export a model all the same, give its --step."
            )
        if (final / "config.json").is_file() and step in (None, self.last_step):
            return final
        steps = ", ".join(map(str, sorted(saved)))
        remedy = (
            f"Pass --step with one of {steps}." if saved else "Only a run with --ckpt.save_hf keeps earlier models."
        )
        if step is not None:
            raise RubricRMError(f"{self.folder} has no model of step {step}. {remedy}")
        if self.record.finished:
            raise RubricRMError(f"The final model is missing from {final}. Restore it. {remedy}")
        raise RubricRMError(f"{self.folder} has not finished. Wait for it, or resume it with its command. {remedy}")

    def base_model(self) -> str:
        """The folder or hub id that training started from."""
        if not Path(self.record.model).is_absolute():
            return self.record.model
        if not (path := self.locate(self.record.model)).is_dir():
            raise RubricRMError(f"The adapter's base model is no longer at {path}. Name it with --base-model.")
        return str(path)

    def earlier(self) -> tuple[Run, int] | None:
        """The run, and its step, whose model this one started from."""
        if not Path(self.record.model).is_absolute():
            return None
        start = self.locate(self.record.model)
        match = _SAVED_STEP.fullmatch(start.name)
        folder = start.parent.parent if match else start.parent
        if not (match or start.name == MODEL_FOLDER) or not (folder / RUN_FILE).is_file():
            return None
        try:
            run = Run.read(folder)
        except RubricRMError:
            return None
        return run, int(match[1]) if match else run.last_step

    def _output(self, flag: str, default: str) -> Path:
        recorded = value_of(self.record.flags, flag)
        return self.locate(recorded) if recorded else self.folder / default
