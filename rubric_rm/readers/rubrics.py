"""What a judge is given to go by: a row's rubric or the user's own, a reference answer, and labels for criteria."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.core.criterion import Criterion, Pitfalls
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_cell
from rubric_rm.core.rubric import MAX_CRITERIA, SAW_LABEL_COLUMN, Rubric, row_rubric, rubric_text
from rubric_rm.core.transcripts import holds_turns
from rubric_rm.core.values import first_of, snake_case, unpack
from rubric_rm.formats import Format
from rubric_rm.formats.prompt_files import MAX_BYTES, read_text_file
from rubric_rm.readers.columns import Columns, find_columns
from rubric_rm.readers.opening import read_file
from rubric_rm.readers.rows import Placed, RawRow, Rejection, Unusable, is_blank, is_truth, number, readable, valid_text

_YAML, _TABLES = (".yaml", ".yml"), (".jsonl", ".csv", ".tsv", ".xlsx")
_FILE_NAME = re.compile(r"\S{1,300}\.[a-z]{2,5}")
_TOTALS = ("total", "totals", "sum", "total_points", "grand_total")
_OPENRUBRICS_COLUMNS = {"instruction", "response_a", "response_b", "winner", "rubric"}
_OPENRUBRICS_TAG = re.compile(r"\[(?:Hard Rule|Principle)\]", re.IGNORECASE)
# People's labels, in a row or in a criterion. HealthBench's, then ours, then ProfBench's.
LABEL_NAMES = ("binary_labels", "human_labels", "human_label", "human", "human_annotation")
RATER_NAMES = ("anonymized_physician_ids", "raters", "annotators")
_IN_CRITERION = (*LABEL_NAMES, "labels", "label")
_VERDICTS = {"met": True, "unmet": False, "not_met": False}
_ABSTENTIONS = ("na", "n_a", "cannot_assess")


@dataclass(frozen=True)
class Guidance:
    """What a judge takes: `rubrics` and `references`, and which of "rubric" and "reference" it `needs`.

    `judge` names it in notes, as in "the format direct". `fallback` is the rubric for rows that have none, as the user
    gave it. `withheld` says that the user has asked for the rubrics to be left out, and need not be told.
    A judge that `parses` takes a rubric's text apart into criteria.
    """

    judge: str = ""
    rubrics: bool = True
    references: bool = True
    needs: Collection[str] = ()
    fallback: Any = None
    withheld: bool = False
    parses: bool = False

    @classmethod
    def for_format(cls, format: Format, fallback: Any = None) -> Guidance:
        takes = format.reads_rubric, format.reads_reference, format.needs
        return cls(f"the format {format.name}", *takes, fallback, parses=format.name == "criteria")

    def __post_init__(self) -> None:
        if self.fallback is not None and not self.rubrics:
            raise RubricRMError(f"--rubric is of no use: {self.judge} takes no rubric. Drop it, or choose a --format.")


class Guide(NamedTuple):
    """What the judge is shown beside one row's conversation."""

    rubric: str | None = None
    reference: str | None = None
    rubric_saw_label: bool = False


class Label(NamedTuple):
    """Whether one person found a criterion met."""

    met: bool
    rater: str | None = None


class RubricReader:
    """Reads the rubric and the reference of each row, or says that the judge will go without."""

    def __init__(self, guidance: Guidance, pitfalls: Pitfalls, say: Callable[[str], None] | None = None) -> None:
        self.guidance, self._pitfalls, self._said = guidance, pitfalls, dict[str, None]()
        self._say = say or self._said.setdefault
        self._columns = lru_cache(maxsize=1000)(lambda keys: find_columns(keys, {}))

    @property
    def notes(self) -> list[str]:
        return list(self._said)

    def guide(self, place: str, row: RawRow, columns: Columns | None = None) -> Guide:
        guidance, columns = self.guidance, columns or self._columns(tuple(row))
        rubric, saw_label = self.own(place, row, columns) if guidance.rubrics else (None, False)
        if guidance.judge and rubric:
            self._say("The judge is shown each row's rubric. SOURCE::rubric= hides them.")
        elif guidance.judge and not (guidance.rubrics or guidance.withheld) and rubric_cell(row, columns, place):
            self._say(f"The judge does not see the rows' rubrics: {guidance.judge} takes none.")
        guide = Guide(rubric or self._fallback, self._reference(row, columns), saw_label)
        if guidance.parses and guide.rubric and (note := Rubric.of(guide.rubric, f"{place}: the rubric").note):
            self._say(note)
        for what in guidance.needs:
            if not getattr(guide, what):
                other = ", or give one for all rows with --rubric FILE" * (what == "rubric")
                raise RubricRMError(
                    f"{place} has no {what}, and {guidance.judge} needs one. Name its column with SOURCE::{what}=NAME"
                    f"{other}."
                )
        return guide

    @cached_property
    def _fallback(self) -> str | None:
        return read_rubric_text(self.guidance.fallback, self._pitfalls, self._say)

    def own(self, place: str, row: RawRow, columns: Columns) -> tuple[str | None, bool]:
        """The row's own rubric as text, and whether it has seen the row's label."""
        if self.guidance.withheld or (value := rubric_cell(row, columns, place)) is None:
            return None, False
        # A prepared dataset holds the very text that its judge was shown.
        if not (isinstance(value, str) and columns.has_judge_prompt):
            try:
                value = rubric_text(unpack(value), f"{place}: the rubric", pitfalls=self._pitfalls, say=self._say)
            except RubricRMError as error:
                raise RubricRMError(f"{error} To go without the rubrics, write SOURCE::rubric=") from None
        return valid_text(value), has_seen_label(row, columns, value, place)

    def _reference(self, row: RawRow, columns: Columns) -> str | None:
        """A reference is often the better response itself, so a judge that can do without is shown none unasked."""
        guidance = self.guidance
        if not (text := reference_of(row, columns)) or not guidance.judge:
            return text if guidance.references else None
        name = "+".join(columns.roles["reference"])
        if not guidance.references:
            self._say(f"The judge does not see {name!r}: {guidance.judge} takes no reference answer.")
        elif "reference" in guidance.needs or "reference" in columns.mapped or columns.has_judge_prompt:
            self._say(f"The judge is shown {name!r} as the reference answer.")
            return text
        else:
            self._say(f"The judge does not see {name!r}. SOURCE::reference={name} shows it as the reference answer.")
        return None


def rubric_cell(row: RawRow, columns: Columns, place: str) -> Any:
    """The row's rubric as it is stored, or None."""
    if "rubric" in columns.mapped:
        return row_rubric({"rubric": columns.get(row, "rubric")})
    if "rubric" not in columns and "reward_model" not in columns.names:
        return None
    cells = {name: columns.named(row, name) for name in ("rubrics", "rubric")}
    return row_rubric(cells | {"reward_model": unpack(columns.named(row, "reward_model"))}, place)


def has_seen_label(row: RawRow, columns: Columns, rubric: str, place: str) -> bool:
    """A rubric in a column such as `given_rubric` may have a mark of its own, `given_rubric_saw_label`."""
    names = (*(f"{snake_case(name)}_saw_label" for name in columns.roles.get("rubric", ())), SAW_LABEL_COLUMN)
    if (column := next((name for name in names if name in columns.names), None)) is None:
        # OpenRubrics wrote its rubrics from ranked responses, and kept those that gave the ranking back.
        return columns.names.keys() >= _OPENRUBRICS_COLUMNS and bool(_OPENRUBRICS_TAG.search(rubric))
    mark = columns.named(row, column)
    if not is_blank(mark) and number(mark) not in (0, 1):
        raise RubricRMError(f"{place}: {column} is {mark!r:.40}. Give true or false.")
    return number(mark) == 1


def reference_of(row: RawRow, columns: Columns) -> str | None:
    if is_blank(value := columns.get(row, "reference")) or value in ([], {}):
        return None
    if holds_turns(value):
        value = next((text for role, text in reversed(read_cell(value, "assistant")) if role == "assistant"), "")
    elif isinstance(value, list | Mapping):
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        value = "\n\n".join(value) if is_texts else json.dumps(value, ensure_ascii=False, default=str)
    return valid_text(str(value).strip()) or None


def read_rubric(value: Any, pitfalls: Pitfalls = "faults") -> Rubric | None:
    """A user's rubric for a grader: a file, or anything that `Rubric.of` reads."""
    if (path := _file(value)) is None:
        return None if value is None else Rubric.of(value, pitfalls=pitfalls)
    if path.stat().st_size > MAX_BYTES:
        raise RubricRMError(f"{path} is over {MAX_BYTES:,} bytes. Give a file that holds one rubric.")
    if (suffix := path.suffix.lower()) in _TABLES:
        value = list(map(_criterion_in, islice(read_file(path, None), MAX_CRITERIA + 1)))
    else:
        value = read_text_file(str(path), "rubric")
    import yaml

    try:
        value = json.loads(value) if suffix == ".json" else yaml.safe_load(value) if suffix in _YAML else value
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise RubricRMError(f"{path} cannot be read: {error}. Mend the file.") from None
    rubric = Rubric.of(value, f"The rubric in {path}", pitfalls=pitfalls)
    if snake_case(last := rubric.criteria[-1].text) in _TOTALS:
        raise RubricRMError(f"The rubric in {path} ends with {last!r}, which would be graded. Remove that row.")
    return rubric


def read_rubric_text(value: Any, pitfalls: Pitfalls = "faults", say: Callable[[str], None] | None = None) -> str | None:
    """A user's rubric for a judge of pairs, which is shown a text file as it stands, with its headings and asides."""
    if path := _file(value):
        is_data = path.suffix.lower() in (".json", *_YAML, *_TABLES)
        value = read_rubric(path, pitfalls) if is_data else read_text_file(str(path), "rubric")
    return None if value is None else valid_text(rubric_text(unpack(value), "--rubric", pitfalls=pitfalls, say=say))


def _file(value: Any) -> Path | None:
    # A name that was mistyped must not become the only criterion.
    is_named = isinstance(value, str) and (os.path.isfile(value) or _FILE_NAME.fullmatch(value))  # noqa: PTH113
    if not (is_named or isinstance(value, os.PathLike)):
        return None
    if not (path := Path(value).expanduser()).is_file():
        raise RubricRMError(f"There is no rubric file {path}. Give a JSON, YAML, CSV or text file of criteria.")
    if path.suffix.lower() == ".toml":
        raise RubricRMError(f"{path} is not read as a rubric. Save it as JSON, YAML, CSV or a numbered list.")
    return path


def _criterion_in(row: Placed | Rejection) -> dict[str, Any]:
    fields = {snake_case(name) or "number": cell for name, cell in readable(row)[1].items()}
    for name in fields.keys() & {"points", "weight", "score"}:
        if isinstance(cell := fields[name], str) and not is_truth(cell) and (typed := number(cell)) is not None:
            fields[name] = typed
    return fields | {"tags": unpack(fields["tags"])} if "tags" in fields else fields


def criterion_labels(rubric: Any, criteria: Sequence[Criterion], labels: Any, raters: Any) -> list[list[Label]]:
    """People's labels for each of the `criteria` in a `rubric` cell.

    A criterion may hold its own. Otherwise the row's `labels` has an entry for each criterion, or all of it is for the
    only one. An entry is one label, or a list with one for each of the `raters`.
    """
    items, labels, raters, count = unpack(rubric), unpack(labels), unpack(raters), len(criteria)
    items = items.get("criteria") if isinstance(items, dict) else items
    if isinstance(items, list) and len(items) == count and all(isinstance(item, dict) for item in items):
        own = [
            _labels(first_of(item, _IN_CRITERION), first_of(item, RATER_NAMES) or raters, criterion)
            for item, criterion in zip(items, criteria, strict=True)
        ]
        if any(own):
            return own
    if is_blank(labels) or labels == []:
        return []
    if count == 1 and not (isinstance(labels, list) and isinstance(labels[0], list)):
        labels = [labels]
    if not isinstance(labels, list) or len(labels) != count:
        detail = f"The labels are {labels!r:.60}, and the rubric has {count} criteria. Give a list with one for each."
        raise Unusable("bad_labels", detail)
    found = [_labels(entry, raters, criterion) for entry, criterion in zip(labels, criteria, strict=True)]
    return found if any(found) else []


def without_labels(rubric: Any) -> Any:
    """A `rubric` cell for another response, of which the labels in its criteria say nothing."""
    whole = unpack(rubric)
    items = whole.get("criteria") if isinstance(whole, dict) else whole
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return rubric
    bare = [{key: item[key] for key in item if key not in (*_IN_CRITERION, *RATER_NAMES)} for item in items]
    return rubric if bare == items else whole | {"criteria": bare} if isinstance(whole, dict) else bare


def _labels(entry: Any, raters: Any, criterion: Criterion) -> list[Label]:
    if entry is None:
        return []
    values = entry if isinstance(entry, list) else [entry]
    names = raters if isinstance(raters, list) and len(raters) == len(values) else [None] * len(values)
    verdicts = zip((_verdict(value, criterion) for value in values), names, strict=True)
    return [Label(met, None if name is None else str(name)) for met, name in verdicts if met is not None]


def are_verdicts(value: Any) -> bool:
    """Whether a cell holds nothing but labels of met or not met."""
    if isinstance(value, list):
        return all(map(are_verdicts, value))
    try:
        _verdict(value, Criterion(""))
    except Unusable:
        return False
    return True


def _verdict(value: Any, criterion: Criterion) -> bool | None:
    word, (low, high) = snake_case(value[:40]) if isinstance(value, str) else "", criterion.scale
    if is_blank(value) or word in _ABSTENTIONS:
        return None
    if word in ("pass", "fail"):  # a response passes by not having a fault
        return (word == "pass") != criterion.worst
    if word in _VERDICTS or is_truth(value):
        return _VERDICTS.get(word, number(value) == 1)
    if (level := number(value)) in range(low, high + 1):  # as for a grader, a level above the middle is met
        return criterion.share(level or 0) > 0.5
    wanted = f"a level from {low} to {high}" if criterion.levels else "true or false"
    raise Unusable("bad_labels", f"A criterion's label is {value!r:.40}. Give {wanted}, or leave it empty.")
