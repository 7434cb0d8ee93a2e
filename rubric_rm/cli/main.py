"""The command's entry point."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rubric_rm import __version__
from rubric_rm.cli.commands import COMMANDS as COMMANDS
from rubric_rm.cli.commands import parser_of
from rubric_rm.cli.help import describe, paragraphs, write_sections
from rubric_rm.core.errors import INTERRUPTED, exit_on_error

TASKS = {
    "Get started": ("demo", "doctor"),
    "Prepare data": ("prepare", "prepare-grader", "prepare-traces", "distill", "filter"),
    "Train": ("recipes", "train", "report", "audit", "answer", "export"),
    "Measure and improve a judge": ("eval", "compare", "probe", "tune"),
    "Use a judge": ("judge", "label", "grade", "rubrics", "serve"),
}
for _module in ("demo", "measure", "prepare", "runs", "train", "use"):
    import_module(f"rubric_rm.cli.{_module}")  # each adds its commands


class _Parsers(Mapping[str, Any]):
    """Each command's parser, made when it is asked for, since that imports the command's job."""

    def __getitem__(self, name: str) -> Any:
        return parser_of(COMMANDS[name], name)

    def __iter__(self) -> Iterator[str]:
        return (name for names in TASKS.values() for name in names)

    def __len__(self) -> int:
        return sum(map(len, TASKS.values()))


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        vars(self)["commands"] = _Parsers()

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        describe(self, formatter)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))

        def row(name: str) -> tuple[str, str]:
            return name.ljust(width), paragraphs(COMMANDS[name].show.__doc__)[0]

        write_sections({task: list(map(row, names)) for task, names in TASKS.items()}, formatter)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Train, evaluate and use judge models that write a rubric and name the better of two responses.

    Each command has its own --help, with an example.

    Example: rubric-rm demo --out runs/demo
    """


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text need not fit the locale
    with exit_on_error():
        try:
            app(prog_name="rubric-rm")
        except SystemExit as end:
            if end.code == INTERRUPTED:  # typer has turned Ctrl-C into this, without a word
                raise KeyboardInterrupt from None
            raise
