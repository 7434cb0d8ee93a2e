"""The rows' lengths in tokens, counted in batches, which a fast tokenizer spreads over the cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError

_BATCH = 256
# What a chat template puts around a turn, which is trained on with it.
_TURN_TOKENS = 8


@dataclass(frozen=True)
class Sizes:
    """In tokens. DPO's rows count with both responses in `total`, and with the longer in `longest`."""

    total: int
    longest: int
    longest_target: int


class _Row(NamedTuple):
    place: str
    texts: list[str]
    target: str
    image_tokens: int


class LengthCounter:
    def __init__(self, tokenizer: Any, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._waiting: list[_Row] = []
        self._lengths: list[tuple[int, str]] = []
        self._total = self._longest_target = 0

    def add(self, place: str, texts: list[str], targets: list[str], image_tokens: int) -> None:
        """`texts` are a row's rendered chats, and `targets` the turns among them that SFT learns."""
        self._waiting.append(_Row(place, texts, " ".join(targets), image_tokens))
        if len(self._waiting) == _BATCH:
            self._count()

    def sizes(self) -> Sizes:
        """Refuses rows that are too long."""
        self._count()
        longest, place = max(self._lengths)
        if too_long := sum(length > self._limit for length, _ in self._lengths):
            raise RubricRMError(
                f"{too_long} of {len(self._lengths)} rows are longer than the {self._limit} tokens that --data.max_len "
                f"leaves them; the longest has {longest} ({place}). OpenRLHF would cut them. Raise --data.max_len, or "
                "drop them with `--tokenizer MODEL --max-tokens N` in `rubric-rm prepare` or `distill`."
            )
        return Sizes(self._total, longest, min(self._longest_target + _TURN_TOKENS, longest))

    def _count(self) -> None:
        rows, self._waiting = self._waiting, []
        texts = [text for row in rows for text in (*row.texts, row.target)]
        tokens = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        lengths = map(len, tokens)
        for row in rows:
            own = [next(lengths) + row.image_tokens for _ in row.texts]
            self._lengths.append((max(own), row.place))
            self._total += sum(own)
            self._longest_target = max(self._longest_target, next(lengths))
