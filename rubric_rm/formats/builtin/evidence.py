"""The formats with a justified rubric, and a comparison that cites both responses.

Each response needs a quote or a summary, and each quote has to stand in its response.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from rubric_rm.core.episode import public
from rubric_rm.core.marks import is_blank, without_thinking
from rubric_rm.core.pair import Judgment, Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude, content_flaw, known_words, misplaced, words_of
from rubric_rm.formats.builtin.rubric import request_topic, templated_rubric
from rubric_rm.formats.render import shown_responses

# Each quote is searched for in a whole response, so an unlimited number would take quadratic time.
MAX_CITATIONS = 100
_TAG = re.compile(r"<(/?)((?:quote|summary)_[AB])>")
_PLAIN_WORDS = re.compile(r"\w[\w ,-]{0,59}")

HOW_TO_CITE = (
    "Back each claim with evidence, and cite both responses. Put exact words from a response between <quote_A> and "
    "</quote_A> or <quote_B> and </quote_B>. Quotes are checked, so copy them letter for letter, with ... for anything "
    "left out. Use <summary_A> and <summary_B> in the same way for what you retell in your own words."
)

_PUBLISHED_START = re.compile(r"\[The Start of [^\]\n]{0,60}?\b([AB])\b[^\]\n]{0,60}\]")
# Backslashes come from our own escaping. The rest is typography that an honest quote may add, drop or straighten.
_IGNORED = ("\\", "**", "`", '"', "'", "“", "”", "‘", "’", "«", "»", "「", "」")
_END_PUNCTUATION = ".,;:。"
_ALPHANUMERIC = re.compile(r"[^\W_]")
_TWO_ALPHANUMERICS = re.compile(r"[^\W_](?:(?!\.\.\.)[\W_])*[^\W_]")
_OPTION_LETTER = re.compile(r"\b(?:A\b(?! [a-z])|[B-E]\b)", re.ASCII)
_TEMPLATE_MARK = re.compile(r"[\n<>:]")
# Fewer letters than this stand inside some word of almost any response.
_SHORTEST_FRAGMENT = 5

_EVIDENCE = Blocks("rubric", "eval", cited=True)

_CHAT = Blocks("type", "rubric", "eval", cited=True)
_REASONING = Blocks("type", "solution", "eval", cited=True)
_SIDE, _VALUE = re.compile(r"\b[AB]\b"), re.compile(r"[\w∅∞<>≤≥=]")
_IS_REASONING = re.compile(r"<type>\s*(?i:reasoning)\s*</type>")
# Published judges give weights in prose: "40%", "(0.4)", "30 points" or "weight: 3".
_WEIGHT = re.compile(r"\d(?: ?(?:[%％]|points|pts)|\.\d\d?\))|[Ww]eight\D{0,12}\d")
_PERCENT = re.compile(r"%(?<=\d%)")  # the usual kind, and far quicker to search for


def citation_flaw(reply: str, comparison: str, prompt: str, instructions: str) -> str | None:
    """The first flaw in the citations of `comparison`, which is the eval block of `reply`."""
    opened: dict[str, int] = {}
    citations: list[tuple[str, str]] = []
    for tag in _TAG.finditer(comparison):
        closing, name = tag.groups()
        if bool(closing) != (name in opened):
            return "unclosed_citation"
        if not closing:
            opened[name] = tag.end()
        elif len(citations) == MAX_CITATIONS:
            return "too_many_citations"
        else:
            citations.append((name, comparison[opened.pop(name) : tag.start()].strip()))
    if opened:
        return "unclosed_citation"
    for side in "AB":
        if not any(name[-1] == side for name, _ in citations):
            return f"uncited_{side.lower()}"
    if "<quote_" in reply[: reply.find("<eval>")] or "<quote_" in reply[reply.rfind("</eval>") :]:
        return "quote_outside_eval"
    for name, content in dict.fromkeys(citations):
        if is_blank(content):
            return f"empty_{name.lower()}"
        # A quote is meant to repeat the prompt, and is tested below.
        if name[0] == "s" and (flaw := content_flaw(name, content, prompt, instructions)):
            return flaw.lower()
    return _quote_flaw(citations, prompt) if prompt else None


def cite_both(pair: Pair) -> str:
    """One true citation of each response, for a templated target. It holds no markup from the response."""
    citations = []
    for side, response in (("A", pair.a), ("B", pair.b)):
        if quote := _opening_words(next((step.content for step in public(response)), "")):
            citations.append(f"<quote_{side}>{quote}</quote_{side}>")
        else:
            citations.append(f"<summary_{side}>It opens with no words to quote.</summary_{side}>")
    return " ".join(citations)


def _opening_words(response: str) -> str | None:
    source = Source(response)
    for words in _PLAIN_WORDS.findall(response, 0, 400):
        quote: str = (words.rsplit(" ", 1)[0] if len(words) == 60 else words).strip()
        if source.is_shown_by(quote) and not is_scrap(quote):
            return quote
    return None


def _quote_flaw(citations: list[tuple[str, str]], prompt: str) -> str | None:
    sources = sources_in(prompt)
    quotes = dict.fromkeys((name[-1], content) for name, content in citations if name[0] == "q")
    for side, quote in quotes:
        if not sources[side].holds(quote):
            return f"misquoted_{side.lower()}"
        if is_scrap(quote) and not sources[side].is_all(quote):
            return f"degenerate_quote_{side.lower()}"
    # Beside a real citation, a judge may point at a single "the".
    for side, source in sources.items():
        own = [quote for cited, quote in quotes if cited == side]
        summarized = any(name == f"summary_{side}" for name, _ in citations)
        if not (summarized or any(map(source.is_shown_by, own)) or any(map(source.is_all, own))):
            return f"degenerate_quote_{side.lower()}"
    return None


class Source:
    """The text that quotes of one response are held against: that response if it is `located`, or else the prompt."""

    def __init__(self, text: str, *, located: bool = True) -> None:
        self._text = text
        self._located = located

    def holds(self, quote: str) -> bool:
        return (quote.strip('"') or quote) in self._text or _holds_in_order(self._plain_text, _plain(quote))

    def is_shown_by(self, quote: str) -> bool:
        """Whether `quote` could not have been guessed, as "the" and "ing" can."""
        if is_scrap(quote):
            return False
        # The judge knows the words of its instructions without reading a response.
        known = known_words(TASK + FAIRNESS + HOW_TO_CITE)
        for word in words_of(quote):
            is_telling = len(word) >= _SHORTEST_FRAGMENT or word.isdigit() or not word.isascii()
            if is_telling or (word not in known and word in self._words):
                return True
        return any(operator in quote for operator in "=+^<>(")  # a formula of single letters, as in "a += b"

    def is_all(self, quote: str) -> bool:
        """Whether `quote` is the whole response, or a whole line of it that is more than a rule or a bracket."""
        plain = _trimmed(quote)
        return plain == _trimmed(self._text) or (_ALPHANUMERIC.search(plain) is not None and plain in self._lines)

    def has_option_letter(self) -> bool:
        """Whether a capital stands alone, as in a multiple-choice answer. The article "A" does not count."""
        return _OPTION_LETTER.search(self._text) is not None

    @cached_property
    def _plain_text(self) -> str:
        return _plain(self._text)

    @cached_property
    def _words(self) -> set[str]:
        return set(words_of(self._text.replace("\\", "")))

    @cached_property
    def _lines(self) -> set[str]:
        # In an unknown layout, a response may share its line with a label or with tags.
        return set(map(_trimmed, set(self._text.split("\n") if self._located else _TEMPLATE_MARK.split(self._text))))


def sources_in(prompt: str) -> dict[str, Source]:
    if responses := shown_responses(prompt) or _published_responses(prompt):
        return {"A": Source(responses[0]), "B": Source(responses[1])}
    return dict.fromkeys("AB", Source(prompt, located=False))


def is_scrap(quote: str) -> bool:
    """Whether no stretch of `quote` between ellipses has two letters or digits."""
    return _TWO_ALPHANUMERICS.search(quote) is None


def _published_responses(prompt: str) -> tuple[str, str] | None:
    """The responses between delimiters such as RM-R1's, which custom formats always keep from being forged."""
    starts = {match[1]: match.end() for match in _PUBLISHED_START.finditer(prompt)}
    if len(starts) < 2:
        return None
    a, b = (prompt[starts[side] :].partition("[The End of ")[0] for side in "AB")
    return a, b


def _plain(text: str) -> str:
    for mark in _IGNORED:
        text = text.replace(mark, "")
    return "".join(text.split()).casefold().replace("…", "...").replace("[...]", "...")


def _trimmed(text: str) -> str:
    plain = _plain(text)
    return plain.strip(_END_PUNCTUATION + "!?！？") or plain


def _holds_in_order(response: str, quote: str) -> bool:
    position = 0
    for piece in quote.split("..."):
        piece = piece.strip(_END_PUNCTUATION)
        position = response.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return position > 0


@dataclass(frozen=True)
class EvidenceFormat(Format):
    reward = "evidence"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _EVIDENCE.read(reply, prompt, strict, self.instructions)
        flaw = flaw or justification_flaw(blocks["rubric"], prompt, self.instructions)
        flaw = flaw or citation_flaw(reply, blocks["eval"], prompt, self.instructions)
        return conclude(text, reply, flaw, rubric=blocks["rubric"], reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        return (
            f"<rubric>{templated_rubric(pair)}\n"
            "<justify>That is what the user came for.</justify></rubric>\n" + cited_verdict(pair)
        )


def justification_flaw(rubric: str, prompt: str, instructions: str) -> str | None:
    """The first flaw in a rubric that must hold both criteria and one `<justify>` block."""
    before, _, rest = rubric.partition("<justify>")
    reason, closed, after = rest.partition("</justify>")
    if not closed or rubric.count("justify>") != 2:
        return misplaced(rubric, "justify")
    flaw = content_flaw("justify", reason.strip(), prompt, instructions)
    return flaw or content_flaw("rubric", f"{before} {after}".strip(), prompt, instructions)


def cited_verdict(pair: Pair) -> str:
    """The eval and answer blocks of a templated target."""
    winner = label_of(pair)
    return f"<eval>{cite_both(pair)} Response {winner} does this better.</eval>\n<answer>[[{winner}]]</answer>"


EVIDENCE = EvidenceFormat(
    "evidence",
    f"""\
{TASK}

Work in three steps.
1. Write a rubric: the few criteria that separate a good answer to this particular request from a poor one. End it \
with your reasons for choosing them.
2. Hold both responses against each criterion. {HOW_TO_CITE}
3. Name the response that meets the rubric better. Choose one even if they are close.

{FAIRNESS}

Reply in this layout, and stop after the answer:
<rubric>the criteria for this request <justify>why these criteria</justify></rubric>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>""",
)


@dataclass(frozen=True)
class ClassifyFormat(Format):
    """Sort the request first: solve a reasoning task before judging it, and weigh a rubric for anything else."""

    reward = "classify"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        if _IS_REASONING.match(reply, max(reply.find("<type>"), 0)):
            blocks, flaw = _REASONING.read(reply, prompt, strict, self.instructions)
            # The judge's own solution is the standard that the responses are held against.
            standard = blocks["solution"]
            flaw = flaw or _solution_flaw(standard, prompt, self.instructions)
        else:
            blocks, flaw = _CHAT.read(reply, prompt, strict, self.instructions)
            standard = blocks["rubric"]
            flaw = flaw or _chat_flaw(blocks["type"], standard, prompt, self.instructions)
        flaw = flaw or citation_flaw(reply, blocks["eval"], prompt, self.instructions)
        return conclude(text, reply, flaw, rubric=standard, reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        # A label holds no solution, so a templated target always takes the Chat branch.
        return (
            f"<type>Chat</type>\n<rubric>1. Answers ({request_topic(pair)}) correctly (70%).\n2. Is courteous (30%).\n"
            "<justify>The user came for the answer first.</justify></rubric>\n" + cited_verdict(pair)
        )


def _solution_flaw(solution: str, prompt: str, instructions: str) -> str | None:
    """A solution may be a bare value, such as "x", "no" or "56.", which is hollow only as the verdict over again."""
    if (flaw := content_flaw("solution", solution, prompt, instructions)) != "degenerate_solution":
        return flaw
    if not _SIDE.search(solution):
        return None if _VALUE.search(solution) else flaw
    # A or B is an answer where the responses choose among such letters too.
    is_option = len(solution.strip("().")) == 1
    return None if is_option and any(source.has_option_letter() for source in sources_in(prompt).values()) else flaw


def _chat_flaw(kind: str, rubric: str, prompt: str, instructions: str) -> str | None:
    if kind.lower() != "chat":
        return "unknown_type"
    weighted = _PERCENT.search(rubric) or _WEIGHT.search(rubric)
    return justification_flaw(rubric, prompt, instructions) or (None if weighted else "missing_weights")


CLASSIFY = ClassifyFormat(
    "classify",
    f"""\
{TASK}

First decide what kind of request it is.
- Reasoning: it has a right answer that takes work to reach, as in mathematics, code, specialist knowledge or a chain \
of inferences. Solve it yourself, and then compare both responses with your solution.
- Chat: anything else, such as conversation, writing, advice or a question of safety. Write the few criteria that \
matter for this request, give each a weight in percent so that they add up to 100, and say why you chose and weighted \
them so. Then hold both responses against each criterion.

{HOW_TO_CITE}

{FAIRNESS} Choose one response even if they are close.

Reply in one of these two layouts, and stop after the answer:

<type>Reasoning</type>
<solution>your own answer to the request</solution>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>

<type>Chat</type>
<rubric>the criteria, each with its weight <justify>why these criteria and weights</justify></rubric>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>""",
)
