"""Chat messages and items of OpenAI's Responses API, as the turns and the response that a judge is shown."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rubric_rm.core.images import BadImage, read_images
from rubric_rm.core.pair import IMAGE_MARKER, Message, Prompt
from rubric_rm.policy_rewards.responses import Response
from rubric_rm.policy_rewards.turns import THINKING_PARTS, TOOL_CALL, TOOL_RESULT
from rubric_rm.serving.admission import Refusal

T = TypeVar("T")
# Without `fail_fast`, each wrong item would cost an error of its own.
Several = Annotated[list[T], Field(max_length=10_000, fail_fast=True)]

_ROLES = {
    "developer": "system",
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TOOL_PARTS = ("tool_use", "tool_result")
# Ids are random, and would keep the equal prompts of one cohort from matching.
_BOOKKEEPING = re.compile(r"(?:.*_)?(?:ids?|log_probs)|status")
_CALL, _RESULT = f"{TOOL_CALL} ", f"{TOOL_RESULT} "
_LIKE_A_TOOL = re.compile(r"^(?=[ \t]*Tool (?:call|result):)", re.MULTILINE)


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None
    name: str | None = None
    input: Any = None
    content: Any = None

    @property
    def said(self) -> str | None:
        """None for a part that is not text."""
        if self.type in THINKING_PARTS or self.type in _TOOL_PARTS:
            return ""
        return self.refusal if self.text is None else self.text


class Item(BaseModel):
    """A chat message, or any item of OpenAI's Responses API."""

    model_config = ConfigDict(extra="allow")

    type: str = "message"
    role: str = "assistant"
    content: str | Several[_Part] | None = None
    summary: Several[_Part] | None = None
    tool_calls: Several[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    name: str | None = None
    arguments: Any = None
    output: Any = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.said or "" for part in self.parts)

    @property
    def parts(self) -> list[_Part]:
        return self.content if isinstance(self.content, list) else []

    def tool_turns(self) -> Iterator[Message]:
        """The calls that this item makes, and the results that it holds."""
        if self.type == "message":
            for call in filter(None, (*(self.tool_calls or ()), self.function_call)):
                inner = next((call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call)
                yield _call(inner.get("name"), inner.get("arguments", inner.get("input")))
            for part in self.parts:
                if part.type in _TOOL_PARTS:
                    yield _call(part.name, part.input) if part.type == "tool_use" else _result(part.content)
        elif self.type not in THINKING_PARTS:
            # A built-in tool has fields of its own in the place of arguments, such as a search's `action`.
            rest = {key: value for key, value in (self.model_extra or {}).items() if not _BOOKKEEPING.fullmatch(key)}
            if self.type.endswith("_call"):
                yield _call(
                    self.name or self.type, rest.get("input", rest) if self.arguments is None else self.arguments
                )
                if (outcome := rest.get("error") or self.output) is not None:
                    yield _result(outcome)
            elif self.output is not None or self.text or rest:
                yield _result(self.text or rest if self.output is None else self.output)


def _call(name: object, arguments: Any) -> Message:
    return Message("assistant", f"{_CALL}{name}({_as_text(arguments)})")


def _result(output: Any) -> Message:
    if isinstance(output, list) and output and all(isinstance(part, dict) and "type" in part for part in output):
        return Message("tool", "\n".join(map(_result_part, output)))
    return Message("tool", _as_text(output))


def _result_part(part: dict[str, Any]) -> str:
    if "image" in str(part["type"]):
        return "(an image)"  # its base64 would fill the judge's context
    return _as_text(part["text"] if part.keys() <= {"type", "text", "annotations"} and "text" in part else part)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def tools_turn(tools: list[Any] | None) -> tuple[Message, ...]:
    """A judge of tool calls needs to see which tools there were."""
    return (Message("system", f"Tools: {_as_text(tools)}"),) if tools else ()


def read_response(items: list[Item]) -> Response:
    """All that a rollout said, called and was told, in order, with its thinking apart."""
    thoughts = [part.text or "" for item in items if item.type == "reasoning" for part in item.summary or ()]
    lines = []
    for is_said, pieces in groupby(_pieces(items), key=lambda piece: piece[0]):
        texts = [text for _, text in pieces]
        if is_said:
            # A policy served without a reasoning parser leaves its think block in the message.
            said = Response.of("".join(texts))
            thoughts.append(said.reasoning)
            # Else a policy could write the result of a tool that it never called.
            texts = [_LIKE_A_TOOL.sub("(Only written, not run) ", said.answer)]
        lines += texts
    return Response("\n".join(filter(None, lines)), "".join(thoughts))


def _pieces(items: list[Item]) -> Iterator[tuple[bool, str]]:
    """Each text, and whether the policy said it."""
    for item in items:
        if item.type == "message" and item.role == "assistant":
            yield True, item.text
        elif item.type == "message" and (text := item.text):
            yield False, _RESULT + text if _ROLES.get(item.role) == "tool" else f"{item.role.capitalize()}: {text}"
        for turn in item.tool_turns():
            yield False, _RESULT + turn.content if turn.role == "tool" else turn.content


async def read_prompt(items: list[Item], place: str, rubric: str | None, opening: tuple[Message, ...] = ()) -> Prompt:
    turns, sources = [], []
    for index, item in enumerate(items):
        tool_turns = list(item.tool_turns())
        if item.type == "message":
            if item.role not in _ROLES:
                raise Refusal(422, f"`{place}.{index}` has the role {item.role!r:.60}. Use {', '.join(_ROLES)}.")
            if any(part.said is None and not (part.image_url and item.role == "user") for part in item.parts):
                raise Refusal(422, f"`{place}.{index}` has a part that is neither text nor a user's inline image.")
            text = "".join(IMAGE_MARKER if part.said is None else part.said for part in item.parts) or item.text
            sources += [part.image_url for part in item.parts if part.said is None]
            if item.role == "assistant" and (said := Response.of(text)).reasoning:
                text = said.answer
            if text or not tool_turns:
                turns.append(Message(_ROLES[item.role], text))
        turns += tool_turns
    if not turns:
        raise Refusal(422, f"`{place}` holds no message, so the judge would not see the prompt.")
    if not sources:
        return Prompt((*opening, *turns), rubric=rubric)
    urls = tuple(str(source.get("url") if isinstance(source, dict) else source) for source in sources)
    try:
        return Prompt((*opening, *turns), images=await asyncio.to_thread(_inline_images, urls), rubric=rubric)
    except BadImage as problem:
        raise Refusal(422, f"`{place}`: {problem}") from None


@lru_cache(maxsize=16)
def _inline_images(urls: tuple[str, ...]) -> tuple[str, ...]:
    """A cohort's members all send the same. No folder is given, so no request can have a file read."""
    return read_images(urls)
