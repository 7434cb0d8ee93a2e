"""The commands that put a judge to work: `judge`, `label`, `grade`, `rubrics` and `serve`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from rubric_rm.analysis.findings import listed
from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import notify, out
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option

if TYPE_CHECKING:
    from rubric_rm import Comparison
    from rubric_rm.grading import GradeSummary
    from rubric_rm.labelling import LabelSummary

Table = Iterator[tuple[str, str]]
_SYSTEMS_SHOWN, _TAGS_SHOWN, _MISSED_SHOWN = 20, 12, 3


@command("rubric_rm.judging.ranking:judge_pair")
def judge(run: Run) -> None:
    """Judge one pair, and show the rubric, the reasoning and the verdict.

    Example: rubric-rm judge --judge http://localhost:8000/v1 --prompt "What is 7 x 8?" --a 54 --b 56
    """
    from rubric_rm.judging.asking import remedy
    from rubric_rm.store.runner import how_to_use, parser_for

    comparison = run()
    run.fields.update(asdict(comparison))
    _show_comparison(comparison)
    if comparison.failure == "unparsable" and (parser := parser_for([comparison.text])):
        notify(f"The parser {parser} reads this output. {how_to_use(parser)}")
    elif comparison.failure:
        notify(remedy(comparison.failure, comparison.detail))
    elif run["probabilities"] and comparison.probability is None:
        notify("The judge gave no log-probabilities for its verdict. Use --votes with --temperature instead.")
    run.finish({}, "`rubric-rm label` judges a whole file, and `rubric-rm eval` scores the judge.")


def _show_comparison(comparison: Comparison) -> None:
    if comparison.swapped:
        out.print("This judgment saw the responses swapped: its A is your --b.\n", style="yellow")
    parts = {"Rubric": comparison.rubric, "Reasoning": comparison.reasoning}
    if comparison.failure or not any(parts.values()):
        parts = {"Output": comparison.text, "What went wrong": comparison.detail}
    for heading, text in parts.items():
        if text:
            out.print(heading, style="bold")
            out.print(text, end="\n\n")
    verdict = f"none ({comparison.failure.value})" if comparison.failure else comparison.verdict
    tally = ", ".join(f"{name} {count}" for name, count in comparison.votes.items() if count)
    if comparison.probability is not None:
        label = "A's share of the votes" if comparison.probability_from == "votes" else "Probability that A is better"
        out.print(f"{label}: {comparison.probability:.3f}")
    out.print(
        f"Verdict: {verdict}" + (f" (votes: {tally})" if sum(comparison.votes.values()) > 1 else ""), style="bold"
    )


@command("rubric_rm.labelling:label")
def label(run: Run) -> None:
    """Label pairs, rank lists of responses, find doubtful labels, or measure a win rate.

    Each pair is judged in both orders. It writes a verdict for each row, and training pairs that `prepare` reads.

    Example: rubric-rm label pairs.jsonl --judge judges/mine --out labels/mine --min-confidence 0.9
    """
    from rubric_rm.labelling import LABELS_FILE, PAIRS_FILE, REVIEW_FILE

    summary, folder = run(), run["out"]
    run.fields.update(summary.to_json(), out=str(folder))
    _show(run, summary.notes, _label_table(summary))
    outputs = {"Verdicts": folder / LABELS_FILE, "Pairs": folder / PAIRS_FILE}
    outputs |= {"Doubtful labels": folder / REVIEW_FILE} if summary.labelled else {}
    step = ending.shell("rubric-rm", "prepare", folder, "--out", ending.unused("datasets", folder))
    run.finish(outputs, step if summary.pairs else "read the verdicts to see why no pair was kept.")


def _label_table(summary: LabelSummary) -> Table:
    without = summary.rows - summary.decided - summary.ties
    yield "Rows", f"{summary.rows:,}: {summary.decided:,} decided, {summary.ties:,} tied, {without:,} without a verdict"
    if rate := summary.win_rate:
        basis = {
            "judge": "by the judge alone",
            "ppi++": f"by PPI++ with {rate.labels:,} human labels. The judge alone gives {rate.judge_alone:.2f}",
            "labels": f"by the rows' own labels. The judge gives {rate.judge_alone:.2f}",
        }[rate.method]
        figure = _figure(vars(rate) | {"score": rate.estimate})
        yield "Win rate", f"{figure}, for {rate.system} against {rate.against}, {basis}"
    elif summary.systems:
        yield "Share of wins", ""
        yield from [(f"  {name}", _figure(system)) for name, system in summary.systems.items()][:_SYSTEMS_SHOWN]
    if summary.labelled:
        bounded = _figure({"score": None, "interval": None, "bounds": summary.agreement_bounds})
        agreement = summary.agreement
        yield "Agreement", bounded if agreement is None else f"{agreement:.2f}% of {summary.labelled:,} labelled pairs"
        yield "To review", f"{summary.to_review:,} doubtful labels"
    yield "Training pairs", f"{summary.pairs:,}"


@command("rubric_rm.grading:grade")
def grade(run: Run) -> None:
    """Grade each response against a rubric of weighted criteria.

    It writes the grades, a summary and a page. Where the data has human labels for the criteria, it also says how well
    the judge agrees with them.

    Example: rubric-rm grade answers.jsonl --judge http://localhost:8000/v1 --out grades/mine
    """
    from rubric_rm.grading.grades import GRADES_FILE, REPORT_FILE

    summary = run()
    grades, report = run["out"] / GRADES_FILE, run["out"] / REPORT_FILE
    run.fields.update(summary.to_json(), grades=str(grades), report=str(report))
    _show(run, [*summary.findings, *summary.notes], _grade_table(summary))
    run.finish({"Grades": grades, "Report": report}, "open the report to read each response beside its criteria.")


def _grade_table(summary: GradeSummary) -> Table:
    yield "Score", f"{_figure(vars(summary))}, with {summary.scored:,} of {summary.responses:,} responses scored"
    commonest = sorted(summary.tags, key=lambda name: -summary.tags[name]["count"])[:_TAGS_SHOWN]
    for name in sorted(commonest):
        yield f"  {name}", f"{_figure(summary.tags[name])}, over {summary.tags[name]['count']:,}"
    if more := len(summary.tags) - len(commonest):
        yield f"  and {more} more tags", ""
    if agreement := summary.agreement:
        figure, people = _figure(vars(agreement) | {"score": agreement.balanced_f1}), agreement.human_balanced_f1
        beside = "" if people is None else f". People among themselves: {people:.2f}"
        yield "Balanced F1", f"{figure}, against {agreement.labels:,} human labels{beside}"
    for place, missed in enumerate(summary.most_missed[:_MISSED_SHOWN]):
        text = f"{'(a fault) ' * missed['fault']}{' '.join(missed['criterion'].split()):.80}"
        yield "" if place else "Most missed", f"{missed['missed']:,} of {missed['graded']:,}: {text}"
    yield "Failures", f"{sum(summary.failures.values()):,}"


@command("rubric_rm.rubric_writing:write_rubrics")
def rubrics(
    run: Run,
    format: Annotated[
        str | None,
        options.format("Here it must be a shared-rubric format.", default="the judge's own, else shared-rubric"),
    ] = None,
) -> None:
    """Write a rubric for each prompt.

    The rows are written again with a `rubric` column, and `grade`, `label`, `prepare` and `train` read that folder.

    Example: rubric-rm rubrics prompts.jsonl --judge http://localhost:8000/v1 --out rubrics/mine --from reference
    """
    from rubric_rm.formats import get_format
    from rubric_rm.rubric_writing import LEFT_OUT_FILE, RUBRICS_FILE

    if format and not get_format(format).writes_rubric_first:
        raise RubricRMError(f"The format {format} writes no rubric by itself. Use --format shared-rubric.")
    summary, folder = run(), run["out"]
    run.fields.update(summary.to_json(), out=str(folder))
    outputs = {"Rows with rubrics": folder / RUBRICS_FILE}
    table = [("Rubrics", f"{summary.written:,} for {summary.rows:,} rows")]
    if summary.criteria:
        table.append(("Criteria", f"{summary.criteria:.1f} in a rubric, on average"))
    causes = summary.failures | summary.skipped | {"not_recovered": summary.not_recovered}
    if left_out := listed(causes):
        table.append(("Left out", left_out))
        outputs["Rows left out"] = folder / LEFT_OUT_FILE
    if summary.saw_label:
        table.append(("Saw the label", f"{summary.saw_label:,}. Train on these, and never score a judge with them"))
    _show(run, summary.notes, iter(table))
    step = f"give {ending.shell(folder)} to `rubric-rm grade`, `label`, `prepare` or `train`."
    run.finish(outputs, step if summary.written else "read why the rows were left out.")


def _show(run: Run, notes: list[str], table: Table) -> None:
    run.show_notes(notes)
    console.show_table([*table, *console.usage(run.fields)])


def _figure(figures: Mapping[str, Any]) -> str:
    from rubric_rm.analysis.estimates import headline_text

    if (figures.get("unclipped_score") or 0) < 0:
        return f"0.00, clipped from {headline_text(figures['unclipped_score'], figures['unclipped_interval'])}"
    return headline_text(figures["score"], figures["interval"], figures.get("bounds"))


@command("rubric_rm.serving:serve")
def serve(
    run: Run,
    *,
    judge: Annotated[list[str] | None, options.judge("Repeat the flag with the URL of each replica.")] = None,
    config: Annotated[
        str | None, Option("FILE", "Reward settings in YAML, flat or as NeMo Gym nests them. Flags win over it.")
    ] = None,
    cohort_size: Annotated[
        int | None,
        Option("N", "How many samples of one prompt to wait for and compare: `num_rollouts_per_prompt`.", default="1"),
    ] = None,
    rubric: options.GivenRubric = None,
    format: options.FormatName = None,
    model: options.JudgeModel = None,
    max_new_tokens: Annotated[int | None, options.max_new_tokens(default="4096")] = None,
    temperature: Annotated[float | None, options.temperature(default="0.0")] = None,
    top_p: Annotated[float | None, options.top_p(default="1.0")] = None,
    concurrency: Annotated[int | None, options.concurrency(default="256")] = None,
    extra_body: options.ExtraBody = None,
    engine_args: options.EngineArgs = None,
) -> None:
    """Serve a judge's verdicts, grades and rewards over HTTP.

    /judge and /grade are for any program, /get_reward is for OpenRLHF, and /compare and /verify are for NeMo Gym. With
    --json, the object is printed as soon as the server listens.

    Example: rubric-rm serve --judge http://localhost:8000/v1 --cohort-size 8 --port 5000
    """
    from rubric_rm.policy_rewards import PolicyRewardConfig
    from rubric_rm.policy_rewards.loading import TOKEN_VARIABLE, server_token

    named = {name: value for name, value in run.values.items() if name in PolicyRewardConfig.model_fields}
    named |= {"judge": judge and ",".join(judge), "rubric": None, "rubric_file": rubric and str(rubric)}
    settings = PolicyRewardConfig.load(config, **named, num_rollouts_per_prompt=cohort_size)

    def announce(url: str) -> None:
        run.fields["url"] = url
        console.notify(
            f"Serving {run['reward']} rewards at {url}/get_reward, comparisons at /judge and grades at /grade"
        )
        request = ending.shell("curl", f"{url}/judge", "-d", '{"prompt": "What is 7 x 8?", "a": "54", "b": "56"}')
        run.finish({}, request + f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' * bool(server_token()))
        run.publish()

    run(config=settings, on_start=announce)
