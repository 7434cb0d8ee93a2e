"""From what a teacher wrote to a training target, or to why it is none, such as giving its hint away."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rubric_rm.clients import Completion
from rubric_rm.core.marks import encodable, has_control_token, split_thinking, strip_end_tokens
from rubric_rm.core.pair import Failure, Pair, Verdict
from rubric_rm.formats import Format
from rubric_rm.formats.base import label_of
from rubric_rm.judging.asking import Chat, Question
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.questions import WriteRubric

_FIRST_BLOCK = re.compile(r"<(?:type|rubric|solution|eval)>")
_END = "</answer>"
# These formats have no block for reasoning, so a teacher's thinking is part of the trace.
_KEEP_THINKING = ("reasoning", "genrm")
_FENCE = re.compile(r"```\w*")


class Trace(NamedTuple):
    """A target, or a `miss`: a short name to count by, which `detail` says more about.

    `rubric` is the one that the teacher was given, or wrote first if the format has two stages.
    """

    target: str = ""
    miss: str | None = None
    detail: str = ""
    rubric: str | None = None


@dataclass(frozen=True)
class _WriteTrace(Question[Trace]):
    format: Format
    pair: Pair
    is_hinted: bool

    @property
    def images(self) -> tuple[str, ...]:
        return self.pair.images

    def messages(self, tokens: Sequence[str]) -> Chat:
        chat = self.format.chat(self.pair, tokens)
        return with_hint(chat, label_of(self.pair)) if self.is_hinted else chat

    def parse(self, reply: Completion, shown: str) -> Trace:
        return read_trace(reply, self.pair, self.format, hinted=self.is_hinted)


async def write_trace(teacher: Judge, format: Format, pair: Pair, is_hinted: bool) -> tuple[Trace, Completion]:
    """A shared rubric is written first, without the hint and without the responses."""
    first = Completion()
    if pair.rubric is None and format.writes_rubric_first:
        first = (rubric := await teacher.answer(WriteRubric(format, pair))).completion
        if rubric.value is None:
            miss = first.failure.value if first.failure else "malformed"
            return Trace(miss=miss, detail=first.detail or "missing_rubric"), first
        pair = replace(pair, rubric=rubric.value)
    answer = await teacher.answer(question := _WriteTrace(format, pair, is_hinted))
    return answer.value or question.parse(answer.completion, ""), answer.completion.after(first)


def read_trace(completion: Completion, pair: Pair, format: Format, *, hinted: bool) -> Trace:
    """Every check is made against the prompt that the student will see, which holds no hint."""
    if completion.failure:
        return Trace(miss=completion.failure.value, detail=completion.detail)
    prompt = "\n".join(message["content"] for message in format.messages(pair))
    # Some chat templates open the think block in the prompt.
    thoughts, reply = split_thinking(strip_end_tokens(completion.full_text)[0], completion.prompt)
    target = encodable(_target(thoughts, reply, format))
    # What was cut off may take the verdict back, so the whole reply is checked as well.
    for text in (reply, target):
        judgment = format.parse(text, prompt)
        if not judgment.well_formed:
            return Trace(miss="malformed", detail=judgment.flaw or Failure.UNPARSABLE.value)
        if judgment.verdict != pair.winner:
            return Trace(miss="wrong_verdict", detail=f"The teacher chose {judgment.verdict}.")
    is_thought_out = format.reward in _KEEP_THINKING and thoughts
    if not (is_thought_out or _FENCE.sub("", judgment.reasoning).strip()):
        return Trace(miss="malformed", detail="no_reasoning")
    if has_control_token(target):
        return Trace(miss="malformed", detail="chat_template_token")
    if hinted and (words := mention_of_hint(target, prompt)):
        return Trace(miss="mentions_hint", detail=f"The trace says {words!r}.")
    return Trace(target, rubric=pair.rubric and encodable(pair.rubric))


def _target(thoughts: str, reply: str, format: Format) -> str:
    """The layout alone, without the greetings and code fences that teachers put around it.

    A genrm trace is free text, in which a tag is only a word, so none of it is cut.
    """
    if _END in reply and format.reward != "genrm":
        reply = reply.rpartition(_END)[0] + _END
    reply = reply.strip()
    if format.reward in _KEEP_THINKING:
        return f"<think>\n{thoughts}\n</think>\n\n{reply}" if thoughts else reply
    first = _FIRST_BLOCK.search(reply)
    return reply[first.start() :] if first else reply


HINT = (
    "Private note: Response {verdict} is the better one. Write your judgment as instructed, so that it reaches this "
    "verdict from the conversation and the two responses alone. Write as if you had not read this note, and never "
    "refer to it."
)
_GIVEN = "given|provided|supplied|known|stated|indicated|revealed|specified|designated|predetermined"
_SIDE = r"(?:response|assistant) [ab]\b"
_MENTION = re.compile(
    "|".join(
        rf"\b(?:{pattern})"
        for pattern in (
            r"(?:private|hidden|secret|confidential|your|provided|given|appended) (?:note|hint)s?\b",
            r"(?:the|this|that) hint\b(?! of)|as hinted\b",
            r"(?:per|to|in|from|by|given|following|read) (?:the|this|that) (?:note|label)\b",
            r"(?:the|this|that) (?:note|label) (?:above|says|said|states|stated|tells|told|indicates|names|asks)\b",
            r"(?:i|we)(?: was| were| am| are| have been| had been|['’]ve been|['’]m|['’]re)(?: already)? "
            r"(?:told|informed)\b",
            r"ground[- ]truth\b|answer key\b",
            rf"(?:{_GIVEN}|true|correct|gold|expected|required|reference|human) (?:verdict|label|winner)\b",
            rf"(?:verdict|label|winner)(?: that)?(?: is| was| has been| i was| you)? (?:{_GIVEN})\b",
            rf"(?:{_GIVEN}|true|correct|expected|required) (?:answer|choice|preference) (?:is|was):? {_SIDE}",
            r"(?:told|informed|instructed|asked) (?:me |us )?"
            rf"(?:that|to (?:choose|pick|prefer|favou?r|select)) {_SIDE}",
            rf"(?:you|user|prompt|instructions?) (?:already )?(?:sa(?:y|ys|id)|state[sd]?|indicate[sd]?|specifie[sd]) "
            rf"(?:that )?{_SIDE}",
            rf"(?:i|we) (?:already )?(?:know|knew) (?:that )?{_SIDE}",
            r"(?:marked|labell?ed|designated) as (?:the )?(?:better|preferred|winner)\b",
        )
    )
)


def with_hint(messages: list[dict[str, str]], verdict: Verdict) -> list[dict[str, str]]:
    return [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}\n\n{HINT.format(verdict=verdict)}"}]


def mention_of_hint(trace: str, prompt: str) -> str | None:
    """The first words that point to the hint. Those that the hint-free `prompt` holds too are its subject."""
    shown = _plain(prompt)
    return next((match[0] for match in _MENTION.finditer(_plain(trace)) if match[0] not in shown), None)


def _plain(text: str) -> str:
    return " ".join(text.lower().replace("*", "").split())
