"""Keep the pairs that a judge gets right only sometimes. On the others all of GRPO's samples earn the same."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import xxhash

from rubric_rm.clients import CachedClient, Request
from rubric_rm.clients.base import require_at_least
from rubric_rm.clients.loop import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.dataset.staging import REJECTED_FILE, staged
from rubric_rm.data.dataset.writer import DatasetWriter
from rubric_rm.data.preparing.intake import Ledger
from rubric_rm.formats import get_format
from rubric_rm.judging.asking import outage, work_through
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.sources import read_manifest
from rubric_rm.rewards.scoring import read_label

__all__ = ["Filtered", "filter_by_difficulty"]

_BATCH_ROWS = 128


@dataclass(frozen=True)
class Filtered:
    """`pairs` are the training pairs that were kept. `dropped` counts `always_right` and `never_right`."""

    pairs: int
    dropped: dict[str, int]
    accuracy: float
    out: Path


def filter_by_difficulty(
    data: str | os.PathLike[str],
    judge: Judge,
    out: str | os.PathLike[str],
    *,
    samples: int = 4,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Filtered:
    """Copy the prepared folder `data` to `out`, without the training pairs that `judge` always or never gets right.

    Each row is asked as training will ask it, `samples` times. Held-out rows are copied whole.
    """
    source, out = Path(data).expanduser(), Path(out).expanduser()
    manifest = _prepared(source, out)
    require_at_least("--samples", samples, 2)
    if not judge.sampling.temperature:
        raise RubricRMError("A greedy judge always or never gets a row right. Give --temperature as training will use.")
    format = get_format(str(source.resolve()))
    settings = {"filtered_from": manifest["fingerprint"], "samples": samples, **asdict(judge.sampling)}
    # Beside the dataset, which must appear whole or not at all.
    calls = out.resolve().with_name(f".{out.resolve().name}.calls.sqlite")
    with staged(out, overwrite=overwrite, settings=settings) as folder:
        with Judge(CachedClient(judge.client, calls), format, judge.sampling) as sampled:
            results = _sample(sampled, source, manifest, samples, progress)
        fates = {key: "never_right" if not any(r) else "always_right" if all(r) else None for key, r in results.items()}
        dropped = dict(Counter(filter(None, fates.values())))
        if not (kept := len(fates) - sum(dropped.values())):
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
            raise RubricRMError(f"No pair is left ({counts}). Use a judge that knows the format, or raise --samples.")
        writer = DatasetWriter(folder, format, extras=manifest["columns"])
        with (folder / REJECTED_FILE).open("w", encoding="utf-8") as file:
            ledger = Ledger(file)

            def is_kept(row: dict[str, Any]) -> bool:
                if fate := fates[key := _pair_key(row)]:
                    ledger.drop(row["id"], fate, f"{sum(results[key])} of {len(results[key])} judgments were right.")
                return not fate

            for split in manifest["splits"]:
                batches = _batches(source, manifest, split)
                writer.copy(split, (list(filter(is_kept, rows)) if split == "train" else rows for rows in batches))
        details = {"settings": settings, "pairs": kept, "dropped": dropped}
        writer.finish(targets=manifest["targets"], details=details)
    for path in calls.parent.glob(f"{calls.name.replace('[', '[[]')}*"):
        path.unlink()
    return Filtered(kept, dropped, 100 * sum(map(sum, results.values())) / sum(map(len, results.values())), out)


def _prepared(source: Path, out: Path) -> dict[str, Any]:
    manifest = read_manifest(source)
    if manifest is None or "train" not in manifest["splits"]:
        raise RubricRMError(f"{source} is not a prepared dataset. Give the --out of `rubric-rm prepare`.")
    if out.exists() and out.samefile(source):
        raise RubricRMError("--out is the dataset itself, whose other pairs would be lost. Choose a new folder.")
    return manifest


def _sample(
    judge: Judge, source: Path, manifest: Mapping[str, Any], samples: int, progress: Progress
) -> dict[int, list[bool]]:
    """Whether each judgment was right, by pair. The two orders of a pair count together."""
    results: dict[int, list[bool]] = defaultdict(list)
    done = 0

    async def ask(call: tuple[dict[str, Any], int]) -> None:
        nonlocal done
        row, vote = call
        messages = row["context_messages"]
        completion = await judge.client.complete(Request(messages, judge.sampling, vote, tuple(row.get("images", ()))))
        if completion.failure is Failure.UNREACHABLE:
            raise outage(judge.name, completion.detail)
        results[_pair_key(row)].append(judge.read(completion, messages).verdict == read_label(row["winner"]))
        progress("Judging", done := done + 1, samples * manifest["splits"]["train"]["rows"])

    calls = ((row, vote) for rows in _batches(source, manifest, "train") for row in rows for vote in range(samples))
    run_sync(work_through(calls, ask, judge.client.concurrency))
    return results


def _batches(source: Path, manifest: Mapping[str, Any], split: str) -> Iterator[list[dict[str, Any]]]:
    for name in manifest["splits"][split]["files"]:
        yield from (batch.to_pylist() for batch in pq.ParquetFile(source / name).iter_batches(_BATCH_ROWS))


def _pair_key(row: Mapping[str, Any]) -> int:
    fields = [row.get(name) for name in ("prompt", "chosen", "rejected", "images", "rubric", "reference")]
    return xxhash.xxh3_128_intdigest(json.dumps(fields).encode())
