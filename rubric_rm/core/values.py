"""Values as files, tables and other libraries hand them over, brought to one spelling."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

_QUOTED = re.compile(r"""(?<![fF])(?:"[^"\\]*(?:\\.[^"\\]*)*"?|'[^'\\]*(?:\\.[^'\\]*)*'?)""")
# Parsed, a list of empty objects takes 25 times the room of its text, and Python's parser takes hundreds of bytes for
# each character outside quotes.
_MOST_VALUES, _MOST_UNQUOTED = 1_000_000, 200_000


def plain(value: Any) -> Any:
    """pandas and verl hold lists as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if type(value) is tuple else value


def fields_of(value: Any) -> dict[str, Any]:
    """An object's fields in one spelling, less the nulls that a table gives it for the fields of its neighbours."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {snake_case(key): plain(field) for key, field in items if field is not None}


@lru_cache(maxsize=1024)
def snake_case(key: object) -> str:
    """`Chosen Response`, `chosenResponse` and ` chosen-response` are all `chosen_response`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()).strip("_")


def first_of(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    present = [fields[key] for key in keys if fields.get(key) is not None]
    return present[0] if present else None


def unpack(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON or as Python prints it. Anything else is left alone."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if len(value) > _MOST_VALUES and sum(map(value.count, ",{[")) > _MOST_VALUES:
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    if len(value) > _MOST_UNQUOTED and len(_QUOTED.sub("''", value, count=_MOST_UNQUOTED)) > _MOST_UNQUOTED:
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # NumPy prints an array of objects without commas.
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    return value


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or (isinstance(value, float) and math.isnan(value)) or plain(value) in ([], (), {})
