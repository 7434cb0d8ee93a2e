"""The one parser from any layout of messages to an episode.

It reads OpenAI's chat messages and Responses items, Anthropic's and Gemini's parts, ShareGPT's and LLaMA-Factory's
turns, and a policy's raw text. A part that it does not know is refused, never left out.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rubric_rm.core import marks
from rubric_rm.core.episode import (
    CALL,
    OWN_ROLES,
    THINKING,
    Episode,
    Message,
    Response,
    as_json,
    whole_turn,
    written_steps,
)
from rubric_rm.core.parts import (
    IMAGE_PART,
    ROLE_KEYS,
    TEXT_KEYS,
    THINKING_KEYS,
    BadMessage,
    call_steps,
    content_steps,
    image_parts,
    is_item,
    is_parts,
    item_steps,
    role_of,
    text_of,
)
from rubric_rm.core.values import fields_of, first_of, plain, snake_case, unpack

Said = str | Response | Mapping[str, Any] | Sequence[Message | Mapping[str, Any]]
# Where an image stands in a user turn, in OpenRLHF's spelling.
IMAGE_MARKER = "<image>"

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter client",
        "assistant": "assistant gpt bot model ai chatgpt chatbot",
        "tool": "tool function observation ipython tool_response tool_result function_response",
        CALL: "tool_call function_call",
        THINKING: "thinking",
    }.items()
    for spelling in spellings.split()
}
_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "contents")
_SYSTEM_KEYS = ("instructions", "system", "system_instruction")
_MEDIA_KEYS = ("audio", "audios", "image", "images", "video", "videos", "files", "attachments")
_SERIALISED = re.compile(r"""\s*\[?\s*\{\s*(["'])(?:role|content|from|value|messages)\1\s*:""")


def read_response(said: Said, *, prompt: str = "", opens_think: bool = False, place: str = "response") -> Episode:
    """What a policy did, from the text that it wrote or from its messages.

    `prompt` is the text that the chat template gave it. Without one, `opens_think` says that the template starts each
    of the policy's turns inside thinking.
    """
    if isinstance(said, Response):
        return Message(THINKING, f"<think>{said.reasoning}</think>"), Message("assistant", said.answer)
    parser = _Parser(prompt=prompt, opens_think=opens_think, is_raw=True)
    steps = parser.read(said, "assistant", place) or (Message("assistant", ""),)
    if any(IMAGE_PART in step.content for step in steps) and list(image_parts(said)):
        raise BadMessage("not_text", f"{place} has an image part, which a judge cannot see. Leave it out.")
    return steps


def read_turns(value: Any, role: str = "user", place: str = "prompt") -> Episode:
    """A conversation, or a whole request of an API. `role` is the speaker of text that names none."""
    if isinstance(value, str):  # the usual case needs no parser
        return written_steps(value) if role == "assistant" else (Message(role, value),)
    return _Parser().read(value, role, place)


def read_cell(value: Any, role: str) -> Episode:
    """The same for a value from a file, which may be serialised and does not record its chat template."""
    if type(value) is str and not _SERIALISED.match(value):
        return written_steps(value, lone_mark=True) if role == "assistant" else (Message(role, value),)
    try:
        return (type(value) is list and _simple_chat(value)) or tuple(_FILES.turns(value, role))
    except RecursionError:
        raise BadMessage("malformed", "A turn is nested too deeply to read.") from None


def _simple_chat(items: list[Any]) -> Episode:
    """Nearly every conversation of a large file has only roles and texts. Any other gives no steps here."""
    steps: list[Message] = []
    for item in items:
        if type(item) is not dict or len(item) != 2 or type(text := item.get("content")) is not str:
            return ()
        if (role := item.get("role")) not in ("user", "system", "assistant"):
            return ()
        steps += written_steps(text, lone_mark=True) if role == "assistant" else (Message(role, text),)
    return tuple(steps)


@dataclass(frozen=True)
class _Parser:
    from_file: bool = False
    # Whether a model's text comes straight from its tokens, with the end token and the whitespace around it.
    is_raw: bool = False
    prompt: str = ""
    opens_think: bool = False

    def read(self, value: Any, role: str, place: str) -> Episode:
        value = plain(value)
        if not isinstance(value, str | Mapping | list):
            raise BadMessage("malformed", f"{place} is {value!r:.60}. Give a string or a list of messages.")
        is_list = isinstance(value, list) and not is_parts(value)
        steps: list[Message] = []
        for index, item in enumerate(value if is_list else [value]):
            try:
                steps += self._message(item, role, steps) if is_list else self.turns(item, role)
            except RecursionError:
                raise BadMessage("malformed", f"{place} is nested too deeply to read.") from None
            except BadMessage as problem:
                where = f"{place}[{index}]" if is_list else place
                raise BadMessage(problem.reason, f"{where} cannot be shown to a judge. {problem}") from None
        return _closed(steps)

    def turns(self, value: Any, role: str) -> Sequence[Message]:
        if isinstance(value, str):
            # A response may itself be JSON, so only what reads as messages with roles is unpacked.
            if self.from_file and _SERIALISED.match(value) and is_turn(inner := unpack(value)):
                return self.turns(inner, role)
            return self._written(value) if role == "assistant" else (Message(role, value),)
        if isinstance(value := plain(value), list):
            return self._list(value, role)
        if isinstance(value, Mapping):
            return self._object(value, role)
        return () if value is None or value != value else self.turns(text_of(value), role)

    def _list(self, items: list[Any], role: str) -> Episode:
        if is_parts(items):
            return _closed(self._message({"content": items}, role, ()))
        steps: list[Message] = []
        if not self.from_file or not items or isinstance(items[0], Mapping | Message):
            for item in items:
                steps += self._message(item, role, steps)
        elif isinstance(items[0], list):
            steps += [step for exchange in items for step in self.turns(exchange, "user")]
        elif len(items) > 1 and role != "user":
            raise BadMessage("malformed", f"A response is a list of {len(items)} texts, not one text or messages.")
        else:
            for index, item in enumerate(items):
                steps += self._message({"content": text_of(item)}, "assistant" if index % 2 else role, ())
        return _closed(steps)

    def _object(self, value: Mapping[Any, Any], role: str) -> Sequence[Message]:
        """A message, or a request or a reply of an API, or an answer with its score and its author."""
        fields = fields_of(value)
        inner = first_of(fields, _CONVERSATION_KEYS)
        is_request = role == "user" and not fields.keys() & {"role", "instruction", "question", "prompt", "context"}
        if (inner := fields.get("input") if inner is None and is_request else inner) is not None:
            system = text_of(first_of(fields, _SYSTEM_KEYS))
            opening = (Message("system", system),) * bool(system) + tools_turn(fields.get("tools"))
            return (*opening, *self.turns(inner, role))
        if "role" not in fields and not is_item(value):
            choices = first_of(fields, ("choices", "candidates"))
            if isinstance(choices, list) and len(choices) == 1 and isinstance(choices[0], Mapping):
                return self._object(choices[0], role)
            for key in TEXT_KEYS:
                if is_turn(inner := fields.get(key)):
                    return self.turns(inner, role)
            if fields.get("output") == []:
                return (Message(role, ""),)
            if role == "assistant":
                # Whoever wrote an answer, a person included, wrote it as the assistant.
                value = {key: field for key, field in value.items() if snake_case(key) not in ROLE_KEYS}
        return _closed(self._message(value, role, ()))

    def _message(self, message: Any, default_role: str, before: Sequence[Message]) -> Sequence[Message]:
        if isinstance(message, Message) and _ROLES.get(message.role) == message.role and type(message.content) is str:
            return (message,)
        message = message._asdict() if isinstance(message, Message) else message
        if not isinstance(message, Mapping):
            raise BadMessage("malformed", f"A turn is {message!r:.60}, not a message with a role and content.")
        follows_thinking = bool(before) and before[-1].role == THINKING
        content, role = message.get("content"), message.get("role")
        # Nearly every turn of a large file is this simple.
        if len(message) == 2 and type(content) is str and role in ("user", "system", "assistant"):
            return self._written(content) if role == "assistant" and not follows_thinking else (Message(role, content),)
        fields = fields_of(message)
        if is_item(message) and fields["type"] != "message":
            return item_steps(fields)
        spelled = role_of(fields) or default_role
        if (role := _ROLES.get(spelled)) is None:
            raise BadMessage(
                "unknown_role", f"A turn has the role {spelled!r:.40}. Use system, user, assistant or tool."
            )
        calls = plain(unpack(fields.get("tool_calls") or fields.get("function_call"))) or []
        thinking = first_of(fields, THINKING_KEYS) if role == "assistant" else None
        if media := next((key for key in _MEDIA_KEYS if fields.get(key) and role_of(fields)), None):
            raise BadMessage("not_text", f"A turn has {media!r} beside its content, which a judge cannot see.")
        refusal = fields["refusal"] if isinstance(fields.get("refusal"), str) else None
        if not (calls or thinking or refusal or any(snake_case(key) in TEXT_KEYS for key in message)):
            raise BadMessage("malformed", f"A turn has no content, only the fields {list(message)!r:.80}.")
        content = refusal if (content := first_of(fields, TEXT_KEYS)) in (None, "", []) else content
        if role == CALL:
            return call_steps(content)
        steps = [Message(THINKING, thought)] if (thought := text_of(thinking) if thinking else "").strip() else []
        steps += content_steps(content, role)
        if role == "assistant":
            # A server that keeps thinking in a field of its own has dealt with whatever the template opened.
            is_apart = thinking is not None or ("reasoning_content" in message and not self.from_file)
            parser = replace(self, from_file=False, prompt="", opens_think=False) if is_apart else self
            steps = parser._with_written_steps(steps, follows_thinking, thought)
        if calls and steps[-1] == (role, ""):
            steps.pop()
        return [*steps, *call_steps(calls)]

    def _with_written_steps(self, steps: list[Message], follows_thinking: bool, thought: str) -> list[Message]:
        split: list[Message] = []
        for step in steps:
            written = self._written(step.content) if step.role == "assistant" else (step,)
            if not follows_thinking:
                split += written
            elif thought and written[0].role == THINKING and marks.without_marks(written[0].content) == thought.strip():
                split += written[1:]  # the same thinking is held twice
            else:
                split.append(Message(step.role, self._trimmed(step.content)))
            follows_thinking = step.role == THINKING
        return split

    def _written(self, text: str) -> Episode:
        turn = whole_turn(self._trimmed(text), self.prompt, opens_think=self.opens_think)
        return written_steps(turn, lone_mark=self.from_file)

    def _trimmed(self, text: str) -> str:
        return marks.without_end_tokens(text) if self.is_raw else text


_FILES = _Parser(from_file=True)


def _closed(steps: Sequence[Message]) -> Episode:
    """`steps` with each run of thinking as one, and an empty answer after any that the model never finished."""
    closed: list[Message] = []
    for step in (*steps, Message("", "")):
        if closed and closed[-1].role == step.role == THINKING:
            step = Message(THINKING, closed.pop().content + step.content)
        elif closed and closed[-1].role == THINKING and step.role not in OWN_ROLES:
            closed.append(Message("assistant", ""))
        closed.append(step)
    return tuple(closed[:-1])


def is_turn(value: Any) -> bool:
    """Whether `value` is a message or a conversation, or a list that begins with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and (role_of(fields_of(first)) in _ROLES or "messages" in first or is_item(first))


def tools_turn(tools: Any) -> Episode:
    """A judge of tool calls needs to see which tools there were."""
    if not (tools := plain(tools)) or tools != tools or str(tools).strip() in ("", "[]"):
        return ()
    return (Message("system", f"Tools: {tools if isinstance(tools, str) else as_json(tools)}"),)
