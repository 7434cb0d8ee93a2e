"""One page about a training run: its findings, its curves, and whole groups from across its steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from rubric_rm.analysis.findings import Finding
from rubric_rm.analysis.pages import PageRows, write_page
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument
from rubric_rm.core.transcripts import conversation_of
from rubric_rm.formats.render import recover_pair, render_response
from rubric_rm.readers.rollouts import episode_of
from rubric_rm.runs.curves import Curve, curves_of, draw
from rubric_rm.runs.findings import findings, warnings_of
from rubric_rm.runs.folder import Stage, find_runs
from rubric_rm.runs.history import DAMAGED, Group, read_rollouts, spread_over

_REPORT_FILE = "report.html"
_SIGNATURE = b'<meta name="generator" content="rubric-rm report">'
_STEPS, _GROUPS = 12, 16
_LONGEST_TEXT, _LONGEST_PREVIEW = 6000, 160


@dataclass(frozen=True)
class Section:
    stage: Stage
    curves: list[Curve]
    warnings: list[str]
    findings: list[Finding]


@dataclass(frozen=True)
class Report:
    """What `write_report` wrote, with a section for each stage."""

    path: Path
    sections: list[Section]

    @property
    def findings(self) -> list[str]:
        """Each begins with its stage's name, where there are several."""
        is_alone = len(self.sections) == 1
        return [text if is_alone else f"{s.stage.name}: {text}" for s in self.sections for text in s.findings]


def write_report(
    run: Annotated[
        options.PathLike,
        argument("RUN", "The folder that `train`, `demo` or `eval` wrote. A training run may still be going."),
    ],
    out: Annotated[
        options.PathLike | None,
        options.out("Only an earlier report is replaced.", metavar="FILE", default="RUN/report.html"),
    ] = None,
    *,
    overlay: Annotated[
        Sequence[options.PathLike], Option("RUN", "Draw this run's curves in the same charts. Repeatable.")
    ] = (),
) -> Report:
    """Write the page for a run folder, or for each stage in a demo's, to `out`. It replaces only an earlier report."""
    folder = Path(run).expanduser()
    stages = [Stage.read(path) for path in find_runs(folder)]
    sections = [
        Section(each, curves_of(each.train, each.held_out), warnings_of(each), findings(each)) for each in stages
    ]
    others = {str(other): Stage.read(find_runs(Path(other).expanduser())[-1]) for other in overlay}
    overlaid = {name: {curve.key: curve for curve in curves_of(each.train, [])} for name, each in others.items()}

    def chart(section: Section, curve: Curve) -> str:
        more = overlaid if section is sections[-1] else {}
        lines = {name[-32:]: its[curve.key].train for name, its in more.items() if curve.key in its}
        return draw({"training": curve.train, "held-out": curve.held_out} | lines, curve.figure.unit)

    report, rows, notes = Report(_place(Path(out).expanduser() if out else folder), sections), PageRows(), list[str]()
    for row in _rows(stages, notes):
        rows.add(row)
    values = {"title": folder.resolve().name, "report": report, "chart": chart, "rows": rows, "notes": notes}
    try:
        report.path.parent.mkdir(parents=True, exist_ok=True)
        write_page(report.path, __package__, "report.html.j2", script="groups.js", **values)
    except OSError as error:
        message = f"Cannot write {report.path}: {error.strerror}. Choose another place with --out FILE."
        raise RubricRMError(message) from None
    return report


def _place(out: Path) -> Path:
    path = out / _REPORT_FILE if out.is_dir() else out
    if path.is_file():
        with path.open("rb") as file:
            if _SIGNATURE in file.read(512):
                return path
    if path.exists():
        raise RubricRMError(f"{path} exists, and is not a training report. Choose another file with --out.")
    return path


def _rows(stages: Sequence[Stage], notes: list[str]) -> Iterator[dict[str, Any]]:
    """The last steps come first, so a page that fills up still has them. No group is chosen for its rewards."""
    for stage in reversed(stages):
        for step in reversed(spread_over(stage.train, _STEPS)):
            try:
                groups = islice(read_rollouts(stage.folder, step), _GROUPS)
                yield from [page_row(step, group, group["samples"]) for group in groups]
            except DAMAGED:
                notes.append(f"Step {step}'s rollout file is damaged.")


def page_row(step: int, group: Group, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A group as `groups.js` shows it, with its best sample first."""
    pair = recover_pair(group["prompt"])
    turns = pair.conversation if pair else conversation_of(group["prompt"])
    request = next((turn.content for turn in reversed(turns) if turn.role == "user"), group["prompt"])
    shown = [_page_sample(group, sample) for sample in samples]
    return {
        "step": step,
        "request": _clipped(" ".join(request.split()), _LONGEST_PREVIEW),
        "prompt": _clipped(group["prompt"]),
        "samples": sorted(shown, key=lambda sample: (sample["reward"] is None, -(sample["reward"] or 0))),
    }


def _page_sample(group: Group, sample: Mapping[str, Any]) -> dict[str, Any]:
    judged, reward, verdict = sample.get("judged", {}), sample["reward"], sample.get("verdict")
    tags = [("flaw", name) for name in (sample.get("flaw"), judged.get("failure")) if name]
    if "verdict" in sample:
        outcome = {1: "right", 0: "wrong"}.get(sample["logs"].get("accuracy"), "")
        tags.insert(0, (outcome, f"{verdict} {outcome}") if verdict else ("wrong", "no verdict"))
    words = {True: "Met", False: "Not met", None: "No verdict"}
    asked = [c for c in judged.get("criteria", ()) if c["met"] is not None or c.get("failure")]
    reasons = [f"{words[c['met']]}: {c['criterion']} {c.get('reason', '')}" for c in asked]
    is_episode = "segments" in sample or "response" in judged
    return {
        "text": _clipped(render_response(episode_of(group, sample)) if is_episode else sample["completion"]),
        "reward": reward if reward is not None and abs(reward) < float("inf") else None,  # JSON has no NaN
        "score": sample.get("score"),
        "tags": tags + [("flaw", "truncated")] * bool(sample.get("truncated")),
        "reasons": _clipped("\n".join(reasons) or judged.get("reason") or ""),
    }


def _clipped(text: str, limit: int = _LONGEST_TEXT) -> str:
    """The middle goes, since an output's verdict and a prompt's responses come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
