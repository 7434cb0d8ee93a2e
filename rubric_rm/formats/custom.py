"""A user's own wording, read by the parser of a built-in format."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import ROLES, Message, Pair
from rubric_rm.formats.base import Format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.formats.builtin.shared_rubric import SharedRubricFormat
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
        if isinstance(PARSERS[self.parser], SharedRubricFormat):
            raise RubricRMError(f"A template has one stage, and {self.parser} has two. Use the parser guideline.")
        _ = self._template

    @property
    def _template(self) -> Template:
        return _template(self.instructions)

    @property
    def reward(self) -> str:
        return PARSERS[self.parser].reward

    @property
    def markers(self) -> tuple[str, ...]:
        return PARSERS[self.parser].markers

    @property
    def reads_rubric(self) -> bool:
        return "rubric" in self._needs

    @property
    def reads_reference(self) -> bool:
        return "reference" in self._needs

    @property
    def _needs(self) -> frozenset[str]:
        return self._template.given

    @property
    def _marker_pattern(self) -> re.Pattern[str] | None:
        return PARSERS[self.parser]._marker_pattern

    @property
    def _grammar(self) -> str:
        return PARSERS[self.parser]._grammar

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        return self._template.fill(pair)

    def _given(self, pair: Pair) -> str:
        return ""

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        return PARSERS[self.parser].parse(text, prompt, strict=strict)

    def target(self, pair: Pair) -> str:
        return PARSERS[self.parser].target(pair)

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
