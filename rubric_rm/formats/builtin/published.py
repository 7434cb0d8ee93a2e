"""The output grammars of published judges. Their wording stays with their publishers, so each is only a parser."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from rubric_rm.core.marks import split_thinking, strip_end_tokens
from rubric_rm.core.pair import Failure, Judgment, Pair, Verdict
from rubric_rm.formats.base import Format, label_of
from rubric_rm.formats.blocks import takes_back

_USUAL_ENDING = 120


@dataclass(frozen=True)
class Grammar:
    """`verdict` captures what the judge chose, as its only group. The last match counts, even if it names no side.

    `lead` and `tail` are what must stand around it in an output. Judged text is escaped without regard to them, since
    a judge may quote any part of a line. A line that begins with the word `heading` after the last match is a later
    verdict, which could not be read.
    """

    verdict: str
    targets: tuple[str, str]
    sides: tuple[str, str] = ("a", "b")
    ties: tuple[str, ...] = ("tie", "draw", "equal")
    lead: str = ""
    tail: str = ""
    heading: str = ""

    @cached_property
    def marker(self) -> re.Pattern[str]:
        return re.compile(rf"(?={self.verdict}).", re.IGNORECASE)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(self.lead + self.verdict + self.tail, re.IGNORECASE | re.MULTILINE)

    def last_match(self, text: str) -> re.Match[str] | None:
        # A verdict nearly always ends its output, and a reward cannot afford to search all of each.
        for start in (max(len(text) - _USUAL_ENDING, 0), 0):
            if found := deque(self._pattern.finditer(text, start), maxlen=1):
                later = rf"(?i)\n\W{{0,6}}(?:final |overall )?{self.heading}\W{{0,2}}:"
                return None if self.heading and re.search(later, text[found[0].end() :]) else found[0]
        return None

    def share_of_a(self, choice: str) -> float | None:
        """1 for A, 0 for B, a half for a tie, and None for anything else."""
        choice = choice.lower().replace(" ", "")
        if choice in self.ties:
            return 0.5
        winner, _, loser = choice.replace(">>", ">").partition(">")
        return float(winner == self.sides[0]) if winner in self.sides and loser != winner else None


# Spaces, a line break, bold, brackets and quotation marks. Every repeat is bounded, which keeps parsing linear.
_GAP = r"""[\s*_`"'\[(<]{0,12}"""
_NAME = r"(?:(?:response|assistant|model|output)[ _]?\(?)?"
_CHOICE = rf"{_GAP}{_NAME}([abc]|\d|tie|draw|equal|both|neither|none|unclear|unknown|n/a)(?![a-z0-9])"
# "A or B" is the prompt's own example, which a weak model repeats. A bare "A" also begins many a sentence.
_ONE_SIDE = (
    r"(?![\])*]{0,3} ?(?:[/|=<>]|or|and) ?[(*]{0,3}(?:response )?[ab]\b)"
    r"(?:(?<!a)|(?<=response a)|(?! (?!is\b|wins\b|by\b|because\b|since\b)\w))"
)

GRAMMARS = {
    "mt-bench": Grammar(r"\[\[ ?([a-z]|tie) ?\]\]", ("[[A]]", "[[B]]"), ties=("c", "tie")),
    "arena-hard": Grammar(
        r"\[ ?([ab] ?[<>=]{1,3} ?[ab]) ?\]",
        ("[[A>B]]", "[[B>A]]"),
        ties=("a=b", "b=a"),
        # Arena-Hard also takes single brackets. A doubled opening needs its doubled close.
        lead=r"(?:\[(?=\[[ab<>= ]{3,9}\]\])|(?<!\[))",
    ),
    "openrubrics": Grammar(
        rf"winner\*{{0,2}} ?:{_CHOICE}", ("Winner: Response A", "Winner: Response B"), tail=_ONE_SIDE, heading="winner"
    ),
    "selene": Grammar(
        rf"result\*{{0,2}} ?:{_CHOICE}",
        ("**Result:** A", "**Result:** B"),
        lead=r"(?<!\[)(?<!as a )",
        tail=_ONE_SIDE,
        heading="result",
    ),
    "prometheus": Grammar(
        rf"(?:\[result(?:\]:?|:)|result:|\[(?=response [ab]\])){_CHOICE}",
        ("[RESULT] A", "[RESULT] B"),
        # "[Response A]" is a verdict only at the end of the output. Elsewhere the feedback is naming a side.
        lead=r"(?<!as a )(?!\[response [ab]\]\W{0,40}\w)",
        tail=_ONE_SIDE,
    ),
    "rrm": Grammar(
        r"boxed\{\{? ?(?:\\text(?:bf)?\{ ?)?(?:assistant(?:[ _~]|\\ )?|(?=tie))(\d|tie) ?\}",
        (r"\boxed{Assistant 1}", r"\boxed{Assistant 2}"),
        sides=("1", "2"),
    ),
    "compassjudger": Grammar(
        rf"""choice["']? ?:{_CHOICE}""",
        ('{"Choice": "[Model A]"}', '{"Choice": "[Model B]"}'),
        tail=r"""(?=["'\]\s]{0,12}[,}])""",
    ),
}


@dataclass(frozen=True)
class PublishedFormat(Format):
    @property
    def reward(self) -> str:
        return self.name.replace("-", "_")

    @property
    def grammar(self) -> str:
        return self.name

    @property
    def marker_patterns(self) -> tuple[re.Pattern[str], ...]:
        return (GRAMMARS[self.name].marker,)

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        grammar = GRAMMARS[self.name]
        thoughts, reply = split_thinking(strip_end_tokens(text)[0], prompt)
        match = grammar.last_match(reply)
        if match is None or (share := grammar.share_of_a(match[1])) is None:
            return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)
        verdict: Verdict | None = None if share == 0.5 else "A" if share else "B"
        if verdict and takes_back(reply[match.end() :], grammar.sides[verdict == "B"], "|".join(grammar.sides)):
            return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)
        flaw = "extra_text" if strict and any(map(str.isalnum, reply[match.end() :])) else None
        reasoning = f"{thoughts}\n\n{reply.strip()}".strip()
        return Judgment(verdict=verdict, tie=verdict is None, flaw=flaw, reasoning=reasoning, text=text)

    def target(self, pair: Pair) -> str:
        return GRAMMARS[self.name].targets[label_of(pair) == "B"]


PUBLISHED = {name: PublishedFormat(name, "") for name in GRAMMARS}
