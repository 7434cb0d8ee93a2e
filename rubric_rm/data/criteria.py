"""Responses with a label for each criterion, and the cold start that they give a judge of pairs."""

from __future__ import annotations

import json
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from typing import IO, Annotated, Any, Literal, NamedTuple

import xxhash

from rubric_rm.core import options
from rubric_rm.core.criterion import Criterion
from rubric_rm.core.episode import to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged
from rubric_rm.core.messages import read_response
from rubric_rm.core.options import Option, argument
from rubric_rm.core.pair import Message, Pair, Prompt
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import Rubric
from rubric_rm.data.writer import BY_CRITERION_FILE, PREFERENCES_FILE, DatasetWriter, Example, model_name, staged
from rubric_rm.formats import get_format
from rubric_rm.formats.grading import token_target
from rubric_rm.formats.render import escape
from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import ResponseReader, is_model_labelled
from rubric_rm.store import Rows

LabelledData = Annotated[
    options.PathLike,
    argument("DATA", "Rows that `grade` reads, with a label for each criterion, or a folder that `grade` has written."),
]
_GRADES, _RESPONSES = "grades.jsonl", "responses.jsonl"


class Labelled(NamedTuple):
    """`met` is the share of the `votes` that found the criterion met, or a grader's probability of that."""

    criterion: Criterion
    met: float
    votes: Sequence[bool] = ()
    reason: str = ""


class LabelledResponse(NamedTuple):
    id: str
    prompt: Prompt
    response: tuple[Message, ...]
    labels: list[Labelled]
    unlabelled: Sequence[Criterion] = ()


class Labels:
    """The labelled responses of a source. `model` names the grader that labelled them, if one is known to have.

    Rows about the same response are joined, since a file may have one for each criterion or for each rater.
    `unlabelled` counts the criteria that were left out, and is complete after a pass.
    """

    def __init__(
        self,
        data: options.PathLike,
        rubric: Any,
        split: str | None,
        columns: Mapping[str, str] | None,
        limit: int | None,
        seed: int,
        progress: Progress,
    ) -> None:
        self._name, self._progress = data, progress
        self.model: str | None = None
        self.unlabelled = 0
        self._is_graded = ((folder := Path(data).expanduser()) / _GRADES).is_file()
        if self._is_graded:
            if rubric or split or columns:
                raise RubricRMError(f"{data} is a folder of grades, which takes no --rubric, --split or --column.")
            with damaged(folder, "Repeat its `rubric-rm grade` command."):
                self.model = _grader_of(folder)
                self._rows: Rows[Any] = Rows(folder, lambda: _graded(folder), lambda _: "", limit, seed, progress)
        else:
            reader = ResponseReader(parse_source(data, columns, split=split), Guidance(fallback=rubric))
            self._rows = Rows.of(reader, lambda _: "", limit, seed, progress, self._note_mark)

    def _note_mark(self, record: Record) -> None:
        self.model = "a grader" if is_model_labelled(record.entry) else self.model

    @property
    def notes(self) -> list[str]:
        return [f"The labels are model-labelled: {self.model} gave them."] if self._is_graded else self._rows.notes

    def __iter__(self) -> Iterator[LabelledResponse]:
        self.unlabelled, found, places = 0, False, dict[bytes, int]()
        with TemporaryFile() as file:
            by_response = Sorter(file)
            for done, row in enumerate(self._rows if self._is_graded else map(_labelled, self._rows), 1):
                if row.prompt.images:
                    raise RubricRMError(f"Row {row.id} has images, and this trains on text alone. Leave such rows out.")
                shown = json.dumps([row.prompt.conversation, row.prompt.reference, row.response])
                place = places.setdefault(xxhash.xxh3_128_digest(shown.encode()), done)
                by_response.add(place, (place, row))
                self._progress("Reading", done, self._rows.count)
            for _, group in groupby(by_response, lambda each: each[0]):
                row = _joined([row for _, row in group])
                self.unlabelled += len(row.unlabelled)
                if row.labels:
                    found = True
                    yield row
        if not found:
            remedy = "Give each row `human_labels`, with true or false for each criterion, or name the column with "
            remedy = (
                "Grade in the default mode or in token mode." if self._is_graded else f"{remedy}--column label=NAME."
            )
            raise RubricRMError(f"No criterion in {self._name} has a label of met or not met. {remedy}")


def _joined(rows: Sequence[LabelledResponse]) -> LabelledResponse:
    by_criterion: dict[Criterion, list[Labelled]] = defaultdict(list)
    for each in (each for row in rows for each in row.labels):
        by_criterion[each.criterion].append(each)
    labels = []
    for first, *others in by_criterion.values():
        votes = [vote for each in (first, *others) for vote in each.votes]
        met = fmean(each.met for each in (first, *others) for _ in each.votes) if others else first.met
        # A reason that was given for the other verdict would contradict the target.
        reason = next((each.reason for each in (first, *others) if (each.met > 0.5) == (met > 0.5)), "")
        labels.append(Labelled(first.criterion, round(met, 12) if others else met, votes, reason))
    unlabelled = dict.fromkeys(each for row in rows for each in row.unlabelled if each not in by_criterion)
    return rows[0]._replace(labels=labels, unlabelled=list(unlabelled))


def _labelled(record: Record) -> LabelledResponse:
    """All its criteria stand as `unlabelled`, until `_joined` takes out those that some row labels."""
    criteria = record.rubric.criteria if record.rubric else ()
    votes = ([label.met for label in labels] for labels in record.labels)
    labels = [Labelled(c, fmean(own), own) for c, own in zip(criteria, votes, strict=False) if own and not c.levels]
    return LabelledResponse(record.id, record.prompt, record.response, labels, criteria)


def _grader_of(folder: Path) -> str:
    """Its name, without its server or its place on the disk, since a dataset may be published."""
    if not all((folder / name).is_file() for name in (_RESPONSES, "summary.json")):
        raise RubricRMError(f"{folder} lacks {_RESPONSES} or its summary. Repeat its `rubric-rm grade` command.")
    return model_name(json.loads((folder / "summary.json").read_bytes())["judge"])


def _graded(folder: Path) -> Iterator[LabelledResponse]:
    with (folder / _GRADES).open("rb") as grades, (folder / _RESPONSES).open("rb") as responses:
        for grade, shown in zip(map(json.loads, grades), map(json.loads, responses), strict=True):
            labels, unlabelled = [], []
            for each in grade["criteria"]:
                criterion = Criterion(each["criterion"], each["points"], inverted=each.get("pass_criteria") == "NO")
                if each["met"] is None or each.get("levels"):
                    unlabelled.append(criterion)
                else:
                    met = each["met"] if each.get("probability") is None else each["probability"]
                    labels.append(Labelled(criterion, float(met), [each["met"]], each["reason"]))
            prompt = replace(Prompt.of(shown["prompt"]), images=("",) * shown["images"])
            yield LabelledResponse(grade["id"], prompt, read_response(shown["response"]), labels, unlabelled)


def draw(*about: object) -> float:
    """A number from 0 to 1 that looks random, and depends only on `about`."""
    return xxhash.xxh3_64_intdigest(json.dumps(about[0] if len(about) == 1 else about).encode()) / 2**64


class Sorter:
    """Sorts more than fits in memory: only the keys stay there, and the items wait in a scratch `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: list[tuple[Any, int]] = []

    def add(self, key: Any, item: object) -> None:
        self._places.append((key, self._file.tell()))
        pickle.dump(item, self._file)

    def __iter__(self) -> Iterator[Any]:
        for _, place in sorted(self._places):
            self._file.seek(place)
            yield pickle.load(self._file)


@dataclass(frozen=True, kw_only=True)
class Traces:
    """What `prepare_traces` wrote: `pairs` in both orders, by `criteria` distinct texts, and `preferences` for GRPO.

    `unlabelled` criteria were left out. `labelled_by` names the grader whose verdicts were the labels, if the data was
    a folder from `grade`.
    """

    responses: int
    pairs: int
    criteria: int
    preferences: int
    unlabelled: int
    labelled_by: str | None
    notes: list[str]
    out: Path


@options.checked
def prepare_traces(
    data: LabelledData,
    out: options.Out,
    *,
    format: Annotated[
        Literal["rubric", "rubric-compact"], options.some_format("Give `rubric` or `rubric-compact`.")
    ] = "rubric",
    given: Annotated[
        float,
        Option("SHARE", "The share of the pairs whose prompt gives the criterion as the rubric.", least=0, most=1),
    ] = 0.5,
    rubric: options.GivenRubric = None,
    split: options.Split = None,
    columns: options.Columns = None,
    limit: Annotated[int | None, options.limit("It counts responses.")] = None,
    seed: Annotated[int, options.seed("This covers the pairing, the rows' order and the sample.")] = 0,
    overwrite: options.Overwrite = False,
    progress: Progress = no_progress,
) -> Traces:
    """Write a cold start in which a judge names a criterion, checks two responses against it and concludes.

    The responses answer the same prompt, and just one of them meets the criterion. No preference label is needed.
    """
    labels, out = Labels(data, rubric, split, columns, limit, seed, progress), Path(out).expanduser()
    settings = {"prompt_hash": get_format(format).prompt_hash, "seed": seed, "given": given, "limit": limit}
    settings |= {"labels": f"model-labelled, by {labels.model}"} if labels.model else {}
    source = {"labelled_by": "judge"} if labels.model else {}
    counts, criteria = Counter[str](), set()
    with (
        staged(out, overwrite=overwrite, settings=settings) as folder,
        TemporaryFile(dir=folder.parent) as first,
        TemporaryFile(dir=folder.parent) as second,
        (folder / PREFERENCES_FILE).open("w", encoding="ascii") as preferences,
        (folder / BY_CRITERION_FILE).open("w", encoding="ascii") as by_criterion,
    ):
        by_prompt, shuffled = Sorter(first), Sorter(second)
        for row in labels:
            by_prompt.add((draw(row.prompt.conversation), draw(seed, row.id)), row)
        for _, group in groupby(by_prompt, lambda row: row.prompt.conversation):
            counts["responses"] += len(rows := list(group))
            for criterion, better, worse in _contrasts(rows):
                about = (seed, better.id, worse.id, criterion.text)
                shuffled.add(draw(*about), traces_of(criterion, better, worse, is_given=draw("given", *about) < given))
                by_criterion.write(_pair_line(better, worse, rubric=_as_rubric(criterion), **source))
                counts["pairs"] += 1
                criteria.add(criterion.text)
            for better, worse in _preferences(rows):
                preferences.write(_pair_line(better, worse, **source))
                counts["preferences"] += 1
        if not counts["pairs"]:
            raise RubricRMError(
                f"No prompt in {data} has both a response that meets a criterion and one that does not. Label several "
                "responses to each prompt, or train a grader on single ones with `rubric-rm prepare-grader`."
            )
        writer = DatasetWriter(folder, get_format(format), extras=["rubric"])
        writer.write("train", (example for both in shuffled for example in both))
        writer.finish(targets="applied_rubrics", details={"settings": settings, "pairs": counts["pairs"]})
    numbers = {name: counts[name] for name in ("responses", "pairs", "preferences")} | {"unlabelled": labels.unlabelled}
    return Traces(**numbers, criteria=len(criteria), labelled_by=labels.model, notes=labels.notes, out=out)


def _pair_line(better: LabelledResponse, worse: LabelledResponse, **more: str) -> str:
    turns = {"prompt": better.prompt.conversation, "chosen": better.response, "rejected": worse.response}
    return json.dumps({key: to_messages(each) for key, each in turns.items()} | more) + "\n"


def _as_rubric(criterion: Criterion) -> str:
    return Rubric((criterion,)).as_text() if criterion.worst else criterion.text


def _decided(row: LabelledResponse) -> dict[Criterion, bool]:
    return {each.criterion: each.met > 0.5 for each in row.labels if each.met != 0.5}


def _contrasts(rows: Sequence[LabelledResponse]) -> Iterator[tuple[Criterion, LabelledResponse, LabelledResponse]]:
    """For each criterion, pairs of a better and a worse response. A response is in at most one of them.

    Those that agree on all other criteria are paired first, so that a judge cannot pass by checking a related one.
    """
    decided = list(map(_decided, rows))
    for criterion in dict.fromkeys(criterion for own in decided for criterion in own if criterion.points):
        alike: dict[frozenset[Any], tuple[list[LabelledResponse], ...]] = defaultdict(lambda: ([], []))
        for row, own in zip(rows, decided, strict=True):
            if criterion in own:
                others = frozenset(own.items() - {(criterion, own[criterion])})
                alike[others][own[criterion] == criterion.worst].append(row)
        left = tuple([row for sides in alike.values() for row in sides[i][len(sides[1 - i]) :]] for i in (0, 1))
        for good, bad in (*alike.values(), left):
            yield from ((criterion, a, b) for a, b in zip(good, bad, strict=False) if a.response != b.response)


def traces_of(
    criterion: Criterion, better: LabelledResponse, worse: LabelledResponse, *, is_given: bool
) -> list[Example]:
    """The pair in both orders. As neighbours in a batch they favour no letter.

    The checks quote nothing. A small judge that also has to learn to copy loses much of what it knew as a grader.
    """
    text, prompt = _as_rubric(criterion), better.prompt.conversation
    pair = Pair(prompt, better.response, worse.response, "A", rubric=text if is_given else None)
    examples = []
    for shown in (pair, pair.swapped()):
        a, b = (token_target((side == shown.winner) != criterion.worst) for side in "AB")
        checks = f"A meets it: {a}. B meets it: {b}. So {shown.winner} is better."
        target = f"<rubric>{escape(text)}</rubric><eval>{checks}</eval><answer>[[{shown.winner}]]</answer>"
        examples.append(Example(shown, "labelled criteria", f"{better.id}/{worse.id}", target=target))
    return examples


def _preferences(rows: Sequence[LabelledResponse]) -> Iterator[tuple[LabelledResponse, LabelledResponse]]:
    """Each response against the next with the same criteria, if one earns more whatever the missing labels are."""
    earned = ((row, *_points(row)) for row in rows)
    for (a, criteria, a_least, a_most), (b, others, b_least, b_most) in pairwise(earned):
        if criteria == others and (a_least > b_most or b_least > a_most):
            yield (a, b) if a_least > b_most else (b, a)


def _points(row: LabelledResponse) -> tuple[set[Criterion], float, float]:
    """Its criteria, and the least and the most that it may earn by them."""
    criteria, decided = {*row.unlabelled, *(each.criterion for each in row.labels)}, _decided(row)
    least = math.fsum(each.credit(decided.get(each, each.worst)) for each in criteria)
    most = math.fsum(each.credit(decided.get(each, 1 - each.worst)) for each in criteria)
    return criteria, round(least, 6), round(most, 6)
