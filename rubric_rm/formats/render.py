"""The one renderer: how judged text is written out for a judge, and read back from what the judge was shown.

Thinking is dropped first and markup is escaped last. The escaping is one-to-one, so two episodes that differ in more
than their thinking never look alike. It must therefore happen once: `render` and `plain_chat` take raw text, and the
`write_` functions take text that is escaped already.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import TypeVar

from rubric_rm.core.episode import CALL, CALL_LABEL, RESULT_LABEL, Episode, Message, public
from rubric_rm.core.marks import ANGLE_TOKEN, SQUARE_TOKEN
from rubric_rm.core.pair import IMAGE_MARKER, Pair, Prompt

Chat = list[dict[str, str]]
Escape = Callable[[str], str]
Section = tuple[str, str | Sequence[Message]]
_Shown = TypeVar("_Shown", bound=Pair | Prompt)

_HEADINGS = {"system": "System", "user": "User", "assistant": "Assistant", "tool": "Tool", CALL: "Tool call"}
_SIDES, _END = ("Response A", "Response B"), "End"
_ROLES = {heading: role for role, heading in _HEADINGS.items()}
_HEADING = re.compile(rf"\[({'|'.join([*_ROLES, *_SIDES])})\]\n")

_JUDGE_TAG = r"/?(?i:rubric|eval|answer|(?:seed:)?think|justify|type|solution|(?:quote|summary)_[ab])>"
_CONTROL_TOKENS = {"<": ANGLE_TOKEN, "[": SQUARE_TOKEN}
# What may not follow each first character. OpenRLHF turns a message that holds "<image>" into a list of parts, which
# crashes the chat templates of text-only models.
_MARKUP = {
    "<": rf"{ANGLE_TOKEN}|{_JUDGE_TAG}|/?tool_(?:call|response)>|image>",
    "[": rf"{SQUARE_TOKEN}|/?THINK\]|\[[AB]\]\]|(?:{'|'.join([*_ROLES, *_SIDES, _END])})\]",
}
_ESCAPED = "|".join(rf"(?<={re.escape(first)})\\(?=\\*(?:{rest}))" for first, rest in _MARKUP.items())

_UNSEEN = r"\xad\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
_GAP = rf"[ \t\xa0\u2000-\u200a\u202f\u205f\u3000{_UNSEEN}]"
_NOT_BREAK = r"[^\n\r\v\f\x85\u2028\u2029]"
LINE_START = rf"(?<!{_NOT_BREAK})"


def _any_spelling(*names: str) -> str:
    """A regex for `names` in any case, with any kind of space, and with characters that draw nothing."""
    spelled = (f"{_GAP}+".join(f"[{_UNSEEN}]*".join(word) for word in name.split()) for name in names)
    return f"(?i:{'|'.join(spelled)})"


_NAMES = (*_ROLES, *_SIDES, _END)
# What a model or a tool could write that only looks like a label or a heading. Each match ends where it is broken up.
_LABEL = rf"[Tt](?=\\*[{_UNSEEN}]*{_any_spelling(CALL_LABEL[1:-1], RESULT_LABEL[1:-1])}(?:{_GAP}|[*_`])*:)"
_LOOKALIKE = (
    rf"{LINE_START}(?:{_GAP}|[*_#>])*\[(?=\\*"
    # The real headings are escaped anywhere, and "[user]" above a setting is a section of a configuration file.
    rf"(?!(?:{'|'.join(_NAMES)})\]|[a-z]+\]\s*(?:[#;]|[\w.-]+ *=))"
    rf"{_GAP}*{_any_spelling(*_NAMES, 'Tool result', 'Tool output', 'Tool response')}{_GAP}*\]"
    rf"(?:{_GAP}|[*_:])*(?!{_NOT_BREAK}))"
)
_LABELS, _LOOKALIKES = re.compile(_LABEL), re.compile(_LOOKALIKE)


def escape(text: str, tokens: Iterable[str] = ()) -> str:
    r"""Put a backslash after the first character of all markup: `<answer>` becomes `<\answer>`.

    Nothing is removed, so the judge still sees what was said. Markup that has backslashes there gets one more.
    `tokens` adds a tokenizer's own special tokens, or a template's delimiters, to the built-in list.
    """
    return escaper(tokens)(text)


def escaper(tokens: Iterable[str] = (), markup: str = "", patterns: Sequence[re.Pattern[str]] = ()) -> Escape:
    """What escapes as `escape` does, and also each "[" before the regex `markup`, and each match of `patterns`."""
    return _escaper(tuple(tokens), markup, tuple(patterns))


def token_escaper(tokens: Iterable[str]) -> Escape:
    """What breaks up a tokenizer's `tokens` and nothing else, or those of the common families where none are known."""
    return _escaper(tokens := tuple(tokens), None if tokens else "", (), only_tokens=True)


@lru_cache(maxsize=64)
def _escaper(
    tokens: tuple[str, ...], markup: str | None, patterns: tuple[re.Pattern[str], ...], only_tokens: bool = False
) -> Escape:
    known: Mapping[str, str] = {} if markup is None else _CONTROL_TOKENS if only_tokens else _MARKUP
    rests = {first: [rest] for first, rest in known.items()}
    if markup:
        rests["["].append(markup)
    for token in tokens:
        # A backslash cannot break up a single character, nor a token that has one in that place already.
        if len(token) > 1 and token[1] != "\\":
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    # Only the first character is consumed, so one pass finds markup that overlaps, as "[End]" does in "<|[End]|>".
    splitters = []
    for first, group in rests.items():
        earlier = "" if first == "\\" else r"\\*"  # a run of backslashes would else take quadratic time
        splitters.append((first, re.compile(f"{re.escape(first)}(?={earlier}(?:{'|'.join(group)}))")))

    def escape(text: str) -> str:
        for first, splitter in splitters:
            if first in text:
                text = f"{first}\\".join(splitter.split(text))
        for pattern in patterns:
            text = pattern.sub(r"\g<0>\\", text)
        return text

    return escape


def escaped(episode: Sequence[Message], escape: Escape) -> Episode:
    """The steps that a judge is shown. Neither a model nor a tool can write what passes for a label or a heading."""
    steps = []
    for role, text in public(episode):
        if role not in ("system", "user"):
            if ":" in text and ("ool" in text.lower() or not text.isascii()):
                text = _LABELS.sub(r"\g<0>\\", text)
            if "[" in text:
                text = _LOOKALIKES.sub(r"\g<0>\\", text)
        steps.append(Message(role, escape(text)))
    return tuple(steps)


def escaped_pair(pair: Pair, escape: Escape) -> Pair:
    turns = (escaped(turns, escape) for turns in (referring_to_images(pair).conversation, pair.a, pair.b))
    rubric, reference = (text and escape(text) for text in (pair.rubric, pair.reference))
    return Pair(next(turns), next(turns), next(turns), pair.winner, pair.images, rubric, reference)


def headed_chat(
    instructions: str, prompt: Prompt, sections: Sequence[Section], *, tokens: Sequence[str] = (), markup: str = ""
) -> Chat:
    """The chat that shows a prompt, with its images, and then each of `sections` under its heading."""
    shown = render(referring_to_images(prompt).conversation, sections, tokens=tokens, markup=markup)
    chat = [{"role": "system", "content": instructions}, {"role": "user", "content": shown}]
    return with_image_markers(chat, len(prompt.images))


def render(
    conversation: Sequence[Message], sections: Sequence[Section], *, tokens: Sequence[str] = (), markup: str = ""
) -> str:
    """The conversation, then each section, under headings that judged text cannot forge in any case or numbering.

    `markup` is a regex for what else may not follow a "[", such as the rest of a verdict.
    """
    stems = sorted({heading.rstrip("0123456789 ") for heading, _ in sections} - set(_SIDES))
    headings = stems and rf"(?i:{'|'.join(map(re.escape, stems))})(?: \d{{1,4}})?\]"
    escape = escaper(tokens, "|".join(filter(None, (headings or "", markup))))
    parts = [_rendered(None, tuple(conversation), escape)]
    parts += [_rendered(heading, body if isinstance(body, str) else tuple(body), escape) for heading, body in sections]
    return f"{''.join(parts)}[{_END}]"


def _rendered(heading: str | None, body: str | Episode, escape: Escape) -> str:
    if isinstance(body, str):
        return f"[{heading}]\n{escape(body)}\n"
    steps = _escaped_once(body, escape)
    return write_turns(steps) if heading is None else f"[{heading}]\n{write_response(steps)}\n"


# A grader is asked about the same long response once for each criterion.
_escaped_once = lru_cache(maxsize=32)(escaped)


def render_pair(pair: Pair) -> str:
    return write_pair(escaped_pair(pair, escaper()))


def render_response(response: Sequence[Message]) -> str:
    """A response as every judge is shown it under its heading."""
    return write_response(escaped(response, escaper()))


def write_pair(pair: Pair) -> str:
    return write_turns(pair.conversation) + _write_sides(write_response(pair.a), write_response(pair.b))


def _write_sides(a: str, b: str) -> str:
    return f"[{_SIDES[0]}]\n{a}\n[{_SIDES[1]}]\n{b}\n[{_END}]"


def write_response(steps: Sequence[Message]) -> str:
    """The text that opens a response needs no heading of its own. Each later step has one."""
    opens_with_text = bool(steps) and steps[0].role == "assistant"
    return f"{steps[0].content if opens_with_text else ''}\n{write_turns(steps[opens_with_text:])}"[:-1]


def write_turns(steps: Sequence[Message]) -> str:
    return "".join([f"[{_HEADINGS.get(role) or role.capitalize()}]\n{text}\n" for role, text in steps])


def plain_chat(episode: Sequence[Message], escape: Escape, *, results_as: str = "tool") -> Chat:
    """`episode` for a model that is sent real turns. Not every server takes a `tool` turn, but all take a user's."""
    return [turn._asdict() for turn in flat_turns(escaped(episode, escape), results_as)]


def flat_turns(steps: Sequence[Message], results_as: str = "tool") -> Episode:
    """Escaped steps in the roles that chat templates know. A call is a labelled line of the assistant's turn."""
    turns: list[Message] = []
    for role, text in steps:
        if role == CALL:
            said = [turns.pop().content] if turns and turns[-1].role == "assistant" else []
            turns.append(Message("assistant", "\n".join([*said, f"{CALL_LABEL} {text}"])))
        elif role == "tool" and results_as != role:
            turns.append(Message(results_as, f"{RESULT_LABEL} {text}"))
        else:
            turns.append(Message(role, text))
    return tuple(turns)


def referring_to_images(pair: _Shown) -> _Shown:
    """Images are shown before all text, so where there are several their markers become numbers."""
    if not pair.images:
        return pair
    numbers = count(1)

    def refer(text: str) -> str:
        referred = re.sub(IMAGE_MARKER, lambda _: f"(image {next(numbers)})" * (len(pair.images) > 1), text)
        return text if referred == text else referred.strip()

    turns = tuple(Message(role, refer(text) if role == "user" else text) for role, text in pair.conversation)
    return replace(pair, conversation=turns)


def with_image_markers(messages: Chat, images: int) -> Chat:
    """`messages` with a marker for each image at the head of the first user turn. No judged text can add one."""
    if not images:
        return messages
    first = next(index for index, message in enumerate(messages) if message["role"] == "user")
    block = "".join(f"Image {number}: " * (images > 1) + f"{IMAGE_MARKER}\n" for number in range(1, images + 1))
    return [*messages[:first], {"role": "user", "content": block + messages[first]["content"]}, *messages[first + 1 :]]


def recover_pair(shown: str) -> Pair | None:
    """The unlabelled pair inside a text that holds `render_pair`'s output."""
    _, *parts = _HEADING.split(shown[: shown.rfind(f"\n[{_END}]") + 1])
    groups: list[list[Message]] = [[]]
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        if heading in _SIDES:
            groups.append([])
        role, text = _ROLES.get(heading, "assistant"), body.removesuffix("\n")
        if "\\" in text:
            text = re.sub(_ESCAPED, "", text)
            text = text if role in ("system", "user") else re.sub(rf"({_LABEL}|{_LOOKALIKE})\\", r"\1", text)
        if role == CALL and groups[-1][-1:] == [("assistant", "")]:
            groups[-1].pop()
        groups[-1].append(Message(role, text))
    return Pair(tuple(groups[0]), tuple(groups[1]), tuple(groups[2])) if len(groups) == 3 else None


def shown_responses(shown: str) -> tuple[str, str] | None:
    """All that `render_pair` wrote for each response, without the cost of splitting it into turns."""
    first, second = f"[{_SIDES[0]}]\n", f"\n[{_SIDES[1]}]\n"
    a = shown.rfind(first)
    b = shown.find(second, a)
    end = shown.find(f"\n[{_END}]", b)
    return None if min(a, b, end) < 0 else (shown[a + len(first) : b], shown[b + len(second) : end])


def swap_responses(shown: str) -> str | None:
    """A text that holds `render_pair`'s output, as it would be for the swapped pair. None for any other layout."""
    if (responses := shown_responses(shown)) is None:
        return None
    before, _, after = shown.rpartition(_write_sides(*responses))
    return before + _write_sides(*reversed(responses)) + after
