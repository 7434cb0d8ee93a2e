"""What the raters saw besides the prompt, and no more: passages, earlier turns, and the turn that they voted on."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rubric_rm.core.pair import Message, Pair
from rubric_rm.readers.assembly import checked, is_rendered, says
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import RawRow, Unusable, is_blank
from rubric_rm.readers.turns import Messages, holds_turns, prompt_turns, unpack

LONG_TEXT = 80


def with_context(pair: Pair, record: RawRow, columns: Columns) -> Pair:
    """`pair` with what the row's context columns hold and its conversation lacks."""
    turns = pair.conversation
    for key in (*columns.chats, *columns.context):
        value = record[key]
        if columns.roles.get("history") == (key,) and isinstance(unpack(value), list):
            continue  # It is part of the prompt.
        if holds_turns(value):
            turns = _with_history(turns, prompt_turns(value), pair, is_history=key not in columns.chats)
        elif key not in columns.chats and (text := _passage(value)) and not says(turns, text):
            last = max(index for index, turn in enumerate(turns) if turn.role == "user")
            asked = turns[last].content
            if not (is_rendered(text) and asked.strip() in text):
                turns = (*turns[:last], Message("user", f"{asked}\n\n{text}"), *turns[last + 1 :])
    return pair if turns is pair.conversation else checked(replace(pair, conversation=turns))


def up_to_turn(pair: Pair, turn: int) -> Pair:
    """`pair` without what follows the answers to the user's turn number `turn`, from 1."""
    shared = sum(role == "user" for role, _ in pair.conversation)
    sides = []
    for side in (pair.a, pair.b):
        asked = [index for index, (role, _) in enumerate(side) if role == "user"]
        sides.append(side[: asked[turn - shared]] if 0 <= turn - shared < len(asked) else side)
    if turn < shared or not any(sides):
        detail = f"The vote is on turn {turn}, where both sides are the same. --column turn= ignores the turn."
        raise Unusable("same_at_turn", detail)
    return checked(replace(pair, a=sides[0], b=sides[1]))


def unseen_text(record: RawRow, keys: Iterable[str], also: Sequence[str] = ()) -> str | None:
    """A sentence on the columns that hold a long text and are not shown, and on those in `also`."""
    unseen = [*(key for key in keys if isinstance(record[key], str) and len(record[key]) > LONG_TEXT), *also]
    names = ", ".join(map(repr, unseen))
    return f"The judge does not see {names:.200}. --column context=NAME shows it." if unseen else None


def _with_history(turns: Messages, other: Messages, pair: Pair, is_history: bool) -> Messages:
    """`other` is a longer form of the conversation, or what came before it, or of no use."""
    if not all(says(other, content) for role, content in turns if role == "user"):
        if not is_history:
            return turns
        system = tuple(turn for turn in turns if turn.role == "system")
        earlier = tuple(turn for turn in other if turn not in turns and turn not in (pair.a[-1], pair.b[-1]))
        return system + earlier + tuple(turn for turn in turns if turn.role != "system")
    # An SFT column ends with the chosen answer, which would show the judge its label.
    while other and other[-1].role == "assistant":
        other = other[:-1]
    answers = {turn.content.strip() for turn in (pair.a[0], pair.b[0])}
    if len(other) <= len(turns) or any(turn.content.strip() in answers for turn in other):
        return turns
    return tuple(turn for turn in turns if turn.role == "system" and turn not in other) + other


def _passage(value: Any) -> str:
    if isinstance(inner := unpack(value), list) and (inner is value or all(isinstance(item, str) for item in inner)):
        return "\n\n".join(filter(None, (item.strip() if isinstance(item, str) else _passage(item) for item in inner)))
    if is_blank(value) or isinstance(value, bytes) or value == {}:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
