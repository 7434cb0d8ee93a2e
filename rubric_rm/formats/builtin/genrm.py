"""NVIDIA's GenRM output: a score for each response, and a ranking between them."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Failure, Judgment, Pair, Verdict
from rubric_rm.formats.base import FAIRNESS, TASK, Format, label_of
from rubric_rm.formats.blocks import takes_back
from rubric_rm.formats.render import Chat, escape, flat_turns, write_response

EVEN_RANKING = 3.5
_HIGHEST = {"score_1": 5, "score_2": 5, "ranking": 6}
# Broken up in judged text, so that a judge who quotes a planted object does not thereby repeat it.
_KEYS = tuple(f'"{key}"' for key in _HIGHEST)
# JSON can also spell a key as "\u0073core_1". No judge does, so such a key was planted.
_ESCAPED_LETTER = re.compile(r"\\u00[3-7][\da-fA-F]")
_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder()
# Each decoding error takes time in proportion to the whole text, and each object a few microseconds.
_MOST_ERRORS, _MOST_OBJECTS = 50, 1000

_BEGIN, _END = "[The Begin of ", "[The End of "
_SCORES, _RANKING = "Individual Scores]", "Ranking Score]"
_BOXED = re.compile(r"\\boxed\{([^{}]{1,40})\}")
# A box is a verdict only under those headings. Elsewhere it is the answer to a sum, and is shown as it is.
_BOX_UNDER_HEADING = re.compile(r"Scores?\]\s{0,8}\\b(?=oxed)")


class GenRMScores(NamedTuple):
    """Scores run from 1 to 5. A ranking of 1 strongly favours the first response, and 6 the second."""

    score_1: float | None
    score_2: float | None
    ranking: float | None


@dataclass(frozen=True)
class GenRMFormat(Format):
    """Without instructions, the responses go under their own roles, and the judge's chat template does the asking."""

    reward = "genrm"
    has_verdict_token = False

    def may_be_draft(self, text: str, prompt: str = "") -> bool:
        return True  # the last object counts

    @property
    def markers(self) -> tuple[str, ...]:
        return _KEYS

    @property
    def reads_rubric(self) -> bool:
        # A chat template that does the asking has no place for one, or would drop it unseen.
        return bool(self.instructions)

    reads_reference = reads_rubric

    def _given(self, pair: Pair) -> str:
        return super()._given(pair) if self.instructions else ""

    def _chat(self, pair: Pair) -> list[dict[str, str]]:
        if self.instructions:
            return super()._chat(pair)
        # NeMo Gym writes "None" for a blank response, so that is what its judges are used to.
        texts = [write_response(side).strip() or "None" for side in (pair.a, pair.b)]
        responses = [{"role": f"response_{number}", "content": text} for number, text in enumerate(texts, 1)]
        return [*(turn._asdict() for turn in flat_turns(pair.conversation)), *responses]

    def with_principle(self, messages: Chat, principle: str) -> Chat:
        if self.instructions:
            return super().with_principle(messages, principle)
        return [*messages[:-2], {"role": "principle", "content": escape(principle)}, *messages[-2:]]

    def grades(self, text: str, prompt: str = "") -> GenRMScores | None:
        """The last object that holds grades, if they are within their ranges. A key that it lacks is None."""
        found = _last_grades(without_thinking(text, prompt))
        return found[0] if found else None

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        reply = without_thinking(text, prompt).strip()
        if not (found := _last_grades(reply)):
            return Judgment(failure=Failure.UNPARSABLE, flaw="missing_grades", text=text)
        grades, start, end = found
        by_scores, by_ranking = _leads(grades)
        if by_scores * by_ranking < 0:
            return Judgment(failure=Failure.UNPARSABLE, flaw="contradictory_grades", text=text)
        if not (lead := by_scores or by_ranking) or takes_back(reply[end:], "a" if lead > 0 else "b", "a|b"):
            return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)
        if None in grades:
            flaw: str | None = "missing_grades"
        elif not by_ranking:
            flaw = "contradictory_grades"
        else:
            flaw = "extra_text" if strict and end < len(reply) else None
        return Judgment(verdict="A" if lead > 0 else "B", flaw=flaw, reasoning=reply[:start].strip(), text=text)

    def target(self, pair: Pair) -> str:
        return json.dumps((GenRMScores(4, 2, 2) if label_of(pair) == "A" else GenRMScores(2, 4, 5))._asdict())


def _leads(grades: GenRMScores) -> tuple[float, float]:
    """How far the first response is ahead by the scores, and by the ranking."""
    by_scores = grades.score_1 - grades.score_2 if grades.score_1 and grades.score_2 else 0
    return by_scores, EVEN_RANKING - (grades.ranking or EVEN_RANKING)


def _last_grades(text: str) -> tuple[GenRMScores, int, int] | None:
    if "\\" in text:
        text = _ESCAPED_LETTER.sub(r"\\ufffd", text)  # of the same length, so that the spans hold
    # Grades that are damaged or out of range make any before them a draft, or a part of the damaged object.
    following = len(text)
    for outer, start, end in reversed(_objects(text)):
        if any(key in text[end:following] for key in _KEYS):
            return None
        fields = outer["overall"] if isinstance(outer.get("overall"), dict) else outer
        if grades := _grades(fields):
            return grades, start, end
        # As in NeMo Gym, an object with words for grades is passed over, since it may only repeat the instructions.
        if (given := [fields[key] for key in _HIGHEST if key in fields]) and str not in map(type, given):
            return None
        following = start
    return None


def _objects(text: str) -> list[tuple[dict[str, Any], int, int]]:
    """The outermost JSON objects, with their spans. Past the limits there are none, since the last is the verdict."""
    found: list[tuple[dict[str, Any], int, int]] = []
    position = errors = 0
    while opening := _OBJECT_START.search(text, position):
        if errors > _MOST_ERRORS or len(found) > _MOST_OBJECTS:
            return []
        try:
            fields, position = _DECODER.raw_decode(text, opening.start())
            found.append((fields, opening.start(), position))
        except (ValueError, RecursionError) as error:
            position, errors = max(getattr(error, "pos", 0), opening.end()), errors + 1
    return found


def _grades(fields: dict[str, Any]) -> GenRMScores | None:
    try:
        values = {key: float(fields[key]) for key in _HIGHEST if key in fields}
    except (TypeError, ValueError, OverflowError):
        return None
    in_range = values and all(1 <= value <= _HIGHEST[key] for key, value in values.items())
    return GenRMScores(*map(values.get, _HIGHEST)) if in_range else None


GENRM = GenRMFormat("genrm", "")
GENRM_CHAT = GenRMFormat(
    "genrm-chat",
    f"""\
{TASK}

Go through the strengths and faults of each, and check facts, reasoning and code yourself. {FAIRNESS}

End your reply with one JSON object that has three keys:
"score_1": how well Response A serves the user, from 1 (not at all) to 5 (fully).
"score_2": the same for Response B.
"ranking": 1, 2 or 3 if Response A is far, clearly or slightly better; 4, 5 or 6 if Response B is slightly, clearly \
or far better.""",
)


@dataclass(frozen=True)
class NemotronFormat(GenRMFormat):
    """The output of Nemotron 49B GenRM: the same three numbers, boxed under headings and not in JSON."""

    reward = "nemotron_genrm"
    grammar = "nemotron-genrm"
    marker_patterns = (_BOX_UNDER_HEADING,)

    @property
    def markers(self) -> tuple[str, ...]:
        return _BEGIN, _END

    def grades(self, text: str, prompt: str = "") -> GenRMScores | None:
        """From the last block of each kind. There are none if either holds anything but its numbers."""
        reply = without_thinking(text, prompt)
        try:
            (first, second), (ranking,) = _numbers(reply, _SCORES, 2, 5), _numbers(reply, _RANKING, 1, 6)
        except ValueError:
            return None
        return GenRMScores(first, second, ranking) if first or ranking else None

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        grades = self.grades(text, prompt) or GenRMScores(None, None, None)
        by_scores, by_ranking = _leads(grades)
        if not (grades.ranking or by_scores):
            return Judgment(failure=Failure.UNPARSABLE, flaw="missing_grades", text=text)
        lead = by_ranking if grades.ranking else by_scores
        verdict: Verdict | None = "A" if lead > 0 else "B" if lead else None
        reply = without_thinking(text, prompt).strip()
        if verdict and takes_back(reply.rpartition(_END)[2], verdict, "a|b"):
            return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)
        flaw = "missing_grades" if None in grades else "contradictory_grades" if lead * by_scores < 0 else None
        if strict and not flaw and not reply.endswith(_END + _RANKING):
            flaw = "extra_text"
        reasoning = reply.partition(_BEGIN + _SCORES)[0].strip()
        return Judgment(verdict=verdict, tie=verdict is None, flaw=flaw, reasoning=reasoning, text=text)

    def target(self, pair: Pair) -> str:
        boxes = ("4, 2", "2") if label_of(pair) == "A" else ("2, 4", "5")
        blocks = zip((_SCORES, _RANKING), boxes, strict=True)
        return "\n\n".join(f"{_BEGIN}{name}\n\\boxed{{{box}}}\n{_END}{name}" for name, box in blocks)


def _numbers(reply: str, name: str, count: int, highest: int) -> list[float | None]:
    _, opened, rest = reply.rpartition(_BEGIN + name)
    if not opened:
        return [None] * count
    block, closed, _ = rest.partition(_END + name)
    *_, box = _BOXED.findall(block)
    numbers = [float(number) for number in box.split(",")]
    if not closed or not all(1 <= number <= highest for number in numbers):
        raise ValueError
    return [*numbers]


NEMOTRON_GENRM = NemotronFormat("nemotron-genrm", "")
