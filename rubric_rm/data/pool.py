"""The pairs read so far, and which of them are kept.

Their text waits on disk, so that memory holds a few numbers for each. Every choice follows from their seeded hashes,
and not from their order.
"""

from __future__ import annotations

import marshal
import os
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from rubric_rm.core.pair import Message, Pair
from rubric_rm.core.progress import Progress
from rubric_rm.data.auditing import Audit, spread
from rubric_rm.data.duplicates import Benchmarks, NearDuplicates
from rubric_rm.data.tokens import TokenCounter, Trimmer
from rubric_rm.data.writer import DatasetWriter, Example, Ledger, extra_columns
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.rows import Unusable
from rubric_rm.readers.sources import Source
from rubric_rm.readers.views import PairReader

K = TypeVar("K")
Indices = NDArray[np.intp]
Hashes = NDArray[np.uint64]
_BATCH_ROWS = 64
_REPEATS = {"duplicate": "repeats", "contradictory": "has the opposite label of", "near_duplicate": "nearly repeats"}
_SPLIT_KEYS = ("opening", "two_turns", "whole", "length")
_FACTS = ("content", "draw", *_SPLIT_KEYS, "lesser_won", "is_model_labelled", "origin", "tokens")
_MANY, _FEWEST_GROUPS = 20, 40


class Pool:
    """Each pair's seeded hashes, as columns.

    `content` is the same for a pair in either order and with either label, which `lesser_won` tells apart. `draw` is a
    second such hash.
    """

    def __init__(self, file: IO[bytes], seed: int) -> None:
        self._file = file
        self._seed = xxhash.xxh3_64_intdigest(str(seed).encode())
        self._ends = array("Q", [0])
        self._facts = array("Q")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def place(self, row: Row) -> tuple[int, ...]:
        """Put the row's better response on the side that its content draws, and return its hashes for `add`."""
        pair, seed = row.pair, self._seed
        a, b, prompt = _digest(pair.a, seed), _digest(pair.b, seed), _digest(pair.conversation, seed)
        for extra in (*pair.images, pair.rubric) if pair.images or pair.rubric else ():
            prompt = xxhash.xxh3_64_intdigest((extra or "").encode(), prompt)
        if pair.reference:
            prompt = xxhash.xxh3_64_intdigest(pair.reference.encode(), prompt)
        both = xxhash.xxh3_128_intdigest(b"%x %x %x" % (prompt, min(a, b), max(a, b)), seed)
        draw, content = divmod(both, 1 << 64)
        if (pair.winner == "A") != draw & 1:
            row.pair = pair.swapped()
        keys = split_keys(pair.conversation, pair.images, seed)
        return content, draw, *keys, (a < b) == (pair.winner == "A"), row.is_model_labelled

    def add(self, row: Row, hashes: tuple[int, ...], origin: int, tokens: int) -> None:
        pair = row.pair
        turns = list(map(tuple, pair.conversation + pair.a + pair.b))
        ends = len(pair.conversation), len(turns) - len(pair.b)
        of_pair = pair.winner, pair.images, pair.rubric, pair.reference
        of_row = row.place, row.source, row.id, row.weight, row.rubric_saw_label
        size = self._file.write(marshal.dumps((turns, ends, of_pair, of_row)))
        self._ends.append(self._ends[-1] + size)
        self._facts.extend((*hashes, origin, tokens))

    def columns(self) -> dict[str, NDArray[np.uint64]]:
        """Call this once all pairs are added, before any is fetched."""
        self._file.flush()
        return dict(zip(_FACTS, np.frombuffer(self._facts, np.uint64).reshape(-1, len(_FACTS)).T, strict=True))

    def __getitem__(self, index: Any) -> Row:
        start = self._ends[index]
        stored = os.pread(self._file.fileno(), self._ends[index + 1] - start, start)
        plain, (shared, first), of_pair, of_row = marshal.loads(stored)
        turns = tuple(map(Message._make, plain))
        return Row(Pair(turns[:shared], turns[shared:first], turns[first:], *of_pair), *of_row)


def _digest(turns: tuple[Message, ...], seed: int) -> int:
    for role, content in turns:
        seed = xxhash.xxh3_64_intdigest(content.strip().encode(), seed ^ ord(role[0]))
    return seed


@dataclass
class Selection:
    """`prepare`'s two passes. `take` pools the pairs that pass the checks which need no other pair. `choose` then
    decides among them, and `write` audits and writes those that are kept.
    """

    pool: Pool
    ledger: Ledger
    drop_sources: Collection[str]
    special_tokens: str
    counter: TokenCounter | None
    max_tokens: int | None
    both_orders: bool
    benchmarks: Benchmarks
    drop_overlap: bool
    near_duplicates: str
    progress: Progress

    def __post_init__(self) -> None:
        self.extra_columns, self.sources_dropped = set[str](), set[str]()
        self._trimmed, self._winners = Counter[str](), Counter[str | None]()
        # Benchmark names: those that pooled pairs overlap with, and how many pairs were dropped for each.
        self._overlapping, self._overlap_dropped = dict[int, tuple[str, ...]](), Counter[str]()
        self._audit, self._signatures = Audit(), NearDuplicates()

    def take(self, reader: PairReader, origin: int) -> None:
        trimmer = (
            None if self.special_tokens == "escape" else Trimmer(self.counter.special_tokens if self.counter else ())
        )
        batch: list[tuple[Row, tuple[str, ...]]] = []
        for item in reader:
            if isinstance(item, Rejection):
                self.ledger.drop(item.place, item.reason, item.detail)
                continue
            try:
                batch.append((item, self._screen(item, trimmer)))
            except Unusable as problem:
                self.ledger.drop(item.place, problem.reason, problem.detail)
            if len(batch) == _BATCH_ROWS:
                self._pool(batch, origin)
                batch = []
                self.progress(f"Reading {reader.source.name}", reader.rows_read, None)
        if batch:
            self._pool(batch, origin)

    def _screen(self, row: Row, trimmer: Trimmer | None) -> tuple[str, ...]:
        """The benchmarks that a row to keep overlaps with."""
        if row.source in self.drop_sources:
            self.sources_dropped.add(row.source)
            raise Unusable("dropped_source", f"The source {row.source!r} was left out.")
        if trimmer and (pair := trimmer.trimmed(row.pair)) is not row.pair:
            if self.special_tokens == "drop":
                raise Unusable("special_token", "A response holds a chat-template token.")
            row.pair = pair
            self._trimmed[row.source] += 1
        matches = self.benchmarks.matches(row.pair.conversation) if self.benchmarks.names else {}
        if matches and self.drop_overlap:
            self._overlap_dropped.update(matches.keys())
            raise Unusable("benchmark_overlap", f"The prompt is also at {next(iter(matches.values()))}.")
        return tuple(matches)

    def _pool(self, batch: list[tuple[Row, tuple[str, ...]]], origin: int) -> None:
        hashes = [self.pool.place(row) for row, _ in batch]
        lengths = [0] * len(batch)
        if self.counter:
            lengths = self.counter.count([row.pair for row, _ in batch])
            if self.both_orders:
                lengths = list(map(max, lengths, self.counter.count([row.pair.swapped() for row, _ in batch])))
        for (row, overlaps), its_hashes, length in zip(batch, hashes, lengths, strict=True):
            if self.max_tokens and length > self.max_tokens:
                self.ledger.drop(row.place, "too_long", f"The prompt has {length:,} tokens, over {self.max_tokens:,}.")
                continue
            if overlaps:
                self._overlapping[len(self.pool)] = overlaps
            if self.near_duplicates != "skip":
                self._signatures.add(row.pair)
            if row.pair.images or row.pair.rubric or row.pair.reference:
                self.extra_columns |= extra_columns(row.pair, row.rubric_saw_label)
            self.pool.add(row, its_hashes, origin, length)

    @property
    def kept(self) -> Indices:
        return np.flatnonzero(self._keep)

    @property
    def is_model_labelled(self) -> bool:
        return bool(self._facts["is_model_labelled"][self._keep].any())

    def kept_by_source(self, sources: int) -> list[int]:
        return [int(n) for n in np.bincount(self._facts["origin"][self._keep].astype(np.intp), minlength=sources)]

    def choose(self, sources: Sequence[Source]) -> None:
        """Repeats go before counts are taken, so that a source gives as many pairs as were asked of it."""
        self._facts, self._keep = self.pool.columns(), np.ones(len(self.pool), bool)
        for index, reason, other in repeats(self._facts):
            self._drop_repeat(index, reason, other)
        self.progress("Searching for repeats", 0, None)
        self._near = self._signatures.find(self.kept) if self.near_duplicates == "drop" else {}
        for index, other in self._near.items():
            self._drop_repeat(index, "near_duplicate", other)
        for origin, quota in enumerate(_quotas(sources, self.kept_by_source(len(sources)))):
            candidates = np.flatnonzero(self._keep & (self._facts["origin"] == origin))
            for index in np.sort(candidates[np.argsort(self._facts["draw"][candidates])][quota:]).tolist():
                self._drop(index, "not_sampled", f"The mix takes {quota:,} pairs from this source.")
        if self.near_duplicates == "report":
            self._near = self._signatures.find(self.kept)

    def write(self, writer: DatasetWriter, validation: float) -> None:
        # Ordered by hash, the first rows of a mix are a fair sample of it.
        kept = self.kept[np.argsort(self._facts["content"][self._keep])]
        is_held_out = _held_out(split_groups(np.stack([self._facts[key][kept] for key in _SPLIT_KEYS], 1)), validation)
        writer.write("train", self._examples(kept[~is_held_out], "train"))
        writer.write("validation", self._examples(kept[is_held_out], "validation"))

    def findings(self) -> dict[str, Any]:
        overlap = Counter(name for index, names in self._overlapping.items() if self._keep[index] for name in names)
        overlap += self._overlap_dropped
        return {
            "pairs": len(self.kept),
            "a_wins": round(self._winners["A"] / self._winners.total(), 4),
            **self._audit.findings(),
            "tokens": spread(self._facts["tokens"][self._keep]) if self.counter else None,
            "duplicates": self.ledger.counts["duplicate"],
            "contradictory": self.ledger.counts["contradictory"],
            "near_duplicates": None if self.near_duplicates == "skip" else len(self._near),
            "near_duplicates_dropped": self.near_duplicates == "drop",
            "overlap": {name: overlap[name] for name in self.benchmarks.names},
            "overlap_dropped": self.drop_overlap,
            "trimmed": dict(self._trimmed),
        }

    def _drop(self, index: int, reason: str, detail: str) -> None:
        self._keep[index] = False
        self.ledger.drop(self.pool[index].place, reason, detail)

    def _drop_repeat(self, index: int, reason: str, other: int) -> None:
        self._drop(index, reason, f"The pair {_REPEATS[reason]} {self.pool[other].place}.")

    def _examples(self, indices: Indices, split: str) -> Iterator[Example]:
        for done, index in enumerate(indices.tolist()):
            if done % 256 == 0:
                self.progress(f"Writing {split}", done, len(indices))
            row = self.pool[index]
            self._audit.add(row)
            for pair in (row.pair, row.pair.swapped()) if self.both_orders else (row.pair,):
                self._winners[pair.winner] += 1
                yield Example(pair, row.source, row.id, row.weight, None, row.rubric_saw_label)


def repeats(facts: Mapping[str, Hashes]) -> Iterator[tuple[int, str, int]]:
    """Each pair to drop as a `duplicate` or as `contradictory`, with a pair that it repeats or contradicts.

    Copies of a pair vote, as when each rater has a row. The first of the majority stays; an even vote keeps none.
    A judge's label counts only where no copy has a label of the data's own.
    """
    content, lesser_won, is_own = facts["content"], facts["lesser_won"], facts["is_model_labelled"] == 0
    order = np.argsort(content, kind="stable")
    _, starts, sizes = np.unique(content[order], return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        copies = order[start : start + size]
        copies = copies[np.argsort(~is_own[copies], kind="stable")]
        votes = np.bincount(lesser_won[copies].astype(int), is_own[copies] == is_own[copies[0]], minlength=2)
        few, many = (copies[lesser_won[copies] == label].tolist() for label in np.argsort(votes, kind="stable"))
        yield from ((index, "contradictory", many[0]) for index in few)
        if votes[0] == votes[1]:
            yield from ((index, "contradictory", few[0]) for index in many)
        else:
            yield from ((index, "duplicate", many[0]) for index in many[1:])


def _quotas(sources: Sequence[Source], available: Sequence[int]) -> list[int]:
    """How many pairs to take from each source. Weights give the largest mix in their ratio that repeats no pair."""
    weighted = any(source.share for source in sources)
    shares = [0.0 if source.count or not weighted else source.share or 1.0 for source in sources]
    scale = min((count / share for count, share in zip(available, shares, strict=True) if share), default=0.0)
    return [
        min(count, round(share * scale) if share else source.count or count)
        for source, share, count in zip(sources, shares, available, strict=True)
    ]


def split_keys(conversation: Sequence[Message], images: Sequence[str] = (), seed: int = 0) -> tuple[int, ...]:
    """Hashes of the first image or else the first user turn, of two user turns and of the whole; then the length."""
    # Case and spacing do not make another prompt.
    asked = [text.lower().encode().translate(None, b" \t\r\n") for role, text in conversation if role == "user"]
    opening = xxhash.xxh3_64_intdigest(images[0].lower().encode() if images else b"".join(asked[:1]), seed)
    two_turns = xxhash.xxh3_64_intdigest(b"\0".join(asked[:2]), opening)
    whole = _digest((*conversation, *(Message("image", image) for image in images[1:])), opening)
    return opening, two_turns, whole, len(conversation)


def split_groups(keys: Any) -> Hashes:
    """For rows with these `split_keys`, numbers that are equal for those which must stay in one split.

    Conversations that open alike go together, since one often holds the other's response. But the steps of a dialogue
    all differ in length. So many of equal length show an opening such as "Hi" or a fixed instruction, and if that takes
    up much of the data, they are told apart by what follows it.
    """
    groups, two_turns, whole, lengths = np.asarray(keys, np.uint64).reshape(-1, len(_SPLIT_KEYS)).T
    _, distinct = np.unique(whole, return_index=True)
    for finer in (two_turns, whole):
        names, sizes = np.unique(groups[distinct], return_counts=True)
        for name in names[sizes > max(_MANY, len(distinct) / _FEWEST_GROUPS)]:
            own = distinct[groups[distinct] == name]
            if len(own) > _MANY * len(np.unique(lengths[own])):
                groups = np.where(groups == name, finer, groups)
    return groups


def first_of_group(prompts: Mapping[K, tuple[int, ...]]) -> dict[K, K]:
    """For each prompt, given with its `split_keys`, the first of those that must share its split."""
    firsts: dict[int, K] = {}
    groups = split_groups([*prompts.values()]).tolist()
    return {prompt: firsts.setdefault(group, prompt) for prompt, group in zip(prompts, groups, strict=True)}


def _held_out(groups: Hashes, share: float) -> NDArray[np.bool_]:
    """Which pairs are for validation: those of `share` of the groups."""
    names = np.unique(groups)
    return np.asarray(groups < names[min(round(share * len(names)), len(names) - 1)], dtype=bool)
