"""An episode: what was said, thought, called and returned, as steps whose role is their type.

Steps stay apart until `formats.render` writes them for a judge, so no text can pass for a step of another type.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rubric_rm.core import marks

THINKING, CALL = "thinking", "tool_call"
# The roles that every chat template knows, and those of the steps that a model writes itself.
ROLES = ("system", "user", "assistant", "tool")
OWN_ROLES = frozenset({"assistant", THINKING, CALL})
# What stands before a call or a result in a chat that has no place of its own for them.
CALL_LABEL, RESULT_LABEL = "Tool call:", "Tool result:"

_FIRST_CHANNEL = re.compile(r"\s*(?:<\|start\|>assistant)?(?: ?to=[\w.-]{1,200})?<\|channel\|>")
_RECIPIENT = re.compile(r"to=(?!assistant\b)(?:functions\.)?([\w.-]{1,200})")
_OPENINGS, _CLOSINGS = tuple(marks.CLOSINGS), tuple(marks.CLOSINGS.values())
# Each family's own mark of thinking, and a token that its chat template always writes. Any family may use <think>.
_FAMILIES = {marks.THINK: "", "<seed:think>": "<seed:", "[THINK]": "[/INST]", "<|channel>": "<|turn>"}
_GPT_OSS = "<|start|>"


class Message(NamedTuple):
    """One step of a conversation. `role` is system, user, assistant, tool (a result), tool_call or thinking."""

    role: str
    content: str


Episode = tuple[Message, ...]


class Response(NamedTuple):
    """A policy's output. The judge sees only `answer`; `reasoning` counts towards the length terms."""

    answer: str
    reasoning: str = ""

    @classmethod
    def of(cls, text: str, prompt: str = "") -> Response:
        """Take `text` apart, less its end tokens. `prompt` shows whether the template had opened a think block."""
        steps = written_steps(whole_turn(marks.without_end_tokens(text), prompt))
        lines = [f"{CALL_LABEL} {said}" if role == CALL else said for role, said in steps if role != THINKING]
        return cls("\n".join(lines), thinking_of(steps))


def whole_turn(text: str, prompt: str, *, opens_think: bool = False) -> str:
    """A turn that follows `prompt`, with the mark of any thinking that the chat template opened.

    If the template has closed thinking, or is of a family that does not know the mark which `text` starts with, a user
    would see all of `text`. An empty block then goes first, so that the judge does too.
    """
    if opening := marks.opening_in(prompt) or (marks.opening_of(text) if opens_think else ""):
        return opening + text
    if not marks.has_control_token(ending := prompt[-48:].rstrip()) and not ending.endswith(_CLOSINGS):
        return text
    token = next((token for mark, token in _FAMILIES.items() if text.startswith(mark)), None)
    token = _GPT_OSS if _FIRST_CHANNEL.match(marks.with_channels(text)) else token
    is_shown = token is not None and (token not in prompt or ending.endswith(_CLOSINGS))
    return "<think></think>" * is_shown + text


def written_steps(text: str, *, lone_mark: bool = False) -> Episode:
    """The steps in one turn that a model wrote as text. The thinking step keeps its marks, so nothing is lost.

    Thinking is a block at the start of the turn. A mark anywhere else is plain text, so nothing can hide behind it.
    `lone_mark` is for files, which do not record whether a template opened the block: there a first mark that closes
    thinking ends it.
    """
    if "<" not in text and "THINK]" not in text and not text.startswith("analysis"):
        return (Message("assistant", text),)  # most text has no mark at all
    marked = marks.with_channels(text)
    if _FIRST_CHANNEL.match(marked):
        return _channel_steps(marked)
    if (start := text.lstrip()).startswith(_OPENINGS):
        closing = marks.CLOSINGS[next(filter(start.startswith, _OPENINGS))]
        return _after_thinking(text, text.index(closing) + len(closing) if closing in text else len(text))
    if lone_mark and (end := marks.lone_closing_end(text)):
        return _after_thinking(text, end)
    return (Message("assistant", text),)


def _after_thinking(text: str, end: int) -> Episode:
    answer = text[end:].lstrip()
    return Message(THINKING, text[: len(text) - len(answer)]), Message("assistant", answer.rstrip())


def _channel_steps(text: str) -> Episode:
    """gpt-oss writes messages in channels. One that is addressed to a tool is a call, and the final one the answer."""
    headers = list(marks.CHANNEL_HEADER.finditer(text))
    steps: list[Message] = []
    read = 0
    for header, end in zip(headers, [*(later.start() for later in headers[1:]), len(text)], strict=True):
        if "<|channel|>final" in header[0]:
            return (*steps, *_after_thinking(text[read:], header.end() - read))
        # The recipient stands before or after the channel's name.
        start = 0 if header is headers[0] else header.start()
        if "<|channel|>commentary" in header[0] and (tool := _RECIPIENT.search(text, start, header.end())):
            steps += [Message(THINKING, text[read:start])] * (read < start)
            steps.append(call_step(tool[1], text[header.end() : end]))
            read = end
    return (*steps, *_after_thinking(text[read:], len(text))) if read < len(text) else tuple(steps)


def call_step(name: object, arguments: Any) -> Message:
    """A call, spelled the same whether its arguments came as JSON or as an object.

    Its id is left out, since ids are random and would keep the shared turns of two conversations from matching.
    """
    with suppress(RecursionError):
        arguments = decoded if isinstance(decoded := _decoded(arguments or {}), str) else as_json(decoded)
    return Message(CALL, f"{name}({arguments})")


def _decoded(arguments: Any) -> Any:
    if isinstance(arguments, str) and arguments.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments)
    return arguments


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def public(episode: Sequence[Message]) -> Episode:
    """`episode` without its thinking, including a block at the start of a message that was built by hand."""
    steps: list[Message] = []
    follows_thinking = False
    for step in episode:
        for own in written_steps(step.content) if step.role == "assistant" and not follows_thinking else (step,):
            while own.role == CALL and steps[-1:] == [("assistant", "")]:  # a turn that only thinks and calls
                steps.pop()
            if own.role != THINKING:
                steps.append(own)
        follows_thinking = step.role == THINKING
    return tuple(steps)


def answer_of(episode: Sequence[Message]) -> str:
    """All that the model said itself, without thinking, calls or results."""
    return "\n".join(text for role, text in public(episode) if role == "assistant" and text)


def thinking_of(episode: Sequence[Message]) -> str:
    return "".join(marks.without_marks(text) for role, text in episode if role == THINKING)


def is_silent(episode: Sequence[Message]) -> bool:
    """Whether the model neither said anything visible nor called a tool."""
    return all(marks.is_blank(text) for role, text in public(episode) if role in OWN_ROLES)


def ended_by_lone_mark(episode: Sequence[Message]) -> bool:
    """Whether some thinking was known only by its closing mark, which a model could also write to hide a fault."""
    thoughts = (text for role, text in episode if role == THINKING)
    return any(marks.lone_closing_end(text) and written_steps(text)[0].role != THINKING for text in thoughts)


def to_messages(episode: Sequence[Message], *, for_template: bool = False) -> list[dict[str, Any]]:
    """`episode` as OpenAI's chat messages, which read back as the same episode. Thinking that was inline stays so.

    The API holds a call's arguments as JSON text. A chat template expects an object, which `for_template` gives.
    """
    messages: list[dict[str, Any]] = []
    previous = Message("", "")
    for step in episode:
        if step.role == CALL and step.content.endswith(")") and "(" in step.content:
            name, _, arguments = step.content[:-1].partition("(")
            function = {"name": name, "arguments": _decoded(arguments) if for_template else arguments}
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append({"type": "function", "function": function})
        elif step.role == THINKING:
            messages.append({"role": "assistant", "content": "", "reasoning_content": step.content})
        elif step.role == "assistant" and previous.role == THINKING:
            if written_steps(inline := previous.content + step.content, lone_mark=True) == (previous, step):
                messages[-1] = {"role": "assistant", "content": inline}
            else:
                messages[-1]["content"] = step.content
        elif step.role == "assistant" and marks.lone_closing_end(step.content):
            # The field tells a reader that thinking is kept apart, so that this mark stays plain text.
            messages.append({**step._asdict(), "reasoning_content": ""})
        else:
            messages.append({"role": step.role, "content": step.content})
        previous = step
    return messages
