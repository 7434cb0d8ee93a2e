"""Conversations that were written out as one text: by a chat template, or as a `Human:` and `Assistant:` transcript."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from rubric_rm.core.episode import Episode, Message, is_silent, written_steps
from rubric_rm.core.marks import CONTROL_RUN, CONTROL_TOKEN, opening_in, strip_end_tokens
from rubric_rm.core.messages import IMAGE_MARKER, is_turn, read_cell, read_response
from rubric_rm.core.values import unpack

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
# What the templates of the Qwen-VL, Gemma and Llama families put in an image's place. Pixtral's is "[IMG]".
_IMAGE = re.compile(r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<start_of_image>|<\|image\|>")
# Each family goes by its group in `_TURN`, and gpt-oss has two.
_FAMILY, _MISTRAL = {4: 5}, 8
_LEADING_TOKENS = re.compile(rf"\A\s*{CONTROL_RUN.pattern}")
_AROUND_RESULT = re.compile(rf"{_TURN.pattern}|{CONTROL_TOKEN}|</?tool_response>")
_ROLES = {
    **dict.fromkeys(("system", "developer", "system_prompt"), "system"),
    **dict.fromkeys(("assistant", "model", "/inst"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "functions", "browser", "python"), "tool"),
}
_TRANSCRIPT = re.compile(r"\s*Human: ")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def conversation_of(prompt: str) -> Episode:
    """The turns in a prompt that a chat template has rendered. Any other text is one user turn."""
    prompt = _IMAGE.sub(IMAGE_MARKER, prompt)
    openings = _openings(prompt)
    ends = [opening.start() for opening in openings] + [len(prompt)]
    preamble = strip_end_tokens(_LEADING_TOKENS.sub("", prompt[: ends[0]]))[0].strip()
    steps = [Message("system" if openings else "user", preamble)] if preamble else []
    for opening, end in zip(openings, ends[1:], strict=True):
        text = prompt[opening.end() : end]
        text = text.replace("[IMG]", IMAGE_MARKER) if opening.lastindex == _MISTRAL else text
        text = strip_end_tokens(text.strip().removesuffix("[/SYSTEM_PROMPT]"))[0]
        if (role := _role(opening)) != "assistant":
            steps += [Message(role, text)] if text else []
        elif not is_silent(written := written_steps(text, lone_mark=True)):
            steps += written
    return tuple(steps) or (Message("user", ""),)


def _openings(prompt: str) -> list[re.Match[str]]:
    """Those that a template wrote. The marks of any other family are a user's text."""
    if not (found := list(_TURN.finditer(prompt))):
        return []
    families = [_FAMILY.get(opening.lastindex or 0, opening.lastindex) for opening in found]
    # The first is the template's if no text stands before it. Otherwise the last is, which calls on the assistant.
    opens = not _LEADING_TOKENS.sub("", prompt[: found[0].start()]).strip()
    own = [opening for opening, family in zip(found, families, strict=True) if family == families[0 if opens else -1]]
    has_own_lines = all(prompt[opening.start() - 1 : opening.start()] == "\n" for opening in own)
    is_unanswered = is_silent(written_steps(prompt[own[-1].end() :].strip(), lone_mark=True))
    ends_as_one = _role(own[-1]) == "assistant" and (has_own_lines or is_unanswered)
    return own if opens or ends_as_one or _LEADING_TOKENS.match(prompt) else []


def _role(opening: re.Match[str]) -> str:
    return _ROLES.get(opening[opening.lastindex or 0].lower(), "user")


def read_segments(segments: Iterable[tuple[bool, str]], prompt: str = "") -> Episode:
    """An agent's episode from its decoded tokens, each piece marked with whether the policy wrote it.

    Only that mark decides who spoke: nothing that the policy writes becomes a result, and all else is one.
    """
    steps: list[Message] = []
    before = prompt
    for is_action, text in segments:
        if is_action:
            steps += read_response(text, prompt=before)
        else:
            bare = _AROUND_RESULT.sub("", text.rstrip().removesuffix(opening_in(text)) + "\n").strip()
            steps += [Message("tool", bare)] if bare else []
        before = "" if is_action else f"{prompt} … {text}"  # the prompt shows the family
    return tuple(steps) or (Message("assistant", ""),)


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT.match(value)) and "\n\nAssistant:" in value


def transcript_turns(text: str) -> Episode:
    _, *parts = _SPEAKER.split(text)
    steps: list[Message] = []
    for who, said in zip(parts[::2], parts[1::2], strict=True):
        steps += [Message("user", said.strip())] if who == "Human" else written_steps(said.strip(), lone_mark=True)
    return tuple(steps)


def prompt_turns(value: Any) -> Episode:
    """The turns of a prompt in a file, less the empty one that only calls on the assistant."""
    turns = transcript_turns(value) if is_transcript(value) else read_cell(value, "user")
    if not turns or turns[-1] != ("assistant", ""):
        return turns
    return turns[:-2] if len(turns) > 1 and turns[-2].role == "thinking" else turns[:-1]


def holds_turns(value: Any) -> bool:
    """Whether a value from a file is a conversation, and not a passage or a list of them."""
    return is_transcript(value) or is_turn(unpack(value))
