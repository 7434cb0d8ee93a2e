"""Superseded by `core.messages` and `core.transcripts`, and deleted once nothing imports it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rubric_rm.core import transcripts
from rubric_rm.core.messages import IMAGE_PART as IMAGE_PART
from rubric_rm.core.messages import BadMessage, read_cell
from rubric_rm.core.messages import is_image_part as is_image_part
from rubric_rm.core.messages import tools_turn as tools_turn
from rubric_rm.core.messages import unpack as unpack
from rubric_rm.core.pair import Message
from rubric_rm.core.transcripts import holds_turns as holds_turns
from rubric_rm.core.transcripts import is_transcript as is_transcript
from rubric_rm.core.transcripts import transcript_turns as transcript_turns
from rubric_rm.readers.rows import Unusable

Messages = tuple[Message, ...]
as_message: Callable[[tuple[str, str]], Message] = partial(tuple.__new__, Message)


def prompt_turns(value: Any) -> Messages:
    try:
        return transcripts.prompt_turns(value)
    except BadMessage as problem:
        raise Unusable(problem.reason, str(problem)) from None


def to_turns(value: Any, role: str) -> Messages:
    try:
        return read_cell(value, role)
    except BadMessage as problem:
        raise Unusable(problem.reason, str(problem)) from None
