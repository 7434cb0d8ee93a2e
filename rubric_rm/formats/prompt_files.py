"""A prompt inside the files that its publisher keeps it in: JSON, JSON Lines, YAML, or Python, which is never run."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rubric_rm.core.errors import RubricRMError

_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".py", ".ipynb")
_FILE = rf"(.+?(?i:{'|'.join(map(re.escape, _SUFFIXES))}))"
_ONE_FILE, _TWO_FILES = re.compile(rf"{_FILE}#([^#]*)"), re.compile(rf"{_FILE}#([^#,]+),{_FILE}(?:#([^#,]+))?")
_SYSTEM = ("system_prompt", "system_template", "system_message", "system")
_USER = ("user_template", "prompt_template", "user_prompt", "user", "template", "prompt")
_LONGEST_SUM = 1_000_000


def files_in(setting: str) -> list[tuple[str, str]]:
    """Each path and the names in it, from `FILE`, `FILE#NAMES` or `FILE#SYSTEM,FILE#USER`."""
    if two := _TWO_FILES.fullmatch(setting):
        return [(two[1], two[2]), (two[3], two[4] or "")]
    return [(one[1], one[2]) if (one := _ONE_FILE.fullmatch(setting)) else (setting, "")]


def template_in(files: Sequence[tuple[str, str, str]]) -> str:
    """The template in some files, each given as its text, its suffix and the names to pick.

    A file with our own sections is a template, whatever it is called.
    """
    text, suffix, names = files[0]
    if suffix not in _SUFFIXES or (not names and re.search(r"(?im)^---[ \t]*user[ \t]*---", text)):
        return text
    messages = [message for file in files for message in _messages(*file)]
    if len(messages) > 2:
        raise RubricRMError("That is over two messages. Pick them with FILE#SYSTEM,USER or FILE#SYSTEM,FILE#USER.")
    sections = zip(("system", "user")[-len(messages) :], messages, strict=True)
    return "\n".join(f"--- {role} ---\n{message}" for role, message in sections)


def _messages(text: str, suffix: str, names: str) -> list[str]:
    """`names` is a row's name, or keys with commas between them. By default they are the usual keys."""
    entries = _entries(text, suffix)
    if not names and len(entries) == 1 and isinstance(only := next(iter(entries.values())), Mapping):
        entries = only
    elif isinstance(entries.get(names), Mapping):
        entries, names = entries[names], ""
    system, user = (next((key for key in keys if entries.get(key)), "") for keys in (_SYSTEM, _USER))
    keys = [name.strip() for name in names.split(",")] if names else [*filter(None, [system]), user]
    for key in keys:
        if key not in entries:
            found = ", ".join(str(name) for name, value in entries.items() if isinstance(value, str | Mapping))
            raise RubricRMError(
                f"It has {found or 'no entries':.600}. Pick the prompt with FILE#NAME or FILE#SYSTEM,USER, or name a "
                "plain text file .txt."
            )
        if not isinstance(entries[key], str):
            raise RubricRMError(f"Its {key} is not plain text. Copy the prompt into a text file, as a template.")
    return [entries[key] for key in keys]


def _entries(text: str, suffix: str) -> Mapping[str, Any]:
    import yaml

    try:
        if suffix == ".py":
            return _constants(ast.parse(text).body)
        if suffix == ".ipynb":
            return _constants(statement for cell in json.loads(text)["cells"] for statement in _code(cell))
        if suffix == ".jsonl":
            entries = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            entries = json.loads(text) if suffix == ".json" else yaml.safe_load(text)
    except (ValueError, SyntaxError, RecursionError, KeyError, TypeError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise RubricRMError(f"It is not a valid {suffix} file ({reason:.200}). Mend it, or name it .txt.") from None
    if isinstance(entries, list):
        return {str(row.get("name", number)): row for number, row in enumerate(entries, 1) if isinstance(row, dict)}
    return entries if isinstance(entries, dict) else {}


def _code(cell: Mapping[str, Any]) -> list[ast.stmt]:
    with suppress(SyntaxError):  # such as a cell with "!pip install"
        return ast.parse("".join(cell["source"])).body if cell["cell_type"] == "code" else []
    return []


def _constants(statements: Iterable[ast.stmt]) -> dict[str, Any]:
    """What each name holds at the end. That is `...` where only running the code would tell."""
    names: dict[str, Any] = {}

    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return names.get(name, ...)
            case ast.Dict(keys, values):
                return {
                    key.value: value(v) for key, v in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
                }
            case ast.Call(ast.Attribute(inner, "strip"), []) if isinstance(text := value(inner), str):
                return text.strip()
            case ast.BinOp(left, ast.Add(), right):
                a, b = value(left), value(right)
                return a + b if isinstance(a, str) and isinstance(b, str) and len(a + b) <= _LONGEST_SUM else ...
        return ...

    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, node):
                names[name] = value(node)
            case ast.AugAssign(ast.Name(name) as target, operator, addition):
                names[name] = value(ast.BinOp(target, operator, addition))
    return names
