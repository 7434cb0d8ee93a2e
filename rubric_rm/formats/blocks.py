"""Read tagged blocks that end in a verdict. Every step is linear in the length of the output."""

from __future__ import annotations

import re
from itertools import islice

from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Verdict
from rubric_rm.formats.content.substance import content_flaw
from rubric_rm.formats.output import has_control_token, is_blank

# Room for a closing fence and a sentence or two, but not for a model that fails to stop.
MAX_TRAILING_CHARACTERS = 400
# These are picked from the prompt's own choices, so they need no words of their own.
_CHOICES = ("answer", "type")
_ANSWER = re.compile(r"<answer>\s*\[\[([AB])\]\]\s*</answer>")
_OPENING_QUOTES = frozenset("\"'`“‘«「")


def conclude(text: str, reply: str, flaw: str | None, *, rubric: str = "", reasoning: str = "") -> Judgment:
    """The judgment for the output `text`, with the verdict that `reply` states."""
    verdict = read_verdict(reply)
    return Judgment(
        verdict=verdict,
        failure=None if verdict else Failure.UNPARSABLE,
        flaw=flaw or (None if verdict else "unclear_verdict"),
        rubric=rubric,
        reasoning=reasoning,
        text=text,
    )


def read_verdict(text: str) -> Verdict | None:
    """The verdict, if every answer block holds the same `[[A]]` or `[[B]]` alone and nothing later contradicts it."""
    start = text.find("<answer>")
    if start < 0 or _is_quoted(text, start):
        return None
    letters = _ANSWER.findall(text, start)
    if len(letters) != text.count("<answer>", start):
        return None
    if letters[0] == "A":
        return "A" if text.find("[[B]]", start) < 0 else None
    return "B" if text.find("[[A]]", start) < 0 else None


class Blocks:
    """A layout: the named blocks once each and in order, then `<answer>`.

    A `cited` eval block is held to its citations instead of its words, since two true quotes may be "4" and "5".
    """

    def __init__(self, *names: str, cited: bool = False) -> None:
        self._wordless = (*_CHOICES, "eval") if cited else _CHOICES
        self._names = (*names, "answer")
        self._expected = [tag for name in self._names for tag in (f"<{name}>", f"</{name}>")]
        self._tag = re.compile(f"</?(?:{'|'.join(self._names)})>")

    def read(self, text: str, prompt: str, strict: bool) -> tuple[dict[str, str], str | None]:
        """Each block's content, as far as it can be found, and the name of the first flaw in the layout."""
        tags = list(islice(self._tag.finditer(text), len(self._expected) + 1))
        if [tag[0] for tag in tags] != self._expected:
            return {name: block_content(text, name) for name in self._names}, misplaced(text, *self._names)
        pieces, end, quoted = [], 0, False
        for tag in tags:
            start = tag.start()
            pieces.append(text[end:start].strip())
            quoted = quoted or (text[start - 1] in _OPENING_QUOTES and _is_quoted(text, start))
            end = tag.end()
        pieces.append(text[end:].strip())
        contents = dict(zip(self._names, pieces[1::2], strict=True))
        if quoted:
            return contents, "quoted_tag"
        for name, content in contents.items():
            if name in self._wordless:
                if is_blank(content):
                    return contents, f"empty_{name}"
            elif flaw := content_flaw(name, content, prompt):
                return contents, flaw
        return contents, _surroundings(pieces[::2], strict)


def block_content(text: str, name: str) -> str:
    return text.partition(f"<{name}>")[2].partition(f"</{name}>")[0].strip()


def misplaced(text: str, *names: str) -> str:
    """What is wrong with blocks that are known not to stand once each and in order."""
    for name in names:
        opened, closed = text.count(f"<{name}>"), text.count(f"</{name}>")
        if not opened:
            return f"missing_{name}"
        if not closed:
            return f"unclosed_{name}"
        if opened > 1 or closed > 1:
            return f"repeated_{name}"
    return "out_of_order"


def _surroundings(outside: list[str], strict: bool) -> str | None:
    if not any(outside):
        return None
    if len(outside[-1]) > MAX_TRAILING_CHARACTERS:
        return "trailing_text"
    if any(has_control_token(text) for text in outside):
        return "invented_turn"
    return "extra_text" if strict else None


def _is_quoted(text: str, position: int) -> bool:
    """Whether the tags at `position` follow an opening quotation mark, and so are cited rather than used."""
    if text.endswith("</eval>", 0, position):
        position -= len("</eval>")
    if position < 2 or text[position - 1] not in _OPENING_QUOTES:
        return False
    return text[position - 2].isspace() or text[position - 2] in "(:"
