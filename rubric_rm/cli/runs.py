"""The commands that look at what was trained: `report`, `audit`, `answer` and `export`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import out, show_findings
from rubric_rm.cli.measure import present
from rubric_rm.cli.prepare import check_push
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm.runs.report import Section


@command("rubric_rm.runs:write_report")
def report(run: Run) -> None:
    """Say what is wrong with a run, and draw its training curves.

    It writes one page with the curves and whole groups of samples. For an evaluation, it does what `eval --rescore`
    does.

    Example: rubric-rm report runs/judge
    """
    from rubric_rm.runs.folder import audit_findings

    folder = Path(run["run"])
    if (folder.expanduser() / "evaluation.json").is_file():
        from rubric_rm.evaluation import rescore

        if run["out"] or run["overlay"]:
            raise RubricRMError(f"{folder} is an evaluation, whose page stays in its folder. Drop --out and --overlay.")
        return present(run, rescore(folder), folder)
    written = run()
    run.fields.update(report=written.path, findings=written.findings, runs=[*map(_fields, written.sections)])
    show_findings(written.findings)
    for section in written.sections:
        out.print(f"{section.stage.name}: {section.stage.status}", style="bold")
        for curve in section.curves:
            out.print(f"  {curve.figure.title:<23}{curve.summary}")
        for warning in section.warnings:
            out.print(warning, style="yellow")
    stage, step = written.sections[-1].stage, "open the report to see the curves."
    if any(finding.severity != "note" for finding in audit_findings(stage)):
        step = "mend the reward and train again, or export the audit's best step."
    elif not stage.trains_judge and any(record.get("samples") for record in stage.train) and written.findings:
        step = ending.shell("rubric-rm", "audit", folder, "--judge", "ANOTHER_JUDGE")
    elif stage.record and stage.record.finished:
        models = "judges" if stage.trains_judge else "models"
        step = ending.shell("rubric-rm", "export", folder, "--out", ending.unused(models, folder))
    run.finish({"Report": written.path}, step)


def _fields(section: Section) -> dict[str, Any]:
    from rubric_rm.runs.findings import signs_of

    stage = section.stage
    return {
        "run": stage.folder,
        "step": stage.step,
        "finished": stage.record and stage.record.finished,
        "first": {curve.key: curve.first for curve in section.curves if curve.train},
        "last": {curve.key: curve.last for curve in section.curves if curve.train},
        "held_out": {curve.key: curve.held_out[-1][1] for curve in section.curves if curve.held_out},
        "signs": [sign._asdict() for sign in signs_of(stage)],
        "warnings": section.warnings,
        "findings": section.findings,
    }


@command("rubric_rm.runs:audit")
def audit(run: Run) -> None:
    """Score a policy run's saved answers with a second judge or rubric, to see if it is gaming its reward.

    It says where the reward and this score diverge, names the best step, and shows the answers that were overpaid.

    Example: rubric-rm audit runs/policy --judge http://localhost:8000/v1 --rubric audit.yaml
    """
    result = run()
    run.fields.update(result.to_json())
    show_findings(result.findings)
    if not result.findings:
        out.print("This judge's score gives no sign that the reward was gamed.\n")
    rows = [(str(step["step"]), _figure(step, "reward"), _figure(step, "score")) for step in result.steps]
    console.show_table([("Step", "Reward (95% interval)", "Score (95% interval)"), *rows], right=True)
    console.show_table([("Best step", str(result.best_step or "none")), *console.usage(run.fields)])
    run.show_notes(result.notes)
    run.finish({"Report": Path(result.out, "report.html")}, "open the report to see the answers that were overpaid.")


def _figure(step: dict[str, Any], key: str) -> str:
    return "none" if step[key] is None else "{:.3f} ({:.2f} to {:.2f})".format(step[key], *step[f"{key}_interval"])


@command("rubric_rm.answering:answer")
def answer(run: Run) -> None:
    """Have a policy answer prompts, to measure it against the one before training.

    Give one policy's answers to the next as its DATA. Then `grade` both folders and `compare` the grades, or `label`
    the pairs for a win rate. The flags for calling a judge apply to the policy.

    Example: rubric-rm answer prompts.jsonl --policy Qwen/Qwen2.5-7B-Instruct --out answers/before

    Example: rubric-rm answer answers/before --policy runs/policy/model --out answers/after
    """
    from rubric_rm.answering import ANSWERS_FILE, PAIRS_FILE

    summary, folder = run(), run["out"]
    run.fields.update(summary.to_json(), out=str(folder))
    run.show_notes(summary.notes)
    answered = f"{summary.answered:,} for {summary.rows:,} rows, {summary.truncated:,} cut off at the token limit"
    console.show_table([("Answers", answered), *console.usage(run.fields)])
    outputs, step = {"Answers": folder / ANSWERS_FILE}, f"give {ending.shell(folder)} to `rubric-rm answer` or `grade`."
    if summary.pairs:
        outputs["Pairs"], labels = folder / PAIRS_FILE, ending.unused("labels", folder)
        step = ending.shell("rubric-rm", "label", outputs["Pairs"], "--judge", "JUDGE", "--out", labels)
    run.finish(outputs, step)


@command("rubric_rm.runs:export")
def export(
    run: Run, push_to_hub: Annotated[str | None, options.push_to_hub()] = None, public: options.Public = False
) -> None:
    """Write a run's model as a folder to load, serve or publish.

    The folder holds the weights, with any LoRA adapter merged in, the judge's format and a model card.

    Example: rubric-rm export runs/judge --out judges/mine --push-to-hub me/judge
    """
    from rubric_rm.runs.exporting import push_export

    check_push(push_to_hub, public)
    done = run()
    run.fields.update(asdict(done))
    what = f"{done.source} (step {done.step}{', adapter merged' if done.merged_adapter else ''})"
    out.print(f"{done.out} already holds {what}." if done.unchanged else f"Exported {what}.")
    for warning in done.warnings:
        console.notify(warning)
    if push_to_hub:
        try:
            run.fields["url"] = push_export(done.out, push_to_hub, private=not public, overwrite=run["overwrite"])
        except RubricRMError as error:
            raise RubricRMError(f"{error}\nRunning the command again only pushes.") from None
        out.print(f"Pushed to {run.fields['url']} ({'public' if public else 'private'}).")
    server = ("rubric-rm", "serve", "--judge") if done.format else ("vllm", "serve")
    run.finish({"Model": done.out}, ending.shell(*server, done.out))
