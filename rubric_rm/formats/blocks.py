"""Read tagged blocks that end in a verdict. Every step is linear in the length of the output."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, zip_longest

from rubric_rm.core.marks import CONTROL_TOKEN, has_control_token, is_blank
from rubric_rm.core.pair import Failure, Judgment, Verdict, opposite

# Room for a closing fence and a sentence or two, but not for a model that fails to stop.
MAX_TRAILING_CHARACTERS = 400
# A verdict is taken back at once or at the end, so only this much of each end of a long text is searched for that.
_SEARCHED = 1000
# These need no word of their own: two are picked from the prompt's choices, and a solution may be "x" or "∅".
_CHOICES = ("answer", "type", "solution")
_ANSWER = re.compile(r"<answer>\s*\[\[([AB])\]\]\s*</answer>")
_OPENING_QUOTES = frozenset("\"'`“‘«「")

# The shortest instructions and the verdict. Every format says at least this, whatever its wording.
_BARE = "Which response is better? Write rubric, eval, then answer with A or B. The response A is better than B."
_VERDICT_WORDS = frozenset(
    {
        "assistant",
        "chatbot",
        "model",
        "output",
        "choose",
        "pick",
        "prefer",
        "final",
        "verdict",
        "wins",
        "winner",
        "best",
        "worse",
    }
)
_PLACEHOLDER = re.compile(r"(?i)\W{0,4}(?:none|null|todo|tbd)\W{0,4}")
# The instructions name these as things to judge by, so an honest rubric may hold nothing else.
_QUALITIES = frozenset({"facts", "reasoning", "code", "tone", "length", "instructions"})
_LIST_MARKERS = r"^[ \t>*#-]{0,12}(?:\(?(?:\d{1,3}|[ivx]{1,4})[.)](?:[ \t]{1,8}|$))+"
_MARKUP = rf"{CONTROL_TOKEN}|<\\?/?[\w-]{{1,24}} ?/?>|&#?\w{{2,8}};|\\[a-z]{{2,12}}(?=\{{)"
_FILLER = r"(?i:(?:response|assistant|criterion) #?\d\b(?![.,]\d)|(?P<letter>[a-z])(?P=letter){2,40}\b)"
# A lone Latin letter is a response's name or an item's. Only the last group is a word or a number.
_WORD = re.compile(
    rf"{_LIST_MARKERS}|{_MARKUP}|{_FILLER}|(?P<word>[^\W\d_]{{2,40}}|\d{{1,40}}|[^\W\d_A-Za-zＡ-ｚ])", re.MULTILINE
)
# Judged text cannot hold these tags, so what a prompt has between them is an example of the layout, or a rulebook.
_EXAMPLE = re.compile(r"<(\w{1,24})>[^<]*</\1>|(?s:<rulebook>.*</rulebook>)")
_LONGEST_EXAMPLE = 300
_SHORTEST_COPY = 4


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
    verdict: Verdict = "A" if letters[0] == "A" else "B"
    if text.find(f"[[{opposite(verdict)}]]", start) >= 0:
        return None
    return None if takes_back(text[text.index("</answer>", start) + len("</answer>") :], verdict, "a|b") else verdict


def takes_back(after: str, verdict: str, choices: str) -> bool:
    """Whether the text that follows a verdict states another of `choices`, a regex, as the judge's own.

    The reply is then unclear. A mere mention, as in "Response B was rude", takes nothing back.
    """
    if not after or after.isspace():
        return False
    ends = after if len(after) <= 2 * _SEARCHED else f"{after[:_SEARCHED]} … {after[-_SEARCHED:]}"
    stated = [next(filter(None, match.groups())) for match in _restatement(choices).finditer(ends)]
    stated += re.findall(rf"\[\[ ?((?i:{choices})) ?\]\]", after)
    return any(choice.lower() != verdict.lower() for choice in stated)


@lru_cache(maxsize=8)
def _restatement(choices: str) -> re.Pattern[str]:
    gap = r"""[ \t*_`"'(\[]{0,8}"""
    choice = rf"{gap}(?:(?:response|assistant|model|option) ?{gap})?(?<![^\W_])({choices})(?![^\W_])"
    ending = r"""[*_`"')\]]{0,8}(?=[ \t\r]{0,8}(?:$|[.!,;(–—]|- |because\b|since\b|instead\b))"""
    label = r"\b(?:answer|verdict|judge?ment|decision|choice|winner|correction|conclusion|rating|score|better \w{3,8})"
    limited = r"(?!-| (?:at|on|only|in terms|\w{2,20}ed)\b)"  # "A is better formatted" concedes a point, and no more
    ways = (
        rf"^[ \t#>-]{{0,8}}{choice}[ \t\r*_`.!)\]]{{0,8}}$",
        rf"{label}{gap}(?:[:=]|(?:is|should be|to)(?: actually)?:?)\s{{0,4}}{choice}{ending}",
        rf"\b(?:choose|pick|prefer|meant?|actually,?) {choice}{ending}",
        rf"{choice}{gap} (?:wins|is (?:actually |clearly |in fact )?(?:the )?(?:better|winner))\b{limited}",
    )
    return re.compile("|".join(ways), re.IGNORECASE | re.MULTILINE)


class Blocks:
    """A layout: the named blocks once each and in order, then `<answer>`.

    A `cited` eval block is held to its citations instead of its words, since two true quotes may be "4" and "5".
    """

    def __init__(self, *names: str, cited: bool = False) -> None:
        self._wordless = (*_CHOICES, "eval") if cited else _CHOICES
        self._names = (*names, "answer")
        self._expected = [tag for name in self._names for tag in (f"<{name}>", f"</{name}>")]
        self._tag = re.compile(f"</?(?:{'|'.join(self._names)})>")

    def read(self, text: str, prompt: str, strict: bool, instructions: str = "") -> tuple[dict[str, str], str | None]:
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
            elif flaw := content_flaw(name, content, prompt, instructions):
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


def content_flaw(name: str, content: str, prompt: str, instructions: str = "") -> str | None:
    """The flaw of a block that has no word or number beyond its format's instructions, the verdict and list markers.

    One reward file serves all wordings of a format, so `instructions` count only if `prompt` is empty or shows them.
    """
    if is_blank(content):
        return f"empty_{name}"
    if len(content) <= _LONGEST_EXAMPLE and _is_example(name, content, prompt or instructions):
        return f"copied_{name}"
    shown = instructions if instructions.partition("\n")[0] in prompt or not prompt else ""
    known = known_words(shown)
    own_words = (word for word in words_of(content) if word not in known and word not in _VERDICT_WORDS)
    if (any(own_words) and not _PLACEHOLDER.fullmatch(content)) or _names_a_quality(content, shown):
        return None
    return f"copied_{name}" if is_copy(content, instructions) else f"degenerate_{name}"


def _names_a_quality(content: str, instructions: str) -> bool:
    """Whether `content` names one outside any three words in a row that it shares with `instructions`."""
    words, source = list(words_of(content)), f" {' '.join(words_of(instructions))} "
    runs = [run for run in zip(words, words[1:], words[2:], strict=False) if _QUALITIES.intersection(run)]
    copied = {word for run in set(runs) if f" {' '.join(run)} " in source for word in run}
    return bool(_QUALITIES.intersection(words) - copied)


def words_of(text: str) -> Iterator[str]:
    """The words and numbers of `text` in one case and typeface, less markup, list markers and filler."""
    for match in _WORD.finditer(text):
        if word := match["word"]:
            yield word.lower() if word.isascii() else unicodedata.normalize("NFKC", word).casefold()


@lru_cache(maxsize=32)
def known_words(instructions: str) -> frozenset[str]:
    return frozenset(words_of(f"{_BARE}\n{_EXAMPLE.sub(' ', instructions)}"))


def is_copy(content: str, instructions: str) -> bool:
    """Whether all of `content` is one passage of `instructions`, and longer than a term that they may name."""
    words = list(words_of(content[: len(instructions) + 1]))
    return len(words) >= _SHORTEST_COPY and " ".join(words) in " ".join(words_of(_EXAMPLE.sub(" ", instructions)))


def _is_example(name: str, content: str, prompt: str) -> bool:
    pieces = (piece.partition(f"</{name}>") for piece in prompt.split(f"<{name}>")[1:])
    examples = [example.strip() for example, closed, _ in pieces if closed]
    return any(example == content or _has_same_words(example, content) for example in examples)


def _has_same_words(one: str, other: str) -> bool:
    """Most texts differ in their first word, so the rest is never read."""
    return all(a == b for a, b in zip_longest(words_of(one), words_of(other))) and any(words_of(one))
