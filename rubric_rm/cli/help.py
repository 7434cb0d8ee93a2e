"""How `--help` is laid out: commands by task, flags by section, and examples whole on one line."""

from __future__ import annotations

import inspect
from typing import Any

from typer.core import TyperCommand

EXAMPLE = "Example: "


def paragraphs(help: str | None) -> list[str]:
    """A command's description and examples. The first paragraph is its summary."""
    return [" ".join(part.split()) for part in inspect.cleandoc(help or "").split("\n\n")]


def describe(command: Any, formatter: Any) -> None:
    with formatter.indentation():
        for paragraph in paragraphs(command.help):
            formatter.write_paragraph()
            if paragraph.startswith(EXAMPLE):
                formatter.write(f"  {paragraph}\n")  # wrapped, it could not be pasted
            else:
                formatter.write_text(paragraph)


def write_sections(sections: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


class HelpCommand(TyperCommand):
    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        describe(self, formatter)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for flag in self.get_params(ctx):
            if not (row := flag.get_help_record(ctx)):
                continue
            if flag.param_type_name == "argument":
                sections["Arguments"].append((str(flag.metavar), row[1]))  # without the Python type that typer adds
            else:
                sections.setdefault(getattr(flag, "rich_help_panel", None) or "Options", []).append(row)
        write_sections(sections, formatter)
