"""Keep the pairs that a judge gets right only sometimes. On the others all of GRPO's samples earn the same."""

from __future__ import annotations

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import pyarrow.parquet as pq
import xxhash

from rubric_rm.clients import Completion
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument
from rubric_rm.core.pair import Failure, Judgment
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.writer import DatasetWriter, open_ledger, staged
from rubric_rm.formats import Format, get_format
from rubric_rm.judging.asking import Answer, Chat, Question, gather
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.questions import read_judgment
from rubric_rm.readers.sources import read_manifest
from rubric_rm.rewards.scoring import read_label
from rubric_rm.store import CallEstimate, FolderKind, Rows, Run, open_run
from rubric_rm.store.results import RunResult

__all__ = ["Filtered", "filter_by_difficulty"]

_CALLS = FolderKind("filter", "filtering.json", 1)
_BATCH_ROWS = 128
_Row = dict[str, Any]


@dataclass(frozen=True)
class Filtered(RunResult):
    """`pairs` are the training pairs that were kept. `dropped` counts `always_right` and `never_right`.

    `accuracy` is None for a folder that did not record it.
    """

    pairs: int
    dropped: dict[str, int]
    accuracy: float | None
    out: Path
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _StoredRow(Question[Judgment]):
    """A row's own chat, as training will show it."""

    format: Format
    row: _Row

    @property
    def images(self) -> tuple[str, ...]:
        return tuple(self.row.get("images", ()))

    def messages(self, tokens: Sequence[str]) -> Chat:
        return list(self.row["context_messages"])

    def parse(self, reply: Completion, shown: str) -> Judgment | None:
        return None if (judgment := read_judgment(self.format, reply, shown)).failure else judgment


@options.checked
def filter_by_difficulty(
    data: Annotated[options.PathLike, argument("DATA", "A folder from `prepare`.")],
    judge: Annotated[
        Judge, options.judge(loaded_by=Judge.load, fixed={"format": "rubric"}, defaults={"temperature": 1.0})
    ],
    out: options.ResumedOut,
    *,
    samples: Annotated[int, Option("N", "How many judgments to sample for each row.", least=2)] = 4,
    overwrite: options.Overwrite = False,
    keep_unparsable: options.KeepUnparsable = False,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> Filtered | CallEstimate:
    """Copy the prepared folder `data` to `out`, without the training pairs that `judge` always or never gets right.

    Each row is asked as training will ask it, `samples` times. Held-out rows are copied whole.
    """
    source, out = Path(data).expanduser(), Path(out).expanduser()
    manifest = read_manifest(source)
    if manifest is None or "train" not in manifest["splits"]:
        raise RubricRMError(f"{source} is not a prepared dataset. Give the --out of `rubric-rm prepare`.")
    if out.exists() and out.samefile(source):
        raise RubricRMError("--out is the dataset itself, whose other pairs would be lost. Choose a new folder.")
    judge.require_writer("A filter")
    if not judge.sampling.temperature:
        raise RubricRMError("A greedy judge always or never gets a row right. Give --temperature as training will use.")
    settings = {"filtered_from": manifest["fingerprint"], "samples": samples, **asdict(judge.sampling)}
    # The manifest may be published, so it names no server.
    identity = xxhash.xxh3_64_hexdigest(judge.client.identity.encode())
    old = read_manifest(out) or {}
    is_same = old.get("settings") == settings and old.get("judge", identity) == identity
    if is_same and not (overwrite or old.get("unreachable")):
        if dry_run:
            return CallEstimate(calls=0, prompt_tokens=0, reused=0, rows=manifest["splits"]["train"]["rows"], notes=[])
        return Filtered(old["pairs"], old["dropped"], old.get("accuracy"), out)
    # The calls lie beside the dataset, which must appear whole or not at all. Earlier releases kept them in SQLite.
    calls, earlier = (out.resolve().with_name(f".{out.resolve().name}.calls{end}") for end in ("", ".sqlite"))
    rows = Rows(source, lambda: (row for rows in _batches(source, manifest, "train") for row in rows), _pair_key)
    format = get_format(str(source.resolve()))
    opened = open_run(
        calls,
        _CALLS,
        rows,
        {},
        dry_run=dry_run,
        max_calls=max_calls,
        keep_unparsable=keep_unparsable,
        progress=progress,
    )
    if dry_run:
        with opened as run:
            _sample(run, run.logged(judge, earlier), format, rows, samples)
            return run.estimate()
    with staged(out, overwrite=overwrite or is_same, settings=settings, judge=identity) as folder, opened as run:
        results = _sample(run, run.logged(judge, earlier), format, rows, samples)
        answered = [right for each in results.values() for right in each if right is not None]
        lost, accuracy = samples * rows.count - len(answered), 100 * sum(answered) / len(answered)
        details = {"settings": settings, "judge": identity, "accuracy": accuracy, "unreachable": lost}
        kept, dropped = _copy(source, manifest, folder, format, results, details)
    if not lost:
        shutil.rmtree(calls)
        for path in earlier.parent.glob(f"{earlier.name.replace('[', '[[]')}*"):
            path.unlink()
    return Filtered(kept, dropped, accuracy, out, run.notes, **run.usage)


def _sample(run: Run, judge: Judge, format: Format, rows: Rows[_Row], samples: int) -> dict[int, list[bool | None]]:
    """Whether each judgment was right, by pair, or None if the call was lost. A pair's two orders count together."""
    results: dict[int, list[bool | None]] = defaultdict(list)

    def take(row: _Row, answers: list[Answer[Judgment]]) -> None:
        for answer in answers:
            run.see(answer.failure, answer.detail)
            is_right = answer.value is not None and answer.value.verdict == read_label(row["winner"])
            results[_pair_key(row)].append(None if answer.failure == Failure.UNREACHABLE else is_right)

    run.each(
        rows,
        lambda row: gather(judge.answer(_StoredRow(format, row), vote=vote) for vote in range(samples)),
        take,
        stage="Judging",
        calls=lambda _: samples,
    )
    return results


def _copy(
    source: Path,
    manifest: Mapping[str, Any],
    folder: Path,
    format: Format,
    results: Mapping[int, list[bool | None]],
    details: Mapping[str, Any],
) -> tuple[int, dict[str, int]]:
    """A pair with a lost call stays, since that call might have gone the other way."""
    names: dict[frozenset[bool | None], str] = {frozenset({True}): "always_right", frozenset({False}): "never_right"}
    fates = {key: names.get(frozenset(each)) for key, each in results.items()}
    dropped = dict(Counter(filter(None, fates.values())))
    if not (kept := len(fates) - sum(dropped.values())):
        counts = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
        raise RubricRMError(f"No pair is left ({counts}). Use a judge that knows the format, or raise --samples.")
    writer = DatasetWriter(folder, format, extras=manifest["columns"])
    with open_ledger(folder) as ledger:

        def is_kept(row: _Row) -> bool:
            if fate := fates[key := _pair_key(row)]:
                ledger.drop(row["id"], fate, f"{results[key].count(True)} of {len(results[key])} judgments were right.")
            return not fate

        for split in manifest["splits"]:
            batches = _batches(source, manifest, split)
            writer.copy(split, (list(filter(is_kept, rows)) if split == "train" else rows for rows in batches))
    writer.finish(targets=manifest["targets"], details={**details, "pairs": kept, "dropped": dropped})
    return kept, dropped


def _batches(source: Path, manifest: Mapping[str, Any], split: str) -> Iterator[list[_Row]]:
    for name in manifest["splits"][split]["files"]:
        yield from (batch.to_pylist() for batch in pq.ParquetFile(source / name).iter_batches(_BATCH_ROWS))


def _pair_key(row: _Row) -> int:
    fields = [row.get(name) for name in ("prompt", "chosen", "rejected", "images", "rubric", "reference")]
    return xxhash.xxh3_128_intdigest(json.dumps(fields).encode())
