"""commands.md, from the same declarations as `--help`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import typer

from docs_tools.markdown import code, fenced, page, prose, table
from rubric_rm.cli.help import EXAMPLE, paragraphs
from rubric_rm.cli.main import TASKS, app
from rubric_rm.core.options import CALLING_A_JUDGE as SECTION
from rubric_rm.readers.columns import ROLES
from rubric_rm.readers.sources import TEXT_OPTIONS

Row = tuple[str, str, str]
_HEADINGS = ("Flag", "Default", "Meaning")
_LINK = f"[flags for calling a judge](#{SECTION.lower().replace(' ', '-')})"
_INTRODUCTION = """\
Every command takes `--help` and `--json`. With `--json` it prints one JSON object, alone, on standard output, and all
else goes to standard error. Without it, a command ends by naming its output and the usual next step. A mistake in the
input ends it with one message and a status other than 0. `rubric-rm --version` prints the version."""


def write() -> str:
    commands: dict[str, Any] = vars(typer.main.get_command(app))["commands"]
    # What most commands say is given once. One that differs keeps its own row.
    counts = Counter(_row(flag) for command in commands.values() for flag in command.params if _calls_judge(flag))
    usual = {row[0]: row for row, count in reversed(counts.most_common()) if count > 1}
    shared = [row for row in counts if usual.get(row[0]) == row]
    overview = [
        ("" if place else task, f"[`{name}`](#rubric-rm-{name})", paragraphs(commands[name].help)[0])
        for task, names in TASKS.items()
        for place, name in enumerate(names)
    ]
    blocks = [_INTRODUCTION, table(("Task", "Command", "What it does"), overview)]
    for task, names in TASKS.items():
        blocks += [f"## {task}", *(block for name in names for block in _command(name, commands[name], shared))]
    callers = [name for name, command in commands.items() if _takes_all(command, shared)]
    blocks += [f"## {SECTION}", f"These belong to {code(*callers)}.", table(_HEADINGS, shared)]
    return page("Commands", *blocks, *_sources())


def _command(name: str, command: Any, shared: list[Row]) -> Iterator[str]:
    yield f"### rubric-rm {name}"
    described = paragraphs(command.help)
    yield from (prose(part) for part in described if not part.startswith(EXAMPLE))
    yield fenced("bash", "\n".join(part.removeprefix(EXAMPLE) for part in described if part.startswith(EXAMPLE)))
    given_once = shared if _takes_all(command, shared) else []
    flags = sorted(command.params, key=lambda flag: flag.param_type_name != "argument")
    if rows := [_row(flag) for flag in flags if "--json" not in flag.opts and _row(flag) not in given_once]:
        yield table(_HEADINGS, rows)
    if given_once:
        yield f"It also takes the {_LINK}."


def _calls_judge(flag: Any) -> bool:
    return bool(flag.rich_help_panel == SECTION)


def _takes_all(command: Any, shared: list[Row]) -> bool:
    return sum(map(_calls_judge, command.params)) == len(shared)


def _row(flag: Any) -> Row:
    if flag.param_type_name == "argument":
        names = [flag.metavar + "..." * (flag.nargs != 1)]
    else:
        names = [name if flag.is_flag else f"{name} {flag.metavar}" for name in (*flag.opts, *flag.secondary_opts)]
    variable = f" It is also read from {flag.envvar}." if flag.envvar else ""
    return code(*names), _default(flag), flag.help + variable


def _default(flag: Any) -> str:
    if flag.required:
        return "required"
    if isinstance(flag.show_default, str):
        return flag.show_default
    if isinstance(flag.default, bool):
        return "on" if flag.default else "off" * bool(flag.secondary_opts)
    return "" if flag.default is None else code(flag.default) if isinstance(flag.default, str) else str(flag.default)


def _sources() -> Iterator[str]:
    yield "## Columns and source options"
    yield f"`--column ROLE=NAME` knows these roles: {code(*ROLES)}."
    yield "Options for one source follow its name, as in `SOURCE::key=value,key=value`, and win over the flags."
    as_flags = [key for key in TEXT_OPTIONS if key != "decimal"]
    yield table(
        ("Key", "Meaning"),
        [
            (code("count"), "Take this many pairs, at random, after all other drops."),
            (
                code("weight"),
                "This source's part of the mix in `prepare`. The result is the largest mix in that ratio that repeats "
                "no pair. A source with neither `count` nor `weight` then has the weight 1.",
            ),
            (code(*as_flags, "max_pixels"), "The same as the flag of `prepare` with that name."),
            (code("decimal"), "The decimal mark of the scores, which is `point` or `comma`."),
            ("A role, such as `prompt`", "The same as `--column`."),
        ],
    )
