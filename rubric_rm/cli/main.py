"""The command's entry point."""

from __future__ import annotations

import io
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rubric_rm import __version__, cli
from rubric_rm.cli.commands import COMMANDS, parser_of
from rubric_rm.cli.help import HelpCommand, describe, paragraphs, write_sections
from rubric_rm.core.errors import INTERRUPTED, exit_on_error

TASKS = {
    "Get started": ("demo", "doctor"),
    "Prepare data": ("prepare", "prepare-grader", "prepare-traces", "distill", "filter"),
    "Train": ("recipes", "train", "report", "audit", "export"),
    "Measure and improve a judge": ("eval", "compare", "probe", "tune"),
    "Use a judge": ("judge", "label", "grade", "rubrics", "serve"),
}

_OLD = {}
for _module in pkgutil.iter_modules(cli.__path__):
    if _module.name != "main":
        _loaded = import_module(f"rubric_rm.cli.{_module.name}")
        if (
            getattr(getattr(_loaded, "command", None), "__module__", "rubric_rm.cli.commands")
            != "rubric_rm.cli.commands"
        ):
            _OLD[_module.name.replace("_", "-")] = _loaded
_LISTED = {name for names in TASKS.values() for name in names}
TASKS["Train"] += tuple(name for name in COMMANDS if name not in _LISTED)
TASKS = {task: tuple(name for name in names if name in COMMANDS or name in _OLD) for task, names in TASKS.items()}


class _Parsers(Mapping[str, Any]):
    """Each command's parser, made when it is asked for, since that imports the command's job."""

    def __getitem__(self, name: str) -> Any:
        if name not in COMMANDS:
            old = typer.Typer(add_completion=False, rich_markup_mode=None)
            context = getattr(_OLD[name], "CONTEXT", None)
            old.command(name, cls=HelpCommand, context_settings=context)(_OLD[name].command)
            return typer.main.get_command(old)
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
            return name.ljust(width), paragraphs(
                (COMMANDS[name].show if name in COMMANDS else _OLD[name].command).__doc__
            )[0]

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
