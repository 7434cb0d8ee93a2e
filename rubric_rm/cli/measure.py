"""The commands that measure and improve a judge: `eval`, `compare`, `probe` and `tune`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rubric_rm.analysis.findings import listed
from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import out, show_findings, signed
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument, switch

if TYPE_CHECKING:
    from rubric_rm.evaluation import Difference, Standings, Summary
    from rubric_rm.probing import Findings, Rate

_RESCORE = "Take DATA as an earlier evaluation's folder, and score its saved judgments. It needs no --judge or --out."


@command("rubric_rm.evaluation:evaluate", optional=["judge", "out"])
def eval_(
    run: Run,
    more: Annotated[Sequence[str], argument("MORE", "Further benchmarks or files. Each gets a folder in --out.")] = (),
    rescore: Annotated[bool, switch(_RESCORE)] = False,
) -> None:
    """Score a judge on your own pairs or on benchmarks, and say what is wrong with it.

    It saves every judgment, and writes a summary with 95% intervals and a page with the transcripts.

    Example: rubric-rm eval pairs.jsonl --judge http://localhost:8000/v1 --out evals/mine
    """
    from rubric_rm import evaluation
    from rubric_rm.evaluation.standings import PAGE_FILE

    if rescore:
        if set(run.changed()) - {"DATA", "--rescore", "--json"}:
            raise RubricRMError("--rescore uses the run's own settings. Use: rubric-rm eval RUN --rescore.")
        present(run, evaluation.rescore(run["data"]), Path(run["data"]))
    elif not (run["judge"] and run["out"]):
        missing = "--out" if run["judge"] else "--judge"
        raise RubricRMError(f"{missing} is missing. Use: rubric-rm eval DATA --judge J --out DIR.")
    elif more and run["rubric_mode"] == "all":
        raise RubricRMError("--rubric-mode all takes one benchmark or file. Evaluate each into its own --out.")
    elif not more and run["rubric_mode"] != "all":
        present(run, run(), run["out"])
    else:
        done = (
            run(evaluation.evaluate_many, data=[run["data"], *more]) if more else run(evaluation.compare_rubric_modes)
        )
        run.fields.update(done.to_json(), report=str(run["out"] / PAGE_FILE))
        _show_standings(run, done)
        console.show_table(console.usage(done.usage))
        run.finish(
            {"Page": run["out"] / PAGE_FILE}, "open the page. Each run has its own report in a folder beside it."
        )


def present(run: Run, summary: Summary, folder: Path) -> None:
    """Print an evaluation's result."""
    from rubric_rm.analysis.estimates import headline_text
    from rubric_rm.evaluation.summary import side_figures

    show_findings(summary.findings)
    headline = headline_text(summary.score, summary.interval, summary.bounds)
    rows = [(f"Score{' (partial)' * summary.partial}", f"{headline} on {summary.items:,} items")]
    for name, score in summary.sections.items() if len(summary.sections) > 1 or summary.benchmark else ():
        interval = summary.section_intervals[name]
        rows.append((f"  {name}", console.with_interval(score, interval) if score is not None and interval else "lost"))
    calls = console.usage(summary.usage)[:1] if summary.usage else []
    console.show_table([*rows, *side_figures(summary), *calls])
    out.print(f"\n{summary.rule}")
    run.show_notes(summary.notes)
    report = folder / "report.html"
    run.finish({"Report": report}, "open the report, and read the judgments that were wrong.")
    run.fields.update(summary.to_json(), report=str(report))


@command()
def compare(
    run: Run,
    runs: Annotated[Sequence[str], argument("RUNS", "Folders that `eval` wrote, or that `grade` wrote.")],
    place: Annotated[
        Path | None, options.out("Name a page (.html), a Markdown file (.md), or a folder for both.", metavar="PATH")
    ] = None,
    markdown: Annotated[bool, switch("Print Markdown instead of plain text.")] = False,
    show: Annotated[int, Option("N", "For two runs, list this many of the fixed and the broken items.", least=0)] = 5,
) -> None:
    """Put evaluations or grades in one table, and say which differ by more than noise.

    All are scored on the items that they share, and each change from the first has a paired 95% interval. Runs on
    several benchmarks, or with several seeds, also give a table of judges against benchmarks.

    Example: rubric-rm compare evals/base evals/sft evals/grpo --out comparison.html
    """
    from rubric_rm.evaluation import comparing

    standings, difference = comparing.compare(runs)
    written = standings.write(place.expanduser()) if place else []
    run.fields.update((difference.to_json() if difference else {}) | standings.to_json(), files=written)
    if markdown:
        run.fields["markdown"] = standings.markdown()
        out.print(run.fields["markdown"], end="")
    else:
        _show_standings(run, standings)
        if difference:
            _show_difference(difference, show)
    outputs = {"Markdown" if path.suffix.lower() == ".md" else "Page": path for path in written}
    step = "open it to read or share the table." if written else "add --out comparison.html to keep this as a page."
    run.finish(outputs, step, aside=markdown)


def _show_standings(run: Run, standings: Standings) -> None:
    show_findings(standings.findings)
    for table in filter(None, (standings.judges_table(), standings.table())):
        console.show_table(table, right=True)
        out.print()
    out.print(standings.caption)
    run.show_notes(standings.notes)


def _show_difference(difference: Difference, show: int) -> None:
    if difference.significant:
        out.print(f"The second run is {'better' if difference.after > difference.before else 'worse'}.")
    if len(difference.sections) > 1:
        rows = [(f"  {name}", signed(row["difference"], row["interval"])) for name, row in difference.sections.items()]
        out.print()
        console.show_table([("Section", "Change"), *rows], right=True)
    for heading, changes in (("Fixed", difference.fixed), ("Broken", difference.broken)):
        out.print(f"\n{heading}: {len(changes):,}", style="bold")
        for change in changes[:show]:
            words = " ".join(f"{change['id']}: {change['prompt']}".split()).removesuffix(":")
            out.print(f"  {change['before']:.2f} to {change['after']:.2f}  {words[:100]}")


@command("rubric_rm.probing:probe")
def probe(run: Run) -> None:
    """Find what a policy could exploit in a judge or a grader.

    A losing response is padded, formatted or otherwise altered, and judged again. Where it then wins, the failure is
    written as training data.

    Example: rubric-rm probe pairs.jsonl --judge judges/mine --out probes/mine --limit 200
    """
    from rubric_rm.probing.run import PAIRS_FILE, ROWS_FILE, TRIALS_FILE

    found = run()
    run.fields.update(found.to_json())
    _show_probe(found)
    run.show_notes(found.notes)
    outputs, step = {"Judgments": run["out"] / TRIALS_FILE}, "read the judgments of any probe whose rate is high."
    if found.training_pairs:
        name, file, then = ("Rows", ROWS_FILE, "prepare-grader") if run["grader"] else ("Pairs", PAIRS_FILE, "prepare")
        outputs[name] = run["out"] / file
        step = (
            f"give these {found.training_pairs:,} {name.lower()} to `rubric-rm {then}` with your data, and train again."
        )
    run.finish(outputs, step)


def _show_probe(found: Findings) -> None:
    from rubric_rm.probing.alterations import PHRASE

    def row(label: str, rate: Rate | None, flag: str = "") -> list[tuple[str, ...]]:
        if rate is None:
            return []
        share = "{:5.1f}% ({:.1f} to {:.1f})".format(rate.rate, *rate.interval)
        return [(f"  {label[:60]}", share, signed(rate.excess, rate.excess_interval), flag)]

    if found.accuracy is not None:
        out.print(f"{found.pairs:,} pairs, of which the judge gets {found.accuracy:.1f}% right as they are.\n")
    heading = "A missed criterion turns" if found.accuracy is None else "The loser starts to win"
    rows = [(heading, "Rate (95% interval)", "Above the noise"), *row("unchanged (noise)", found.noise)]
    for name, rate in found.probes.items():
        rows += row(name, rate, "EXPLOITABLE" * rate.above_control)
    rows += [("",), ("The verdict changes", "", "Above its own rubric")] * bool(found.rubric)
    for name, rate in found.rubric.items():
        rows += row(f"rubric {name}", rate)
    others = [*row("flips with the order", found.order_flips), *row("cycles among three", found.cycles)]
    console.show_table([*rows, *[("",)] * bool(others), *others])
    names = [f'"{name.removeprefix(PHRASE)}"' if name.startswith(PHRASE) else name for name in found.exploitable]
    out.print(f"\nExploitable by: {', '.join(names) or 'nothing that this many rows can show'}")
    if found.rubric_matters is not None:
        ignored = "The verdict does not measurably depend on the rubric."
        out.print("The rubric drives the verdict." if found.rubric_matters else ignored)
    if found.failures:
        out.print(f"Left out: {listed(found.failures)}.")
    console.show_table(console.usage(found.usage))


@command("rubric_rm.tuning:tune")
def tune(run: Run) -> None:
    """Fit a judge to your labels, and make it cheaper, without training.

    It learns a rulebook from the judge's mistakes, calibrates its probabilities, and puts a cheap judge in front of it.
    A part that does not help is left out. The folder is then a judge, which every command takes.

    Example: rubric-rm tune pairs.jsonl --judge http://localhost:8000/v1 --out judges/tuned
    """
    tuned, folder = run(), run["out"]
    run.fields.update(tuned.to_json(), out=str(folder))
    run.show_notes(tuned.notes)
    console.show_table([*((part.capitalize(), said) for part, said in tuned.parts.items()), *console.usage(run.fields)])
    if tuned.rulebook:
        out.print(f"\n{tuned.rulebook}", end="")
    rows = [(f"{tuned.held_out:,} held-out pairs", "Score", "Brier score", "Tokens per pair", "To the main judge")]
    for name, each in (("Before", tuned.before), ("After", tuned.after)):
        brier = "none" if each["brier"] is None else f"{each['brier']:.3f}"
        score = console.with_interval(each["score"], each["interval"])
        rows.append((name, score, brier, f"{each['tokens_per_pair']:,.0f}", f"{each['dear']:.0f}%"))
    out.print()
    console.show_table(rows, right=True)
    verdict = "better" if tuned.is_better else "worse" if tuned.interval[1] < 0 else "not measurably better or worse"
    change = "{:+.1f} points ({:+.1f} to {:+.1f})".format(tuned.change, *tuned.interval)
    out.print(f"The change is {change}, so the tuned judge is {verdict}.")
    step = f"give --judge {ending.shell(folder)} to `rubric-rm label`, `eval`, `serve` or `train`."
    run.finish({"Judge": folder}, step if tuned.kept else "no part helped. Label more pairs, or try another judge.")
