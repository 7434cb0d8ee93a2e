"""The formats with a justified rubric, and a comparison that cites both responses. Quotes are checked."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rubric_rm.core.judgment import Judgment
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import Blocks, conclude, content_flaw, misplaced
from rubric_rm.formats.builtin.rubric import request_topic, templated_rubric
from rubric_rm.formats.citations import HOW_TO_CITE, citation_flaw, cite_both, sources_in

_EVIDENCE = Blocks("rubric", "eval", cited=True)


@dataclass(frozen=True)
class EvidenceFormat(Format):
    reward = "evidence"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        blocks, flaw = _EVIDENCE.read(reply, prompt, strict, self.instructions)
        flaw = flaw or justification_flaw(blocks["rubric"], prompt, self.instructions)
        flaw = flaw or citation_flaw(reply, blocks["eval"], prompt, self.instructions)
        return conclude(text, reply, flaw, rubric=blocks["rubric"], reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        return (
            f"<rubric>{templated_rubric(pair)}\n"
            "<justify>That is what the user came for.</justify></rubric>\n" + cited_verdict(pair)
        )


def justification_flaw(rubric: str, prompt: str, instructions: str) -> str | None:
    """The first flaw in a rubric that must hold both criteria and one `<justify>` block."""
    before, _, rest = rubric.partition("<justify>")
    reason, closed, after = rest.partition("</justify>")
    if not closed or rubric.count("justify>") != 2:
        return misplaced(rubric, "justify")
    flaw = content_flaw("justify", reason.strip(), prompt, instructions)
    return flaw or content_flaw("rubric", f"{before} {after}".strip(), prompt, instructions)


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


_CHAT = Blocks("type", "rubric", "eval", cited=True)
_REASONING = Blocks("type", "solution", "eval", cited=True)
_SIDE, _VALUE = re.compile(r"\b[AB]\b"), re.compile(r"[\w∅∞<>≤≥=]")
_IS_REASONING = re.compile(r"<type>\s*(?i:reasoning)\s*</type>")
# Published judges give weights in prose: "40%", "(0.4)", "30 points" or "weight: 3".
_WEIGHT = re.compile(r"\d(?: ?(?:[%％]|points|pts)|\.\d\d?\))|[Ww]eight\D{0,12}\d")
_PERCENT = re.compile(r"%(?<=\d%)")  # the usual kind, and far quicker to search for


@dataclass(frozen=True)
class ClassifyFormat(Format):
    """Sort the request first: solve a reasoning task before judging it, and weigh a rubric for anything else."""

    reward = "classify"

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt)
        if _IS_REASONING.match(reply, max(reply.find("<type>"), 0)):
            blocks, flaw = _REASONING.read(reply, prompt, strict, self.instructions)
            # The judge's own solution is the standard that the responses are held against.
            standard = blocks["solution"]
            flaw = flaw or _solution_flaw(standard, prompt, self.instructions)
        else:
            blocks, flaw = _CHAT.read(reply, prompt, strict, self.instructions)
            standard = blocks["rubric"]
            flaw = flaw or _chat_flaw(blocks["type"], standard, prompt, self.instructions)
        flaw = flaw or citation_flaw(reply, blocks["eval"], prompt, self.instructions)
        return conclude(text, reply, flaw, rubric=standard, reasoning=blocks["eval"])

    def target(self, pair: Pair) -> str:
        # A label holds no solution, so a templated target always takes the Chat branch.
        return (
            f"<type>Chat</type>\n<rubric>1. Answers ({request_topic(pair)}) correctly (70%).\n2. Is courteous (30%).\n"
            "<justify>The user came for the answer first.</justify></rubric>\n" + cited_verdict(pair)
        )


def _solution_flaw(solution: str, prompt: str, instructions: str) -> str | None:
    """A solution may be a bare value, such as "x", "no" or "56.", which is hollow only as the verdict over again."""
    if (flaw := content_flaw("solution", solution, prompt, instructions)) != "degenerate_solution":
        return flaw
    if not _SIDE.search(solution):
        return None if _VALUE.search(solution) else flaw
    # A or B is an answer where the responses choose among such letters too.
    is_option = len(solution.strip("().")) == 1
    return None if is_option and any(source.has_option_letter() for source in sources_in(prompt).values()) else flaw


def _chat_flaw(kind: str, rubric: str, prompt: str, instructions: str) -> str | None:
    if kind.lower() != "chat":
        return "unknown_type"
    weighted = _PERCENT.search(rubric) or _WEIGHT.search(rubric)
    return justification_flaw(rubric, prompt, instructions) or (None if weighted else "missing_weights")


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
