"""The pairs read so far, and which of them are kept.

Their text waits on disk, so that memory holds a few numbers for each. Every choice follows from their seeded hashes,
and not from their order.
"""

from __future__ import annotations

import marshal
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from rubric_rm.core.pair import Message, Pair
from rubric_rm.readers import Row
from rubric_rm.readers.sources import Source

Indices = NDArray[np.intp]
_FACTS = ("content", "draw", "opening", "prompt", "lesser_won", "origin", "tokens")


class Pool:
    """Each pair's seeded hashes, as columns.

    `content` is the same for a pair in either order and with either label, which `lesser_won` tells apart. `draw` is a
    second such hash. `opening` covers the first image or else the first user turn, and `prompt` the whole shared
    conversation.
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
        opening = pair.images[0] if pair.images else next(text for role, text in pair.conversation if role == "user")
        # Case and spacing do not make another prompt.
        opening_hash = xxhash.xxh3_64_intdigest(opening.lower().encode().translate(None, b" \t\r\n"), seed)
        return content, draw, opening_hash, prompt, (a < b) == (pair.winner == "A")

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


Hashes = NDArray[np.uint64]


def repeats(content: Hashes, lesser_won: Hashes) -> Iterator[tuple[int, str, int]]:
    """Each pair to drop as a `duplicate` or as `contradictory`, with a pair that it repeats or contradicts.

    Copies of a pair vote, as when each rater has a row. The first of the majority stays; an even vote keeps none.
    """
    order = np.argsort(content, kind="stable")
    _, starts, sizes = np.unique(content[order], return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        copies = order[start : start + size]
        few, many = sorted((copies[lesser_won[copies] == label].tolist() for label in (0, 1)), key=len)
        yield from ((index, "contradictory", many[0]) for index in few)
        if len(few) == len(many):
            yield from ((index, "contradictory", few[0]) for index in many)
        else:
            yield from ((index, "duplicate", many[0]) for index in many[1:])


def quotas(sources: Sequence[Source], available: Sequence[int]) -> list[int]:
    """How many pairs to take from each source. Weights give the largest mix in their ratio that repeats no pair."""
    weighted = any(source.share for source in sources)
    shares = [0.0 if source.count or not weighted else source.share or 1.0 for source in sources]
    scale = min((count / share for count, share in zip(available, shares, strict=True) if share), default=0.0)
    return [
        min(count, round(share * scale) if share else source.count or count)
        for source, share, count in zip(sources, shares, available, strict=True)
    ]


def beyond_quota(candidates: Indices, draw: Hashes, quota: int) -> Indices:
    return np.sort(candidates[np.argsort(draw[candidates])][quota:])


def held_out(opening: Hashes, prompt: Hashes, share: float) -> NDArray[np.bool_]:
    """Which pairs are for validation: those of `share` of the prompts.

    Conversations that open alike go together, since one often holds the other's response. Where nearly all open
    alike, as under a fixed instruction, the whole conversation counts as the prompt.
    """
    groups = opening if 20 * len(np.unique(opening)) >= len(np.unique(prompt)) else prompt
    prompts = np.unique(groups)
    return np.asarray(groups < prompts[min(round(share * len(prompts)), len(prompts) - 1)], dtype=bool)
