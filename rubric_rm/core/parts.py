"""What one message holds, in any API's spelling: its text, thinking, calls, results and images."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rubric_rm.core.episode import (
    CALL,
    THINKING,
    Message,
    as_json,
    call_step,
)
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.values import fields_of, first_of, plain, unpack

# Stands for a content part that is an image, until the images are read. The text "<image>" may be only text.
IMAGE_PART = "\0<image>"
ROLE_KEYS = ("role", "from", "speaker", "author")
TEXT_KEYS = ("content", "value", "text", "parts", "message", "response", "answer", "completion", "output", "summary")
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_RESULT_KEYS = ("error", "output", "outputs", "result", "results")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters", "action", "queries", "code")
# Each type of content part. Gemini's parts have no type, and are named by their one key.
_PARTS = {
    spelling: kind
    for kind, spellings in {
        "text": "text input_text output_text refusal summary_text",
        "image": "image image_url input_image",
        THINKING: "thinking redacted_thinking reasoning reasoning_text reasoning_content thought",
        CALL: "tool_use server_tool_use mcp_tool_use tool_call function_call executable_code",
        "result": "tool_result function_response code_execution_result",
    }.items()
    for spelling in spellings.split()
}
_MEDIA = re.compile("image|audio|video|file|document|inline_data")
_BOOKKEEPING = re.compile(r"(?:.*_)?(?:ids?|log_probs)|status|type|name")
_ABOUT_A_PART = re.compile(r"(?:.*_)?(?:id|signature|metadata)|type|role|thought|annotations|cache_control|logprobs")


class BadMessage(RubricRMError):
    """`reason` is a short name to count by."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def content_steps(content: Any, role: str) -> list[Message]:
    """The steps in a message's content. Neighbouring parts of text are one step."""
    if role == "tool" and not is_parts(content, known=True):
        return [Message(role, _result(content))]
    is_part = isinstance(content, Mapping) and _kind(fields_of(content)) is not None
    if isinstance(content, Mapping) and not is_part and "parts" not in content:
        return [Message(role, as_json(content))]  # a structured answer, of which every field was said
    if not (is_part or (isinstance(content, list) and content)):
        return [Message(role, text_of(content))]
    steps = [step for part in ([content] if is_part else content) for step in _part(part, role)]
    joined: list[Message] = []
    for speaker, group in groupby(steps, key=lambda step: step.role):
        run = list(group)
        joined += [Message(role, _separator(content).join(step.content for step in run))] if speaker == role else run
    return joined or [Message(role, "")]


def _separator(parts: Any) -> str:
    """The Responses API cuts one text into parts anywhere. Other parts are paragraphs."""
    kind = parts[0].get("type") if isinstance(parts, list) and parts and isinstance(parts[0], Mapping) else None
    return "" if kind in ("input_text", "input_image", "output_text", "summary_text", "reasoning_text") else "\n"


def _part(part: Any, role: str) -> list[Message]:
    if not isinstance(part, Mapping):
        return [Message(role, text_of(part))]
    fields = fields_of(part)
    kind, spelled = _kind(fields), str(fields.get("type") or "")
    if kind == "image":
        return [Message(role, "(an image)" if role == "tool" else IMAGE_PART)]
    if kind == "text":
        return [Message(role, text_of(_held(fields, ("text", "value", "content", "refusal"))))]
    if kind == THINKING:
        thought = text_of(first_of(fields, (*THINKING_KEYS, "text", "value", "content", "summary")))
        return [Message(THINKING, thought)] if thought.strip() else []
    if kind == CALL:
        return call_steps(
            first_of(fields, ("function_call", "executable_code", "tool_call", "tool_use", "value")) or fields
        )
    if kind == "result":
        inner = first_of(fields, ("function_response", "code_execution_result", "tool_result"))
        result = inner.get("response", inner) if isinstance(inner, Mapping) else _held(fields, TEXT_KEYS)
        return [Message("tool", _result(result))]
    if media := next(filter(_MEDIA.search, [spelled] if spelled else fields), None):
        raise BadMessage("not_text", f"A turn holds a part of type {media!r:.40}, which a judge cannot see.")
    if spelled:
        raise BadMessage(
            "unknown_part", f"A turn holds a part of the unknown type {spelled!r:.40}. Make it text, or leave it out."
        )
    return [Message(role, as_json(part))]


def _kind(fields: Mapping[str, Any]) -> str | None:
    if spelled := str(fields.get("type") or ""):
        kind = "result" if spelled.endswith("_tool_result") else _PARTS.get(spelled)
    elif str(fields_of(fields.get("inline_data")).get("mime_type")).startswith("image/") or list(fields) == ["image"]:
        kind = "image"
    else:
        # An object that says more than one thing is no part, and is shown whole.
        said = list(_substance(fields)) or [key for key in fields if key in ("text", "content")][:1]
        key = said[0] if len(said) == 1 and said[0] not in ("image", "image_url") else ""
        kind = "text" if key == "content" else _PARTS.get(key)
    return THINKING if fields.get("thought") is True else kind


def _substance(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: field for key, field in fields.items() if field not in ("", []) and not _ABOUT_A_PART.fullmatch(key)}


def _held(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """What a part holds under the first of `keys`, or else all that it holds."""
    return _substance(fields) or None if (found := first_of(fields, keys)) is None else found


def item_steps(fields: Mapping[str, Any]) -> list[Message]:
    """One of the Responses API's items that have a type and no role."""
    if (kind := fields["type"]) == "reasoning":
        thought = text_of(fields.get("content") or fields.get("summary"))
        return [Message(THINKING, thought)] if thought.strip() else []
    if kind.endswith("_call"):
        return call_steps(fields)
    rest = {key: value for key, value in fields.items() if not _BOOKKEEPING.fullmatch(key)}
    return [Message("tool", _result(fields.get("output", rest or None)))]


def call_steps(calls: Any, is_written: bool = False) -> list[Message]:
    """A server that runs a tool puts the result beside the call. One that a model wrote inside it is an argument."""
    if isinstance(calls, str):  # ShareGPT's turn holds JSON, and a stored step holds the call as it is shown
        inner = unpack(calls)
        return [Message(CALL, calls)] if isinstance(inner, str) else call_steps(inner, is_written=True)
    if isinstance(calls, list):
        return [step for call in calls for step in call_steps(call, is_written)]
    if not isinstance(calls, Mapping):
        return [Message(CALL, text_of(calls))]
    outer = fields_of(calls)
    results = [outer.pop(key) for key in _RESULT_KEYS if key in outer and not is_written]
    fields = fields_of(outer.get("function")) or fields_of(outer.get("custom")) or outer
    rest = {key: value for key, value in fields.items() if not _BOOKKEEPING.fullmatch(key)}
    if "arguments" in rest and rest.keys().isdisjoint(_RESULT_KEYS):
        rest = {"arguments": rest["arguments"]}
    # A server's own tools have fields of their own in the place of arguments.
    arguments = first_of(rest, _ARGUMENT_KEYS) if len(rest) == 1 else None
    call = call_step(first_of(fields, ("name", "type")) or "code", rest if arguments is None else arguments)
    return [call, *(Message("tool", _result(result)) for result in [*filter(None, results)] or results[:1])]


def _result(content: Any) -> str:
    """A tool's records are shown whole, though they may have a field called `text` or `type`."""
    if is_parts(content, known=True):
        return "\n".join(step.content for step in content_steps(content, "tool"))
    return as_json(content) if isinstance(content, Mapping | list) else text_of(content)


def text_of(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return _separator(value).join(map(text_of, value))
    if isinstance(value, Mapping):
        inner = first_of(value, ("text", "parts", "content"))
        return as_json(value) if inner is None else text_of(inner)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return as_json(value) if isinstance(value, int | float) else str(value)


def role_of(fields: Mapping[str, Any]) -> str | None:
    return None if (role := first_of(fields, ROLE_KEYS)) is None else str(role).strip().lower()


def is_item(item: Mapping[Any, Any]) -> bool:
    kind = item.get("type") if item.get("role") is None and item.get("value") is None else None
    return isinstance(kind, str) and bool(re.fullmatch(r"reasoning|message|\w+_call(?:_output)?|mcp_\w+", kind))


def is_parts(value: Any, *, known: bool = False) -> bool:
    """Whether `value` is the content of one message. With `known`, each part must be of a known type."""
    if not (isinstance(value, list) and value and isinstance(first := value[0], Mapping)) or first.get("role"):
        return False
    if known:
        parts = map(fields_of, value)
        return all(_kind(part) and (part.get("type") or len(part) == 1) for part in parts)
    return bool(first.get("type")) and role_of(fields_of(first)) is None and not is_item(first)


def image_parts(value: Any) -> Iterator[Any]:
    """The source of each image part anywhere in `value`, in order, less those that a tool returned."""
    if isinstance(value, Mapping):
        fields = fields_of(value)
        if (kind := _kind(fields)) == "image":
            names = ("image_url", "image", "source", "inline_data", "url", "path", "base64", "value")
            yield from [fields[name] for name in names if name in fields][:1]
        elif kind != "result" and role_of(fields) != "tool" and not str(fields.get("type")).endswith("_call_output"):
            yield from image_parts(list(fields.values()))
    elif isinstance(value := plain(value), list):
        for inner in value:
            yield from image_parts(inner)
