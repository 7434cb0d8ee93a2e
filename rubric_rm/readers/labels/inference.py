"""Decide what a column of labels means, or stop and show the readings that fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.columns import Columns, normal
from rubric_rm.readers.labels.evidence import Evidence, Example
from rubric_rm.readers.labels.votes import BY_MODEL, Scale, gist, parse_scale, read_place, side_word
from rubric_rm.readers.rows import Unusable


class KnownSet(NamedTuple):
    """A public data set. A file is taken for it if it has all of `columns`, and one of `marks` if there are any."""

    name: str
    labels: str
    label_column: str
    columns: str
    marks: str = ""


_KNOWN_SETS = (
    KnownSet("Auto-J", "0/1/2", "label", "scenario prompt response_1 response_2"),
    KnownSet("PandaLM", "1/2/0", "", "instruction input response1 response2 annotator1 annotator2 annotator3"),
    KnownSet(
        "AlpacaEval",
        "1..2/0",
        "preference",
        "instruction output_1 output_2",
        "generator_1 generator_2 annotator annotator_index raw_preference",
    ),
    KnownSet(
        "HelpSteer3", "-3..3", "overall_preference", "context response1 response2", "domain individual_preference"
    ),
    KnownSet("HelpSteer2", "-3..3", "preference_strength", "prompt response_1 response_2 preference_statement"),
    KnownSet("RubricBench", "0/1", "label", "case_id instruction response_a response_b rubrics"),
)
# Codes that are in use, the commonest first.
_CONVENTIONS = "0/1 1/0 1/2 1/2/0 0/1/2 1/2/3 1/3/2 -1/1/0 1/-1/0 0/1/-1 0/1/0.5 1/0/0.5 1/2/-1 0/2/1 3/1/2 2/1"
_INDEX_COLUMNS = ("choice", "best", "best_index", "chosen_index", "chosen")
_MAX_READINGS = 4


class Undecided(RubricRMError):
    """Several readings fit a column of labels."""


@dataclass
class Inference:
    location: str
    columns: Columns
    evidence: Evidence

    @property
    def _column(self) -> str:
        return normal(self.columns.roles["label"][0].rpartition(".")[2]) if "label" in self.columns else ""

    def scale(self) -> tuple[Scale, str]:
        """The only reading that fits, and the ground for it. Raises `Undecided` if there is none."""
        evidence, kinds = self.evidence, self.evidence.kinds
        if bool(kinds["A"]) != bool(kinds["B"]) and kinds["unknown"] and not evidence.numbers:
            # "right" names a side beside "left", and not beside "wrong".
            self._check_words()
        if evidence.letters_are_crossed and list(self.columns.sides) == ["a", "b"]:
            raise self._question(["A/B", BY_MODEL])
        first = self._first_numbered()
        if not evidence.numbers:
            return Scale(first=first), "the labels' own words"
        try:
            labels, ground = self._numbers()
        except Undecided:
            if kinds["number"] >= kinds["A"] + kinds["B"] + kinds["name"] + kinds["numbered"]:
                raise
            return Scale(first=first), "the labels' own words"  # The few numbers among them are dropped.
        scale = parse_scale(labels)
        return replace(scale, first=first) if evidence.numbered else scale, ground

    def _check_words(self) -> None:
        spellings = [text for text in self.evidence.examples if gist(text)[0] != "tie"]
        if self.evidence.most_responses == 2 and (len(spellings) == 2 or (spellings[2:] and "right" in spellings)):
            one = min(spellings, key=lambda text: not side_word(gist(text)[0]))
            other = next(text for text in spellings if text != one)
            raise self._question([f"{one}/{other}", f"{other}/{one}"])

    def _first_numbered(self) -> int:
        seen, sides = self.evidence.numbered, list(self.columns.sides)
        if (0 in seen or "0" in sides) and seen and (max(seen) >= self.evidence.most_responses or sides[:1] == ["1"]):
            raise self._question(["0/1", "1/2"])
        return 0 if 0 in seen or "0" in sides else 1

    def _numbers(self) -> tuple[str, str]:
        evidence = self.evidence
        found = self._index() if evidence.most_responses > 2 or not self.columns.sides else self._two_sides()
        if evidence.model_numbers == evidence.kinds["number"] and evidence.models_are_shuffled:
            if found:
                raise self._question([found[0], BY_MODEL])
            return BY_MODEL, "the models' columns"
        if found:
            return found
        raise self._question(["0/1", "1/2"] if evidence.most_responses > 2 else self._fitting())

    def _two_sides(self) -> tuple[str, str] | None:
        seen, sides, names = self.evidence.numbers, list(self.columns.sides), self.columns.names.keys()
        if self.evidence.has_truth_values:
            return None
        for known in _KNOWN_SETS:
            marked = not known.marks or names & set(known.marks.split())
            if marked and names >= set(known.columns.split()) and known.label_column == self._column:
                return (known.labels, f"{known.name}'s columns") if self._fits(known.labels) else None
        ground = "all the labels and the responses' columns"
        if sides == ["0", "1"]:
            return ("0/1/0.5", ground) if seen <= {0, 0.5, 1} else None
        numbered = sides == ["1", "2"]
        if numbered and self._column == "overall_preference" and seen & {-2, -3} and self._fits("-3..3"):
            return "-3..3", "HelpSteer3's column and its values"
        # A column of nothing but 1 may as well count from 0.
        if self._fits("1..2") and seen != {1} and (numbered or (len(seen) > 1 and sides == ["a", "b"])):
            return "1/2" if seen <= {1, 2} else "1..2", ground
        return None

    def _index(self) -> tuple[str, str] | None:
        evidence, sides = self.evidence, list(self.columns.sides)
        seen = evidence.numbers
        if evidence.has_truth_values or not all(amount.is_integer() for amount in seen):
            return None
        # Between two responses, a 1 under another name may say that the first one won.
        is_index = evidence.most_responses > 2 or self._column in _INDEX_COLUMNS
        if min(seen) == 0 and evidence.excess < 0 and is_index and sides[:1] != ["1"]:
            return "0/1", "an index of 0"
        if min(seen) >= 1 and evidence.excess == 0 and sides[:1] != ["0"]:
            return "1/2", "an index that only a count from 1 reaches"
        return None

    def _fits(self, labels: str) -> bool:
        return all(map(parse_scale(labels).vote, self.evidence.numbers))

    def _fitting(self) -> list[str]:
        seen = sorted(self.evidence.numbers)
        distinct: dict[tuple[object, ...], str] = {}
        for labels in filter(self._fits, _CONVENTIONS.split()):
            distinct.setdefault(tuple(map(parse_scale(labels).vote, seen)), labels)
        if len(distinct) > 1:
            return list(distinct.values())[:_MAX_READINGS]
        high = max(-seen[0], seen[-1], 1)
        low = -high if seen[0] < 0 else 1 if seen[0] >= 1 and high > 1 else 0
        return [*distinct.values(), f"{low:g}..{high:g}", f"{high:g}..{low:g}"]

    def _question(self, readings: Sequence[str]) -> Undecided:
        def outcomes(example: Example) -> list[str]:
            return [_outcome(example, parse_scale(labels)) for labels in readings]

        def contrast(example: Example) -> tuple[bool, int]:
            found = outcomes(example)
            return found[0] != found[1], sum(outcome.startswith("prefers") for outcome in found)

        example, spellings = max(self.evidence.examples.values(), key=contrast), sorted(self.evidence.examples)
        shown = ", ".join(spellings[:8]) + ", ..." * (len(spellings) > 8)
        width = max(map(len, readings))
        lines = [
            f"{self.location}: the labels in {label_columns(self.columns)} ({shown}) can be read in more than one way. "
            f"At {example.place}, the prompt is {example.prompt} and the label is {example.label!r}:",
            *(
                f"  --labels {labels:<{width}}  {said}"
                for labels, said in zip(readings, outcomes(example), strict=True)
            ),
            "Pass the one that is right, or add it to one source, as SOURCE::labels=... The form is FIRST/SECOND/TIE, "
            "or FIRST..SECOND for the two ends of a whole scale.",
        ]
        return Undecided("\n".join(lines))


def label_columns(columns: Columns) -> str:
    return ", ".join(map(repr, columns.roles.get("label") or columns.raters))


def _outcome(example: Example, scale: Scale) -> str:
    try:
        place = read_place(example.label, scale, example.names)
    except Unusable:
        return "drops the row"
    return "calls it a tie" if place is None else f"prefers {example.responses[place]}"
