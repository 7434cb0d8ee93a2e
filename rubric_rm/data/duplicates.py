"""Near-duplicate pairs, and prompts that a benchmark also asks, by hashed runs of words without case or punctuation."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence
from zlib import crc32

import numpy as np
import xxhash
from numpy.typing import NDArray

from rubric_rm.core.episode import THINKING
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Message, Pair
from rubric_rm.readers.rows import Rejection
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PromptReader

_SPACES = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
# Chinese, Japanese and Thai put no spaces between words, so each character stands for one.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_WIDE_PUNCTUATION = re.compile(r"[\u00a0\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1a-\uff1f]")
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def word_runs(text: str, length: int) -> NDArray[np.uint64]:
    """One hash for each run of `length` words. A shorter text has a single hash."""
    if not text.isascii():
        text = _UNSPACED.sub(r" \g<0> ", _WIDE_PUNCTUATION.sub(" ", text))
    encoded = text.lower().encode("utf-8", "replace")
    words = encoded.translate(_SPACES).split() or [encoded]
    codes = np.fromiter(map(crc32, words), np.uint64, len(words))
    length = min(length, len(words))
    count = len(words) - length + 1
    runs = codes[:count] * _MIXER
    for offset in range(1, length):
        runs = (runs ^ codes[offset : offset + count]) * _MIXER
    return runs


_BINS = 32
_BIN_STARTS = np.arange(_BINS, dtype=np.uint64) << np.uint64(59)
# The share of word runs that two pairs have in common: on average over the three parts, and in the least alike.
_MEAN_SIMILARITY, _LEAST_SIMILARITY = 0.8, 0.6
_CHUNK = 50_000


class NearDuplicates:
    """MinHash over runs of three words. The prompt and each response have a signature of their own, since pairs that
    share a long prompt are not duplicates for that. One hash function with bins stands in for many, which makes a
    signature a single sort, and the signatures of a million pairs one array.
    """

    def __init__(self) -> None:
        self._signatures = bytearray()

    def add(self, pair: Pair) -> None:
        for part in (pair.conversation, pair.a, pair.b):
            runs = word_runs(" ".join(content for role, content in part if role not in ("system", THINKING)), 3)
            if pair.images:  # the same words about another picture are another pair
                runs ^= np.uint64(xxhash.xxh3_64_intdigest("".join(pair.images).encode()))
            runs.sort()
            # An empty bin borrows from the next one.
            least = runs.take(runs.searchsorted(_BIN_STARTS), mode="wrap")
            self._signatures += (least >> np.uint64(24)).astype(np.uint16).tobytes()

    def find(self, among: NDArray[np.intp]) -> dict[int, int]:
        """Each pair of `among` that is nearly the same as an earlier one, in either order, and that earlier one."""
        signatures = np.frombuffer(self._signatures, np.uint16).reshape(-1, 3, _BINS)
        original = np.full(len(signatures), -1)
        for band in signatures.view(np.uint32).transpose(2, 1, 0):
            prompt, a, b = band[:, among].astype(np.uint64)
            _, first, group = np.unique((prompt << np.uint64(32)) ^ (a + b), return_index=True, return_inverse=True)
            suspects = np.flatnonzero((among[first[group]] != among) & (original[among] < 0))
            for start in range(0, len(suspects), _CHUNK):
                chunk = suspects[start : start + _CHUNK]
                later, earlier = among[chunk], among[first[group[chunk]]]
                for order in ([0, 1, 2], [0, 2, 1]):
                    similarity = (signatures[later] == signatures[earlier][:, order]).mean(axis=2)
                    alike = (similarity.mean(axis=1) >= _MEAN_SIMILARITY) & (
                        similarity.min(axis=1) >= _LEAST_SIMILARITY
                    )
                    original[later[alike]] = earlier[alike]
        return {int(index): int(original[index]) for index in np.flatnonzero(original >= 0)}


_RUN = 8
_CONTAINED = 0.8
# A run of words in more prompts than this belongs to the benchmark's template, not to one question.
_TEMPLATE = 10


class Benchmarks:
    """Finds a benchmark's prompt whatever its case and punctuation, also inside a longer prompt or lightly edited."""

    def __init__(self, sources: Sequence[str]) -> None:
        self.names: list[str] = []
        self._prompts: list[tuple[str, str]] = []
        self._having: dict[int, list[int]] = {}
        seen = set()
        for source in (parse_source(text, split="all") for text in sources):
            name = source.name if source.name not in self.names else f"{source.name} ({len(self.names) + 1})"
            self.names.append(name)
            for row in PromptReader(source, Guidance(rubrics=False, references=False)):
                if isinstance(row, Rejection):
                    raise RubricRMError(f"{row.place}: {row.detail} Mend or remove it.")
                if (name, text := _asked(row.prompt.conversation).strip()) not in seen:
                    seen.add((name, text))
                    for run in set(word_runs(text, _RUN).tolist()):
                        self._having.setdefault(run, []).append(len(self._prompts))
                    self._prompts.append((name, row.place))
        self._having = {run: prompts for run, prompts in self._having.items() if len(prompts) <= _TEMPLATE}
        self._sizes = Counter(prompt for prompts in self._having.values() for prompt in prompts)

    def matches(self, conversation: Sequence[Message]) -> dict[str, str]:
        """The name of each benchmark that asks this, and the place where it does."""
        runs = self._having.keys() & word_runs(_asked(conversation), _RUN).tolist()
        shared = Counter(prompt for run in runs for prompt in self._having[run])
        return dict(self._prompts[at] for at, count in sorted(shared.items()) if count >= _CONTAINED * self._sizes[at])


def _asked(conversation: Sequence[Message]) -> str:
    return "\n".join(content for role, content in conversation if role == "user")
