"""A user's own prompt: a text file with sections and placeholders, read by the parser of a built-in format."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from rubric_rm.core.episode import ROLES
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Judgment, Message, Pair
from rubric_rm.formats.base import Format
from rubric_rm.formats.blocks import is_copy
from rubric_rm.formats.builtin import PARSERS, parser_named
from rubric_rm.formats.prompt_files import GIVEN, shows_pair, splitter
from rubric_rm.formats.render import LINE_START, flat_turns, write_pair

_SECTION = re.compile(r"(?im)^---[ \t]*((?:multi[- ]turn )?(?:system|user)|speakers)[ \t]*---[ \t]*$")
_SPEAKERS = {"system": "System", "user": "User", "assistant": "Assistant {side}", "tool": "Tool"}
_SPEAKER = re.compile(r"(system|user|assistant|tool)\s*=\s*(\S.*)")
# The quote check finds the responses by these, and cannot ask whether the template has them.
_ALWAYS_DELIMITERS = ("[The Start of ", "[The End of ")


class Template:
    """Raises RubricRMError for a text that could not show a judge the whole pair."""

    def __init__(self, text: str, *, with_given: bool = True) -> None:
        sections = _read_sections(text)
        self._speakers = _read_speakers(sections.get("speakers", ""))
        self._single_turn = _read_chat(sections, "", with_given)
        self._multi_turn = _read_chat(sections, "multi-turn ", with_given)
        self.given = GIVEN & {name for _, parts in (*self._single_turn, *self._multi_turn) for name in parts[1::2]}
        anywhere = set(_ALWAYS_DELIMITERS)
        leading = {f"{self._speaker(role, side)}:" for role in _SPEAKERS for side in ("A", "B", "")}
        for _, parts in (*self._single_turn, *self._multi_turn):
            for delimiter, begins_line in _delimiters(parts):
                # Words such as "Answer:" are everyday text in the middle of a line.
                (leading if begins_line and delimiter[0].isalnum() else anywhere).add(delimiter)
        # What judged text may not hold anywhere, and what it may not begin a line with.
        self.delimiters = tuple(sorted(anywhere))
        openings = (re.escape(text[0]) + rf"(?=\\*{re.escape(text[1:])})" for text in sorted(leading))
        self.line_openings = re.compile(rf"{LINE_START}[ \t]*(?:{'|'.join(openings)})")

    def fill(self, pair: Pair) -> list[dict[str, str]]:
        """The chat for an escaped pair. The template was split beforehand, so judged text holds no placeholders."""
        roles = [[turn.role for turn in flat_turns(turns)] for turns in (pair.conversation, pair.a, pair.b)]
        chat = self._single_turn if roles == [["user"], ["assistant"], ["assistant"]] else self._multi_turn
        return [
            {"role": role, "content": "".join(self._value(p, pair) if i % 2 else p for i, p in enumerate(parts))}
            for role, parts in chat
        ]

    def _value(self, placeholder: str, pair: Pair) -> str:
        if placeholder in GIVEN:
            if (text := getattr(pair, placeholder)) is None:
                raise RubricRMError(
                    f"The template has a place for a {placeholder}, and this pair has none. Give one, or take the "
                    "placeholder out."
                )
            return str(text).strip()
        if placeholder == "pair":
            return write_pair(pair)
        if placeholder == "prompt":
            alone = [turn.role for turn in pair.conversation] == ["user"]
            return self._transcript(pair.conversation, "", name_first=not alone)
        side = placeholder[-1].upper()
        response = flat_turns(pair.a if side == "A" else pair.b)
        if placeholder.startswith("conversation"):
            return self._transcript(pair.conversation + response, side, name_first=True)
        return self._transcript(response, side, name_first=bool(response) and response[0].role != "assistant")

    def _transcript(self, turns: tuple[Message, ...], side: str, *, name_first: bool) -> str:
        return "\n".join(
            (f"{self._speaker(turn.role, side)}: " if index or name_first else "") + turn.content
            for index, turn in enumerate(flat_turns(turns))
        )

    def _speaker(self, role: str, side: str) -> str:
        """A shared turn belongs to neither side, and is named without one."""
        return self._speakers[role].replace("{side}", side).strip() or role.capitalize()


def _read_sections(text: str) -> dict[str, str]:
    before, *parts = _SECTION.split(text)
    if not parts:
        return {"user": before.strip("\n")}
    if before.strip():
        raise RubricRMError("It has text before its first section. Put '--- system ---' or '--- user ---' above that.")
    sections: dict[str, str] = {}
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        name = heading.lower().replace("multi turn", "multi-turn")
        if name in sections:
            raise RubricRMError(f"It has two '--- {name} ---' sections. Keep one.")
        sections[name] = body.strip("\n")
    if "user" not in sections:
        raise RubricRMError("It has no '--- user ---' section. Add one.")
    return sections


def _read_speakers(section: str) -> dict[str, str]:
    speakers = dict(_SPEAKERS)
    for line in filter(None, map(str.strip, section.splitlines())):
        match = _SPEAKER.fullmatch(line)
        if match is None:
            raise RubricRMError(
                f"Its speakers section has the line {line!r:.60}. Write 'ROLE = NAME', where ROLE is one of "
                f"{', '.join(_SPEAKERS)}."
            )
        speakers[match[1]] = match[2].rstrip(": ")
    return speakers


def _read_chat(sections: dict[str, str], prefix: str, with_given: bool) -> list[tuple[str, list[str]]]:
    """Each message's role and parts. The parts alternate between the template's own text and a placeholder's name."""
    texts = {role: sections.get(prefix + role, sections.get(role, "")) for role in ("system", "user")}
    split = splitter("\n".join(texts.values()), with_given)
    chat = [(role, split(text)) for role, text in texts.items() if text.strip()]
    if not shows_pair(name for _, parts in chat for name in parts[1::2]):
        raise RubricRMError(
            f"Its {prefix}user section does not show the whole pair. It needs {{prompt}}, {{response_a}} and "
            "{response_b}; or {conversation_a} and {conversation_b}; or {pair}. Publishers' names for these, such as "
            "{question}, {answer_a} and {answer_b}, also do."
        )
    for _, parts in chat:
        for index in range(2, len(parts) - 1, 2):
            is_marked = any(len(line.strip()) > 1 for line in parts[index].splitlines())
            if not is_marked and not GIVEN & {parts[index - 1], parts[index + 1]}:
                raise RubricRMError(
                    f"Nothing marks where {{{parts[index - 1]}}} ends and {{{parts[index + 1]}}} begins. "
                    "Put a heading between them."
                )
    return chat


def _delimiters(parts: list[str]) -> list[tuple[str, bool]]:
    """Each line of the template's own text in a message that shows judged text, and whether it begins a line."""
    if len(parts) == 1:
        return []
    return [
        (line.strip(), index == 0 or number > 0)
        for index, part in enumerate(parts[::2])
        for number, line in enumerate(part.split("\n"))
        if len(line.strip()) > 1
    ]


_template = lru_cache(maxsize=8)(Template)


@dataclass(frozen=True)
class CustomFormat(Format):
    """`instructions` is the whole template file, so that a stored record can do without it."""

    parser: str

    def __post_init__(self) -> None:
        if not parser_named(self.parser):
            raise RubricRMError(f"There is no parser {self.parser!r}. Choose one of {', '.join(PARSERS)}.")
        if self.parser_format.writes_rubric_first:
            raise RubricRMError(f"A template has one stage, and {self.parser} has two. Use the parser guideline.")
        _ = self._template

    @property
    def _template(self) -> Template:
        return _template(self.instructions)

    @property
    def parser_format(self) -> Format:
        return PARSERS[self.parser]

    @property
    def has_verdict_token(self) -> bool:
        return self.parser_format.has_verdict_token

    @property
    def reward(self) -> str:
        return self.parser_format.reward

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.parser_format.markers, *self._template.delimiters)

    @property
    def reads_rubric(self) -> bool:
        return "rubric" in self.needs

    @property
    def reads_reference(self) -> bool:
        return "reference" in self.needs

    @property
    def needs(self) -> frozenset[str]:
        return self._template.given

    @property
    def marker_patterns(self) -> tuple[re.Pattern[str], ...]:
        return (*self.parser_format.marker_patterns, self._template.line_openings)

    @property
    def grammar(self) -> str:
        return self.parser_format.grammar

    def may_be_draft(self, text: str, prompt: str = "") -> bool:
        return self.parser_format.may_be_draft(text, prompt)

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        return self._template.fill(pair)

    def _given(self, pair: Pair) -> str:
        return ""

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        judgment = self.parser_format.parse(text, prompt, strict=strict)
        is_copied = judgment.flaw is None and is_copy(judgment.rubric, self.instructions)
        return replace(judgment, flaw="copied_rubric") if is_copied else judgment

    def target(self, pair: Pair) -> str:
        return self.parser_format.target(pair)

    def _sample_pairs(self) -> list[Pair]:
        every_role = [Message(role, "{turn}") for role in ROLES]
        pairs = [*super()._sample_pairs(), Pair.of(every_role, "{a}", "{b}")]
        return [replace(pair, rubric="{its rubric}", reference="{its reference}") for pair in pairs]


@dataclass(frozen=True)
class VersionOneFormat(CustomFormat):
    """A template that was recorded when `{rubric}` and `{reference}` were plain text. Its judge still gets them so."""

    @property
    def _template(self) -> Template:
        return _template(self.instructions, with_given=False)
