"""Two stages: a rubric from the conversation alone, and then a judgment of each pair against that one rubric.

The second stage carries on the chat of the first. All comparisons for a prompt therefore begin with the same tokens,
the rubric included, and a server's prefix cache holds them from when it wrote the rubric.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Message, Pair, Prompt
from rubric_rm.formats.base import FAIRNESS, Format, label_of
from rubric_rm.formats.blocks import Blocks, block_content, conclude
from rubric_rm.formats.builtin.rubric import templated_rubric, templated_verdict
from rubric_rm.formats.content.substance import content_flaw
from rubric_rm.formats.output import without_thinking
from rubric_rm.formats.render import (
    Chat,
    escaped,
    escaper,
    referring_to_images,
    with_image_markers,
    write_pair,
    write_turns,
)

_BLOCKS = Blocks("eval")


@dataclass(frozen=True)
class SharedRubricFormat(Format):
    """`messages` asks for the second stage. A pair without a rubric gets one templated from its prompt."""

    reward = "shared_rubric"
    writes_rubric_first = True

    def rubric_messages(self, prompt: Prompt | Pair, tokens: Sequence[str] = (), principle: str | None = None) -> Chat:
        """The chat that asks for the rubric, with `tokens` escaped. It holds neither response."""
        turns = escaped(referring_to_images(prompt).conversation, escaper(tokens))
        chat = with_image_markers(self._opening(turns), len(prompt.images))
        return self.with_principle(chat, principle, tokens) if principle else chat

    def _opening(self, conversation: Sequence[Message]) -> list[dict[str, str]]:
        shown = write_turns(conversation).removesuffix("\n")
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": shown}]

    def read_rubric(self, text: str, prompt: str = "") -> str | None:
        """The rubric in a first stage's output, if it is whole and says something of its own."""
        reply = without_thinking(text, prompt)
        rubric = block_content(reply, "rubric")
        return None if "</rubric>" not in reply or content_flaw("rubric", rubric, prompt) else rubric

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        rubric = templated_rubric(pair) if pair.rubric is None else pair.rubric.strip()
        return [
            *self._opening(pair.conversation),
            {"role": "assistant", "content": f"<rubric>{rubric}</rubric>"},
            {"role": "user", "content": write_pair(replace(pair, conversation=()))},
        ]

    def _given(self, pair: Pair) -> str:
        return super()._given(replace(pair, rubric=None))

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _BLOCKS.read(reply, prompt, strict)
        # The rubric is the prompt's last, since judged text cannot hold the tag.
        rubric = prompt.rpartition("</rubric>")[0].rpartition("<rubric>")[2]
        flaw = flaw or ("repeated_rubric" if "<rubric>" in reply else None)
        return conclude(text, reply, flaw, rubric=rubric, reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        return templated_verdict(label_of(pair))


SHARED_RUBRIC = SharedRubricFormat(
    "shared-rubric",
    f"""\
You will judge candidate continuations of a conversation, in two turns.

In the first turn you see the conversation alone. Do not continue it. Write a rubric: the few criteria that separate a \
good answer to this particular request from a poor one, the most important first. Reply in this layout, and stop:
<rubric>the criteria for this request</rubric>

In the second turn you see Response A and Response B. Hold both against each criterion of that rubric, and add none of \
your own. Check facts, reasoning and code yourself instead of trusting a confident tone. Name the response that meets \
the rubric better, and choose one even if they are close. Reply in this layout, and stop after the answer:
<eval>how each response meets each criterion</eval>
<answer>[[A]] or [[B]]</answer>

{FAIRNESS}""",
)
SHARED_RUBRIC_COMPACT = SharedRubricFormat(
    "shared-rubric-compact",
    "Write <rubric>. Then, which response is better? Write <eval>, then <answer> with [[A]] or [[B]].",
)
