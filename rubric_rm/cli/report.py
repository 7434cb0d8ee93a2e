"""`rubric-rm report`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rubric_rm.cli import ending, options
from rubric_rm.cli.compare import show_findings
from rubric_rm.cli.console import out, result
from rubric_rm.cli.eval import present
from rubric_rm.cli.options import argument
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm.runs.report.page import Section


def command(
    run: Annotated[
        Path, argument("RUN", "The folder that `train`, `demo` or `eval` wrote. A training run may still be going.")
    ],
    file: Annotated[Path | None, options.out("Only an earlier report is replaced.", "FILE", "RUN/report.html")] = None,
    as_json: options.Json = False,
) -> None:
    """Say what is wrong with a run, and draw its training curves.

    It writes one page with the curves and sample rubrics. For an evaluation, it does what `eval --rescore` does.

    Example: rubric-rm report runs/judge
    """
    from rubric_rm.runs.report.page import write_report

    with result(as_json) as fields:
        if (run.expanduser() / "evaluation.json").is_file():
            from rubric_rm.evaluation import rescore

            if file:
                raise RubricRMError(f"{run} is an evaluation, whose page stays in its folder. Drop --out.")
            fields.update(present(rescore(run), run, as_json))
            return
        report = write_report(run, file)
        fields.update(
            report=report.path, findings=report.findings, runs=[_fields(section) for section in report.sections]
        )
        if not as_json:
            show_findings(report.findings)
            for section in report.sections:
                _show(section)
        step = "open the report to see the curves."
        if (record := report.sections[-1].stage.record) and record.finished:
            models = "judges" if record.trains_judge else "models"
            step = ending.shell("rubric-rm", "export", run, "--out", ending.unused(models, run))
        ending.finish(as_json, {"Report": report.path}, step)


def _fields(section: Section) -> dict[str, Any]:
    stage = section.stage
    return {
        "run": stage.folder,
        "step": stage.step,
        "finished": stage.record and stage.record.finished,
        "first": {curve.key: curve.first for curve in section.curves if curve.train},
        "last": {curve.key: curve.last for curve in section.curves if curve.train},
        "held_out": {curve.key: curve.held_out[-1][1] for curve in section.curves if curve.held_out},
        "signs": [asdict(sign) for sign in stage.signs],
        "warnings": section.warnings,
        "findings": section.findings,
    }


def _show(section: Section) -> None:
    out.print(f"{section.stage.name}: {section.stage.status}", style="bold")
    for curve in section.curves:
        out.print(f"  {curve.figure.title:<23}{curve.summary}")
    for warning in section.warnings:
        out.print(warning, style="yellow")
