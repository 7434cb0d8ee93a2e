"""A row's prompt and responses, in any spelling, to the conversation that they share and the answers to it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rubric_rm.core.episode import CALL, OWN_ROLES, THINKING, Episode, Message, public
from rubric_rm.core.images import DEFAULT_MAX_PIXELS, read_images
from rubric_rm.core.messages import IMAGE_MARKER, read_cell, tools_turn
from rubric_rm.core.pair import Pair, Verdict
from rubric_rm.core.parts import IMAGE_PART, image_parts
from rubric_rm.core.transcripts import holds_turns, is_transcript, prompt_turns, transcript_turns
from rubric_rm.core.values import unpack
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, RawRow, Unusable, is_blank, valid_text

# Shows that a text has been through a chat template.
_TEMPLATE_MARK = re.compile(r"<[|｜]|\[INST\]|<start_of_turn>|^\s*(?:### \w+|Human|USER|User):", re.MULTILINE)
# A text shorter than this can turn up inside another word by chance.
_SHORT = 20


def prompt_of(row: RawRow, columns: Columns) -> Episode:
    """All that the row gives of the conversation outside its responses and its context columns."""
    prompt, extra = columns.get(row, "prompt"), columns.get(row, "input")
    if isinstance(prompt, str) and isinstance(extra, str) and not holds_turns(extra):
        prompt = "\n\n".join(part for part in (prompt, extra) if part.strip())
    turns = prompt_turns(prompt)
    if "history" in columns and isinstance(history := unpack(columns.get(row, "history")), list):
        earlier = read_cell(history, "user")
        # Some histories run up to the prompt, and some take it in.
        turns = earlier if turns and earlier[-len(turns) :] == turns else earlier + turns
    if "tools" in columns:
        turns = tuple(turn for turn in tools_turn(columns.get(row, "tools")) if turn not in turns) + turns
    if "system" in columns and not is_blank(system := columns.get(row, "system")):
        turns = tuple(turn for turn in read_cell(system, "system") if turn not in turns) + turns
    return turns


def _says(turns: Episode, text: str) -> bool:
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


def read_sides(prompt: Episode, cells: Sequence[Any]) -> tuple[Episode, list[Episode]]:
    """`prompt`, and the turns in each of `cells`. A null has none. Without `cells`, the prompt may end with one."""
    if not cells:
        return prompt[: (start := _answer_start(prompt))], [prompt[start:]] * (start < len(prompt))
    are_transcripts = is_transcript(cells[0] or cells[-1]) and all(map(is_transcript, filter(None, cells)))
    sides = [
        _as_meant(prompt, cell, transcript_turns(cell) if cell and are_transcripts else read_cell(cell, "assistant"))
        for cell in cells
    ]
    for side in sides if prompt and prompt[-1].role in OWN_ROLES else ():
        if side[-1:] == prompt[-1:]:
            # An SFT column that ends with the chosen answer would show the judge its label.
            steps = len(side) if side[0].role in OWN_ROLES and prompt[-len(side) :] == side else 1
            return prompt[: _before_thinking(prompt, len(prompt) - steps)], sides
    return prompt, sides


def joined(prompt: Episode, sides: list[Episode]) -> tuple[Episode, list[Episode]]:
    """The conversation that `sides` share, and the rest of each.

    A side that opens with the user or the system is a whole conversation, which `prompt` may only repeat.
    """
    if not all(side[0].role in OWN_ROLES for side in sides if side):
        sides = [_whole(prompt, side) if side else () for side in sides]
        first, *others = given = [side for side in sides if side]
        shared = min([*(_shared(first, side) for side in others), *map(_answer_start, given)])
        prompt, sides = first[:shared], [side[shared:] for side in sides]
    # Two responses may also open alike, as with the same call of a tool.
    if len(sides) == 2 and (shared := _shared(*sides)) and all(_answers(side[shared:]) for side in sides):
        return prompt + sides[0][:shared], [side[shared:] for side in sides]
    return prompt, sides


def _answer_start(turns: Episode) -> int:
    """Where the answer to the user's last turn begins."""
    start = max((index for index, turn in enumerate(turns, 1) if turn.role == "user"), default=0)
    return next((index for index in range(start, len(turns)) if turns[index].role in OWN_ROLES), len(turns))


def parted(prompt: Episode, a: Episode, b: Episode, winner: Verdict | None) -> Pair:
    """The pair of two continuations of `prompt`, with the turns that they open with alike moved into it."""
    shared = _shared(a, b)
    is_same = shared == len(a) == len(b) or (len(a) + len(b) > 2 and public(a) == public(b))
    if is_same and _answers(a):
        raise Unusable("identical_responses", "The two responses are the same.")
    if not (_answers(a[shared:]) and _answers(b[shared:])):
        raise Unusable("empty_response", "A response is empty." if a and b else "A response is missing.")
    return Pair(prompt + a[:shared], a[shared:], b[shared:], winner)


def plain_pair(row: RawRow, columns: Columns) -> Pair | None:
    """Two different answers to one last user turn, as nearly every `chosen` and `rejected` of a large file are.

    None for any other row, which needs the rules above. Skipping them halves the time of a pass.
    """
    roles = columns.roles
    chosen, rejected = row[roles["chosen"][0]], row[roles["rejected"][0]]
    for cell in (chosen, rejected):
        if type(cell) is str:
            if cell in row or cell.lstrip().startswith(("[", "Human:")):
                return None
        elif type(cell) is not list or not cell or type(cell[0]) is not dict:
            return None
    asked = prompt_turns(row[roles["prompt"][0]]) if "prompt" in roles else ()
    a, b = read_cell(chosen, "assistant"), read_cell(rejected, "assistant")
    if not (a and b and (shared := a[:-1]) == b[:-1] and a[-1].role == b[-1].role == "assistant"):
        return None
    turns, a, b = shared or asked, a[-1:], b[-1:]
    if not turns or asked not in ((), turns) or turns[0].role in OWN_ROLES or turns[-1].role != "user":
        return None
    if columns.chats and any(not shared or row[key] != chosen for key in columns.chats):
        return None
    first, second = a[0].content.strip(), b[0].content.strip()
    is_pair = first and second and first != second and turns[-1].content.strip()
    return Pair(turns, a, b, "A") if is_pair and not check(turns + a + b, ()) else None


def check(conversation: Episode, responses: Sequence[Episode]) -> bool:
    """Refuse text that no judge could be shown, and say whether it has places for images."""
    size, has_images = 0, False
    for turns in (conversation, *responses):
        for _, content in turns:
            size += len(content)
            has_images = has_images or IMAGE_PART in content
            if not content.isascii() and valid_text(content) != content:
                detail = "The text is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding."
                raise Unusable("bad_encoding", detail)
    if size > MAX_ROW_CHARACTERS:  # A judge sees two responses at most, so only the two longest count.
        sizes = sorted(sum(len(turn.content) for turn in turns) for turns in responses)
        if size - sum(sizes[:-2]) > MAX_ROW_CHARACTERS:
            raise Unusable("too_large", TOO_LARGE)
    return has_images


def require_prompt(conversation: Episode, responses: Sequence[Episode]) -> None:
    if not _speaks(conversation, "user"):
        if sum(_speaks(response, "user") for response in responses) > 1:
            raise Unusable("different_prompts", "The conversations do not open with the same prompt.")
        raise Unusable("missing_prompt", "There is no prompt. If a column holds it, pass --column prompt=NAME.")


def _shared(a: Episode, b: Episode) -> int:
    """How many turns two sides open with alike. Thinking stays with the answer that follows it."""
    shared = 0
    for left, right in zip(a, b, strict=False):
        if left != right and (left.role != right.role or left.content.strip() != right.content.strip()):
            break
        shared += 1
    return _before_thinking(a, shared)


def _before_thinking(turns: Episode, end: int) -> int:
    while end and turns[end - 1].role == THINKING:
        end -= 1
    return end


def _as_meant(prompt: Episode, side: Any, turns: Episode) -> Episode:
    """Text that reads as a conversation about something else is a response that was asked to write one."""
    opens_itself = isinstance(side, str) and bool(turns) and turns[0].role in ("user", "system")
    if opens_itself and _speaks(prompt, "user") and not _repeats(prompt, turns):
        # The rest of a transcript may go on from a prompt that ends with the assistant.
        return turns if prompt[-1].role == "assistant" else (Message("assistant", side),)
    return turns


def _repeats(prompt: Episode, side: Episode) -> bool:
    """Whether `side` is a whole conversation that has the prompt in it."""
    given = tuple(turn for turn in side if turn.role not in OWN_ROLES)
    return all(
        _says(given, text)
        or (_TEMPLATE_MARK.search(text) and any(said.strip() in text for who, said in given if who == "user"))
        for role, text in prompt
        if role == "user"
    )


def _whole(prompt: Episode, side: Episode) -> Episode:
    if not prompt:
        return side
    opening = next((turn for turn in side if turn.role == "user"), None)
    if opening is None or side[0].role in OWN_ROLES or (prompt[-1].role == "assistant" and opening not in prompt):
        return prompt + side
    if not _repeats(prompt, side):
        system = tuple(turn for turn in side[:1] if turn.role == "system" and turn not in prompt)
        return system + prompt + side[side[0].role == "system" :]
    return tuple(turn for turn in prompt if turn.role == "system" and not _says(side, turn.content)) + side


def _answers(turns: Episode) -> bool:
    return _speaks(turns, "assistant", CALL)


def _speaks(turns: Episode, *roles: str) -> bool:
    for role, content in turns:  # noqa: SIM110 (a generator costs more than the test, on every row)
        if role in roles and content and not content.isspace():
            return True
    return False


def up_to_turn(conversation: Episode, responses: Sequence[Episode], turn: int) -> list[Episode]:
    """`responses` without what follows the answers to the user's turn number `turn`, from 1."""
    if (later := turn - sum(role == "user" for role, _ in conversation)) < 0:
        detail = f"The vote is on turn {turn}, where both sides are the same. --column turn= ignores the turn."
        raise Unusable("same_at_turn", detail)
    asked = [[index for index, (role, _) in enumerate(side) if role == "user"] for side in responses]
    return [side[: its[later]] if later < len(its) else side for side, its in zip(responses, asked, strict=True)]


def with_context(
    turns: Episode, responses: Sequence[Episode], row: RawRow, columns: Columns, unseen: Callable[[str], None]
) -> Episode:
    """`turns` with what the row's context columns hold and they lack. `unseen` is told of any that do not fit."""
    for key in (*columns.chats, *columns.context):
        value = row[key]
        if columns.roles.get("history") == (key,) and isinstance(unpack(value), list):
            continue  # It is part of the prompt.
        if holds_turns(value):
            other = prompt_turns(value)
            longer = other and _with_history(turns, other, responses, is_history=key not in columns.chats)
            if longer is None:
                unseen(key)
            turns = longer or turns
        elif (text := _passage(value)) and not _says(turns, text):
            last = max(index for index, turn in enumerate(turns) if turn.role == "user")
            asked = turns[last].content
            if key in columns.chats:
                unseen(key)
            elif not (_TEMPLATE_MARK.search(text) and asked.strip() in text):
                turns = (*turns[:last], Message("user", f"{asked}\n\n{text}"), *turns[last + 1 :])
    return turns


def _with_history(turns: Episode, other: Episode, responses: Sequence[Episode], is_history: bool) -> Episode | None:
    """`other` is a longer form of the conversation, or what came before it. None if it is neither."""
    system = tuple(turn for turn in turns if turn.role == "system")
    endings, asked = [response[-1] for response in responses if response], [t for t in turns if t.role == "user"]
    # A short prompt such as "Thanks" may also occur inside a turn of a history that has been answered.
    is_answered = is_history and other[-1].role in OWN_ROLES and other[-1] not in endings and asked[-1] not in other
    if is_answered or not all(_says(other, content) for _, content in asked):
        earlier = tuple(turn for turn in other if turn not in turns and turn not in endings)
        return system + earlier + tuple(turn for turn in turns if turn.role != "system") if is_history else None
    # An SFT column ends with the chosen answer, which would show the judge its label.
    other = other[: _answer_start(other)]
    answers = {steps[0].content.strip() for response in responses if (steps := public(response))}
    if any(turn.content.strip() in answers for turn in other):
        return turns
    if len(other) <= len(turns) and all(_says(turns, content) for _, content in other):
        return turns
    longer = tuple(turn for turn in system if turn not in other) + other
    return longer if len(longer) >= len(turns) else None


def _passage(value: Any) -> str:
    if isinstance(inner := unpack(value), list) and (inner is value or all(isinstance(item, str) for item in inner)):
        return "\n\n".join(filter(None, (item.strip() if isinstance(item, str) else _passage(item) for item in inner)))
    if is_blank(value) or isinstance(value, bytes) or value == {}:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def row_images(row: RawRow, columns: Columns, folders: Sequence[Path], max_pixels: int | None) -> tuple[str, ...]:
    """Whole conversations each repeat the prompt's images, so those of the first column that has any count."""
    cell = unpack(columns.get(row, "images"))
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if not is_blank(value)]
    inline = (list(image_parts(unpack(value))) for value in row.values())
    return read_images(values or next(filter(None, inline), []), folders, max_pixels or DEFAULT_MAX_PIXELS)


def with_images(conversation: Episode, responses: Sequence[Episode], count: int) -> Episode:
    """`conversation` with a marker for each of `count` images in its user turns, which is how OpenRLHF wants it."""
    others = [turn for turn in conversation if turn.role != "user"]
    if any(IMAGE_PART in turn.content for turns in (others, *responses) for turn in turns):
        raise Unusable("not_text", "An image stands outside the user's turns that both responses answer.")
    turns = [Message(role, text.replace(IMAGE_PART, IMAGE_MARKER)) for role, text in conversation]
    markers = sum(text.count(IMAGE_MARKER) for role, text in turns if role == "user")
    if markers > count:
        raise Unusable("missing_image", f"The prompt has places for {markers} images, and the row has {count}.")
    if 0 < markers < count:
        raise Unusable("malformed", f"The row has {count} images, and the prompt has places for {markers}.")
    if not markers:
        first = next(index for index, turn in enumerate(turns) if turn.role == "user")
        turns[first] = Message("user", f"{IMAGE_MARKER}\n" * count + turns[first].content)
    return tuple(turns)
