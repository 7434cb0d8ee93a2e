"""Teacher traces for the cold start, in RM-R1's two passes."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, NamedTuple

import numpy as np

from rubric_rm import hub
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.pair import Failure
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.pool import Pool, repeats
from rubric_rm.data.tokens import TokenCounter, token_counter
from rubric_rm.data.traces import HINT, Trace, write_trace
from rubric_rm.data.writer import DatasetWriter, Example, extra_columns, model_name, open_ledger
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.registry import read_format
from rubric_rm.judging.judge import Judge
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import MANIFEST_FILE, Source, parse_source, read_manifest, splits_of
from rubric_rm.readers.views import PairReader
from rubric_rm.store import FolderKind, Rows, Run, open_run, read_header
from rubric_rm.store.results import RunResult

__all__ = ["Distilled", "Estimate", "distill"]

PASSES_FILE = "passes.jsonl"
# Hidden, so that `datasets` takes none of it for rows, and a push leaves it behind.
_WORK = ".distill"
_FEWEST_TO_JUDGE_BALANCE, _MOST_ONE_SIDED = 50, 0.65


@dataclass(frozen=True)
class Estimate:
    """The calls still to be made. `prompt_tokens` is that of the first pass, at four characters a token."""

    format: str
    pairs: int
    available: int
    rows: int
    skipped: dict[str, int]
    saved_calls: int
    first_pass_calls: int
    most_second_pass_calls: int
    prompt_tokens: int
    # How the labels and the rubrics were read.
    readings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Distilled(RunResult):
    """`kept` counts the `blind` and the `hinted` traces. With `dropped` they add up to the estimate's `rows`."""

    estimate: Estimate
    kept: dict[str, int]
    dropped: dict[str, int]
    first_pass_misses: dict[str, int]
    teachers: list[dict[str, Any]]
    warnings: list[str]
    fingerprint: str
    out: Path


def _upgrade(header: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Versions 1 and 2 kept the settings of each pass, and bound the folder to one sample."""
    if header["version"] > 2:
        return header
    first, second = (dict(header["passes"].get(f"{name} pass", {})) for name in ("first", "second"))
    manifest = read_manifest(folder) or {}
    first |= {"format": first.pop("the format")} if first else {}
    known = {"source": manifest["settings"]["source"], "pairs": manifest["pairs"]} if manifest else {}
    return {"version": header["version"], "settings": first, "second_teacher": second.get("teacher"), **known}


_TRACES = FolderKind("distill", f"{_WORK}/settings.json", 3, calls=f"{_WORK}/calls.jsonl", upgrade=_upgrade)


@options.checked
def distill(
    data: Annotated[
        options.PathLike, argument("DATA", "A folder from `prepare`, or any labelled pairs that `prepare` reads.")
    ],
    teacher: Annotated[
        Judge,
        options.judge(
            "It is the teacher, who writes the traces.",
            loaded_by=Judge.load,
            fixed={"format": "rubric"},  # never used, but it keeps the teacher's own record from being looked up
            defaults={"max_new_tokens": 8192},
        ),
    ],
    out: options.ResumedOut,
    *,
    second_teacher: Judge | None = None,
    blind_only: Annotated[bool, switch("Drop the misses, and make no second pass.")] = False,
    format: Annotated[str | Format | None, options.format(default="the one recorded with DATA, else rubric")] = None,
    split: Annotated[str | None, options.split(default="train")] = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    share: Annotated[
        float | None,
        Option("SHARE", "Take a random share of the pairs, from 0 to 1. RM-R1 takes 0.12.", least=0, most=1),
    ] = None,
    count: Annotated[int | None, options.limit("It counts pairs.")] = None,
    seed: options.Seed = 0,
    tokenizer: options.Tokenizer = None,
    max_tokens: Annotated[int | None, options.max_tokens("The prompt and the trace count together.")] = None,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    keep_unparsable: options.KeepUnparsable = False,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    on_estimate: Callable[[Estimate], None] | None = None,
    progress: Progress = no_progress,
) -> Distilled | Estimate:
    """Write teacher traces for `data` to the folder `out`, or resume there. `count` is the flag --limit.

    The teacher judges each pair blind. The misses are then asked again, with the true verdict. `on_estimate` is called
    before the first call to a teacher. A dry run returns the estimate, and writes nothing.
    """
    if blind_only and second_teacher:
        raise RubricRMError("--blind-only leaves nothing for a second teacher to do. Keep one of them.")
    source, out = parse_source(data, columns, split=split, labels=labels, pitfalls=pitfalls), Path(out).expanduser()
    format = _format_for(source, format)
    counter = token_counter(tokenizer, max_tokens, format)
    reader = PairReader(source, Guidance.for_format(format, rubric))
    sample = _take_sample(reader, share, count or source.count, seed, progress)
    if counter:
        counter.count([sample.rows[0].pair])  # a chat template that refuses the format is found before any call
    given = [teacher] if blind_only else [teacher, second_teacher or teacher]
    teachers = [_Teacher(judge, format, is_hinted=bool(number)) for number, judge in enumerate(given)]
    settings: dict[str, Any] = {"teacher": teachers[0].identity, "format": f"{format.name} ({format.prompt_hash})"}
    settings |= {**asdict(teacher.sampling), "sample_seed": seed}
    saved = read_header(out, _TRACES) or {}
    _require_same_result(out, saved, source, sample, teachers)
    rows = Rows(replace(source, count=None), lambda: sample.hashes, lambda content: content)
    opened = partial(open_run, out, _TRACES, rows, settings, keep_unparsable=keep_unparsable, progress=progress)
    with opened(dry_run=True) as run:
        estimate = _estimate(run, sample, teachers, reader.notes)
    # Version 1 showed most formats no row's rubric, so asking again would replace its result at a price.
    is_final = saved.get("version") == 1 and saved.get("pairs") == sample.pairs
    if on_estimate and not is_final:
        on_estimate(estimate)
    if dry_run:
        return estimate
    usage = {}
    if not is_final:
        with opened(max_calls=max_calls) as run:
            traces = teachers[0].ask(run, sample.rows)
            misses = [traced for traced in traces if traced.is_miss]
            second = iter(teachers[1].ask(run, [traced.row for traced in misses]) if teachers[1:] else misses)
            traces = [next(second) if traced.is_miss else traced for traced in traces]
            used = [each for each in teachers if each.usage]
            details = {
                "settings": {
                    "source": source.name,
                    "split": source.split or "train",
                    "seed": seed,
                    "teacher": used[0].name,
                    "second_teacher": used[1].name if used[1:] else None,
                    "tokenizer": counter and counter.name,
                    "max_tokens": max_tokens,
                },
                "teachers": [each.record for each in used],
                "pairs": sample.pairs,
                "first_pass_misses": dict(Counter(traced.trace.miss for traced in misses).most_common()),
            }
            progress("Writing", 0, None)
            with _publishing(out) as folder:
                _write_dataset(folder, traces, format, counter, max_tokens, details)
            run.finish(None, finished=0, pairs=sample.pairs, second_teacher=used[1].identity if used[1:] else None)
            usage = run.usage
    manifest = read_manifest(out) or {}
    # These may name a server, so they stay out of the manifest.
    manifest["warnings"] += dict.fromkeys(note for judge in given for note in judge.notes)
    fields = ("kept", "dropped", "first_pass_misses", "teachers", "warnings", "fingerprint")
    return Distilled(estimate=estimate, out=out, **{name: manifest[name] for name in fields}, **usage)


def _format_for(source: Source, given: str | Format | None) -> Format:
    splits_of(source)  # a mistyped path is not to be looked for on the Hub as a format's record
    if not given and source.is_local:
        given = read_format(Path(source.location))
    elif not given:
        given = hub.recorded_format(source.location, source.revision, repo_type="dataset", remedy="Pass --format.")
    if (format := get_format(given or "rubric")).reward == "direct":
        raise RubricRMError(
            "The direct format is a letter alone, so a teacher has nothing to add. Pass --format rubric, or train on "
            "the prepared data with `rubric-rm train sft_direct`."
        )
    return format


class _Sample(NamedTuple):
    """A pair that the data holds in both orders has two `rows`. `hashes` are those of all pairs that are available."""

    rows: list[Row]
    pairs: int
    hashes: list[int]
    skipped: dict[str, int]


def _take_sample(reader: PairReader, share: float | None, count: int | None, seed: int, progress: Progress) -> _Sample:
    """A larger sample holds every smaller one with the same seed, and neither depends on the order of the rows."""
    source = reader.source
    if source.share:
        raise RubricRMError("A weight is for mixing sources in `rubric-rm prepare`. Pass --share here.")
    if share is not None and count is not None:
        raise RubricRMError("--share and --limit both say how much to take. Keep one.")
    if not source.split and not reader.unread_splits and (names := list(splits_of(source))) != ["train"]:
        raise RubricRMError(
            f"{source.location} has no split 'train', and {names[0]!r} may be held out. To train on it all the same, "
            f"pass --split {names[0]}."
        )
    skipped: Counter[str] = Counter()
    flipped: list[bool] = []
    with TemporaryFile() as spill:
        pool = Pool(spill, seed)
        for item in reader:
            progress(f"Reading {source.name}", reader.rows_read, None)
            if isinstance(item, Rejection):
                skipped[item.reason] += 1
                continue
            stored = item.pair.winner
            # Raw data often has the better response first, and traces of that would teach the student to say A.
            pool.add(item, pool.place(item), 0, 0)
            flipped.append(item.pair.winner != stored)
        if not len(pool):
            reasons = ", ".join(f"{reason}: {number:,}" for reason, number in skipped.items())
            raise RubricRMError(f"{source.location} gives no pair ({reasons}). `rubric-rm prepare` names each row.")
        facts, keep, mirrored = pool.columns(), np.ones(len(pool), bool), set()
        for index, reason, other in repeats(facts):
            keep[index] = False
            if reason == "duplicate" and flipped[index] != flipped[other] and other not in mirrored:
                mirrored.add(other)
            else:
                skipped[reason] += 1
        if not len(kept := np.flatnonzero(keep)):
            raise RubricRMError(f"Every pair in {source.location} also has the opposite label. Check the labels.")
        wanted = count if share is None else max(round(share * len(kept)), 1)
        chosen = kept[np.argsort(facts["draw"][kept])][:wanted].tolist()
        rows = []
        for index in chosen:
            row = pool[index]
            rows += [row, replace(row, pair=row.pair.swapped())] if index in mirrored else [row]
    return _Sample(rows, len(chosen), sorted(facts["content"][kept].tolist()), dict(skipped))


class _Traced(NamedTuple):
    row: Row
    trace: Trace
    is_hinted: bool

    @property
    def is_miss(self) -> bool:
        """A call that got no answer is no miss: that pair is still owed its blind try."""
        return self.trace.miss not in (None, Failure.UNREACHABLE)


class _Teacher:
    """One pass. `judge` gives the model and its sampling. The format is the dataset's, whichever the judge has."""

    def __init__(self, judge: Judge, format: Format, *, is_hinted: bool) -> None:
        judge.require_writer("A teacher")
        self._judge, self.format, self._is_hinted = judge, format, is_hinted
        self.name, self.usage = model_name(judge.name), Counter[str]()
        # Hashed, since --extra-body is part of it and may hold a secret.
        digest = hashlib.sha256((judge.client.full_identity + HINT * is_hinted).encode()).hexdigest()[:16]
        self.identity = f"{self.name} ({digest})"

    @property
    def record(self) -> dict[str, Any]:
        return {"pass": 1 + self._is_hinted, "model": self.name, **asdict(self._judge.sampling), **self.usage}

    def ask(self, run: Run, rows: Sequence[Row]) -> list[_Traced]:
        judge, traces = run.logged(self._judge, earlier=run.folder / _WORK / "calls.sqlite"), []

        def take(row: Row, result: tuple[Trace, Any]) -> None:
            trace, reply = result
            traces.append(_Traced(row, trace, self._is_hinted))
            if not run.is_dry:
                self.usage.update(prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
                self.usage["calls"] += trace.miss != Failure.UNREACHABLE
            run.see(reply.failure or (Failure.UNPARSABLE if trace.miss == "malformed" else None), reply.full_text)

        stage = "Second pass, with the verdict" if self._is_hinted else "First pass, blind"
        if rows:
            run.each(rows, lambda row: write_trace(judge, self.format, row.pair, self._is_hinted), take, stage=stage)
        if not run.is_dry:
            self._judge.close()  # which frees a local teacher's weights before the next is loaded
        return traces


def _require_same_result(
    out: Path, saved: Mapping[str, Any], source: Source, sample: _Sample, teachers: Sequence[_Teacher]
) -> None:
    """A finished dataset may grow. It may not shrink, or lose the traces of its second teacher."""
    second = teachers[1].identity if teachers[1:] else None
    changes = {
        f"it has {saved.get('pairs', 0):,} pairs": sample.pairs < min(saved.get("pairs", 0), len(sample.hashes)),
        f"its second pass was by {saved.get('second_teacher')}": saved.get("second_teacher") not in (None, second),
        f"its data was {saved.get('source')}": saved.get("source") not in (None, source.name),
    }
    if "pairs" in saved and saved["settings"].get("teacher") == teachers[0].identity and any(changes.values()):
        raise RubricRMError(
            f"{out} holds a distillation with other settings: {'; '.join(filter(changes.get, changes))}. Repeat its "
            "command, or choose another --out."
        )


def _estimate(run: Run, sample: _Sample, teachers: Sequence[_Teacher], readings: list[str]) -> Estimate:
    """In a dry run a new blind call counts as a miss, so every call that the second pass could make counts."""
    misses = [traced.row for traced in teachers[0].ask(run, sample.rows) if traced.is_miss]
    first = run.usage
    for teacher in teachers[1:]:
        teacher.ask(run, misses)
    return Estimate(
        format=teachers[0].format.name,
        pairs=sample.pairs,
        available=len(sample.hashes),
        rows=len(sample.rows),
        skipped=sample.skipped,
        readings=readings,
        saved_calls=run.usage["reused"],
        first_pass_calls=first["calls"],
        most_second_pass_calls=run.usage["calls"] - first["calls"],
        prompt_tokens=first["prompt_tokens"],
    )


@contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    """Yield the folder to write the dataset in, and then move it in beside the saved calls, the manifest last."""
    new = out / _WORK / "new"
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    try:
        yield new
        (out / MANIFEST_FILE).unlink(missing_ok=True)
        (out / "data").mkdir(exist_ok=True)
        for shard in (out / "data").glob("train-*-of-*.parquet"):
            shard.unlink()
        for path in sorted(filter(Path.is_file, new.rglob("*")), key=lambda path: path.name == MANIFEST_FILE):
            path.replace(out / path.relative_to(new))
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _write_dataset(
    folder: Path,
    traces: Sequence[_Traced],
    format: Format,
    counter: TokenCounter | None,
    max_tokens: int | None,
    details: Mapping[str, Any],
) -> None:
    examples, passes = [], []
    with open_ledger(folder) as ledger:
        for row, trace, is_hinted in traces:
            pair = replace(row.pair, rubric=trace.rubric)  # in a format of two stages, the teacher has written one
            if trace.miss:
                ledger.drop(row.place, trace.miss, trace.detail)
            elif counter and max_tokens and (length := counter.count_row(pair, trace.target)) > max_tokens:
                ledger.drop(row.place, "too_long", f"The row has {length:,} tokens, over {max_tokens:,}.")
            else:
                examples.append(Example(pair, row.source, row.id, row.weight, trace.target, row.rubric_saw_label))
                passes.append({"id": row.id, "pass": 1 + is_hinted})
    if not examples:
        raise ledger.nothing_left("trace", "Check --max-new-tokens, --max-tokens and the teacher. ")
    (folder / PASSES_FILE).write_text("".join(json.dumps(line) + "\n" for line in passes), encoding="utf-8")
    extras = {name for row in examples for name in extra_columns(row.pair, row.rubric_saw_label)}
    writer = DatasetWriter(folder, format, counter.special_tokens if counter else (), extras=extras)
    writer.write("train", examples)
    warnings = []
    if lost := ledger.counts[Failure.UNREACHABLE.value]:
        warnings.append(f"{lost:,} calls got no answer. The same command asks for those again, and for no others.")
    letter, wins = Counter(row.pair.winner for row in examples).most_common(1)[0]
    if len(examples) >= _FEWEST_TO_JUDGE_BALANCE and (share := wins / len(examples)) > _MOST_ONE_SIDED:
        warnings.append(f"{share:.0%} of the kept traces choose {letter}, and a student may copy that bias.")
    hinted = sum(line["pass"] == 2 for line in passes)
    results = {"kept": {"blind": len(passes) - hinted, "hinted": hinted}, "dropped": dict(ledger.counts.most_common())}
    writer.finish(targets="teacher", details={**details, **results, "warnings": warnings})
