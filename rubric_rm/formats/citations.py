"""Quotes and summaries inside `<eval>`: each response needs one, and each quote has to stand in its response."""

from __future__ import annotations

import re
from functools import cached_property

from rubric_rm.core.episode import public
from rubric_rm.core.marks import is_blank
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK
from rubric_rm.formats.blocks import content_flaw, known_words, words_of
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
