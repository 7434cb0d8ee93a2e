"""The commands that make a dataset: `prepare`, `prepare-grader`, `prepare-traces`, `distill` and `filter`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rubric_rm.analysis.findings import listed
from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command, parser_of
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError, exit_on_error, printable
from rubric_rm.core.options import Option, json_object

if TYPE_CHECKING:
    from rubric_rm.data import Prepared
    from rubric_rm.data.distillation import Estimate

_SOURCES_SHOWN = 12


@command("rubric_rm.data:prepare", optional=["sources"])
def prepare(
    run: Run,
    push_to_hub: Annotated[
        str | None, options.push_to_hub("Without a SOURCE, the dataset that is already in --out is pushed.")
    ] = None,
    public: options.Public = False,
) -> None:
    """Turn preference data into a dataset that a judge trains on.

    It recognises the layout, drops and lists the rows that give no pair, holds out some prompts, and says what could
    give the labels away.

    Example: rubric-rm prepare preferences.jsonl --out datasets/mine
    """
    check_push(push_to_hub, public)
    if run["sources"] or not push_to_hub:
        summary = run(sources=run["sources"] or [])
        run.fields.update(asdict(summary))
        _show(summary)
    else:
        run.fields.update(_recorded(run["out"]))
    if push_to_hub:
        run.fields["url"] = _push(run["out"], push_to_hub, public, run["overwrite"])
    run.finish({"Dataset": run["out"]}, ending.plan_grpo(run["out"]))


def check_push(repo_id: str | None, public: bool) -> None:
    from rubric_rm.hub import check_repo_id

    if repo_id is not None:
        check_repo_id(repo_id)
    elif public:
        raise RubricRMError("--public applies to a push. Pass --push-to-hub ID too.")


def run_recipe(*arguments: str) -> None:
    """Run `prepare` with `arguments` and then the program's own, whose flags override and whose sources replace them.

    A source that replaces another keeps that one's `::` options, unless it has its own.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    help = (
        f"Run: rubric-rm prepare {shlex.join(arguments)}\n\nFlags override these. Local copies of the sources, given "
        "in the same order, take their places.\n\nExample: add --out datasets/mine"
    )
    parser = parser_of(prepare, "prepare", help)
    words = [*arguments, *sys.argv[1:]]
    named, every = (
        list(parser.make_context("prepare", list(given), resilient_parsing=True).params["sources"] or ())
        for given in (arguments, words)
    )
    with exit_on_error():
        if copies := every[len(named) :]:
            if len(copies) != len(named):
                raise RubricRMError(
                    f"This script reads {len(named)} sources, and was given {len(copies)}. Give a local copy or the "
                    f"hub id for each, in this order: {', '.join(name.partition('::')[0] for name in named)}."
                )
            for name, copy in zip(named, copies, strict=True):
                words.remove(name)
                words[words.index(copy)] += "" if "::" in copy else "".join(name.partition("::")[1:])
        parser.main(words)


def _recorded(folder: Path) -> dict[str, Any]:
    from rubric_rm.readers.sources import read_manifest

    if (manifest := read_manifest(folder)) is None:
        raise RubricRMError(f"{folder} is not a prepared dataset. Give the sources to prepare it from.")
    return {key: manifest.get(key) for key in ("rows_read", "pairs", "dropped", "warnings", "fingerprint")}


def _push(folder: Path, repo_id: str, public: bool, overwrite: bool) -> str:
    from rubric_rm.data import push_dataset

    try:
        url = push_dataset(folder, repo_id, private=not public, overwrite=overwrite)
    except RubricRMError as error:
        again = ["rubric-rm", "prepare", "--out", str(folder), "--push-to-hub", repo_id]
        again += ["--public"] * public + ["--overwrite"] * overwrite
        raise RubricRMError(f"{error}\nTo push without preparing again: {shlex.join(again)}") from None
    console.out.print(f"Pushed to {url} ({'public' if public else 'private'}).")
    return url


def _show(summary: Prepared) -> None:
    from rubric_rm.data.auditing import audit_table
    from rubric_rm.data.writer import REJECTED_FILE

    compared = f", which hold {summary.comparisons:,} comparisons," if summary.comparisons != summary.rows_read else ""
    lines = [f"Read {summary.rows_read:,} rows{compared} and kept {summary.pairs:,} pairs."]
    for source, sentences in summary.readings.items():
        lines += [f"{source}: {sentence}" for sentence in sentences]
    if summary.dropped:
        lines.append(f"Dropped {listed(summary.dropped)}. Each is listed in {summary.out / REJECTED_FILE}.")
    for source, splits in summary.unread_splits.items():
        lines.append(f"Did not read these splits of {source}: {', '.join(splits)}. --split chooses them.")
    table = audit_table(summary.audit)
    if len(summary.audit["sources"]) > 1:
        sources = list(summary.audit["sources"].items())[:_SOURCES_SHOWN]
        table[2:2] = [(f"  {name:.40}", f"{s['longer_wins']:.1%} of {s['pairs']:,}") for name, s in sources]
    console.out.print("\n".join(printable(line.replace("\n", " ")) for line in lines))
    console.show_table([("", ""), *((f"  {check}", found) for check, found in table), ("", "")])
    sizes = " and ".join(f"{count:,} {name}" for name, count in summary.splits.items())
    console.out.print(f"The dataset holds {sizes} rows.")
    for warning in summary.warnings:
        console.err.print(f"Warning: {warning}")


@command("rubric_rm.grading:prepare_grader")
def prepare_grader(run: Run) -> None:
    """Turn labelled criteria into a dataset that a grader trains on.

    Each criterion becomes one row, with the prompt that `grade` will show the grader. The labels may be people's, or
    the verdicts of a larger grader.

    Example: rubric-rm prepare-grader labelled_answers.jsonl --mode token --out datasets/grader
    """
    from rubric_rm.grading.training_data import HELD_OUT_FILE

    made, folder = run(), run["out"]
    run.fields.update(made.to_json(), out=str(folder))
    run.show_notes(made.notes)
    console.show_table(
        [
            ("Criteria", f"{made.train:,} to train on and {made.validation:,} held out"),
            ("Met", f"{made.met / (made.train + made.validation):.0%}"),
            ("Left out", f"{made.unlabelled:,} without a label, and {made.undecided:,} with a split vote"),
        ]
    )
    outputs = {"Dataset": folder}
    if made.validation:
        outputs["Held-out rows, to give `grade` with the trained grader"] = folder / HELD_OUT_FILE
    run.finish(outputs, ending.plan_training("grader_token" if run["mode"] == "token" else "grader_grpo", folder))


@command("rubric_rm.data:prepare_traces")
def prepare_traces(run: Run) -> None:
    """Turn labelled criteria into a cold start for a judge of pairs.

    Each trace names a criterion, checks two responses to one prompt against it, and concludes. It needs no teacher and
    no preference label. Pairs for GRPO are written too: those that the criteria's points decide, and those of the
    traces, each with its criterion as the rubric.

    Example: rubric-rm prepare-traces labelled_answers.jsonl --out datasets/traces
    """
    from rubric_rm.data.writer import BY_CRITERION_FILE, PREFERENCES_FILE

    made = run()
    run.fields.update(asdict(made))
    run.show_notes(made.notes)
    console.show_table(
        [
            ("Traces", f"{made.pairs:,} pairs in both orders, from {made.responses:,} responses"),
            ("Criteria", f"{made.criteria:,}"),
            ("Left out", f"{made.unlabelled:,} criteria without a label"),
            ("Preferences", f"{made.preferences:,}"),
        ]
    )
    outputs = {"Dataset": made.out, "Preferences, to give `prepare`": made.out / PREFERENCES_FILE}
    outputs["Pairs with rubrics, to mix with those"] = made.out / BY_CRITERION_FILE
    run.finish(outputs, ending.plan_training("criteria_sft", made.out))


@command("rubric_rm.data.distillation:distill")
def distill(
    run: Run,
    second: Annotated[
        str | None,
        Option(
            "JUDGE",
            "The judge that writes the second pass. A server's key is read from RUBRIC_RM_SECOND_API_KEY.",
            flag="--second-teacher",
            default="the first teacher",
        ),
    ] = None,
    second_teacher_model: Annotated[str | None, Option("NAME", "The second teacher's name on its server.")] = None,
    second_extra_body: Annotated[
        Mapping[str, Any] | None,
        Option("JSON", "Fields to add to each request to the second teacher, as a JSON object.", parse=json_object),
    ] = None,
) -> None:
    """Have a stronger judge write the judgments for a supervised cold start.

    This teacher first judges each pair without its label. Where it misses, a second pass shows it the true verdict.
    The judgments that are well formed and right become a dataset of traces.

    Example: rubric-rm distill datasets/mine --judge http://localhost:8000/v1 --out datasets/traces --share 0.12
    """
    from rubric_rm.clients.loading import is_url, second_key_variables
    from rubric_rm.data.distillation import Estimate
    from rubric_rm.data.writer import REJECTED_FILE

    names = run["teacher"], second or run["teacher"]
    say = console.out.print if run["dry_run"] else console.notify
    with ExitStack() as stack:

        def load(name: str, **flags: Any) -> Any:
            # With one teacher on a server and the other local, the flags for local models are the latter's.
            flags |= {"backend": "auto", "engine_args": None} if is_url(name) and not all(map(is_url, names)) else {}
            return stack.enter_context(run.load("teacher", name, **flags))

        teachers = {"teacher": load(names[0])}
        if second or second_teacher_model or second_extra_body:
            teachers["second_teacher"] = load(
                names[1],
                model=second_teacher_model or (None if second else run["model"]),
                extra_body=second_extra_body or (None if second else run["extra_body"]),
                key_variables=second_key_variables(*names),
            )
        done = run(**teachers, on_estimate=lambda estimate: say(_describe(estimate, run["max_new_tokens"])))
    if isinstance(done, Estimate):
        calls = done.first_pass_calls + done.most_second_pass_calls
        run.fields.update(calls=calls, prompt_tokens=done.prompt_tokens, reused=done.saved_calls, estimate=asdict(done))
        return run.finish({}, "run the same command without --dry-run.")
    run.fields.update(asdict(done))
    blind, hinted = done.kept["blind"], done.kept["hinted"]
    console.out.print(f"Kept {blind + hinted:,} traces: {blind:,} blind, {hinted:,} from the second pass.")
    if done.first_pass_misses:
        console.out.print(f"The first pass missed {listed(done.first_pass_misses)}.")
    if done.dropped:
        console.out.print(f"Dropped {listed(done.dropped)}. Each is listed in {done.out / REJECTED_FILE}.")
    for warning in done.warnings:
        console.notify(f"Warning: {warning}")
    run.finish({"Dataset": done.out}, ending.plan_training("sft_traces", done.out))


def _describe(estimate: Estimate, max_new_tokens: int) -> str:
    rows = f" ({estimate.rows:,} rows, with both orders)" if estimate.rows != estimate.pairs else ""
    lines = [f"Taking {estimate.pairs:,} of {estimate.available:,} pairs{rows}, in the {estimate.format} format."]
    lines += estimate.readings
    if estimate.skipped:
        lines.append(f"Skipped {listed(estimate.skipped)}.")
    if estimate.saved_calls:
        lines.append(f"{estimate.saved_calls:,} answers are saved already.")
    lines.append(
        f"To make: {estimate.first_pass_calls:,} blind calls (about {estimate.prompt_tokens:,} prompt tokens), then "
        f"at most {estimate.most_second_pass_calls:,} for the misses. Each may write {max_new_tokens:,} tokens."
    )
    return "\n".join(lines)


@command("rubric_rm.data.difficulty:filter_by_difficulty")
def filter_(run: Run) -> None:
    """Drop the training pairs that a judge always or never gets right.

    GRPO learns nothing from such a pair, since all its samples earn the same. Give the judge that training will start
    from. Held-out rows are copied whole.

    Example: rubric-rm filter datasets/mine --judge runs/cold_start/model --out datasets/hard
    """
    from rubric_rm.clients.loading import is_url

    done = run()
    run.fields.update(asdict(done))
    run.show_notes(done.notes)
    accuracy = "" if done.accuracy is None else f"The judge was right {done.accuracy:.1f}% of the time. "
    console.out.print(f"{accuracy}Kept {done.pairs:,} pairs; dropped {listed(done.dropped) or 'none'}.")
    start = () if is_url(run["judge"]) else ("--model", Path(run["judge"]))
    run.finish({"Dataset": done.out}, ending.plan_grpo(done.out, *start))
