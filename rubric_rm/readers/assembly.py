"""A prompt and two sides, in any spelling, to a checked pair."""

from __future__ import annotations

import re
from typing import Any

from rubric_rm.core.pair import IMAGE_MARKER, Message, Pair, Verdict
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, RawRow, Unusable, is_blank
from rubric_rm.readers.turns import (
    IMAGE_PART,
    Messages,
    holds_turns,
    is_transcript,
    prompt_turns,
    to_turns,
    tools_turn,
    transcript_turns,
    unpack,
)

_TEMPLATE_MARK = re.compile(r"<[|｜]|\[INST\]|<start_of_turn>|^\s*(?:### \w+|Human|USER|User):", re.MULTILINE)
# A text shorter than this can turn up inside another word by chance.
_SHORT = 20


def prompt_of(record: RawRow, columns: Columns) -> Messages:
    """All that the row gives of the conversation outside its responses and its context columns."""
    prompt, extra = columns.get(record, "prompt"), columns.get(record, "input")
    if isinstance(prompt, str) and isinstance(extra, str) and not holds_turns(extra):
        prompt = "\n\n".join(part for part in (prompt, extra) if part.strip())
    turns = prompt_turns(prompt)
    if "history" in columns and isinstance(history := unpack(columns.get(record, "history")), list):
        earlier = to_turns(history, "user")
        # Some histories run up to the prompt, and some take it in.
        turns = earlier if turns and earlier[-len(turns) :] == turns else earlier + turns
    if "tools" in columns:
        turns = tuple(turn for turn in tools_turn(columns.get(record, "tools")) if turn not in turns) + turns
    if "system" in columns and not is_blank(system := columns.get(record, "system")):
        turns = tuple(turn for turn in to_turns(system, "system") if turn not in turns) + turns
    return turns


def says(turns: Messages, text: str) -> bool:
    """Whether one of `turns` holds `text`, whatever the white space and the places of images."""
    if any(text == content or (len(text) >= _SHORT and text in content) for _, content in turns):
        return True
    text = _words(text)
    holding = [words for _, content in turns if text in (words := _words(content))]
    if len(text) >= _SHORT or not text or not holding:
        return bool(holding)
    return any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", words, re.ASCII) for words in holding)


def _words(text: str) -> str:
    return " ".join(text.replace(IMAGE_PART, " ").replace(IMAGE_MARKER, " ").split())


def is_rendered(text: str) -> bool:
    """Whether `text` has been through a chat template."""
    return bool(_TEMPLATE_MARK.search(text))


def build_pair(prompt: Messages, first: Any, second: Any, winner: Verdict) -> Pair:
    if is_transcript(first) and is_transcript(second):
        a, b = transcript_turns(first), transcript_turns(second)
    else:
        a, b = to_turns(first, "assistant"), to_turns(second, "assistant")
    return join_turns(prompt, _as_meant(prompt, first, a), _as_meant(prompt, second, b), winner)


def _as_meant(prompt: Messages, side: Any, turns: Messages) -> Messages:
    """Text that reads as a conversation about something else is a response that was asked to write one."""
    opens_itself = isinstance(side, str) and bool(turns) and turns[0].role in ("user", "system")
    if opens_itself and _speaks(prompt, "user") and not _repeats(prompt, turns):
        # The rest of a transcript may go on from a prompt that ends with the assistant.
        return turns if prompt[-1].role == "assistant" else (Message("assistant", side),)
    return turns


def _repeats(prompt: Messages, side: Messages) -> bool:
    """Whether `side` is a whole conversation that has the prompt in it."""
    given = tuple(turn for turn in side if turn.role != "assistant")
    return all(
        says(given, text) or (is_rendered(text) and any(said.strip() in text for who, said in given if who == "user"))
        for role, text in prompt
        if role == "user"
    )


def join_turns(prompt: Messages, a: Messages, b: Messages, winner: Verdict) -> Pair:
    """Sides that open with the user or the system are whole conversations, which `prompt` may only repeat."""
    if not a or not b:
        raise Unusable("empty_response", "A response is missing.")
    if prompt and prompt[-1].role == "assistant" and prompt[-1] in (a[-1], b[-1]):
        # An SFT column that ends with the chosen answer would show the judge its label.
        prompt = prompt[:-1]
    if a[0].role != "assistant" or b[0].role != "assistant":
        a, b = _whole(prompt, a), _whole(prompt, b)
        prompt = ()
    return parted(prompt, a, b, winner)


def parted(prompt: Messages, a: Messages, b: Messages, winner: Verdict | None) -> Pair:
    """The pair of two continuations of `prompt`, with the turns that they open with alike moved into it."""
    shared = 0
    for left, right in zip(a, b, strict=False):
        if left != right and (left.role != right.role or left.content.strip() != right.content.strip()):
            break
        shared += 1
    return checked(Pair(prompt + a[:shared], a[shared:], b[shared:], winner))


def checked(pair: Pair) -> Pair:
    size = 0
    for _, content in pair.conversation + pair.a + pair.b:
        size += len(content)
        if not content.isascii():
            try:
                content.encode()
            except UnicodeEncodeError:
                detail = "The text is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding."
                raise Unusable("bad_encoding", detail) from None
    if size > MAX_ROW_CHARACTERS:
        raise Unusable("too_large", TOO_LARGE)
    if not _speaks(pair.conversation, "user"):
        if _speaks(pair.a, "user") and _speaks(pair.b, "user"):
            raise Unusable("different_prompts", "The two conversations do not open with the same prompt.")
        raise Unusable("missing_prompt", "There is no prompt. If a column holds it, pass --column prompt=NAME.")
    if not _speaks(pair.a, "assistant") or not _speaks(pair.b, "assistant"):
        if pair.a == pair.b and _speaks(pair.conversation[-1:], "assistant"):
            raise Unusable("identical_responses", "The two responses are the same.", pair.winner)
        raise Unusable("empty_response", "A response is empty.", pair.winner)
    return pair


def _whole(prompt: Messages, side: Messages) -> Messages:
    if not prompt:
        return side
    opening = next((turn for turn in side if turn.role == "user"), None)
    if opening is None or side[0].role == "assistant" or (prompt[-1].role == "assistant" and opening not in prompt):
        return prompt + side
    if not _repeats(prompt, side):
        system = tuple(turn for turn in side[:1] if turn.role == "system" and turn not in prompt)
        return system + prompt + side[side[0].role == "system" :]
    return tuple(turn for turn in prompt if turn.role == "system" and not says(side, turn.content)) + side


def _speaks(turns: tuple[Message, ...], speaker: str) -> bool:
    for role, content in turns:  # noqa: SIM110 (a generator costs more than the test, on every row)
        if role == speaker and content and not content.isspace():
            return True
    return False
