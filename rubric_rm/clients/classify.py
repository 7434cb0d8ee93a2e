"""A scalar reward model behind `/classify`, which vLLM and SGLang each spell in their own way."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rubric_rm.clients.base import Completion
from rubric_rm.clients.roles import alternating
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.judging.scalar import rewarded

# vLLM applies the chat template itself. SGLang takes rendered `text`, and a vLLM too old for messages `input`.
FIELDS = ("messages", "text", "input")


class Classifier:
    """`weights` is the folder or hub id that the server names, where its tokenizer can be found."""

    def __init__(self, model: str, weights: str, extra: Mapping[str, Any]) -> None:
        self._model, self._weights, self._extra = model, weights, extra
        # The one of FIELDS that the server has answered to.
        self.field: str | None = None

    def trial(self, field: str) -> dict[str, Any]:
        """A request that needs no tokenizer."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
        return self._body(field, chat if field == "messages" else "Hello.")

    def body(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        assert self.field
        chat = list(map(dict, messages))
        return self._body(self.field, chat if self.field == "messages" else self._render(chat))

    def _body(self, field: str, value: Any) -> dict[str, Any]:
        # With its activation, vLLM would squash every large reward to 1.
        settings = {} if field == "text" else {"model": self._model, "use_activation": False}
        if field == "input":
            settings["activation"] = False
        return {name: value for name, value in {field: value, **settings, **self._extra}.items() if value is not None}

    def _render(self, chat: list[dict[str, Any]]) -> str:
        from jinja2 import TemplateError

        for turns in (chat, alternating(chat)):
            try:
                text = self._tokenizer.apply_chat_template(turns, tokenize=False)
                # The server's tokenizer would add a second.
                return str(text.removeprefix(self._tokenizer.bos_token) if adds_bos(self._tokenizer) else text)
            except TemplateError as error:
                reason = error
        raise RubricRMError(f"The chat template of {self._weights} refuses a conversation: {reason}. Mend its turns.")

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self._weights, trust_remote_code=False)
            tokenizer.get_chat_template()
        except Exception as error:  # the hub's client and each tokenizer's reader have errors of their own
            raise RubricRMError(
                f"This server takes rendered text, and no chat template could be loaded from {self._weights!r:.200} "
                f"({type(error).__name__}). Give --judge-model the model's hub id, or its folder on this machine."
            ) from None
        return tokenizer


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def read_classification(body: bytes) -> tuple[list[float], int] | None:
    """The model's outputs and the count of tokens, in either server's reply."""
    try:
        reply = json.loads(body)
        reply = reply[0] if isinstance(reply, list) else reply
        outputs = reply["embedding"] if "embedding" in reply else reply["data"][0]["probs"]
        usage = reply.get("usage") or reply.get("meta_info") or {}
        numbers = [float(output) for output in (outputs if isinstance(outputs, list) else [outputs])]
        return numbers, int(usage.get("prompt_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def read_reward(body: bytes, name: str) -> Completion:
    if (found := read_classification(body)) is None:
        return Completion(failure=Failure.UNREACHABLE, detail="a reply without a reward")
    outputs, tokens = found
    if len(outputs) != 1:
        raise RubricRMError(
            f"{name} gives {len(outputs):,} numbers for a response, and a reward model gives one. Serve a sequence "
            "classifier with one label."
        )
    return rewarded(outputs[0], tokens)
