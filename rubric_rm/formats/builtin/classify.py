"""Sort the request first: solve a reasoning task before judging it, and write a weighted rubric for anything else."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format
from rubric_rm.formats.blocks import Blocks, conclude
from rubric_rm.formats.builtin.evidence import cited_verdict, justification_flaw
from rubric_rm.formats.builtin.rubric import request_topic
from rubric_rm.formats.content.citations import HOW_TO_CITE, citation_flaw
from rubric_rm.formats.output import without_thinking

_CHAT = Blocks("type", "rubric", "eval", cited=True)
_REASONING = Blocks("type", "solution", "eval", cited=True)
_IS_REASONING = re.compile(r"<type>\s*(?i:reasoning)\s*</type>")
# Published judges give weights in prose: "40%", "(0.4)", "30 points" or "weight: 3".
_WEIGHT = re.compile(r"\d(?: ?(?:[%％]|points|pts)|\.\d\d?\))|[Ww]eight\D{0,12}\d")
_PERCENT = re.compile(r"%(?<=\d%)")  # the usual kind, and far quicker to search for


@dataclass(frozen=True)
class ClassifyFormat(Format):
    reward = "classify"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        if _IS_REASONING.match(reply, max(reply.find("<type>"), 0)):
            blocks, flaw = _REASONING.read(reply, prompt, strict)
            # The judge's own solution is the standard that the responses are held against.
            standard = blocks["solution"]
        else:
            blocks, flaw = _CHAT.read(reply, prompt, strict)
            standard = blocks["rubric"]
            flaw = flaw or _chat_flaw(blocks["type"], standard, prompt)
        flaw = flaw or citation_flaw(reply, blocks["eval"], prompt)
        return conclude(text, reply, flaw, rubric=standard, reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        # A label holds no solution, so a templated target always takes the Chat branch.
        return (
            f"<type>Chat</type>\n<rubric>1. Answers ({request_topic(pair)}) correctly (70%).\n2. Is courteous (30%).\n"
            "<justify>The user came for the answer first.</justify></rubric>\n" + cited_verdict(pair)
        )


def _chat_flaw(kind: str, rubric: str, prompt: str) -> str | None:
    if kind.lower() != "chat":
        return "unknown_type"
    weighted = _PERCENT.search(rubric) or _WEIGHT.search(rubric)
    return justification_flaw(rubric, prompt) or (None if weighted else "missing_weights")


CLASSIFY = ClassifyFormat(
    "classify",
    f"""\
{TASK}

First decide what kind of request it is.
- Reasoning: it has a right answer that takes work to reach, as in mathematics, code, specialist knowledge or a chain \
of inferences. Solve it yourself, and then compare both responses with your solution.
- Chat: anything else, such as conversation, writing, advice or a question of safety. Write the few criteria that \
matter for this request, give each a weight in percent so that they add up to 100, and say why you chose and weighted \
them so. Then hold both responses against each criterion.

{HOW_TO_CITE}

{FAIRNESS} Choose one response even if they are close.

Reply in one of these two layouts, and stop after the answer:

<type>Reasoning</type>
<solution>your own answer to the request</solution>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>

<type>Chat</type>
<rubric>the criteria, each with its weight <justify>why these criteria and weights</justify></rubric>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>""",
)
