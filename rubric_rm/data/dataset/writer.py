"""Labelled pairs to the folder that `datasets` and OpenRLHF open."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rubric_rm.core.folders import write_json
from rubric_rm.core.pair import Pair
from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.data.dataset.card import dataset_card
from rubric_rm.data.dataset.staging import CARD_FILE
from rubric_rm.formats import Format
from rubric_rm.formats.base import label_of
from rubric_rm.formats.builtin.rubric import SharedRubricFormat
from rubric_rm.formats.layout import escaped
from rubric_rm.formats.registry import write_format
from rubric_rm.readers.sources import MANIFEST_FILE, MANIFEST_VERSION
from rubric_rm.rewards.scoring import WINNER_LABELS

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
        extras = {*extras, *("transcript", "rubric") * isinstance(format, SharedRubricFormat)}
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
            shown = escaped(pair, self._tokens)
            context = [(message["role"], message["content"]) for message in self._format.messages(shown)]
            target = self._format.target(shown) if target is None else target
            winner = WINNER_LABELS[label_of(pair)]
            chosen, rejected = (pair.a, pair.b) if pair.winner == "A" else (pair.b, pair.a)
            weighted = f'["{winner}", 1.0]' if weight == 1 else json.dumps([winner, weight])
            answer = [("assistant", target)]
            row: tuple[Any, ...] = (context, answer, pair.conversation, chosen, rejected, winner, weighted, source, id)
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
