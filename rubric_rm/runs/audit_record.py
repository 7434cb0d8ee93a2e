"""What audits leave in a run's folder, where `train`, `report` and `export` look for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.folders import damaged, read_json, write_json
from rubric_rm.runs.folder import Stage

_FILE, _VERSION, _REMEDY = "audits.json", 1, "Delete it, and run rubric-rm audit again."


def read_audits(run: Path) -> dict[str, dict[str, Any]]:
    """By each audit's folder: its `best_step`, its `last_step`, and its `findings` by their codes."""
    if not (path := run / _FILE).is_file():
        return {}
    with damaged(path, _REMEDY):
        saved = read_json(path, _VERSION, _REMEDY)["audits"]
        return {out: {key: each[key] for key in ("best_step", "last_step", "findings")} for out, each in saved.items()}


def record_audit(run: Path, out: Path, best_step: int | None, last_step: int, findings: Sequence[Finding]) -> None:
    """Does nothing where the run's folder is read-only."""
    out, texts = out.resolve(), {finding.code: str(finding) for finding in findings}
    name = str(out.relative_to(run.resolve()) if out.is_relative_to(run.resolve()) else out)
    audits = read_audits(run) | {name: {"best_step": best_step, "last_step": last_step, "findings": texts}}
    with suppress(OSError):
        write_json(run / _FILE, {"version": _VERSION, "audits": audits})


def audit_findings(stage: Stage) -> Iterator[Finding]:
    """What audits have found in the run, unless `stage` ends at or before their best step."""
    for out, result in read_audits(stage.folder).items():
        is_spared = result["best_step"] is not None and stage.step <= result["best_step"] < result["last_step"]
        for code, text in () if is_spared else result["findings"].items():
            yield Finding(f"{code} in {out}", "warning", f"The audit in {out} found a fault. {text}")
