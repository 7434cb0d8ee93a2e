"""Options, declared once: in the signature of the function that takes them.

A parameter that is annotated with an `Option` is a Python keyword, a flag of the function's command and a row of the
reference. The options that several commands share are below, so that each has one spelling and one first sentence.
"""

from __future__ import annotations

import inspect
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

from rubric_rm.core.errors import RubricRMError

P = ParamSpec("P")
R = TypeVar("R")
CALLING_A_JUDGE = "Flags for calling a judge"


@dataclass(frozen=True, eq=False)
class Option:
    """`metavar` names the value in the help, and is empty for a switch. `default` says in words what None stands for.

    `parse` turns the command line's text into the Python value. A judge's `loaded_by` opens it, and its own options
    become flags too, apart from those that are `fixed`. `defaults` replace its defaults.
    """

    metavar: str
    help: str
    flag: str = ""
    default: str = ""
    least: float | None = None
    most: float | None = None
    parse: Callable[[Any], Any] | None = None
    positional: bool = False
    negatable: bool = False
    section: str | None = None
    envvar: str | None = None
    loaded_by: Callable[..., Any] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OptionsOf:
    """Annotates `**options` that are passed on to `function`."""

    function: Callable[..., Any]


class Declared(NamedTuple):
    """One parameter with its option. `types` are the members of its union."""

    name: str
    option: Option
    types: tuple[Any, ...]
    default: Any

    @property
    def flag(self) -> str:
        return self.option.metavar if self.option.positional else self.option.flag or "--" + self.name.replace("_", "-")

    def checked(self, value: Any) -> Any:
        """One text for a repeatable option becomes a list of one, and is not taken for a sequence of letters."""
        if value is None:
            return None
        choices = [choice for kind in self.types if get_origin(kind) is Literal for choice in get_args(kind)]
        if choices and value not in choices:
            named = " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
            raise RubricRMError(f"{self.flag} is {value!r:.60}. Use {named}.")
        least, most = self.option.least, self.option.most
        if least is not None and not (least <= value <= (math.inf if most is None else most) and math.isfinite(value)):
            wanted = f"{least} or more" if most is None else f"a number from {least} to {most}"
            raise RubricRMError(f"{self.flag} is {value}. Give {wanted}.")
        is_repeatable = any(get_origin(kind) is Sequence for kind in self.types)
        return [value] if is_repeatable and isinstance(value, str | os.PathLike) else value


@cache
def declared(function: Callable[..., Any]) -> dict[str, Declared]:
    """The options of `function`, by keyword."""
    found: dict[str, Declared] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        for note in getattr(parameter.annotation, "__metadata__", ()):
            if isinstance(note, OptionsOf):
                found |= {key: more for key, more in declared(note.function).items() if key not in found}
            elif isinstance(note, Option):
                kind = get_args(parameter.annotation)[0]
                types = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
                found[name] = Declared(name, note, types, parameter.default)
    return found


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Hold each call's arguments to their options' ranges and choices, from Python and from the command line alike."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        options = declared(function)

        def held(name: str, value: Any) -> Any:
            return options[name].checked(value) if name in options else value

        placed: Any = (*map(held, names, args), *args[len(names) :])
        named: Any = {name: held(name, value) for name, value in kwargs.items()}
        return function(*placed, **named)

    return call


def switch(help: str, **more: Any) -> Option:
    return Option("", help, **more)


def argument(metavar: str, help: str, **more: Any) -> Option:
    return Option(metavar, help, positional=True, **more)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object. Write it as '{\"name\": value}'.")
    return value


def _column_roles(columns: Sequence[str]) -> dict[str, str]:
    for column in columns:
        if "=" not in column:
            raise ValueError(f"is {column!r}. Write ROLE=NAME, as in --column prompt=question.")
    return {role.strip(): name for role, _, name in (column.partition("=") for column in columns)}


def _shared(metavar: str, sentence: str, **usual: Any) -> Callable[..., Option]:
    """An option to which a command may add a sentence, and whose other fields it may set."""
    return lambda more="", **own: Option(**{"metavar": metavar, "help": f"{sentence} {more}".strip(), **usual, **own})


out = _shared("DIR", "Where to write the result.", flag="--out", parse=Path)
data = _shared("SOURCE", "The data to train on.")
model = _shared("MODEL", "The model to start from, as a folder or a hub id.")
split = _shared("NAME", "The split to read. `A+B` joins two, and `all` takes every one.")
limit = _shared("N", "Take a random sample of this size.", flag="--limit", default="all", least=1)
seed = _shared("N", "The random seed.")
only = _shared("PART", "Do only this part of the work. Repeatable.", default="all")
rubric = _shared("FILE", "Your own rubric, as text, JSON, YAML, CSV, TSV or a workbook.", parse=Path)
comparison_budget = _shared("N", "Bound the comparisons of one row's responses.")
some_format = _shared("FORMAT", "The judge format, which is the prompt and the way that a verdict is read.")
format = _shared(
    "FORMAT",
    some_format(
        "Give its name, `guideline:FILE`, `custom:PARSER:FILE`, or a dataset's or a model's folder that records one."
    ).help,
)
judge = _shared(
    "JUDGE",
    "The judge, as a model folder, a hub id or an OpenAI-compatible base URL. A server's key is read from "
    "RUBRIC_RM_API_KEY.",
    flag="--judge",
)
mode = _shared("MODE", "How the judge is asked.")
both_orders = _shared("", "Also take each pair with its responses swapped.")
probabilities = _shared("", "Ask for the log-probabilities of the verdict.", negatable=True)
max_tokens = _shared("N", "Drop the rows that have more tokens than this.", least=1)
dry_run = _shared("", "Say what would be done, and stop.")
push_to_hub = _shared("ID", "Push the result to this repository of the Hub, with the token in HF_TOKEN.")

PathLike = str | os.PathLike[str]
Out = Annotated[PathLike, out()]
ResumedOut = Annotated[PathLike, out("After an interruption, the same command resumes there.")]
Split = Annotated[str | None, split(default="train, or the only one")]
Limit = Annotated[int | None, limit()]
Seed = Annotated[int, seed("This covers the rows taken, their order and the sampling.", section=CALLING_A_JUDGE)]
Columns = Annotated[
    Mapping[str, str] | None,
    Option(
        "ROLE=NAME",
        "Name the column that plays a role, as in `prompt=question` or `label=meta.vote`. `ROLE=X+Y` joins two "
        "columns, and `ROLE=` ignores one. Repeatable.",
        flag="--column",
        parse=_column_roles,
    ),
]
Labels = Annotated[
    str | None,
    Option(
        "FIRST/SECOND[/TIE]",
        "How the data spells its labels, as in `1/2/0`, or the ends of its scale, as in `1..5`.",
        default="read from the data",
    ),
]
GivenRubric = Annotated[Any, rubric("A row's own rubric wins over it.")]
Pitfalls = Annotated[
    Literal["faults", "paper"],
    Option(
        "RULE",
        "How the pitfalls in a rubric of Rubrics as Rewards count. With `faults` a negative weight subtracts, and with "
        "`paper` a pitfall adds 0.9, as in that paper.",
    ),
]
Validation = Annotated[float, Option("SHARE", "The share of the prompts to hold out, from 0 to 1.", least=0, most=1)]
Tokenizer = Annotated[
    str | None,
    Option("MODEL", "The model that will train on the data. Its tokens are counted, and its special ones are escaped."),
]
Overwrite = Annotated[bool, switch("Replace a different result that is already at the destination.")]
Public = Annotated[bool, switch("With --push-to-hub, make the repository public and not private.")]
Device = Annotated[
    str,
    Option("DEVICE", "What to train on: `cpu`, `gpu` or `auto`, which follows RUBRIC_RM_DEVICE or else takes any GPU."),
]

FormatName = Annotated[Any, format(default="the one recorded with the judge, else rubric")]
Votes = Annotated[
    int,
    Option(
        "N", "Take the majority of up to this many judgments in each order. It needs a --temperature above 0.", least=1
    ),
]
AllVotes = Annotated[bool, switch("Go on voting once the verdict is certain, for a finer probability.")]
Probabilities = Annotated[bool, probabilities("They are averaged over the orders before the verdict is taken.")]
KeepUnparsable = Annotated[bool, switch("Go on although none of the judge's first replies can be parsed.")]
Reask = Annotated[int, Option("N", "Ask up to this many more times when a reply cannot be parsed.", least=0)]
DryRun = Annotated[bool, dry_run("It counts the calls and their prompt tokens.")]
MaxCalls = Annotated[
    int | None,
    Option("N", "Stop after this many new calls. The same command then resumes.", default="no limit", least=1),
]


def _calling(metavar: str, sentence: str, **usual: Any) -> Callable[..., Option]:
    return _shared(metavar, sentence, section=CALLING_A_JUDGE, **usual)


max_new_tokens = _calling("N", "The most tokens that the judge may write in one reply, thinking included.", least=1)
temperature = _calling("X", "The sampling temperature. At 0 the judge is greedy.", least=0)
top_p = _calling("SHARE", "Sample from the likeliest tokens that add up to this share.")
concurrency = _calling("N", "The most calls in flight to each replica of the judge.", least=1)
judge_model = _calling("NAME", "The model's name on its server.", flag="--judge-model", default="the only one listed")

MaxNewTokens = Annotated[int, max_new_tokens()]
Temperature = Annotated[float, temperature()]
TopP = Annotated[float, top_p()]
JudgeModel = Annotated[str | None, judge_model()]
Concurrency = Annotated[int | None, concurrency(default="32 for a server, 512 for a local model")]
Backend = Annotated[
    str,
    _calling(
        "NAME",
        "What runs a local model: `transformers`, `vllm`, or `auto`, which takes vLLM if it is installed and there is "
        "a GPU.",
    )(),
]
BatchSize = Annotated[int, _calling("N", "The most prompts in one batch of the transformers back end.", least=1)()]
Timeout = Annotated[
    float, _calling("SECONDS", "How long to wait for a server's reply before trying again.", least=0.001)()
]
Retries = Annotated[
    int, _calling("N", "How often to try again after a server's error, stall or empty reply.", least=0)()
]
ExtraBody = Annotated[
    Mapping[str, Any] | None,
    _calling("JSON", "Fields to add to each request to a server, as a JSON object. A null removes a field.")(
        parse=json_object
    ),
]
EngineArgs = Annotated[
    Mapping[str, Any] | None,
    _calling("JSON", "Arguments of `vllm.LLM` for a local model, as a JSON object.")(parse=json_object),
]
Cache = Annotated[
    PathLike | None, _calling("FILE", "Keep the replies in this file, so that none is asked for twice.")(parse=Path)
]
