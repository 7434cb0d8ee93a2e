"""Pairs in the tokens of the model that will be trained: their lengths, and chat-template tokens inside responses.

Escaping such a token keeps it from acting as markup, but a judge can still see it, so it gives the label away just as
before. Only trimming the response or dropping the row removes such a leak.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import CONTROL_TOKEN
from rubric_rm.core.pair import Message, Pair
from rubric_rm.formats import Format
from rubric_rm.formats.render import escape
from rubric_rm.readers.conversations import parted
from rubric_rm.vision import ImageTokens, is_processor, load_tokenizer, render_chat, text_side


class TokenCounter:
    """`tokenizer` is a model folder, a hub id or a loaded tokenizer."""

    def __init__(self, tokenizer: Any, format: Format) -> None:
        self._processor = _load(str(tokenizer)) if isinstance(tokenizer, str | Path) else tokenizer
        self._tokenizer, self._images = text_side(self._processor), ImageTokens(self._processor)
        self._format = format
        name = str(self._tokenizer.name_or_path)
        self.name = Path(name).resolve().name if Path(name).exists() else name
        if not self._processor.chat_template:
            raise RubricRMError(f"The tokenizer {name} has no chat template. Use that of an instruction-tuned model.")
        added = self._tokenizer.added_tokens_decoder.values()
        self.special_tokens = uncommon(sorted({token.content for token in added if token.special}))

    def count(self, pairs: Sequence[Pair]) -> list[int]:
        """The length of each prompt as OpenRLHF will build it."""
        chats = [self._format.chat(pair, self.special_tokens) for pair in pairs]
        if any(pair.images for pair in pairs) and not is_processor(self._processor):
            raise RubricRMError(f"The data has images, which {self.name} cannot see. Give --tokenizer a vision model.")
        try:
            prompts = [
                render_chat(self._processor, chat, len(pair.images), open_turn=True)
                for chat, pair in zip(chats, pairs, strict=True)
            ]
        except Exception as error:  # A chat template is a program, and can raise anything.
            raise RubricRMError(
                f"The chat template of {self.name} refuses the format {self._format.name} ({error}). "
                "Choose another --format or --tokenizer."
            ) from None
        encoded = self._tokenizer(prompts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            len(ids) + self._images.count(pair.images) for ids, pair in zip(encoded["input_ids"], pairs, strict=True)
        ]

    def count_row(self, pair: Pair, target: str) -> int:
        """The length of the prompt and the target together, which --data.max_len has to cover."""
        chat = [*self._format.chat(pair, self.special_tokens), {"role": "assistant", "content": target}]
        text = render_chat(self._processor, chat, len(pair.images), open_turn=False)
        tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return len(tokens) + self._images.count(pair.images)


def token_counter(tokenizer: Any, max_tokens: int | None, format: Format) -> TokenCounter | None:
    if max_tokens and tokenizer is None:
        raise RubricRMError("--max-tokens needs a tokenizer to count with. Pass --tokenizer MODEL.")
    return None if tokenizer is None else TokenCounter(tokenizer, format)


def _load(name: str) -> Any:
    try:
        return load_tokenizer(name, trust_remote_code=False)
    except Exception as error:  # The library passes on errors of many kinds from the network and from each file type.
        raise RubricRMError(
            f"Cannot load the tokenizer {name}: {' '.join(str(error).split()):.300} Give --tokenizer a model folder or "
            "a hub id, and set HF_TOKEN for a gated model."
        ) from None


_ROLE_NAME = re.compile(r"(?:system|user|assistant|model)?\s*")


def uncommon(tokens: Sequence[str]) -> tuple[str, ...]:
    """Those of `tokens` that formats would not escape by themselves."""
    return tuple(token for token in tokens if len(token.strip()) > 1 and escape(token) == token)


class Trimmer:
    """Ends a response where its generator should have: at the first role or end token."""

    def __init__(self, tokens: Sequence[str] = ()) -> None:
        self._token = re.compile("|".join((CONTROL_TOKEN, *map(re.escape, tokens))))

    def trimmed(self, pair: Pair) -> Pair:
        """`pair` itself if it needs no trimming. Raises `Unusable` if nothing is left to compare."""
        a, b = self._side(pair.a, pair), self._side(pair.b, pair)
        if a is pair.a and b is pair.b:
            return pair
        left = parted(pair.conversation, a, b, pair.winner)
        return replace(pair, conversation=left.conversation, a=left.a, b=left.b)

    def _side(self, turns: tuple[Message, ...], pair: Pair) -> tuple[Message, ...]:
        for index, (role, text) in enumerate(turns):
            start = 0
            for match in self._token.finditer(text):
                # A token that the user asks about is the subject, and <s>...</s> is HTML.
                is_html = match[0] in ("<s>", "</s>") and "<s>" in text and "</s>" in text
                if is_html or any(match[0] in turn.content for turn in pair.conversation):
                    continue
                said = text[start : match.start()]
                if not _ROLE_NAME.fullmatch(said):
                    return (*turns[:index], Message(role, said.rstrip()))
                # So far there is only a header, such as "<|im_start|>assistant".
                header = re.compile(r"(?:(?:assistant|model)\b)?\s*").match(text, match.end())
                start = header.end() if header else match.end()
            if start:
                return (*turns[:index], Message(role, text[start:]))
        return turns
