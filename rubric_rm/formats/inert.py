"""Superseded by `formats.render`, and deleted once nothing imports it."""

import re
from collections.abc import Iterable

from rubric_rm.core.marks import CONTROL_TOKEN as CONTROL_TOKEN
from rubric_rm.formats.render import escape, token_escaper


def make_inert(text: str, tokens: Iterable[str] = ()) -> str:
    escaped = escape(text, tokens)
    return re.sub(r"(?<=[<\[])\\\\", r"\\", escaped) if escaped != text else text


def inert_control_tokens(text: str, tokens: Iterable[str]) -> str:
    return token_escaper(tokens)(text)
