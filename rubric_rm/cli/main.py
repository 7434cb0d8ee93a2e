"""The command's entry point."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from rubric_rm import __version__
from rubric_rm.cli.help import Command, Commands
from rubric_rm.core.errors import INTERRUPTED, exit_on_error

TASKS = {
    "Get started": ("demo", "doctor"),
    "Prepare data": ("prepare", "prepare-grader", "distill", "filter"),
    "Train": ("recipes", "train", "report", "export"),
    "Measure a judge": ("eval", "compare", "probe"),
    "Use a judge": ("judge", "label", "grade", "rubrics", "serve"),
}
app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

for _task, _names in TASKS.items():
    for _name in _names:
        _module = import_module(f"rubric_rm.cli.{_name.replace('-', '_')}")
        _context = getattr(_module, "CONTEXT", None)
        app.command(_name, cls=Command, rich_help_panel=_task, context_settings=_context)(_module.command)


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
