"""Judge by the user's own rulebook, instead of a rubric written for each request."""

from __future__ import annotations

from dataclasses import dataclass

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude
from rubric_rm.formats.inert import make_inert
from rubric_rm.formats.output import without_thinking

_BLOCKS = Blocks("eval")


@dataclass(frozen=True)
class GuidelineFormat(Format):
    reward = "guideline"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _BLOCKS.read(reply, prompt, strict)
        return conclude(text, reply, flaw, reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        winner = label_of(pair)
        return f"<eval>Response {winner} keeps to the rulebook better.</eval>\n<answer>[[{winner}]]</answer>"


def guideline_format(rulebook: str) -> GuidelineFormat:
    # Rulebooks show example conversations, whose role tokens and headings must not pass for the real ones.
    return GuidelineFormat(
        "guideline",
        f"""\
{TASK}

Where the request is mathematics or code, correctness decides: work it out yourself. For every other request, this \
rulebook decides, even where your own taste differs.

<rulebook>
{make_inert(rulebook.strip())}
</rulebook>

{FAIRNESS} Choose one response even if they are close.

Reply in this layout, and stop after the answer:
<eval>the rules that apply, and how each response keeps or breaks them</eval>
<answer>[[A]] or [[B]]</answer>""",
    )
