"""What a row gives the judge to go by: its rubric, whether that has seen the label, and a reference answer."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import SAW_LABEL_COLUMN, Pitfalls, row_rubric, rubric_text
from rubric_rm.formats import Format
from rubric_rm.readers.columns import Columns, normal
from rubric_rm.readers.labels.numbers import number
from rubric_rm.readers.rows import RawRow, is_blank
from rubric_rm.readers.turns import holds_turns, to_turns, unpack

if TYPE_CHECKING:
    from typing_extensions import Self

Say = Callable[[str], None]
_PREPARED = "context_messages"
_OPENRUBRICS_COLUMNS = {"instruction", "response_a", "response_b", "winner", "rubric"}
_OPENRUBRICS_TAG = re.compile(r"\[(?:Hard Rule|Principle)\]", re.IGNORECASE)


class Guidance(NamedTuple):
    rubric: str | None = None
    reference: str | None = None
    rubric_saw_label: bool = False


@dataclass
class RowRubrics:
    """Reads the rubric and the reference of each row, or says that the judge will go without.

    `judge` names what takes no `rubrics` or `references`, or `needs` them, as in "the format direct". `default` is the
    rubric, in any layout, for the rows that have none.
    """

    rubrics: bool = True
    references: bool = True
    judge: str = ""
    default: Any = None
    needs: Collection[str] = ()
    # The user has asked for the rubrics to be left out, and need not be told.
    withheld: bool = False

    @classmethod
    def for_format(cls, format: Format, default: Any = None) -> Self:
        return cls(format.reads_rubric, format.reads_reference, f"the format {format.name}", default, format._needs)

    def __post_init__(self) -> None:
        self._default_text: str | None = None
        if self.default is not None and not self.rubrics:
            raise RubricRMError(f"--rubric is of no use: {self.judge} takes no rubric. Drop it, or choose a --format.")

    def read(self, record: RawRow, columns: Columns, place: str, pitfalls: Pitfalls, say: Say) -> Guidance:
        """`say` is given a sentence on each reading, as often as it is used."""
        rubric, saw_label, reference = None, False, None
        if not self.withheld and ("rubric" in columns or "reward_model" in columns.names):
            rubric, saw_label = self._rubric(record, columns, place, pitfalls, say)
        if rubric is None and self.default is not None:
            self._default_text = self._default_text or _rubric_text(self.default, "--rubric", pitfalls, say)
            rubric = self._default_text
        if "reference" in columns:
            reference = self._reference(record, columns, say)
        for what, found in (("rubric", rubric), ("reference", reference)):
            if not found and what in self.needs:
                other = ", or give one for all rows with --rubric FILE" * (what == "rubric")
                raise RubricRMError(
                    f"{place} has no {what}, and {self.judge} needs one. Name its column with SOURCE::{what}=NAME"
                    f"{other}."
                )
        return Guidance(rubric, reference, saw_label)

    def _rubric(
        self, record: RawRow, columns: Columns, place: str, pitfalls: Pitfalls, say: Say
    ) -> tuple[str | None, bool]:
        value = rubric_cell(record, columns, place)
        if value is None or not self.rubrics:
            if value is not None and self.judge:
                say(f"The judge does not see the rows' rubrics: {self.judge} takes none.")
            return None, False
        # A prepared dataset holds the very text that its judge was shown.
        if not (isinstance(value, str) and _PREPARED in columns.names):
            try:
                value = _rubric_text(value, f"{place}: the rubric", pitfalls, say)
            except RubricRMError as error:
                raise RubricRMError(f"{error} To go without the rubrics, write SOURCE::rubric=") from None
        if self.judge:
            say("The judge is shown each row's rubric. SOURCE::rubric= hides them.")
        return value, has_seen_label(record, columns, value, place)

    def _reference(self, record: RawRow, columns: Columns, say: Say) -> str | None:
        """A reference is often the better response itself, so a judge that can do without is shown none unasked."""
        if not (text := _text(columns.get(record, "reference"))) or not self.judge:
            return (self.references and text) or None
        name = "+".join(columns.roles["reference"])
        if not self.references:
            say(f"The judge does not see {name!r}: {self.judge} takes no reference answer.")
        elif "reference" in self.needs or "reference" in columns.mapped or _PREPARED in columns.names:
            say(f"The judge is shown {name!r} as the reference answer.")
            return text
        else:
            say(f"The judge does not see {name!r}. SOURCE::reference={name} shows it as the reference answer.")
        return None


class FirstReleaseRubrics(RowRubrics):
    """Rubrics as the first release read them, so that a run which it began goes on with the same prompts."""

    def read(self, record: RawRow, columns: Columns, place: str, pitfalls: Pitfalls, say: Say) -> Guidance:
        value = columns.get(record, "rubric") if "rubric" in columns.mapped else columns.named(record, "rubric")
        items = [item for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]
        lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in items]
        if columns.names.keys() & {"rubric", "rubrics"}:
            say("This run was begun by an earlier release, and goes on showing the judge only what that did.")
        return Guidance((self.rubrics and _valid("\n".join(lines))) or self.default)


def rubric_cell(record: RawRow, columns: Columns, place: str) -> Any:
    if "rubric" in columns.mapped:
        return row_rubric({"rubric": columns.get(record, "rubric")})
    cells = {name: columns.named(record, name) for name in ("rubrics", "rubric")}
    return row_rubric(cells | {"reward_model": unpack(columns.named(record, "reward_model"))}, place)


def _rubric_text(value: Any, place: str, pitfalls: Pitfalls, say: Say) -> str:
    return _valid(rubric_text(unpack(value), place, pitfalls=pitfalls, say=say))


def has_seen_label(record: RawRow, columns: Columns, rubric: str, place: str) -> bool:
    """A rubric in a column such as `given_rubric` may have a mark of its own, `given_rubric_saw_label`."""
    names = (*(f"{normal(name)}_saw_label" for name in columns.roles.get("rubric", ())), SAW_LABEL_COLUMN)
    if (column := next((name for name in names if name in columns.names), None)) is None:
        # OpenRubrics wrote its rubrics from ranked responses, and kept those that gave the ranking back.
        return columns.names.keys() >= _OPENRUBRICS_COLUMNS and bool(_OPENRUBRICS_TAG.search(rubric))
    mark = columns.named(record, column)
    if not is_blank(mark) and number(mark) not in (0, 1):
        raise RubricRMError(f"{place}: {column} is {mark!r:.40}. Give true or false.")
    return number(mark) == 1


def _text(value: Any) -> str:
    if is_blank(value) or value in ([], {}):
        return ""
    if holds_turns(value):
        value = next((text for role, text in reversed(to_turns(value, "assistant")) if role == "assistant"), "")
    elif isinstance(value, list | Mapping):
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        value = "\n\n".join(value) if is_texts else json.dumps(value, ensure_ascii=False, default=str)
    return _valid(str(value).strip())


def _valid(text: str) -> str:
    return text.encode("utf-8", "replace").decode()
