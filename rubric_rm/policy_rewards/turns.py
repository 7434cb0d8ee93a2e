"""Messages as trainers and agents write them, with content parts, tool calls and tool results, as plain turns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rubric_rm.core.episode import public as shown_steps
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import split_thinking
from rubric_rm.core.messages import IMAGE_PART, BadMessage, read_cell
from rubric_rm.core.pair import Message, Turns, as_messages

TOOL_CALL, TOOL_RESULT = "Tool call:", "Tool result:"
THINKING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_TEXT_PARTS = ("input_text", "output_text")


def read_conversation(prompt: Turns) -> tuple[Message, ...]:
    """The turns that a judge is shown for `prompt`: with every tool call and result, and without thinking."""
    if isinstance(prompt, list | tuple):
        prompt = [_flattened(item, f"prompt[{index}]") for index, item in enumerate(chat_messages(prompt))]
    return without_thoughts(shown_steps(as_messages(prompt)))


def without_thoughts(turns: Sequence[Message]) -> tuple[Message, ...]:
    def public(text: str) -> str:
        reply = split_thinking(text)[1]
        return text if reply == text else reply.strip()

    return tuple(Message(role, public(text) if role == "assistant" else text) for role, text in turns)


def text_and_calls(message: Mapping[str, Any], place: str) -> tuple[str, str]:
    """What a chat message says, and the tools that it calls, in the words that `prepare` uses."""
    content, calls = message.get("content") or "", message.get("tool_calls") or message.get("function_call")
    if isinstance(content, list):
        calls = calls or [part for part in content if _kind(part) == "tool_use"]
        content = [part for part in content if _kind(part) not in (*THINKING_PARTS, "tool_use")]
    role = "tool" if message.get("role") == "tool" else "assistant"
    try:
        steps = read_cell(
            [{"role": role, "content": content}, {"role": "assistant", "content": "", "tool_calls": calls}], role
        )
    except BadMessage as problem:
        raise RubricRMError(f"{place} cannot be shown to a judge. {problem}") from None
    text = Message(role, "".join(step.content for step in steps if step.role != "tool_call"))
    called = Message(role, "\n".join(f"{TOOL_CALL} {step.content}" for step in steps if step.role == "tool_call"))
    if IMAGE_PART in text.content:
        raise RubricRMError(f"{place} has an image part. Write <image> in its text, and pass images= to a CohortJudge.")
    return text.content, called.content


def _flattened(message: Any, place: str) -> Any:
    """A message of text alone, or what is no message, is left for `as_messages` to take or refuse."""
    if not isinstance(message, Mapping):
        return message
    if not (
        isinstance(message.get("content"), list | dict) or message.get("tool_calls") or message.get("function_call")
    ):
        return message
    text, calls = text_and_calls(message, place)
    if calls:
        text = f"{split_thinking(text)[1].strip()}\n{calls}".lstrip()  # unclosed thinking must not swallow the calls
    return {"role": message.get("role"), "content": text}


def thinking_in(message: Mapping[str, Any]) -> str:
    """The reasoning that a message holds apart from its text."""
    parts = content if isinstance(content := message.get("content"), list) else []
    texts = [message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")]
    texts += [part.get("thinking") or part.get("text") for part in parts if _kind(part) in THINKING_PARTS]
    return "".join(text for text in texts if isinstance(text, str))


def chat_messages(items: Sequence[Any]) -> list[Any]:
    """Items of OpenAI's Responses API as the messages that a chat template takes. Chat messages stay as they are."""
    messages: list[Any] = []
    for item in items:
        kind = _kind(item)
        if kind == "function_call":
            call = {"type": "function", "function": {"name": item.get("name"), "arguments": _arguments(item)}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif kind == "function_call_output":
            output = _joined(item.get("output"))
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            messages.append({"role": "tool", "content": text})
        elif isinstance(item, Mapping) and isinstance(item.get("content"), list) and kind != "reasoning":
            messages.append({**item, "content": _joined(item["content"])})
        elif kind != "reasoning":
            messages.append(item)
    return messages


def _kind(item: object) -> object:
    return item.get("type") if isinstance(item, Mapping) else None


def _joined(parts: Any) -> Any:
    is_text = isinstance(parts, list) and all(_kind(part) in _TEXT_PARTS for part in parts)
    return "".join(part.get("text") or "" for part in parts) if is_text else parts


def _arguments(call: Mapping[str, Any]) -> Any:
    """The API holds them as JSON text, and chat templates expect an object."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(call.get("arguments") or "{}")
    return call["arguments"]
