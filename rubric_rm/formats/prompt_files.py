"""A prompt as its publisher keeps it: in a text, JSON, YAML or Python file, with their names for its placeholders.

A Python file is read, and never run.
"""

from __future__ import annotations

import ast
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError

_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".py", ".ipynb")
_FILE = rf"(.+?(?i:{'|'.join(map(re.escape, _SUFFIXES))}))"
_ONE_FILE, _TWO_FILES = re.compile(rf"{_FILE}#([^#]*)"), re.compile(rf"{_FILE}#([^#,]+),{_FILE}(?:#([^#,]+))?")
_SYSTEM = ("system_prompt", "system_template", "system_message", "system")
_USER = ("user_template", "prompt_template", "user_prompt", "user", "template", "prompt")
_LONGEST_SUM = 1_000_000

GIVEN = frozenset({"rubric", "reference"})
_COMPLETE = ({"prompt", "response_a", "response_b"}, {"conversation_a", "conversation_b"}, {"pair"})
_OURS = "pair|prompt|response_[ab]|conversation_[ab]"
_SIDE = "(?:assistant_)?(?:response|answer|output|completion)_?"
_SPELLINGS = {
    "prompt": "prompt|question|instruction|input|query|user_(?:input|prompt|query|question)",
    "response_a": f"{_SIDE}[a1]",
    "response_b": f"{_SIDE}[b2]",
    "conversation_a": "conversation_?[a1]",
    "conversation_b": "conversation_?[b2]",
    "pair": "pair",
    "rubric": "(?:score_)?rubrics?|rubric_objective|orig_criteria",
    "reference": "reference|reference_(?:answer|response)|ref_answer(?:_1)?",
}
_OUR_NAMES, _OUR_NAMES_AND_GIVEN = (re.compile(rf"\{{({names})\}}") for names in (_OURS, f"{_OURS}|rubric|reference"))
# As str.format and as Jinja write one.
_FIELD = re.compile(r"\{\{ ?([A-Za-z]\w{0,40}) ?\}\}|\{([A-Za-z]\w{0,40})\}")

# About 250,000 tokens, and all of it goes into every prompt.
MAX_BYTES = 1_000_000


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


def shows_pair(names: Iterable[str]) -> bool:
    used = set(names)
    return any(needed <= used for needed in _COMPLETE)


def splitter(chat: str, with_given: bool) -> Callable[[str], list[str]]:
    """What splits each message of `chat` into its own text and our names for its placeholders, in turn.

    Where our names show the whole pair, those of publishers stay text, unless they stand for a rubric or a reference.
    """
    if not with_given:
        return _OUR_NAMES.split
    if shows_pair(_OUR_NAMES.findall(chat)):
        return lambda text: _OUR_NAMES_AND_GIVEN.split(re.sub(r"\{(\w{1,40})\}", _as_given, text))
    return _split_published


def _as_given(field: re.Match[str]) -> str:
    return f"{{{name}}}" if (name := _our_name(field[1])) in GIVEN else field[0]


def _our_name(name: str) -> str | None:
    return next(
        (ours for ours, theirs in _SPELLINGS.items() if re.fullmatch(f"(?i)(?:orig_)?(?:{theirs})", name)), None
    )


def _split_published(text: str) -> list[str]:
    parts, end, is_jinja = [], 0, False
    for field in _FIELD.finditer(text):
        if name := _our_name(field[1] or field[2]):
            parts += [text[end : field.start()], name]
            end, is_jinja = field.end(), is_jinja or bool(field[1])
        elif len(field[1] or field[2]) > 2 and not text[: field.start()][-1:].isalpha():  # unlike LaTeX's \text{word}
            warnings.warn(f"The template's {field[0]} is no known placeholder, and is sent as text.", stacklevel=1)
    parts.append(text[end:])
    # A string that its publisher passes through str.format has each brace of its own doubled.
    if len(parts) > 1 and not is_jinja and not re.search("[{}]", re.sub(r"\{\{|\}\}", "", " ".join(parts[::2]))):
        parts[::2] = [part.replace("{{", "{").replace("}}", "}") for part in parts[::2]]
    return parts


def read_text_file(name: str, purpose: str) -> str:
    """The file's text with plain newlines, so that the same words give the same prompt hash on every system."""
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (pathlib's raises for "~nobody")
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RubricRMError(f"The {purpose} {name} cannot be read ({reason}). Check the path.") from None
    if len(data) > MAX_BYTES:
        raise RubricRMError(f"The {purpose} {name} is over {MAX_BYTES:,} bytes and goes into every prompt. Shorten it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise RubricRMError(f"The {purpose} {name} is not plain Unicode text. Save it as UTF-8 text.")
    if not text.strip():
        raise RubricRMError(f"The {purpose} {name} is empty. Write it, or choose another file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
