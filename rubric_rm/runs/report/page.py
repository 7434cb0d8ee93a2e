"""Fill the report's template."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rubric_rm.analysis.pages import template, write_page
from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats.render import recover_pair
from rubric_rm.runs.history import Cohort, read_rollouts
from rubric_rm.runs.report.curves import Curve, curves_of, not_finite
from rubric_rm.runs.report.findings import DAMAGED, findings
from rubric_rm.runs.stages import Stage, find_runs

_REPORT_FILE = "report.html"
_SIGNATURE = b'<meta name="generator" content="rubric-rm report">'


@dataclass(frozen=True)
class Section:
    stage: Stage
    curves: list[Curve]
    warnings: list[str]
    findings: list[str]


@dataclass(frozen=True)
class Report:
    path: Path
    sections: list[Section]

    @property
    def findings(self) -> list[str]:
        """Each begins with its stage's name, where there are several."""
        is_alone = len(self.sections) == 1
        return [text if is_alone else f"{s.stage.name}: {text}" for s in self.sections for text in s.findings]


def write_report(run: str | Path, out: str | Path | None = None) -> Report:
    """Write the page for a run folder, or for each stage in a demo's, to `out`. It replaces only an earlier report."""
    from rubric_rm.runs.report.charts import draw  # matplotlib is slow to import

    folder = Path(run).expanduser()
    sections = [_section(Stage.read(path)) for path in find_runs(folder)]
    path = _place(Path(out).expanduser() if out else folder)
    report = Report(path, sections)
    page = template(__package__, "report.html.j2").render(
        title=folder.resolve().name, report=report, draw=draw, snapshots=snapshots
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(path, [page])
    except OSError as error:
        raise RubricRMError(f"Cannot write {path}: {error.strerror}. Choose another place with --out FILE.") from None
    return report


def _section(stage: Stage) -> Section:
    warnings = [*map(str, stage.signs), *filter(None, [not_finite(stage.train)])]
    return Section(stage, curves_of(stage.train, stage.held_out), warnings, findings(stage))


def _place(out: Path) -> Path:
    path = out / _REPORT_FILE if out.is_dir() else out
    if path.exists() and not _is_report(path):
        raise RubricRMError(f"{path} exists, and is not a training report. Choose another file with --out.")
    return path


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


_STEPS, _COHORTS = 6, 3
_LONGEST_TEXT, _LONGEST_PREVIEW = 6000, 160


@dataclass(frozen=True)
class Snapshot:
    step: int
    samples: list[dict[str, Any]]
    damaged: bool = False


def snapshots(stage: Stage) -> list[Snapshot]:
    steps = [record["step"] for record in stage.train if record.get("samples")]
    chosen = sorted({steps[round(i * (len(steps) - 1) / (_STEPS - 1))] for i in range(_STEPS)}) if steps else []
    found = (_snapshot(stage, step) for step in chosen)
    return [snapshot for snapshot in found if snapshot.samples or snapshot.damaged]


def _snapshot(stage: Stage, step: int) -> Snapshot:
    try:
        return Snapshot(step, [_sample(cohort) for cohort in islice(read_rollouts(stage.folder, step), _COHORTS)])
    except DAMAGED:
        return Snapshot(step, [], damaged=True)


def _sample(cohort: Cohort) -> dict[str, Any]:
    """The cohort's first sample, and not its best, which would flatter the judge."""
    sample, pair = cohort["samples"][0], recover_pair(cohort["prompt"])
    turns = reversed(pair.conversation if pair else ())
    request = next((turn.content for turn in turns if turn.role == "user"), cohort["prompt"][-_LONGEST_PREVIEW:])
    verdict, accuracy = sample.get("verdict"), sample["logs"].get("accuracy")
    return {
        "request": _clipped(" ".join(request.split()), _LONGEST_PREVIEW),
        "prompt": _clipped(cohort["prompt"]),
        "rubric": _clipped(sample.get("rubric", "")),
        "completion": _clipped(sample["completion"]),
        "is_judgment": "verdict" in sample,
        "verdict": verdict,
        "outcome": "" if accuracy is None or not verdict else "right" if accuracy else "wrong",
        "flaw": sample.get("flaw"),
        "reward": sample["reward"],
    }


def _clipped(text: str, limit: int = _LONGEST_TEXT) -> str:
    """The middle goes, since an output's verdict and a prompt's responses come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
