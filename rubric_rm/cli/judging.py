"""The flags that choose and tune a judge, for every command that calls one."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rubric_rm.cli import options
from rubric_rm.cli.console import err
from rubric_rm.cli.options import option, switch
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm.judging.judge import Judge

SECTION = "Flags for calling a judge"


def judge(more: str = "", *aliases: str) -> Any:
    help = (
        "The judge, as a model folder, a hub id or an OpenAI-compatible base URL. A server's key is read from "
        "RUBRIC_RM_API_KEY."
    )
    return option("JUDGE", f"{help} {more}", "--judge", *aliases)


def mode(more: str, default: str = "") -> Any:
    return option("MODE", f"How the judge is asked. {more}", default=default)


def probabilities(more: str) -> Any:
    return typer.Option(help=f"Ask for the log-probabilities of the verdict. {more}")


def _tuning(metavar: str, help: str, *names: str, default: str = "") -> Any:
    return option(metavar, help, *names, default=default, rich_help_panel=SECTION)


def judge_model(*aliases: str) -> Any:
    return _tuning("NAME", "The model's name on its server.", "--judge-model", *aliases, default="the only one listed")


def max_new_tokens_flag(default: str = "") -> Any:
    return _tuning("N", "The most tokens that the judge may write in one reply, thinking included.", default=default)


def temperature_flag(default: str = "") -> Any:
    return _tuning("X", "The sampling temperature. At 0 the judge is greedy.", default=default)


def top_p_flag(default: str = "") -> Any:
    return _tuning("SHARE", "Sample from the likeliest tokens that add up to this share.", default=default)


def concurrency_flag(default: str) -> Any:
    return _tuning("N", "The most calls in flight to each replica of the judge.", default=default)


JudgeName = Annotated[str, judge()]
JudgeModel = Annotated[str | None, judge_model()]
FormatName = Annotated[str | None, options.format("the one recorded with the judge, else rubric")]
Votes = Annotated[
    int,
    option("N", "Take the majority of up to this many judgments in each order. It needs a --temperature above 0."),
]
AllVotes = Annotated[bool, switch("--all-votes", "Go on voting once the verdict is certain, for a finer probability.")]
Probabilities = Annotated[bool, probabilities("They are averaged over the orders before the verdict is taken.")]
KeepUnparsable = Annotated[
    bool, switch("--keep-unparsable", "Go on although none of the judge's first replies can be parsed.")
]
Reask = Annotated[int, option("N", "Ask up to this many more times when a reply cannot be parsed.")]
ExtraBody = Annotated[
    str | None, _tuning("JSON", "Fields to add to each request to a server, as a JSON object. A null removes a field.")
]
EngineArgs = Annotated[str | None, _tuning("JSON", "Arguments of `vllm.LLM` for a local model, as a JSON object.")]


@dataclass(frozen=True)
class Tuning:
    """How a model is sampled and called. Each field is a flag."""

    max_new_tokens: Annotated[int, max_new_tokens_flag()] = 4096
    temperature: Annotated[float, temperature_flag()] = 0.0
    top_p: Annotated[float, top_p_flag()] = 1.0
    seed: Annotated[
        int, options.seed("This covers the rows taken, their order and the sampling.", rich_help_panel=SECTION)
    ] = 0
    backend: Annotated[
        str,
        _tuning(
            "NAME",
            "What runs a local model: `transformers`, `vllm`, or `auto`, which takes vLLM if it is installed and there "
            "is a GPU.",
        ),
    ] = "auto"
    concurrency: Annotated[int | None, concurrency_flag("32 for a server, 512 for a local model")] = None
    batch_size: Annotated[int, _tuning("N", "The most prompts in one batch of the transformers back end.")] = 32
    timeout: Annotated[float, _tuning("SECONDS", "How long to wait for a server's reply before trying again.")] = 600.0
    retries: Annotated[int, _tuning("N", "How often to try again after a server's error, stall or empty reply.")] = 6
    extra_body: ExtraBody = None
    engine_args: EngineArgs = None
    cache: Annotated[
        Path | None, _tuning("FILE", "Keep the replies in this file, so that none is asked for twice.")
    ] = None

    @contextmanager
    def open(self, judge: str, **settings: Any) -> Iterator["Judge"]:
        from rubric_rm.judging.judge import Judge

        settings |= vars(self) | {
            "extra_body": json_object("--extra-body", self.extra_body),
            "engine_args": json_object("--engine-args", self.engine_args),
        }
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: err.print(f"Warning: {message}")
            with Judge.load(judge, **settings) as loaded:
                yield loaded


def tuned(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags of `Tuning`, which it receives as its first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared = signature(Tuning).parameters
        own = list(signature(command, eval_str=True).parameters.values())[1:]

        def run(**flags: Any) -> None:
            command(Tuning(**{name: flags.pop(name) for name in shared}), **flags)

        parameters = own + [flag.replace(default=defaults.get(name, flag.default)) for name, flag in shared.items()]
        vars(run).update(__signature__=Signature(parameters))
        run.__doc__, run.__annotations__ = command.__doc__, {flag.name: flag.annotation for flag in parameters}
        return run

    return decorate


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise RubricRMError(f"{flag} is not a JSON object. Write it as '{{\"name\": value}}'.")
    return value
