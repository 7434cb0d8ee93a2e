"""Find the completion inside an OpenRLHF query.

A query is the decoded prompt and completion. The prompt that comes with it is the whole, never-tokenized one, so the
query need not start with it: the prompt may have been cut on either side, padded, or changed by the tokenizer. The two
are then compared by their skeletons, which hold only what tokenizers leave alone: visible ASCII outside special tokens.
Any doubt costs the completion, and never gets judged text scored.
"""

from __future__ import annotations

import re
import unicodedata

from rubric_rm.core.marks import CONTROL_RUN

_UNSEEN = bytes([*range(33), 127])
# Normalizing takes quadratic time in a run of combining marks, so it is done in pieces.
_PIECE = 128
# The widest ending that survives is the least ambiguous.
_ENDING_WIDTHS = (256, 64, 16)
_LONGEST_STUB = 128
# Any two texts may share a few opening characters by chance.
_SHORTEST_HEAD = 4
# What a cut between the bytes of one character decodes to.
_HALF_CHARACTER = "\ufffd"
_TAG = re.compile(r"<[/|]?\w{1,24}\|?>")
_LANDMARK = re.compile(rb"</\w{1,24}>|\[\[[AB]\]\]")
_LANDMARK_CONTEXT = 48


def extract_completion(query: str, prompt: str) -> str:
    if query.startswith(prompt):
        return query[len(prompt) :]
    shown, given = _NormalisedText(query), _NormalisedText(prompt)
    head = _shared_length(shown.normalised, given.normalised)
    if head < min(_SHORTEST_HEAD, len(given.normalised)):
        head = 0
    ending, certain = _after_ending(shown.normalised, given.normalised)
    if ending or head:
        in_query, in_prompt = (ending, len(given.normalised)) if ending >= head else (head, head)
        start = _follow(query, shown.position(in_query), prompt, given.position(in_prompt))
    else:
        start = _after_stub(query, prompt)
    if not certain and _opens_with_prompt_text(shown.normalised[max(ending, head) :], given, head):
        return ""
    return query[start:]


class _NormalisedText:
    def __init__(self, text: str) -> None:
        # Blanks of the same length keep the positions of all else.
        self.text = CONTROL_RUN.sub(lambda run: " " * len(run[0]), text)
        self._pieces = [_normalised(self.text[start : start + _PIECE]) for start in range(0, len(text), _PIECE)]
        self.normalised = b"".join(self._pieces)

    def position(self, count: int) -> int:
        """Where in the text its first `count` normalised bytes end."""
        position = 0
        for piece in self._pieces:
            if count <= len(piece):
                break
            count -= len(piece)
            position += _PIECE
        while count > 0:
            count -= len(_normalised(self.text[position]))
            position += 1
        return position


def _normalised(text: str) -> bytes:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").translate(None, _UNSEEN)


def _shared_length(first: bytes, second: bytes) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _after_ending(query: bytes, prompt: bytes) -> tuple[int, bool]:
    """Where the prompt ends in a query that kept its end, or 0, and whether it can have ended nowhere else."""
    for width in _ENDING_WIDTHS:
        ending = prompt[-width:]
        if ending and ending in query:
            # Occurrences beyond the prompt's own were written by the model.
            rest = query.split(ending, prompt.count(ending))[-1]
            return len(query) - len(rest), prompt.find(ending) == len(prompt) - len(ending)
    return 0, False


def _after_stub(query: str, prompt: str) -> int:
    """Where a prompt ends that was cut down to a few characters from either of its sides."""
    start = len(query) - len(query.lstrip(_HALF_CHARACTER))
    widths = range(min(_LONGEST_STUB, len(prompt)), 1, -1)
    tail = next((start + width for width in widths if query.startswith(prompt[-width:], start)), 0)
    head = _follow(query, 0, prompt, 0)
    return max(tail, head if head >= _SHORTEST_HEAD else 0)


def _follow(query: str, start: int, prompt: str, offset: int) -> int:
    """Go on from matching positions over what normalising leaves out, such as the chat template's last token."""
    while start < len(query) and offset < len(prompt):
        if query[start] == prompt[offset]:
            start, offset = start + 1, offset + 1
        elif query[start].isspace() or query[start] == _HALF_CHARACTER:
            start += 1
        elif prompt[offset].isspace():
            offset += 1
        else:
            break
    # The cut-off part and the completion may both begin with a tag, whose first characters then belong to the latter.
    tag = _TAG.match(query, max(query.rfind("<", 0, start), 0))
    return tag.start() if tag and tag.start() < start < tag.end() else start


def _opens_with_prompt_text(completion: bytes, prompt: _NormalisedText, matched: int) -> bool:
    """Whether the completion's first closing tag or verdict, with what leads up to it, is in the rest of the prompt.

    If so, the match may have stopped at a character that the tokenizer changed, rather than at the cut.
    """
    landmark = _LANDMARK.search(completion)
    if landmark is None:
        return False
    context = completion[max(landmark.start() - _LANDMARK_CONTEXT, 0) : landmark.end()]
    # A tokenizer that lacks "é" writes its unknown token, and no "e".
    unaccented = prompt.text[prompt.position(matched) :].encode("ascii", "ignore").translate(None, _UNSEEN)
    return context in prompt.normalised[matched:] or context in unaccented
