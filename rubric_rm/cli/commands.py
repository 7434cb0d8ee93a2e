"""From a job's signature to its command: the flags, the loaded judge, the progress bar and `--json`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from inspect import Parameter, Signature, signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, get_origin

import typer

from rubric_rm.cli import console, ending
from rubric_rm.cli.help import HelpCommand
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Declared, declared, json_object, switch

_JSON = Declared("as_json", switch("Print one JSON object, alone, on standard output.", flag="--json"), (bool,), False)
COMMANDS: dict[str, Command] = {}


@dataclass
class Run:
    """One use of a command. `run()` calls its job, and `run["out"]` is the value of an option.

    `fields` are what `--json` prints. `extra` holds the flags that a command passes on unread.
    """

    command: Command
    values: dict[str, Any]
    extra: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)
    _output: ExitStack = field(default_factory=ExitStack)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __call__(self, job: Callable[..., Any] | None = None, /, **overrides: Any) -> Any:
        """Call the command's job, or another that takes some of its options, with the judge loaded.

        A dry run of a job that calls a judge ends the command here, with its estimate.
        """
        job = job or self.command.job
        assert job is not None
        if "max_calls" not in self.values:
            return self._call(job, overrides)
        from rubric_rm.store import CallEstimate, CallLimitError

        try:
            result = self._call(job, overrides)
        except CallLimitError as error:
            self.fields.update(error.usage, finished=False)
            self.publish()
            raise
        if not isinstance(result, CallEstimate):
            return result
        self.fields.update(result.to_json())
        self.show_notes(result.notes)
        figures = [("Prompt tokens", f"about {result.prompt_tokens:,}"), ("Rows", f"{result.rows:,}")]
        console.show_table([console.calls_made(result.calls, result.reused), *figures])
        self.finish({}, "run the same command without --dry-run.")
        self.publish()
        raise typer.Exit

    def _call(self, job: Callable[..., Any], overrides: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            takes = signature(job).parameters
            arguments: dict[str, Any] = {"notify": console.notify} if "notify" in takes else {}
            if "progress" in takes:
                arguments["progress"] = stack.enter_context(console.progress_display())
            for name, parameter in declared(job).items():
                if name in self.values and name not in overrides:
                    is_judge = parameter.option.loaded_by and self[name] is not None
                    arguments[name] = stack.enter_context(self.load(name)) if is_judge else self[name]
            return job(**arguments | overrides)

    @contextmanager
    def load(self, name: str, judge: Any = None, /, **overrides: Any) -> Iterator[Any]:
        """Open the judge that the option `name` gives, or another `judge` with the same flags."""
        option = self.command.options[name].option
        assert option.loaded_by is not None
        flags = {key: self[key] for key in declared(option.loaded_by) if key not in option.fixed}
        with option.loaded_by(judge or self[name], **{**flags, **option.fixed, **overrides}) as loaded:
            yield loaded

    def changed(self) -> list[str]:
        """The flags whose value is not their default."""
        return [each.flag for name, each in self.command.options.items() if self[name] != each.default]

    def publish(self) -> None:
        """Print the `fields` now, for a command that goes on running."""
        self._output.close()

    def finish(self, outputs: Mapping[str, Path], step: str, *, aside: bool = False) -> None:
        """Name each output under its label, and then the next `step`.

        Where standard output is itself the result, these lines go `aside` to standard error, so that it can be piped.
        """
        if not self["as_json"]:
            lines = [f"{label}: {ending.shell(path)}" for label, path in outputs.items()]
            (console.err if aside or not outputs else console.out).print("\n".join(["", *lines, f"Next: {step}"]))

    def warn(self, message: object, *_: Any, **__: Any) -> None:
        self._warned.add(str(message))
        console.notify(f"Warning: {message}")

    def show_notes(self, notes: Sequence[str]) -> None:
        """Those that have not been shown as warnings while the job ran."""
        for note in notes:
            if note not in self._warned:
                console.out.print(note, style="yellow")


@dataclass(eq=False)
class Command:
    """`show` runs the job and prints its result. Its docstring is the help, and its own options are flags too."""

    show: Callable[..., Any]
    job_name: str
    optional: Sequence[str]
    passes_on: bool

    @cached_property
    def job(self) -> Callable[..., Any] | None:
        # Named and not imported, so that a command loads no other command's libraries.
        return resolve_name(self.job_name) if self.job_name else None

    @cached_property
    def options(self) -> dict[str, Declared]:
        found = {**(declared(self.job) if self.job else {}), **declared(self.show)}
        found |= {name: found[name]._replace(default=None) for name in self.optional}
        for option in [each.option for each in found.values() if each.option.loaded_by]:
            for name, flag in declared(option.loaded_by).items():
                if name not in found and name not in option.fixed:
                    found[name] = flag._replace(default=option.defaults.get(name, flag.default))
        return found | {_JSON.name: _JSON}

    def __call__(self, context: typer.Context, **given: Any) -> None:
        run = Run(self, {name: _value(self.options[name], text) for name, text in given.items()}, context.args)
        with run._output, warnings.catch_warnings():
            run.fields = run._output.enter_context(console.result(run["as_json"]))
            warnings.showwarning = run.warn
            status = self.show(run, **{name: run[name] for name in declared(self.show)})
        if status:
            raise typer.Exit(status)


def command(
    job: str = "", *, optional: Sequence[str] = (), passes_on: bool = False
) -> Callable[[Callable[..., Any]], Command]:
    """Make a command, named after the function, with the options of `job`, which is "module:function".

    The job's `optional` arguments may be left out on the command line. With `passes_on`, unknown flags are kept. The
    function may return an exit status.
    """

    def register(show: Callable[..., Any]) -> Command:
        made = COMMANDS[show.__name__.strip("_").replace("_", "-")] = Command(show, job, optional, passes_on)
        return made

    return register


@cache
def parser_of(command: Command, name: str, help: str = "") -> Any:
    """The command as typer parses and describes it."""

    def call(**given: Any) -> None:
        command(**given)

    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *map(_parameter, command.options.values())]
    vars(call)["__signature__"] = Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    settings = {"allow_extra_args": True, "ignore_unknown_options": True} if command.passes_on else None
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(name, cls=HelpCommand, help=help or command.show.__doc__, context_settings=settings)(call)
    return typer.main.get_command(app)


def _is_repeated(each: Declared) -> bool:
    origins = {get_origin(kind) for kind in each.types}
    return bool(origins & {Sequence, list, tuple, Mapping}) and each.option.parse is not json_object


def _parameter(each: Declared) -> Parameter:
    option, default = each.option, each.default
    kind: Any = next((kind for kind in (bool, float, int) if kind in each.types), str)
    if _is_repeated(each):
        kind, default = list[str], default if default is Parameter.empty else None
    more: dict[str, Any] = {"help": option.help, "rich_help_panel": option.section, "envvar": option.envvar}
    if option.positional:
        info = typer.Argument(metavar=option.metavar, help=option.help)
    elif kind is bool:
        has_negation = option.negatable or default is not False
        info = typer.Option(each.flag + f"/--no-{each.flag[2:]}" * has_negation, **more)
    else:
        info = typer.Option(each.flag, metavar=option.metavar, show_default=option.default or True, **more)
    annotation = Annotated[kind | None, info]
    return Parameter(each.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value(each: Declared, given: Any) -> Any:
    if given is None or given in ([], ()):
        return each.default
    if each.option.parse:
        try:
            given = each.option.parse(given)
        except ValueError as error:
            raise RubricRMError(f"{each.flag} {error}") from None
    return each.checked(given)  # before any model is loaded
