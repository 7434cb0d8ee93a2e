"""Which pairs are kept, and in which split. All of it follows from their seeded hashes, not from their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from rubric_rm.data.preparing.pool import Indices
from rubric_rm.readers.sources import Source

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
