"""The flags that several commands share. Each has one spelling, one metavar and one first sentence everywhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from rubric_rm.core.errors import RubricRMError


def option(metavar: str, help: str, *names: str, default: str = "", **settings: Any) -> Any:
    """A flag that takes a value. `default` says in words what holds without it."""
    return typer.Option(*names, metavar=metavar, help=help.strip(), show_default=default or True, **settings)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help.strip())


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def out(more: str = "", metavar: str = "DIR", default: str = "") -> Any:
    return option(metavar, f"Where to write the result. {more}", "--out", default=default)


def data(more: str, default: str = "") -> Any:
    return option("SOURCE", f"The data to train on. {more}", default=default)


def model(default: str = "") -> Any:
    return option("MODEL", "The model to start from, as a folder or a hub id.", default=default)


def split(default: str, more: str = "") -> Any:
    return option("NAME", f"The split to read. `A+B` joins two, and `all` takes every one. {more}", default=default)


def limit(more: str = "", *aliases: str, default: str = "all", **settings: Any) -> Any:
    return option("N", f"Take a random sample of this size. {more}", "--limit", *aliases, default=default, **settings)


def seed(more: str = "", **settings: Any) -> Any:
    return option("N", f"Fix all that is random. {more}", **settings)


def format(default: str = "", more: str = "") -> Any:
    help = (
        "The judge format, which is the prompt and the way that a verdict is read. Give its name, `guideline:FILE`, "
        "`custom:PARSER:FILE`, or a dataset's or a model's folder that records one."
    )
    return option("FORMAT", f"{help} {more}", default=default)


def both_orders(more: str) -> Any:
    return switch("--both-orders", f"Also take each pair with its responses swapped. {more}")


def max_tokens(more: str) -> Any:
    return option("N", f"Drop the rows that have more tokens than this. {more}")


def dry_run(more: str) -> Any:
    return switch("--dry-run", f"Say what would be done, and stop. {more}")


def push_to_hub(more: str = "") -> Any:
    return option("ID", f"Push the result to this repository of the Hub, with the token in HF_TOKEN. {more}")


Json = Annotated[bool, switch("--json", "Print one JSON object, alone, on standard output.")]
ResumedOut = Annotated[Path, out("After an interruption, the same command resumes there.")]
Split = Annotated[str | None, split("train, or the only one")]
Limit = Annotated[int | None, limit()]
Column = Annotated[
    list[str] | None,
    option(
        "ROLE=NAME",
        "Name the column that plays a role, as in `prompt=question` or `label=meta.vote`. `ROLE=X+Y` joins two "
        "columns, and `ROLE=` ignores one. Repeatable.",
    ),
]
Labels = Annotated[
    str | None,
    option(
        "FIRST/SECOND[/TIE]",
        "How the data spells its labels, as in `1/2/0`, or the ends of its scale, as in `1..5`.",
        default="read from the data",
    ),
]
Rubric = Annotated[
    Path | None,
    option("FILE", "Your own rubric, as text, JSON, YAML, CSV, TSV or a workbook. A row's own rubric wins over it."),
]
Pitfalls = Annotated[
    str,
    option(
        "RULE",
        "How the pitfalls in a rubric of Rubrics as Rewards count. With `faults` a negative weight subtracts, and with "
        "`paper` a pitfall adds 0.9, as in that paper.",
    ),
]
Validation = Annotated[float, option("SHARE", "The share of the prompts to hold out, from 0 to 1.")]
Tokenizer = Annotated[
    str | None,
    option("MODEL", "The model that will train on the data. Its tokens are counted, and its special ones are escaped."),
]
Overwrite = Annotated[bool, switch("--overwrite", "Replace a different result that is already at the destination.")]
Public = Annotated[bool, switch("--public", "With --push-to-hub, make the repository public and not private.")]
Device = Annotated[
    str,
    option(
        "DEVICE",
        "What to train on: `cpu`, `gpu` or `auto`, which follows RUBRIC_RM_DEVICE or else takes any GPU.",
    ),
]


def column_roles(columns: Sequence[str] | None) -> dict[str, str]:
    for column in columns or ():
        if "=" not in column:
            raise RubricRMError(f"--column is {column!r}. Write ROLE=NAME, as in --column prompt=question.")
    return {role.strip(): name for role, _, name in (column.partition("=") for column in columns or ())}


def check_push(repo_id: str | None, public: bool) -> None:
    from rubric_rm.hub import check_repo_id

    if repo_id is not None:
        check_repo_id(repo_id)
    elif public:
        raise RubricRMError("--public applies to a push. Pass --push-to-hub ID too.")
