"""Superseded by `formats.render`, and deleted once nothing imports it."""

from collections.abc import Sequence
from dataclasses import replace

from rubric_rm.core.episode import public
from rubric_rm.core.pair import Message, Pair
from rubric_rm.formats.inert import make_inert
from rubric_rm.formats.render import escape, token_escaper, write_turns
from rubric_rm.formats.render import recover_pair as recover_pair
from rubric_rm.formats.render import referring_to_images as referring_to_images
from rubric_rm.formats.render import render_pair as render_pair
from rubric_rm.formats.render import shown_responses as shown_responses
from rubric_rm.formats.render import swap_responses as swap_responses
from rubric_rm.formats.render import with_image_markers as with_image_markers


def render_turns(turns: Sequence[Message]) -> str:
    return write_turns(inert_turns(turns, ()))


def inert_turns(turns: Sequence[Message], tokens: Sequence[str]) -> tuple[Message, ...]:
    return tuple(Message(role, make_inert(text, tokens)) for role, text in public(turns))


def escaped(pair: Pair, tokens: Sequence[str]) -> Pair:
    if not (rare := [token for token in tokens if escape(token) == token]):
        return pair
    inert = token_escaper(rare)
    conversation, a, b = (
        tuple(Message(r, inert(t)) for r, t in turns) for turns in (pair.conversation, pair.a, pair.b)
    )
    rubric, reference = (text and inert(text) for text in (pair.rubric, pair.reference))
    return replace(pair, conversation=conversation, a=a, b=b, rubric=rubric, reference=reference)
