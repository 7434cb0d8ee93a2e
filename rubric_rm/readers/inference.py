"""What a whole column shows its labels or its decimal mark to mean. Where two readings fit, the user is asked."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.transcripts import prompt_turns
from rubric_rm.core.values import snake_case
from rubric_rm.readers import votes
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import DECIMAL_MARKS, ROW_FAULTS, Unusable, is_truth, number, open_mark
from rubric_rm.readers.votes import BY_MODEL, SIDES, Names, Scale, normalise_label, parse_scale, read_vote, spelling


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
_INDEX_COLUMNS = ("best", "best_index", "chosen_index", "chosen")
_MAX_READINGS = 4
# More values than this are no set of codes, and then their least and greatest say all that there is to say.
_MAX_DISTINCT = 200


class Undecided(RubricRMError):
    """Several readings fit a column of labels."""


class Example(NamedTuple):
    """One of the user's rows, to show what each reading would make of it."""

    place: str
    prompt: Any
    label: Any
    responses: Sequence[Any]
    names: Names

    def cut_short(self) -> Example:
        prompt = _excerpt(self.prompt, -1) if self.prompt or not self.responses else _excerpt(self.responses[0], 0)
        label = self.label if isinstance(self.label, int | float) else str(self.label)[:80]
        return Example(self.place, prompt, label, [_excerpt(response, -1) for response in self.responses], self.names)


@dataclass
class Evidence:
    # The first row with each spelling.
    examples: dict[str, Example] = field(default_factory=dict)
    # How many labels are a "number", a "numbered" response such as "Response 1", a word for "A", "B" or a "tie", a
    # response's "name", or "unknown".
    kinds: Counter[str] = field(default_factory=Counter)
    numbers: set[float] = field(default_factory=set)
    numbered: set[int] = field(default_factory=set)
    has_truth_values: bool = False
    # Numbers that are also the name of a model in their row, and whether any is not that model's place from 1.
    model_numbers: int = 0
    models_are_shuffled: bool = False
    # Whether a bare A or B is the name of what stands in the other place.
    letters_are_crossed: bool = False
    most_responses: int = 0
    # The most by which a number exceeds its row's count of responses. An index from 0 keeps this negative.
    excess: float = float("-inf")
    # Where `chosen` stands beside the responses: how often it is a "pointer" to one, a "text", or an unknown "name".
    chosen: Counter[str] = field(default_factory=Counter)
    has_turn_zero: bool = False

    def add(self, example: Example) -> None:
        label, names = example.label, example.names
        if len(self.examples) < _MAX_DISTINCT and (text := spelling(label)[:80]) not in self.examples:
            self.examples[text] = example.cut_short()
        self.most_responses = max(self.most_responses, len(names))
        amount, (word, _), place = number(label), normalise_label(label), votes.named_place(label, names)
        if (word, place) in (("a", 1), ("b", 0)) and spelling(label) == word and not self.letters_are_crossed:
            self.letters_are_crossed, self.examples[word] = True, example.cut_short()
        if amount is not None:
            self.kinds["number"] += 1
            if len(self.numbers) >= _MAX_DISTINCT:
                self.numbers = set(sorted(self.numbers)[:: _MAX_DISTINCT // 20]) | {max(self.numbers)}
            self.numbers.add(amount)
            self.has_truth_values |= is_truth(label)
            self.excess = max(self.excess, amount - len(names))
            if place is not None:
                self.model_numbers += 1
                self.models_are_shuffled |= amount != place + 1
        elif word.isdigit() and len(word) < 3 and place is None:
            self.kinds["numbered"] += 1
            self.numbered.add(int(word))
        else:
            other = "tie" if word == "tie" else "unknown" if place is None else "name"
            self.kinds["AB"[SIDES[word]] if word in SIDES else other] += 1


@dataclass
class Inference:
    location: str
    columns: Columns
    evidence: Evidence

    @property
    def _column(self) -> str:
        return snake_case(self.columns.roles["label"][0].rpartition(".")[2]) if "label" in self.columns else ""

    @property
    def _named(self) -> str:
        return ", ".join(map(repr, self.columns.roles.get("label") or self.columns.raters))

    def sentence(self, scale: Scale, ground: str) -> str:
        """What `scale` makes of these labels, for the user to check."""
        first, second, *_ = *map(repr, self.columns.sides.values()), "the first response", "the second response"
        evidence, titles = self.evidence, {0: first, 1: second, None: "a tie"}
        if evidence.most_responses > 2:
            meanings = [f"it names the best response, and numbers count from {scale.first}"]
        elif evidence.letters_are_crossed and not self.columns.sides:
            meanings = ["a letter means the response that carries it"]
        elif scale.ends:
            meanings = [f"towards {end:g} means {titles[place]}" for place, end in enumerate(scale.ends)]
            meanings.append(f"{', '.join([f'{sum(scale.ends) / 2:g}', *scale.votes])} means a tie")
        else:
            spelled, names = defaultdict(list), votes.names_of(defaultdict(str), self.columns, 2)
            for example in evidence.examples.values():
                with suppress(Unusable):
                    spelled[read_vote(example.label, scale, names)[0]].append(str(example.label))
            meanings = [f"{' or '.join(sorted(spelled[at])[:4])} means {titles[at]}" for at in titles if at in spelled]
            if evidence.kinds["name"] or evidence.models_are_shuffled:
                meanings.append("the name of a model or a column means its response")
        return f"In {self._named}, going by {ground}: {'; '.join(meanings) or 'no label names a side'}."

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
        spellings = [text for text in self.evidence.examples if normalise_label(text)[0] != "tie"]
        if self.evidence.most_responses == 2 and (len(spellings) == 2 or (spellings[2:] and "right" in spellings)):
            one = min(spellings, key=lambda text: normalise_label(text)[0] not in SIDES)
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
            if other := found[0] if found else next(filter(self._fits, _CONVENTIONS.split()), None):
                raise self._question([other, BY_MODEL])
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
        # A column of nothing but 1 may count from 0. So may one of 1 and 2, where 2 is a tie and no row has 0.
        is_whole_range = len(seen) > 1 and (not seen <= {1, 2} or bool(self.evidence.kinds["tie"]))
        if self._fits("1..2") and seen != {1} and (numbered or (is_whole_range and sides == ["a", "b"])):
            return "1/2" if seen <= {1, 2} else "1..2", ground
        return None

    def _index(self) -> tuple[str, str] | None:
        evidence, sides = self.evidence, list(self.columns.sides)
        seen = evidence.numbers
        if evidence.has_truth_values or not all(amount.is_integer() for amount in seen):
            return None
        # Between two responses, a 1 under another name may say that the first one won, and a 2 that they tied.
        is_index = evidence.most_responses > 2 or self._column in _INDEX_COLUMNS
        if min(seen) == 0 and evidence.excess < 0 and (is_index or self._column == "choice") and sides[:1] != ["1"]:
            return "0/1", "an index of 0"
        if min(seen) >= 1 and evidence.excess == 0 and is_index and sides[:1] != ["0"]:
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
            return [self._outcome(example, parse_scale(labels)) for labels in readings]

        def contrast(example: Example) -> tuple[bool, int]:
            found = outcomes(example)
            return found[0] != found[1], sum(outcome.startswith("prefers") for outcome in found)

        example, spellings = max(self.evidence.examples.values(), key=contrast), sorted(self.evidence.examples)
        shown = ", ".join(spellings[:8]) + ", ..." * (len(spellings) > 8)
        width = max(map(len, readings))
        lines = [
            f"{self.location}: the labels in {self._named} ({shown}) can be read in more than one way. "
            f"At {example.place}, the prompt is {example.prompt} and the label is {example.label!r}:",
            *(
                f"  --labels {labels:<{width}}  {said}"
                for labels, said in zip(readings, outcomes(example), strict=True)
            ),
            "Pass the one that is right, or add it to one source, as SOURCE::labels=... The form is FIRST/SECOND/TIE, "
            "or FIRST..SECOND for the two ends of a whole scale.",
        ]
        return Undecided("\n".join(lines))

    def _outcome(self, example: Example, scale: Scale) -> str:
        try:
            place, _ = read_vote(example.label, scale, example.names)
        except Unusable:
            return "drops the row"
        if place is None:
            return "calls it a tie"
        title = repr([*self.columns.sides.values()][place]) if self.columns.sides else f"response number {place + 1}"
        return f"prefers {title}: {example.responses[place]}"


def _excerpt(value: Any, turn: int) -> str:
    with suppress(*ROW_FAULTS, IndexError):
        value = prompt_turns(value)[turn].content
    text = " ".join(str(value)[:1000].split())
    return repr(text if len(text) <= 80 else f"{text[:80]}...")


@dataclass
class Separators:
    """What all the scores that one file holds as text show of its decimal mark."""

    shown: set[str] = field(default_factory=set)
    # For each mark, the place and the text of the first score that it leaves open.
    open: dict[str, tuple[str, str]] = field(default_factory=dict)
    open_count: int = 0
    largest_whole: float | None = None
    has_padding: bool = False

    def add(self, value: Any, place: str) -> None:
        if not isinstance(value, str):
            return
        if mark := open_mark(value):
            self.open.setdefault(mark, (place, value))
            self.open_count += 1
            self.has_padding |= value.rstrip(" )-").endswith("0")
        elif (amount := number(value)) is not None:
            if marks := re.findall("[.,]", value):
                repeats = marks.count(marks[-1]) > 1
                self.shown.add(".,".replace(marks[-1], "") if repeats else marks[-1])
            else:
                self.largest_whole = max(self.largest_whole or 0, abs(amount))

    def decimal(self, location: str) -> str | None:
        """None where the only score in doubt is better dropped than asked about."""
        if len(self.shown) == 1:
            return next(iter(self.shown))
        if not self.shown and self.open.keys() == {","} and self.open_count == 1:
            return None
        # What writes 95 without decimals does not write 1.2 as 1.200, and a scale that reaches 950 has few 1.2s.
        suggests_thousands = self.largest_whole is not None and (self.has_padding or self.largest_whole >= 100)
        if not self.shown and "," not in self.open and not suggests_thousands:
            return "."
        place, typed = next(iter(self.open.values()))
        readings = [
            f"  {location}::decimal={name}  reads it as {number(typed, mark):g}" for name, mark in DECIMAL_MARKS.items()
        ]
        opening = f"{place}: the score {typed!r} can be read in two ways, and the other scores do not settle which."
        raise RubricRMError("\n".join([opening, *readings, "Give the source in the form that is right."]))
