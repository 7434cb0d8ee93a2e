"""`rubric-rm tune`."""

from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command


@command("rubric_rm.tuning:tune")
def tune(run: Run) -> None:
    """Fit a judge to your labels, and make it cheaper, without training.

    It learns a rulebook from the judge's mistakes, calibrates its probabilities, and puts a cheap judge in front of it.
    A part that does not help is left out. The folder is then a judge, which every command takes.

    Example: rubric-rm tune pairs.jsonl --judge http://localhost:8000/v1 --out judges/tuned
    """
    tuned, folder = run(), run["out"]
    run.fields.update(tuned.to_json(), out=str(folder))
    console.show_notes(tuned.notes, run.as_json)
    console.show_table([*((part.capitalize(), said) for part, said in tuned.parts.items()), *console.usage(run.fields)])
    if tuned.rulebook:
        console.out.print(f"\n{tuned.rulebook}", end="")
    rows = [(f"{tuned.held_out:,} held-out pairs", "Score", "Brier score", "Tokens a pair", "To the dear judge")]
    for name, each in (("Before", tuned.before), ("After", tuned.after)):
        brier = "none" if each["brier"] is None else f"{each['brier']:.3f}"
        score = console.with_interval(each["score"], each["interval"])
        rows.append((name, score, brier, f"{each['tokens_per_pair']:,.0f}", f"{each['dear']:.0f}%"))
    console.out.print()
    console.show_table(rows, right=True)
    verdict = "better" if tuned.is_better else "worse" if tuned.interval[1] < 0 else "not measurably better or worse"
    change = "{:+.1f} points ({:+.1f} to {:+.1f})".format(tuned.change, *tuned.interval)
    console.out.print(f"The change is {change}, so the tuned judge is {verdict}.")
    step = f"give --judge {ending.shell(folder)} to `rubric-rm label`, `eval`, `serve` or `train`."
    run.finish({"Judge": folder}, step if tuned.kept else "no part helped. Label more pairs, or try another judge.")
