"""The one parser from any layout of messages to an episode.

It reads OpenAI's chat messages and Responses items, Anthropic's and Gemini's parts, ShareGPT's and LLaMA-Factory's
turns, and a policy's raw text. A part that it does not know is refused, never left out.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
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
    call_step,
    whole_turn,
    written_steps,
)
from rubric_rm.core.errors import RubricRMError

Said = str | Response | Mapping[str, Any] | Sequence[Message | Mapping[str, Any]]
# Stands for a content part that is an image, until the images are read. The text "<image>" may be only text.
IMAGE_PART = "\0<image>"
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
_ROLE_KEYS = ("role", "from", "speaker", "author")
_TEXT_KEYS = ("content", "value", "text", "parts", "message", "response", "answer", "completion", "output", "summary")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "contents")
_SYSTEM_KEYS = ("instructions", "system", "system_instruction")
_RESULT_KEYS = ("error", "output", "outputs", "result", "results")
_MEDIA_KEYS = ("audio", "audios", "image", "images", "video", "videos", "files", "attachments")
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
_SERIALISED = re.compile(r"""\s*\[?\s*\{\s*(["'])(?:role|content|from|value|messages)\1\s*:""")
_QUOTED = re.compile(r"""(?<![fF])(?:"[^"\\]*(?:\\.[^"\\]*)*"?|'[^'\\]*(?:\\.[^'\\]*)*'?)""")
# Parsed, a list of empty objects takes 25 times the room of its text, and Python's parser takes hundreds of bytes for
# each character outside quotes.
_MOST_VALUES, _MOST_UNQUOTED = 1_000_000, 200_000


class BadMessage(RubricRMError):
    """`reason` is a short name to count by."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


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
        value = _plain(value)
        if not isinstance(value, str | Mapping | list):
            raise BadMessage("malformed", f"{place} is {value!r:.60}. Give a string or a list of messages.")
        is_list = isinstance(value, list) and not _is_parts(value)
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
        if isinstance(value := _plain(value), list):
            return self._list(value, role)
        if isinstance(value, Mapping):
            return self._object(value, role)
        return () if value is None or value != value else self.turns(_text(value), role)

    def _list(self, items: list[Any], role: str) -> Episode:
        if _is_parts(items):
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
                steps += self._message({"content": _text(item)}, "assistant" if index % 2 else role, ())
        return _closed(steps)

    def _object(self, value: Mapping[Any, Any], role: str) -> Sequence[Message]:
        """A message, or a request or a reply of an API, or an answer with its score and its author."""
        fields = _fields(value)
        inner = _first(fields, _CONVERSATION_KEYS)
        is_request = role == "user" and not fields.keys() & {"role", "instruction", "question", "prompt", "context"}
        if (inner := fields.get("input") if inner is None and is_request else inner) is not None:
            system = _text(_first(fields, _SYSTEM_KEYS))
            opening = (Message("system", system),) * bool(system) + tools_turn(fields.get("tools"))
            return (*opening, *self.turns(inner, role))
        if "role" not in fields and not _is_item(value):
            choices = _first(fields, ("choices", "candidates"))
            if isinstance(choices, list) and len(choices) == 1 and isinstance(choices[0], Mapping):
                return self._object(choices[0], role)
            for key in _TEXT_KEYS:
                if is_turn(inner := fields.get(key)):
                    return self.turns(inner, role)
            if fields.get("output") == []:
                return (Message(role, ""),)
            if role == "assistant":
                # Whoever wrote an answer, a person included, wrote it as the assistant.
                value = {key: field for key, field in value.items() if snake_case(key) not in _ROLE_KEYS}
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
        fields = _fields(message)
        if _is_item(message) and fields["type"] != "message":
            return _item(fields)
        spelled = _role_of(fields) or default_role
        if (role := _ROLES.get(spelled)) is None:
            raise BadMessage(
                "unknown_role", f"A turn has the role {spelled!r:.40}. Use system, user, assistant or tool."
            )
        calls = _plain(unpack(fields.get("tool_calls") or fields.get("function_call"))) or []
        thinking = _first(fields, _THINKING_KEYS) if role == "assistant" else None
        if media := next((key for key in _MEDIA_KEYS if fields.get(key) and _role_of(fields)), None):
            raise BadMessage("not_text", f"A turn has {media!r} beside its content, which a judge cannot see.")
        refusal = fields["refusal"] if isinstance(fields.get("refusal"), str) else None
        if not (calls or thinking or refusal or any(snake_case(key) in _TEXT_KEYS for key in message)):
            raise BadMessage("malformed", f"A turn has no content, only the fields {list(message)!r:.80}.")
        content = refusal if (content := _first(fields, _TEXT_KEYS)) in (None, "", []) else content
        if role == CALL:
            return _calls(content)
        steps = [Message(THINKING, thought)] if (thought := _text(thinking) if thinking else "").strip() else []
        steps += _content(content, role)
        if role == "assistant":
            # A server that keeps thinking in a field of its own has dealt with whatever the template opened.
            is_apart = thinking is not None or ("reasoning_content" in message and not self.from_file)
            parser = replace(self, from_file=False, prompt="", opens_think=False) if is_apart else self
            steps = parser._with_written_steps(steps, follows_thinking, thought)
        if calls and steps[-1] == (role, ""):
            steps.pop()
        return [*steps, *_calls(calls)]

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


def _content(content: Any, role: str) -> list[Message]:
    """The steps in a message's content. Neighbouring parts of text are one step."""
    if role == "tool" and not _is_parts(content, known=True):
        return [Message(role, _result(content))]
    is_part = isinstance(content, Mapping) and _kind(_fields(content)) is not None
    if isinstance(content, Mapping) and not is_part and "parts" not in content:
        return [Message(role, as_json(content))]  # a structured answer, of which every field was said
    if not (is_part or (isinstance(content, list) and content)):
        return [Message(role, _text(content))]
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
        return [Message(role, _text(part))]
    fields = _fields(part)
    kind, spelled = _kind(fields), str(fields.get("type") or "")
    if kind == "image":
        return [Message(role, "(an image)" if role == "tool" else IMAGE_PART)]
    if kind == "text":
        return [Message(role, _text(_held(fields, ("text", "value", "content", "refusal"))))]
    if kind == THINKING:
        thought = _text(_first(fields, (*_THINKING_KEYS, "text", "value", "content", "summary")))
        return [Message(THINKING, thought)] if thought.strip() else []
    if kind == CALL:
        return _calls(_first(fields, ("function_call", "executable_code", "tool_call", "tool_use", "value")) or fields)
    if kind == "result":
        inner = _first(fields, ("function_response", "code_execution_result", "tool_result"))
        result = inner.get("response", inner) if isinstance(inner, Mapping) else _held(fields, _TEXT_KEYS)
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
    elif str(_fields(fields.get("inline_data")).get("mime_type")).startswith("image/") or list(fields) == ["image"]:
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
    return _substance(fields) or None if (found := _first(fields, keys)) is None else found


def _item(fields: Mapping[str, Any]) -> list[Message]:
    """One of the Responses API's items that have a type and no role."""
    if (kind := fields["type"]) == "reasoning":
        thought = _text(fields.get("content") or fields.get("summary"))
        return [Message(THINKING, thought)] if thought.strip() else []
    if kind.endswith("_call"):
        return _calls(fields)
    rest = {key: value for key, value in fields.items() if not _BOOKKEEPING.fullmatch(key)}
    return [Message("tool", _result(fields.get("output", rest or None)))]


def _calls(calls: Any, is_written: bool = False) -> list[Message]:
    """A server that runs a tool puts the result beside the call. One that a model wrote inside it is an argument."""
    if isinstance(calls, str):  # ShareGPT's turn holds JSON, and a stored step holds the call as it is shown
        inner = unpack(calls)
        return [Message(CALL, calls)] if isinstance(inner, str) else _calls(inner, is_written=True)
    if isinstance(calls, list):
        return [step for call in calls for step in _calls(call, is_written)]
    if not isinstance(calls, Mapping):
        return [Message(CALL, _text(calls))]
    outer = _fields(calls)
    results = [outer.pop(key) for key in _RESULT_KEYS if key in outer and not is_written]
    fields = _fields(outer.get("function")) or _fields(outer.get("custom")) or outer
    rest = {key: value for key, value in fields.items() if not _BOOKKEEPING.fullmatch(key)}
    if "arguments" in rest and rest.keys().isdisjoint(_RESULT_KEYS):
        rest = {"arguments": rest["arguments"]}
    # A server's own tools have fields of their own in the place of arguments.
    arguments = _first(rest, _ARGUMENT_KEYS) if len(rest) == 1 else None
    call = call_step(_first(fields, ("name", "type")) or "code", rest if arguments is None else arguments)
    return [call, *(Message("tool", _result(result)) for result in [*filter(None, results)] or results[:1])]


def _result(content: Any) -> str:
    """A tool's records are shown whole, though they may have a field called `text` or `type`."""
    if _is_parts(content, known=True):
        return "\n".join(step.content for step in _content(content, "tool"))
    return as_json(content) if isinstance(content, Mapping | list) else _text(content)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return _separator(value).join(map(_text, value))
    if isinstance(value, Mapping):
        inner = _first(value, ("text", "parts", "content"))
        return as_json(value) if inner is None else _text(inner)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return as_json(value) if isinstance(value, int | float) else str(value)


def _plain(value: Any) -> Any:
    """pandas and verl hold lists as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if type(value) is tuple else value


def _fields(value: Any) -> dict[str, Any]:
    """An object's fields in one spelling, less the nulls that a table gives it for the fields of its neighbours."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {snake_case(key): _plain(field) for key, field in items if field is not None}


@lru_cache(maxsize=1024)
def snake_case(key: object) -> str:
    """`Chosen Response`, `chosenResponse` and ` chosen-response` are all `chosen_response`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()).strip("_")


def _first(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    present = [fields[key] for key in keys if fields.get(key) is not None]
    return present[0] if present else None


def _role_of(fields: Mapping[str, Any]) -> str | None:
    return None if (role := _first(fields, _ROLE_KEYS)) is None else str(role).strip().lower()


def _is_item(item: Mapping[Any, Any]) -> bool:
    kind = item.get("type") if item.get("role") is None and item.get("value") is None else None
    return isinstance(kind, str) and bool(re.fullmatch(r"reasoning|message|\w+_call(?:_output)?|mcp_\w+", kind))


def is_turn(value: Any) -> bool:
    """Whether `value` is a message or a conversation, or a list that begins with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and (_role_of(_fields(first)) in _ROLES or "messages" in first or _is_item(first))


def _is_parts(value: Any, *, known: bool = False) -> bool:
    """Whether `value` is the content of one message. With `known`, each part must be of a known type."""
    if not (isinstance(value, list) and value and isinstance(first := value[0], Mapping)) or first.get("role"):
        return False
    if known:
        parts = map(_fields, value)
        return all(_kind(part) and (part.get("type") or len(part) == 1) for part in parts)
    return bool(first.get("type")) and _role_of(_fields(first)) is None and not _is_item(first)


def unpack(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON or as Python prints it. Anything else is left alone."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if len(value) > _MOST_VALUES and sum(map(value.count, ",{[")) > _MOST_VALUES:
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    if len(value) > _MOST_UNQUOTED and len(_QUOTED.sub("''", value, count=_MOST_UNQUOTED)) > _MOST_UNQUOTED:
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # NumPy prints an array of objects without commas.
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    return value


def tools_turn(tools: Any) -> Episode:
    """A judge of tool calls needs to see which tools there were."""
    if not (tools := _plain(tools)) or tools != tools or str(tools).strip() in ("", "[]"):
        return ()
    return (Message("system", f"Tools: {tools if isinstance(tools, str) else as_json(tools)}"),)


def image_parts(value: Any) -> Iterator[Any]:
    """The source of each image part anywhere in `value`, in order, less those that a tool returned."""
    if isinstance(value, Mapping):
        fields = _fields(value)
        if (kind := _kind(fields)) == "image":
            names = ("image_url", "image", "source", "inline_data", "url", "path", "base64", "value")
            yield from [fields[name] for name in names if name in fields][:1]
        elif kind != "result" and _role_of(fields) != "tool" and not str(fields.get("type")).endswith("_call_output"):
            yield from image_parts(list(fields.values()))
    elif isinstance(value := _plain(value), list):
        for inner in value:
            yield from image_parts(inner)
