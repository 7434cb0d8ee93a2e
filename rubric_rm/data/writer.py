"""A dataset's folder, which `datasets` and OpenRLHF open. It appears whole or not at all."""

from __future__ import annotations

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import accumulate, groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rubric_rm.core.episode import CALL, THINKING, Episode, Message, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import LOCK_FILE, built_aside, require_movable, write_json
from rubric_rm.core.marks import without_marks
from rubric_rm.core.pair import Pair
from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.data.card import dataset_card
from rubric_rm.formats import Format
from rubric_rm.formats.base import label_of
from rubric_rm.formats.registry import FORMAT_FILE, write_format
from rubric_rm.hub import push_folder
from rubric_rm.readers import Rejection
from rubric_rm.readers.sources import MANIFEST_FILE, MANIFEST_VERSION, read_manifest
from rubric_rm.rewards.scoring import WINNER_LABELS

CARD_FILE, REJECTED_FILE = "README.md", "rejected.jsonl"
PREFERENCES_FILE, BY_CRITERION_FILE = "preferences.jsonl", "by_criterion.jsonl"
_CHAT = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_IMAGES = pa.list_(pa.string())
_COLUMNS = [(name, _CHAT) for name in ("context_messages", "target", "prompt", "chosen", "rejected")]
_COLUMNS += [(name, pa.string()) for name in ("winner", "weighted_winner", "source", "id")]
# A dataset has these only where its format or one of its rows calls for them.
_EXTRAS = {"transcript": _CHAT, "rubric": pa.string(), "images": _IMAGES, "reference": pa.string()}
_EXTRAS[SAW_LABEL_COLUMN] = pa.bool_()
_BATCH_ROWS = 500
_BATCH_CHARACTERS = 16_000_000
_SHARD_BYTES = 1_000_000_000


class Example(NamedTuple):
    """One row to write, with `pair` in the order to show. Without a `target`, the format templates one."""

    pair: Pair
    source: str
    id: str
    weight: float = 1.0
    target: str | None = None
    rubric_saw_label: bool = False


def extra_columns(pair: Pair, rubric_saw_label: bool) -> set[str]:
    """The columns, beyond the usual ones, that a row of `pair` fills."""
    cells = {"images": pair.images, "rubric": pair.rubric, "reference": pair.reference}
    return {name for name, cell in (*cells.items(), (SAW_LABEL_COLUMN, rubric_saw_label)) if cell}


class DatasetWriter:
    """Call `write` once for each split, then `finish`. `tokens` are a tokenizer's own, to keep inert in prompts.

    `extras` are the `extra_columns` of all the rows to come.
    """

    def __init__(self, folder: Path, format: Format, tokens: Sequence[str] = (), *, extras: Iterable[str] = ()) -> None:
        self._folder = folder
        self._format = format
        self._tokens = tuple(tokens)
        extras = {*extras, *("transcript", "rubric") * format.writes_rubric_first}
        self._extras = [name for name in _EXTRAS if name in extras]
        self._schema = pa.schema(_COLUMNS + [(name, _EXTRAS[name]) for name in self._extras])
        self._digest = xxhash.xxh3_64()
        self._shards: dict[str, list[Path]] = {}
        self._rows: dict[str, int] = {}
        (folder / "data").mkdir(parents=True, exist_ok=True)

    def write(self, split: str, examples: Iterable[Example]) -> None:
        """A split with no examples is left out."""
        self._write(split, self._batches(examples))

    def copy(self, split: str, batches: Iterable[list[dict[str, Any]]]) -> None:
        """Write rows of another prepared dataset as they are."""

        def cells(row: dict[str, Any]) -> tuple[Any, ...]:
            return tuple(
                [(turn["role"], turn["content"]) for turn in row[field.name]]
                if field.type == _CHAT
                else row[field.name]
                for field in self._schema
            )

        self._write(split, (self._batch(list(map(cells, rows))) for rows in batches if rows))

    def _write(self, split: str, batches: Iterable[pa.RecordBatch]) -> None:
        self._digest.update(split.encode())
        written = _SHARD_BYTES
        pending: Future[None] | None = None
        # Compressing and writing release the interpreter's lock, so they overlap with rendering the next batch.
        with ExitStack() as open_shard, ThreadPoolExecutor(1) as background:
            for batch in batches:
                if pending:
                    pending.result()
                if written >= _SHARD_BYTES:
                    open_shard.close()
                    shard, written = open_shard.enter_context(self._new_shard(split)), 0
                pending = background.submit(shard.write_batch, batch)
                written += batch.nbytes
                self._rows[split] = self._rows.get(split, 0) + len(batch)
            if pending:
                pending.result()

    def finish(self, *, targets: str = "templated", details: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Write the format's record, the card and the manifest, which holds `details` too and is returned."""
        fingerprint = self._digest.hexdigest()
        splits = {}
        for split, shards in self._shards.items():
            # `datasets` caches by name, so other rows must never come under a name that it has seen.
            names = [
                f"data/{split}-{index:05}-of-{len(shards):05}-{fingerprint}.parquet" for index in range(len(shards))
            ]
            for shard, name in zip(shards, names, strict=True):
                shard.rename(self._folder / name)
            splits[split] = {"rows": self._rows[split], "files": names}
        manifest = {
            "version": MANIFEST_VERSION,
            "fingerprint": fingerprint,
            "targets": targets,
            "format": self._format.name,
            "prompt_hash": self._format.prompt_hash,
            "splits": splits,
            "columns": self._schema.names,
            **(details or {}),
        }
        write_format(self._format, self._folder)
        (self._folder / CARD_FILE).write_text(dataset_card(manifest), encoding="utf-8", errors="replace")
        write_json(self._folder / MANIFEST_FILE, manifest)
        return manifest

    def _new_shard(self, split: str) -> pq.ParquetWriter:
        shards = self._shards.setdefault(split, [])
        shards.append(self._folder / "data" / f"{split}-{len(shards)}.partial")
        return pq.ParquetWriter(shards[-1], self._schema, use_dictionary=False, write_statistics=False)

    def _batches(self, examples: Iterable[Example]) -> Iterator[pa.RecordBatch]:
        rows: list[tuple[Any, ...]] = []
        size = 0
        for pair, source, id, weight, target, saw_label in examples:
            context = [(message["role"], message["content"]) for message in self._format.chat(pair, self._tokens)]
            target = self._format.target(pair) if target is None else target
            winner = WINNER_LABELS[label_of(pair)]
            sides = (pair.a, pair.b) if pair.winner == "A" else (pair.b, pair.a)
            weighted = f'["{winner}", 1.0]' if weight == 1 else json.dumps([winner, weight])
            answer = [("assistant", target)]
            row: tuple[Any, ...] = (
                context,
                answer,
                *map(stored_turns, (pair.conversation, *sides)),
                winner,
                weighted,
                source,
                id,
            )
            if self._extras:
                cells = context + answer, pair.rubric or "", pair.images, pair.reference or "", saw_label
                row += tuple(cell for name, cell in zip(_EXTRAS, cells, strict=True) if name in self._extras)
                size += sum(map(len, pair.images))
            rows.append(row)
            size += len(context[-1][1]) + len(pair.rubric or "") + len(pair.reference or "")
            if len(rows) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield self._batch(rows)
                rows, size = [], 0
        if rows:
            yield self._batch(rows)

    def _batch(self, rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
        columns = zip(self._schema.types, zip(*rows, strict=True), strict=True)
        return pa.RecordBatch.from_arrays([self._array(kind, cells) for kind, cells in columns], schema=self._schema)

    def _array(self, kind: pa.DataType, cells: Sequence[Any]) -> pa.Array:
        if kind == _CHAT:
            fields = [self._strings([turn[field] for chat in cells for turn in chat]) for field in (0, 1)]
            items = pa.StructArray.from_arrays(fields, ["role", "content"])
        elif kind == _IMAGES:
            items = self._strings([image for images in cells for image in images])
        elif kind == pa.bool_():
            self._digest.update(bytes(cells))
            return pa.array(cells, kind)
        else:
            return self._strings(cells)
        return pa.Array.from_buffers(kind, len(cells), [None, self._offsets(cells)], children=[items])

    # The buffers are laid out here so that the fingerprint does not depend on pyarrow's version.
    def _strings(self, texts: Sequence[str]) -> pa.Array:
        encoded = list(map(str.encode, texts))
        buffers = [None, self._offsets(encoded), self._buffer(b"".join(encoded))]
        return pa.Array.from_buffers(pa.string(), len(texts), buffers)

    def _offsets(self, items: Sequence[Sized]) -> pa.Buffer:
        return self._buffer(array("i", accumulate(map(len, items), initial=0)).tobytes())

    def _buffer(self, content: bytes) -> pa.Buffer:
        self._digest.update(content)
        return pa.py_buffer(content)


def _own_files(manifest: Mapping[str, Any]) -> set[str]:
    shards = {name for split in manifest["splits"].values() for name in split["files"]}
    return shards | {CARD_FILE, REJECTED_FILE, PREFERENCES_FILE, BY_CRITERION_FILE, FORMAT_FILE, MANIFEST_FILE}


@contextmanager
def staged(out: Path, *, overwrite: bool, settings: Mapping[str, Any], judge: str | None = None) -> Iterator[Path]:
    """Yield the folder to write a dataset in, and then make it `out`. Its parent is for scratch files.

    A dataset already at `out` stays if the new one equals it, and is otherwise replaced only with `overwrite`. Other
    files never are. `settings` and `judge` are the manifest's, and let a run that must differ be refused at once.
    """
    old = _existing(out, overwrite)
    if old and not overwrite and (old.get("settings"), old.get("judge")) != (settings, judge):
        raise _occupied(out)

    def should_replace(new: Path) -> bool:
        current = _existing(out, overwrite)
        if overwrite or not current:
            return True
        # Who labelled the rows is no part of them, and an earlier release did not record it.
        if current | {"labels": None} != (read_manifest(new) or {}) | {"labels": None}:
            raise _occupied(out)
        return False

    with built_aside(out, should_replace) as folder:
        yield folder


def _existing(out: Path, overwrite: bool) -> dict[str, Any] | None:
    if not out.exists():
        return None
    require_movable(out)
    manifest = read_manifest(out)
    if manifest is None or overwrite:
        known = {LOCK_FILE} | (_own_files(manifest) | {"data"} if manifest else set())
        for path in out.rglob("*"):
            if (name := path.relative_to(out).as_posix()) not in known:
                raise RubricRMError(
                    f"{out} holds {name}, which is no part of a prepared dataset. Move it, or choose another --out."
                )
    return manifest


def _occupied(out: Path) -> RubricRMError:
    return RubricRMError(
        f"{out} already holds another dataset. Pass --overwrite to replace it, or choose another --out."
    )


def push_dataset(folder: Path | str, repo_id: str, *, private: bool = True, overwrite: bool = False) -> str:
    """Push the rows, the card and the records, and return the address. Rejected rows name local paths, so they stay."""
    folder = Path(folder)
    if (manifest := read_manifest(folder)) is None:
        raise RubricRMError(f"{folder} is not a prepared dataset. Give the sources to prepare it from.")
    published = _own_files(manifest) - {REJECTED_FILE}
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    others = [name.replace("[", "[[]") for name in present if name not in published]
    return push_folder(folder, repo_id, repo_type="dataset", private=private, overwrite=overwrite, ignore=others)


def model_name(client_name: str) -> str:
    """A judge's name without its server or its place on the disk, for records that may be published."""
    model = client_name.partition(" at http")[0]
    if Path(model).is_dir():
        return Path(model).resolve().name
    return PurePosixPath(model).name if model.startswith(("/", ".", "~")) else model


class Ledger:
    """Every comparison that is dropped: written to a file, and counted by reason."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.counts: Counter[str] = Counter()
        self.first: dict[str, Rejection] = {}

    def drop(self, place: str, reason: str, detail: str) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, Rejection(place, reason, detail))
        self._file.write(json.dumps({"place": place, "reason": reason, "detail": detail}) + "\n")

    def nothing_left(self, what: str, remedy: str = "") -> RubricRMError:
        reasons = self.counts.most_common()
        first, counts = self.first[reasons[0][0]], ", ".join(f"{reason}: {count:,}" for reason, count in reasons)
        example = f"{first.place}: {first.detail or first.reason}"
        return RubricRMError(f"No {what} is left, so no dataset was written ({counts}). {remedy}{example}")


@contextmanager
def open_ledger(folder: Path) -> Iterator[Ledger]:
    with (folder / REJECTED_FILE).open("w", encoding="utf-8") as file:
        yield Ledger(file)


def stored_turns(episode: Episode) -> Episode:
    """`episode` with only a role and a content for each turn, as Parquet's columns and chat templates take it."""
    if all(role != THINKING and "think>" not in text for role, text in episode):
        return episode
    turns: list[Message] = []
    for are_calls, steps in groupby(episode, lambda step: step.role == CALL):
        for turn in [step._asdict() for step in steps] if are_calls else to_messages(list(steps)):
            apart = turn.get("reasoning_content")
            thinking = "" if apart is None else f"<think>{without_marks(apart)}</think>"
            turns.append(Message(turn["role"], thinking + turn["content"]))
    return tuple(turns)
