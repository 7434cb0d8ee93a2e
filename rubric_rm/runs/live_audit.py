"""`train --audit.judge`: an audit of the answers to held-out prompts, at each evaluation while a policy trains."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from rubric_rm.clients.base import run_sync
from rubric_rm.clients.loading import SECOND_KEY_VARIABLE
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure
from rubric_rm.judging.grader import Mode
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.rubrics import read_rubric
from rubric_rm.runs.auditing import Audit, audit, score_rollout, scorer_of
from rubric_rm.runs.drift import Rollout
from rubric_rm.runs.flags import AUDIT_PREFIX, Flags
from rubric_rm.runs.folder import Stage, audit_findings
from rubric_rm.runs.history import HELD_OUT_FOLDER

_TRIAL = Rollout(0, {"prompt": "What is two plus two?"}, {"completion": "It is four."})
# RUBRIC_RM_API_KEY is the reward's, which may be on another server. OpenAI's key goes only to its own host.
_KEY_VARIABLES = (SECOND_KEY_VARIABLE, "OPENAI_API_KEY")


class LiveAudit(BaseModel):
    """The flags `--audit.KEY`. All but `stop` are as for `rubric-rm audit`, where `model` is `--judge-model`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    judge: str
    model: str | None = None
    format: str | None = None
    mode: Mode | None = None
    rubric: Path | None = None
    out: Path | None = None
    stop: bool = False

    @classmethod
    def of(cls, flags: Flags) -> LiveAudit | None:
        own = {name: " ".join(values) or True for name, values in flags.items() if name.startswith(AUDIT_PREFIX)}
        try:
            return cls.model_validate({name.removeprefix(AUDIT_PREFIX): own[name] for name in own}) if own else None
        except ValidationError as error:
            first, known = error.errors()[-1], ", ".join(f"--{AUDIT_PREFIX}{key}" for key in cls.model_fields)
            raise RubricRMError(f"--{AUDIT_PREFIX}{first['loc'][0]}: {first['msg']}. An audit takes {known}.") from None

    def check(self, *, ask: bool, resumed: Path | None = None) -> None:
        """Before a run starts, find the judge and the rubric, and with `ask` put one question.

        A run that is `resumed` must also be able to add to its earlier audit, which another judge could not.
        """
        with self._judge(retries=1) as judge:
            if resumed and (resumed / HELD_OUT_FOLDER).is_dir():
                self._audit(resumed, judge, steps=2, prompts=2, dry_run=True)
            scorer = scorer_of(judge, self.mode, rubric := read_rubric(self.rubric))
            result = run_sync(score_rollout(scorer, _TRIAL, rubric)) if ask else {}
            if result.get("failure") == Failure.UNREACHABLE.value:
                raise RubricRMError(f"{judge.name} gave no answer ({result['reason']}). Start it, and check --judge.")

    def run(self, folder: Path) -> tuple[float | None, list[str]]:
        """The latest step's score, and the faults to stop for.

        Those are only the new ones, since a run that is resumed after a stop is meant to go on in spite of them.
        """
        stage = Stage.read(folder)
        known = {finding.code for finding in audit_findings(stage)}
        with self._judge() as judge:
            result = self._audit(folder, judge, steps=max(stage.step, 2), prompts=sys.maxsize)
        assert isinstance(result, Audit)
        faults = (new for new in audit_findings(stage) if new.severity != "note" and new.code not in known)
        return result.steps[-1]["score"], [*faults] if self.stop else []

    def _audit(self, folder: Path, judge: Judge, **options: Any) -> object:
        return audit(folder, judge, self.out, rubric=self.rubric, mode=self.mode, held_out=True, **options)

    @contextmanager
    def _judge(self, **options: Any) -> Iterator[Judge]:
        options |= {"model": self.model, "format": self.format, "key_variables": _KEY_VARIABLES}
        try:
            with Judge.load(self.judge, **options) as judge:
                yield judge
        except RubricRMError as error:
            message = str(error).replace("--judge-model", "--model")
            for key in type(self).model_fields:  # the remedy must name the flags that `train` has
                message = message.replace(f"--{key}", f"--{AUDIT_PREFIX}{key}")
            raise RubricRMError(f"The audit failed. {' '.join(message.split())}") from None
