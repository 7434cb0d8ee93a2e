"""python.md. Signatures come from the source, since their `repr` differs between versions of Python."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import rubric_rm
from docs_tools.markdown import fenced, page, prose, table
from rubric_rm.cli.main import COMMANDS
from rubric_rm.core import options
from rubric_rm.store.results import RunResult

Function = ast.FunctionDef | ast.AsyncFunctionDef
_PACKAGE = Path(rubric_rm.__file__).parent
_WIDTH = 110
_ASKING = "answer using asked_like with_clients opened require_writer settings"
_REWARDS = "task pay pay_one note calls trial open finish rewards require_score needs_group check"
# Other packages call these, so they have no underscore. They are no promise to users.
_INTERNAL = {
    "Judge": f"{_ASKING} chance check decide guidance probability_of score write_scores",
    "Grader": f"{_ASKING} calls_for",
    "Client": "full_identity",
    "CachedClient": "close_file find",
    "Completion": "is_empty",
    "Format": "marker_patterns parser_format",
    **dict.fromkeys(("CohortJudge", "CriteriaReward", "Verifier"), _REWARDS),
}
_INTRODUCTION = """\
Import each name from the module that it is listed under. A mistake in the input raises `RubricRMError`, whose message
names the place and the remedy. A `progress` argument is a function that is called with a stage's name, the count so
far, and the total or None. `Turns` is a string, or a list of messages with a `role` and a `content`."""


@cache
def public_names() -> dict[str, list[str]]:
    """Each module that has an `__all__`."""
    files = [file for file in _PACKAGE.rglob("*.py") if re.search(rb"(?m)^__all__", file.read_bytes())]
    paths = (".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in files)
    modules = sorted(path.removesuffix(".__init__") for path in paths)
    return {module: import_module(module).__all__ for module in modules}


def write() -> str:
    overview, blocks = [], []
    for name, members in public_names().items():
        module = import_module(name)
        summary = " ".join(str(inspect.getdoc(module)).partition("\n\n")[0].split())
        overview.append((f"[`{name}`](#{name.replace('.', '')})", summary))
        blocks += [f"## {name}", _docstring(str(inspect.getdoc(module)))]
        blocks += [block for member in members for block in _entry(member, getattr(module, member))]
    return page("Python API", _INTRODUCTION, table(("Module", "What it is for"), overview), *blocks)


def _entry(name: str, value: Any) -> Iterator[str]:
    lines = textwrap.dedent(inspect.getsource(value)).splitlines()
    (node,) = ast.parse("\n".join(lines)).body
    if not isinstance(node, ast.ClassDef | Function) or not (described := ast.get_docstring(node)):
        raise ValueError(f"{value.__module__}.{name} is public, and needs a docstring.")
    yield f"### {name}"
    if not isinstance(node, ast.ClassDef):
        yield from (fenced("python", _signature(node)), _docstring(described), _flags(value))
        return
    is_settings = hasattr(value, "model_fields")
    methods = list(_methods(value))
    body = [] if is_settings else _all_fields(value, node, lines)
    body += [textwrap.indent(_signature(method), "    ") for method in methods if method.name == "__init__"]
    yield fenced("python", "\n".join([lines[node.lineno - 1] + " ..." * (not body), *body]))
    yield _docstring(described) + " [Settings](settings.md#reward-settings) describes each." * is_settings
    for method in methods:
        # An override without a docstring keeps its base's contract.
        about = (
            method.name[0] != "_"
            and method.name not in _INTERNAL.get(name, "").split()
            and inspect.getdoc(getattr(value, method.name))
        )
        if about and not any(ast.unparse(mark).endswith(".setter") for mark in method.decorator_list):
            yield from (f"#### {name}.{method.name}", fenced("python", _signature(method)), _docstring(about))


def _methods(cls: type) -> Iterable[Function]:
    """Its own, and those of bases that are not public themselves."""
    public = {name for names in public_names().values() for name in names}
    found: dict[str, Function] = {}
    for each in cls.__mro__:
        if each is cls or (each.__module__.startswith("rubric_rm") and each.__name__ not in public):
            (node,) = ast.parse(textwrap.dedent(inspect.getsource(each))).body
            for member in ast.iter_child_nodes(node):
                if isinstance(member, Function):
                    found.setdefault(member.name, member)
    return found.values()


def _docstring(text: str) -> str:
    return "\n\n".join(fenced("pycon", part) if part.startswith(">>>") else prose(part) for part in text.split("\n\n"))


def _signature(function: Function) -> str:
    """With each option's plain type, since its help stands with its command."""
    parts = ast.unparse(_PlainTypes().visit(function.args))
    marks = [f"@{name}" for name in map(ast.unparse, function.decorator_list) if not name.endswith("checked")]
    head = f"{'async ' * isinstance(function, ast.AsyncFunctionDef)}def {function.name}("
    tail = f") -> {ast.unparse(function.returns)}: ..." if function.returns else "): ..."
    parameters = [re.sub(r"\A([^=]*: [^=]*)=", r"\1 = ", part) for part in _split(parts)]
    line = head + ", ".join(parameters) + tail
    lines = [line] if len(line) <= _WIDTH else [head, *(f"    {part}," for part in parameters), tail]
    return "\n".join([*marks, *lines])


def _split(parameters: str) -> Iterator[str]:
    part = ""
    for piece in filter(None, parameters.split(", ")):
        part += f", {piece}" if part else piece
        if sum(map(part.count, "([{")) == sum(map(part.count, ")]}")):
            yield part
            part = ""


class _PlainTypes(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if ast.unparse(node.value) == "Annotated" and isinstance(node.slice, ast.Tuple):
            return self.visit(node.slice.elts[0])
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.visit(_alias(node.attr)) if ast.unparse(node.value) == "options" else node


def _alias(name: str) -> ast.expr:
    assignments = [node for node in ast.parse(inspect.getsource(options)).body if isinstance(node, ast.Assign)]
    return next(node.value for node in assignments if ast.unparse(node.targets[0]) == name)


def _flags(function: Any) -> str:
    """Where the options of a command's job are described."""
    name = next((name for name, command in COMMANDS.items() if command.job is function), None)
    if name is None:
        return ""
    spelled = [
        f"`{key}` is `{each.flag}`"
        for key, each in options.declared(function).items()
        if not each.option.positional and each.flag != "--" + key.replace("_", "-")
    ]
    link = f"Its arguments are the flags of [`rubric-rm {name}`](commands.md#rubric-rm-{name})"
    return link + (f", where {' and '.join(spelled)}." if spelled else ".")


def _all_fields(cls: type, node: ast.ClassDef, lines: list[str]) -> list[str]:
    """A result's own, and then those that count its calls."""
    shared = inspect.getsource(RunResult)
    (base,) = ast.parse(shared).body
    assert isinstance(base, ast.ClassDef)
    return [*_fields(node, lines), *(_fields(base, shared.splitlines()) if issubclass(cls, RunResult) else ())]


def _fields(cls: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    """The lines that declare public fields, with the comments above and beside them."""
    for node in cls.body:
        if isinstance(node, ast.AnnAssign | ast.Assign) and not lines[node.lineno - 1].lstrip().startswith("_"):
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            yield from lines[first : node.end_lineno]
