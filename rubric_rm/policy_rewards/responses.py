"""What a policy was asked and what it answered, from the text that trainers hand to a reward."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import CONTROL_RUN, FINAL_CHANNEL, opening_of, split_thinking, strip_end_tokens
from rubric_rm.core.pair import IMAGE_MARKER, Message
from rubric_rm.policy_rewards.turns import TOOL_CALL, TOOL_RESULT, chat_messages, text_and_calls, thinking_in

# What opens a turn in the chat templates of ChatML, Llama 3 and 4, Gemma, Seed, gpt-oss, Phi, GLM, DeepSeek,
# Mistral and SmolVLM.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)"
    r"|<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>"
    r"|(?:<start_of_turn>|<\|turn>|<seed:bos>)(\w+)\n"
    r"|<\|start\|>(assistant)"
    r"|<\|start\|>(\w+)[^<]{0,200}(?:<\|channel\|>[^<]{0,40})?<\|message\|>"
    r"|<\|(system|user|assistant|observation)\|>"
    r"|<｜(User|Assistant)｜>"
    r"|\[(/?INST|SYSTEM_PROMPT)\]"
    r"|(?:<\|im_start\|>|<end_of_utterance>\n)(System|User|Assistant): ?"
)
# What the templates of the Qwen-VL, Gemma and Pixtral families put in an image's place. Others keep "<image>".
_IMAGE = re.compile(r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<start_of_image>|<\|image\|>|\[IMG\]")
_ROLES = {
    **dict.fromkeys(("system", "developer", "system_prompt"), "system"),
    **dict.fromkeys(("assistant", "model", "/inst"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "functions", "browser", "python"), "tool"),
}
# gpt-oss addresses a call to its tool, before or after the channel's name.
_CHANNEL_CALL = re.compile(
    r"(?: ?to=([\w.-]{1,200}))?<\|channel\|>commentary(?: to=([\w.-]{1,200}))?"
    r"[^<]{0,40}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>((?:[^<]|<(?!\|))*)"
)
_COMMENTARY = "<|channel|>commentary"
_FORGED_STEP = re.compile(f"(?={TOOL_CALL}|{TOOL_RESULT}).", re.IGNORECASE)


class Response(NamedTuple):
    """A policy's output. The judge sees only `answer`; `reasoning` counts towards the length terms."""

    answer: str
    reasoning: str = ""

    @classmethod
    def of(cls, text: str, prompt: str = "") -> Response:
        """Take `text` apart, less its end tokens. `prompt` shows whether the template had opened a think block."""
        text = strip_end_tokens(text)[0]
        if _COMMENTARY in text:
            text = _CHANNEL_CALL.sub(_as_public_call, text)
        reasoning, answer = split_thinking(text, prompt)
        return cls(answer.strip(), reasoning)


Said = str | Response | Sequence[Mapping[str, Any]]


def read_response(said: Said, *, opens_think: bool = False) -> Response:
    """A text, or the messages of one episode, whose tool calls and results become labelled lines of the answer.

    `opens_think` says that the chat template starts each of the policy's turns inside thinking.
    """
    if isinstance(said, Response):
        return said
    if isinstance(said, str):
        return written_response(said, opening_of(said) if opens_think else "")
    if not isinstance(said, Sequence) or not all(isinstance(message, Mapping) for message in said):
        raise RubricRMError(f"A response is {said!r:.60}. Give a string or a list of messages.")
    lines, reasoning = [], []
    for index, message in enumerate(chat_messages(said)):
        text, calls = text_and_calls(message, f"response[{index}]")
        if (role := message.get("role") or "assistant") != "assistant":
            lines.append(f"{'User:' if role == 'user' else TOOL_RESULT} {text}")
            continue
        thought = thinking_in(message)
        own = read_response(text, opens_think=opens_think and not (thought or "reasoning_content" in message))
        # A message's real calls are apart from its text, so no label in that is real.
        lines += [_escape_steps(own.answer), calls]
        reasoning += [thought, own.reasoning]
    return Response("\n".join(filter(None, lines)), "".join(reasoning))


def written_response(text: str, prompt: str = "") -> Response:
    """What a policy wrote itself, which must not pass for a tool's call or result."""
    response = Response.of(_escape_steps(text), prompt)
    # Removing thinking can join the halves of a label. Only gpt-oss's real calls are labelled by now.
    return response if _COMMENTARY in text else response._replace(answer=_escape_steps(response.answer))


def _escape_steps(text: str) -> str:
    return _FORGED_STEP.sub(r"\g<0>\\", text)


def _as_public_call(message: re.Match[str]) -> str:
    tool = message[1] or message[2]
    if not tool or tool == "assistant":
        return message[0]
    return f"{FINAL_CHANNEL}{TOOL_CALL} {tool.removeprefix('functions.')}({message[3]})\n"


def conversation_of(prompt: str) -> tuple[Message, ...]:
    """The turns in a prompt that a chat template has rendered. Any other text is one user turn."""
    prompt = _IMAGE.sub(IMAGE_MARKER, prompt)
    openings = list(_TURN.finditer(prompt))
    ends = [opening.start() for opening in openings] + [len(prompt)]
    turns = [Message("system" if openings else "user", CONTROL_RUN.sub("", prompt[: ends[0]]).strip())]
    for opening, end in zip(openings, ends[1:], strict=True):
        role = _ROLES.get(opening[opening.lastindex or 0].lower(), "user")
        text = strip_end_tokens(prompt[opening.end() : end].strip().removesuffix("[/SYSTEM_PROMPT]"))[0]
        turns.append(Message(role, Response.of(text).answer if role == "assistant" else text))
    return tuple(turn for turn in turns if turn.content) or (Message("user", ""),)
