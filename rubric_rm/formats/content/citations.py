"""Quotes and summaries inside `<eval>`: each response needs one, and each has to be real."""

from __future__ import annotations

import re

from rubric_rm.core.episode import public
from rubric_rm.core.pair import Pair
from rubric_rm.formats.content.quotes import Source, is_scrap, sources_in
from rubric_rm.formats.content.substance import content_flaw
from rubric_rm.formats.output import is_blank

# Each quote is searched for in a whole response, so an unlimited number would take quadratic time.
MAX_CITATIONS = 100
_TAG = re.compile(r"<(/?)((?:quote|summary)_[AB])>")
_PLAIN_WORDS = re.compile(r"\w[\w ,-]{0,59}")

HOW_TO_CITE = (
    "Back each claim with evidence, and cite both responses. Put exact words from a response between <quote_A> and "
    "</quote_A> or <quote_B> and </quote_B>. Quotes are checked, so copy them letter for letter, with ... for anything "
    "left out. Use <summary_A> and <summary_B> in the same way for what you retell in your own words."
)


def citation_flaw(reply: str, comparison: str, prompt: str) -> str | None:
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
        if name[0] == "s" and (flaw := content_flaw(name, content, prompt)):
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
