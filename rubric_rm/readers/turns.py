"""Any spelling of a conversation or a response to messages."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeGuard

from rubric_rm.core.pair import Message
from rubric_rm.readers.columns import normal
from rubric_rm.readers.rows import Unusable, has_more_values, is_blank

Messages = tuple[Message, ...]
# Message(*fields) at a third of the cost, for the loops that meet every turn of a large set.
as_message: Callable[[tuple[str, str]], Message] = partial(tuple.__new__, Message)

# Stands for a content part that is an image, until the row's images are read. The text "<image>" may be only text.
IMAGE_PART = "\0<image>"

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter client",
        "assistant": "assistant gpt bot model ai chatgpt chatbot function_call tool_call",
        "tool": "tool function observation ipython tool_response tool_result function_response",
    }.items()
    for spelling in spellings.split()
}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_TEXT_KEYS = ("content", "value", "text", "parts", "message", "response", "answer", "completion", "output", "summary")
_TRANSCRIPT = re.compile(r"\s*Human: ")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_SERIALISED = re.compile(r"""\s*\[?\s*\{\s*(["'])(?:role|content|from|value|messages)\1\s*:""")
# Python's parser takes hundreds of bytes for each character outside quotes.
_MAX_UNQUOTED = 200_000
_QUOTED = re.compile(r"""(?<![fF])(?:"[^"\\]*(?:\\.[^"\\]*)*"?|'[^'\\]*(?:\\.[^'\\]*)*'?)""")


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT.match(value)) and "\n\nAssistant:" in value


def transcript_turns(text: str) -> Messages:
    """The turns of a `Human:` and `Assistant:` transcript."""
    _, *parts = _SPEAKER.split(text)
    return tuple(Message(_ROLES[who.lower()], said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True))


def prompt_turns(value: Any) -> Messages:
    """The turns of a prompt, less the empty one that only calls on the assistant."""
    turns = transcript_turns(value) if is_transcript(value) else to_turns(value, "user")
    return turns[:-1] if turns and turns[-1] == ("assistant", "") else turns


def holds_turns(value: Any) -> bool:
    """Whether `value` is a conversation, and not a passage or a list of them."""
    if is_transcript(value):
        return True
    value = unpack(value)
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (_role_of(first) in _ROLES or "messages" in first or _is_item(first))


def unpack(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON or as Python prints it. Anything else is left alone."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")) or has_more_values(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    if len(value) > _MAX_UNQUOTED and len(_QUOTED.sub("''", value, count=_MAX_UNQUOTED)) > _MAX_UNQUOTED:
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # NumPy prints an array of objects without commas.
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    return value


def to_turns(value: Any, role: str) -> Messages:
    """`role` is the speaker of text that names none."""
    if isinstance(value, list):
        return _list_turns(value, role)
    if isinstance(value, str):
        if _SERIALISED.match(value):
            # A response may itself be JSON, so only what reads as messages with roles is unpacked.
            inner = unpack(value)
            first = inner[0] if isinstance(inner, list) else inner
            if isinstance(first, dict) and (_role_of(first) in _ROLES or "messages" in first):
                return to_turns(inner, role)
        return (Message(role, value),)
    if isinstance(value, dict):
        return _object_turns(value, role)
    return () if value is None or value != value else (Message(role, _text(value)),)


def is_image_part(part: dict[Any, Any]) -> bool:
    kind = part.get("type")
    return kind in ("image", "image_url", "input_image") or (not kind and list(part) == ["image"])


def tools_turn(tools: Any) -> Messages:
    """A judge of tool calls needs to see which tools there were."""
    if not tools or is_blank(tools) or tools == "[]":
        return ()
    return (Message("system", f"Tools: {tools if isinstance(tools, str) else _json(tools)}"),)


def _object_turns(value: dict[Any, Any], role: str) -> Messages:
    """A message, or a request or a reply of an API, or an answer with its score and its author."""
    inner = next((value[key] for key in ("messages", "conversations", "conversation") if key in value), None)
    if inner is not None:
        return tools_turn(value.get("tools")) + to_turns(inner, role)
    if value.get("role") is None:
        if role == "user" and "input" in value and not value.keys() & {"instruction", "question", "prompt", "context"}:
            system = to_turns(value.get("instructions") or None, "system")
            return system + tools_turn(value.get("tools")) + to_turns(value["input"], role)
        if isinstance(choices := value.get("choices"), list) and len(choices) == 1 and isinstance(choices[0], dict):
            return _object_turns(choices[0], role)
        for key in _TEXT_KEYS:
            if isinstance(inner := value.get(key), list | dict) and holds_turns(inner):
                return to_turns(inner, role)
        if value.get("output") == []:
            return ()
        if role == "assistant":
            # Whoever wrote an answer, a person included, wrote it as the assistant.
            value = {key: field for key, field in value.items() if normal(key) not in _ROLE_KEYS}
    return tuple(filter(None, [_message(value, role)]))


def _is_item(item: Any) -> bool:
    """Whether this is one of the Responses API's turns that have a type and no role."""
    kind = item.get("type") if isinstance(item, dict) and item.get("role") is None else None
    return isinstance(kind, str) and (kind in ("reasoning", "message") or kind.endswith(("_call", "_call_output")))


def _list_turns(items: list[Any], role: str) -> Messages:
    if not items:
        return ()
    first = items[0]
    if isinstance(first, dict):
        if "role" not in first and "type" in first and _role_of(first) is None and not _is_item(first):
            return (Message(role, _text(items)),)
        return tuple(filter(None, [_message(item, role) for item in items]))
    if isinstance(first, list):
        return tuple(turn for exchange in items for turn in to_turns(exchange, "user"))
    if len(items) > 1 and role != "user":
        raise Unusable("malformed", f"A response is a list of {len(items)} texts, not one text or a list of messages.")
    return tuple(Message("assistant" if index % 2 else role, _text(item)) for index, item in enumerate(items))


def _role_of(message: dict[Any, Any]) -> str | None:
    fields = {normal(key): value for key, value in message.items()}
    return next((str(fields[key]).strip().lower() for key in _ROLE_KEYS if fields.get(key) is not None), None)


def _message(message: Any, default_role: str) -> Message | None:
    """None for a model's reasoning, which is no part of the conversation."""
    if not isinstance(message, dict):
        raise Unusable("malformed", f"A turn is {message!r:.60}, not a message with a role and content.")
    content, role = message.get("content"), message.get("role")
    if len(message) == 2 and type(content) is str and type(role) is str and role in _ROLES:
        return as_message((_ROLES[role], content))
    if _is_item(message) and (kind := message["type"]) != "message":
        if kind.endswith("_output"):
            return Message("tool", _result(message.get("output")))
        return None if kind == "reasoning" else Message("assistant", _call(message))
    role = _role_of(message) or default_role
    if role not in _ROLES:
        raise Unusable("unknown_role", f"A turn has the role {role!r:.40}. Use system, user, assistant or tool.")
    fields = {normal(key): value for key, value in message.items()}
    calls = unpack(fields.get("tool_calls") or fields.get("function_call")) or []
    if not calls and not any(key in fields for key in _TEXT_KEYS):
        raise Unusable("malformed", f"A turn has no content, only the fields {list(message)!r:.80}.")
    content = next((fields[key] for key in (*_TEXT_KEYS, "refusal") if fields.get(key) is not None), None)
    if _is_parts(content) and all(part["type"] == "tool_result" for part in content):
        role = "tool"  # Anthropic's API has the user hand the results back.
    said = _result(content) if _ROLES[role] == "tool" else _text(content)
    texts = [said, *map(_call, calls if isinstance(calls, list) else [calls])]
    return Message(_ROLES[role], "\n".join(filter(None, texts)))


def _is_parts(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    kinds = ("text", "input_text", "output_text", "tool_result", "image", "image_url", "input_image")
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in kinds for part in content)
    )


def _result(content: Any) -> str:
    """A tool's records are shown whole, though they may have a field called `text` or `type`."""
    return _json(content) if isinstance(content, dict | list) and not _is_parts(content) else _text(content)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, bytes):
        return content.decode("utf-8", "surrogateescape")
    if not isinstance(content, dict):
        return _json(content) if isinstance(content, int | float) else str(content)
    if is_image_part(content):
        return IMAGE_PART
    kind = str(content.get("type") or "")
    media = ("image", "audio", "video", "file", "document", "inline_data")
    if any(word in kind or (not kind and content.get(word)) for word in media):
        raise Unusable("not_text", f"A turn holds a part of type {kind or 'media'!r:.40}, which a judge cannot see.")
    if kind in ("tool_use", "tool_call", "function_call"):
        return _call(content)
    if kind == "tool_result":
        return _result(content.get("content"))
    inner = next(
        (content[key] for key in ("text", "content", "refusal", "thinking") if content.get(key) is not None), None
    )
    return _json(content) if inner is None else _text(inner)


def _call(call: Any) -> str:
    # Call ids are random, and would keep the shared turns of two conversations from matching.
    call = (call.get("function") or call) if isinstance(call, dict) else call
    if not isinstance(call, dict):
        return f"Tool call: {call}"
    names = ("arguments", "input", "args", "parameters", "action", "queries", "code")
    arguments: Any = next(filter(None, map(call.get, names)), {})
    text = f"Tool call: {call.get('name') or call.get('type')}({_json(unpack(arguments))})"
    # A tool that the server runs has its result in the call.
    result = next(filter(None, map(call.get, ("output", "outputs", "result", "results"))), None)
    return text if result is None else f"{text}\nTool result: {_result(result)}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
