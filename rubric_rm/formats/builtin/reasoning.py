"""For models that think before they answer: no system message, free reasoning, and a verdict."""

from __future__ import annotations

from dataclasses import dataclass

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude
from rubric_rm.formats.builtin.rubric import request_topic
from rubric_rm.formats.content.substance import content_flaw
from rubric_rm.formats.output import is_blank, split_thinking, strip_end_tokens
from rubric_rm.formats.render import write_pair

_BLOCKS = Blocks()


@dataclass(frozen=True)
class ReasoningFormat(Format):
    # Follows the pair, where a long conversation cannot push it out of the model's attention.
    closing: str

    reward = "reasoning"

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"{self.instructions}\n\n{write_pair(pair)}\n\n{self.closing}"}]

    def may_be_draft(self, text: str, prompt: str = "") -> bool:
        """A server's chat template may have opened thinking, of which a reply that was cut short shows no sign."""
        return not split_thinking(text, prompt)[0]

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        thoughts, reply = split_thinking(strip_end_tokens(text)[0], prompt)
        _, flaw = _BLOCKS.read(reply, prompt, strict=False)
        # An explanation before the answer is part of this layout, so only text after it is extra.
        if strict and not flaw and not reply.rstrip().endswith("</answer>"):
            flaw = "extra_text"
        explanation = reply.partition("<answer>")[0].strip()
        reasoning = f"{thoughts}\n\n{explanation}".strip()
        # Chat templates write an empty think block when thinking is turned off.
        if not flaw and not is_blank(thoughts):
            flaw = content_flaw("think", reasoning, prompt)
        return conclude(text, reply, flaw, reasoning=reasoning)

    def target(self, pair: Pair) -> str:
        winner = label_of(pair)
        return (
            f"<think>\nResponse {winner} answers ({request_topic(pair)}) better.\n</think>\n\n"
            f"<answer>[[{winner}]]</answer>"
        )


REASONING = ReasoningFormat(
    "reasoning",
    f"{TASK} Check facts, reasoning and code yourself instead of trusting a confident tone. {FAIRNESS}",
    "Think it through, and choose one response even if they are close. End your reply with <answer>[[A]]</answer> if "
    "Response A is better, or with <answer>[[B]]</answer> if Response B is.",
)
