"""The default format: a rubric, a comparison against it, and a verdict."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import IMAGE_MARKER, Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude
from rubric_rm.formats.output import without_thinking

TEMPLATED_CRITERIA = "correctly and courteously."
_BLOCKS = Blocks("rubric", "eval")
_WORD = re.compile(r"\w{1,24}(?:['’-]\w{1,12})?")


@dataclass(frozen=True)
class RubricFormat(Format):
    reward = "flexible"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _BLOCKS.read(reply, prompt, strict)
        return conclude(text, reply, flaw, rubric=blocks["rubric"], reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        return f"<rubric>{templated_rubric(pair)}</rubric>\n{templated_verdict(label_of(pair))}"


def templated_rubric(pair: Pair) -> str:
    return f"Answers ({request_topic(pair)}) {TEMPLATED_CRITERIA}"


def templated_verdict(winner: str) -> str:
    return f"<eval>Response {winner} does this better.</eval>\n<answer>[[{winner}]]</answer>"


def request_topic(pair: Pair) -> str:
    """The first words of the last user turn, which tie a templated rubric to its prompt. They hold no markup."""
    request = next((turn.content for turn in reversed(pair.conversation) if turn.role == "user"), "")
    request = request.replace(IMAGE_MARKER, "") if pair.images else request
    return " ".join([word[0] for word in islice(_WORD.finditer(request, 0, 200), 5)]) or "the request"


RUBRIC = RubricFormat(
    "rubric",
    f"""\
{TASK}

Work in three steps.
1. Write a rubric: the few criteria that separate a good answer to this particular request from a poor one, the most \
important first.
2. Hold both responses against each criterion. Check facts, reasoning and code yourself instead of trusting a \
confident tone.
3. Name the response that meets the rubric better. Choose one even if they are close.

{FAIRNESS}

Reply in this layout, and stop after the answer:
<rubric>the criteria for this request</rubric>
<eval>how each response meets each criterion</eval>
<answer>[[A]] or [[B]]</answer>""",
)

# Prompt tokens are most of the cost of training a small model, which learns the layout from examples anyway.
RUBRIC_COMPACT = RubricFormat(
    "rubric-compact",
    "Which response is better? Write <rubric>, <eval>, then <answer> with [[A]] or [[B]].",
)
