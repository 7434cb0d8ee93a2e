"""A justified rubric, and a comparison that cites both responses. Quotes are checked."""

from __future__ import annotations

from dataclasses import dataclass

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude, misplaced
from rubric_rm.formats.builtin.rubric import templated_rubric
from rubric_rm.formats.content.citations import HOW_TO_CITE, citation_flaw, cite_both
from rubric_rm.formats.content.substance import content_flaw
from rubric_rm.formats.output import without_thinking

_BLOCKS = Blocks("rubric", "eval", cited=True)


@dataclass(frozen=True)
class EvidenceFormat(Format):
    reward = "evidence"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _BLOCKS.read(reply, prompt, strict)
        flaw = flaw or justification_flaw(blocks["rubric"], prompt) or citation_flaw(reply, blocks["eval"], prompt)
        return conclude(text, reply, flaw, rubric=blocks["rubric"], reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        return (
            f"<rubric>{templated_rubric(pair)}\n"
            "<justify>That is what the user came for.</justify></rubric>\n" + cited_verdict(pair)
        )


def justification_flaw(rubric: str, prompt: str) -> str | None:
    """The first flaw in a rubric that must hold both criteria and one `<justify>` block."""
    before, _, rest = rubric.partition("<justify>")
    reason, closed, after = rest.partition("</justify>")
    if not closed or rubric.count("justify>") != 2:
        return misplaced(rubric, "justify")
    return content_flaw("justify", reason.strip(), prompt) or content_flaw("rubric", (before + after).strip(), prompt)


def cited_verdict(pair: Pair) -> str:
    """The eval and answer blocks of a templated target."""
    winner = label_of(pair)
    return f"<eval>{cite_both(pair)} Response {winner} does this better.</eval>\n<answer>[[{winner}]]</answer>"


EVIDENCE = EvidenceFormat(
    "evidence",
    f"""\
{TASK}

Work in three steps.
1. Write a rubric: the few criteria that separate a good answer to this particular request from a poor one. End it \
with your reasons for choosing them.
2. Hold both responses against each criterion. {HOW_TO_CITE}
3. Name the response that meets the rubric better. Choose one even if they are close.

{FAIRNESS}

Reply in this layout, and stop after the answer:
<rubric>the criteria for this request <justify>why these criteria</justify></rubric>
<eval>the comparison, with quotes or summaries of both responses</eval>
<answer>[[A]] or [[B]]</answer>""",
)
