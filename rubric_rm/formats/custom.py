"""A user's own wording, read by the parser of a built-in format."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from rubric_rm.core.episode import ROLES
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Message, Pair
from rubric_rm.formats.base import Format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.formats.plugins import parser_named
from rubric_rm.formats.template import Template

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
    def marker_pattern(self) -> re.Pattern[str] | None:
        return self.parser_format.marker_pattern

    @property
    def grammar(self) -> str:
        return self.parser_format.grammar

    def may_be_draft(self, text: str, prompt: str = "") -> bool:
        return self.parser_format.may_be_draft(text, prompt)

    def _patterns(self) -> tuple[re.Pattern[str], ...]:
        return (*super()._patterns(), self._template.line_openings)

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        return self._template.fill(pair)

    def _given(self, pair: Pair) -> str:
        return ""

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        return self.parser_format.parse(text, prompt, strict=strict)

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
