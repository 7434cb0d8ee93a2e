"""The pair inside a row that was already turned into a judge's prompt, by this project, Rubric-RM or RM-R1."""

from __future__ import annotations

import re
from typing import Any

from rubric_rm.core.pair import Message
from rubric_rm.formats.layout import recover_pair
from rubric_rm.readers.rows import Unusable
from rubric_rm.readers.turns import Messages, to_turns

_NAME = r"(?:Assistant|Chatbot|Chabot)"
_QUESTION = re.compile(r"\[(?:Client|User) Question\]\n")
_OPENING = re.compile(
    rf"\[The (?:Start of {_NAME} ([AB])'s (?:Response|Answer)"
    rf"|(?:following is the|Start of the) [Cc]onversation between {_NAME} ([AB]) and the (?:[Uu]ser|Client))\]:?"
)
_CLOSING = re.compile(rf"\[The End of (?:the Conversation between )?{_NAME} [AB][^\]\n]{{0,30}}\]")
# RM-R1's builder spells the name "Chabot" only when A wins. Reading it as a role removes that leak.
_SPEAKER = re.compile(rf"(?:\A\s*|\n)(User|Client|System|{_NAME} [AB]): ?")
_VERDICT = re.compile(r"\[\[([AB])\]\]")


def shown_sides(context: Any) -> tuple[Messages, Messages, Messages]:
    """The shared turns, if they are shown apart, and sides A and B."""
    text = next((turn.content for turn in reversed(to_turns(context, "user")) if turn.role == "user"), "")
    openings = list(_OPENING.finditer(text))
    if [opening[1] or opening[2] for opening in openings] == ["A", "B"]:
        first, second = openings
        a, b = (_CLOSING.split(body)[0] for body in (text[first.end() : second.start()], text[second.end() :]))
        if first[2]:
            return (), _transcript(a), _transcript(b)
        question = _QUESTION.split(text[: first.start()], maxsplit=1)[-1]
        return to_turns(question.strip(), "user"), to_turns(a.strip(), "assistant"), to_turns(b.strip(), "assistant")
    if pair := recover_pair(text):
        return pair.conversation, pair.a, pair.b
    raise Unusable("unknown_layout", "`context_messages` does not show two responses in a known layout.")


def stated_label(winner: Any) -> Any:
    """The label in a `winner` that holds an SFT target: its last verdict, or else its whole text."""
    if isinstance(winner, list | dict):
        winner = "".join(turn.content for turn in to_turns(winner, "assistant"))
    verdicts = _VERDICT.findall(winner) if isinstance(winner, str) else []
    return verdicts[-1] if verdicts else winner


def _transcript(text: str) -> Messages:
    _, *parts = _SPEAKER.split(text)
    roles = {"User": "user", "Client": "user", "System": "system"}
    return tuple(
        Message(roles.get(who, "assistant"), said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)
    )
