"""A judge that checks one response against reference answers."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rubric_rm.clients import Completion, Request
from rubric_rm.clients.loop import on_client_loop, run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.marks import is_blank, without_thinking
from rubric_rm.core.pair import Message, Turns
from rubric_rm.formats.inert import make_inert
from rubric_rm.formats.layout import inert_turns
from rubric_rm.formats.registry import read_text_file
from rubric_rm.judging.asking import Answer
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.calls import TEXT_FAILURES, JudgeCalls, model_asker
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Response, Said, read_response
from rubric_rm.policy_rewards.turns import TOOL_RESULT, read_conversation
from rubric_rm.policy_rewards.verifier.markup import PLACEHOLDER, forgeries, read_judgment
from rubric_rm.policy_rewards.verifier.math_check import MathCheck
from rubric_rm.rewards.scoring import Score

_TEMPLATE = Path(__file__).parents[1] / "verifier_template.txt"
_MAY_BE_CHANCE = (Failure.UNPARSABLE.value, Failure.TRUNCATED.value)

ExtraKeys = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`correct` is None where the judge failed, for the reason in `failure`.

    `decided_by` is "judge", "math_verify", "empty" for a response without an answer, or "broke_judge" for one that
    caused the `failure`. Both of those are wrong.
    """

    correct: bool | None
    decided_by: str
    failure: str | None = None
    judge_prompt: list[dict[str, str]] = field(default_factory=list)
    judge_output: str = ""
    tokens: int = 0


class Verifier:
    """Asks whether a response gives a reference answer.

    >>> Verifier(Judge.load("http://localhost:8000/v1")).verify("What is 7 x 8?", "It is 56.", "56").correct
    True

    With `log_dir` in the config each sample is logged there. `extra_keys` is given its record, and returns more keys.
    """

    def __init__(
        self, judge: Judge, config: PolicyRewardConfig | None = None, *, extra_keys: ExtraKeys | None = None
    ) -> None:
        self.judge, self.config = judge, config or PolicyRewardConfig()
        if not isinstance(judge, Judge) or judge.is_scalar:
            raise RubricRMError("A verifier asks a language model a question of its own. Give it a Judge.")
        self._asker, self._sampling = model_asker(judge, self.config)
        self._template = read_template(self.config)
        self._forgeries = forgeries(self._template)
        self._calls = JudgeCalls(judge, self.config)
        self._math = MathCheck() if self.config.math_verify else None
        self._log = SampleLog(Path(self.config.log_dir)) if self.config.log_dir else None
        self._extra_keys = extra_keys

    def verify(self, prompt: Turns, response: Said, reference: object) -> Verification:
        """`reference` is one answer, or a list of which any is right. Raises RubricRMError in a lasting outage."""
        return run_sync(self._verify(prompt, response, reference))

    async def averify(self, prompt: Turns, response: Said, reference: object) -> Verification:
        """`verify`, to be awaited."""
        return await on_client_loop(self._verify(prompt, response, reference))

    async def areward(self, prompt: Turns, response: Response, reference: object) -> Score:
        """`averify` as a trainer wants it: 1 or 0, with figures to log. A failure gives 0."""
        return as_score(await self.averify(prompt, response, reference))

    @property
    def outage(self) -> str | None:
        """What is wrong, while the judge has given nothing usable for `outage_timeout_s`."""
        return self._calls.outage

    async def _verify(self, prompt: Turns, response: Said, reference: object) -> Verification:
        conversation, references = read_conversation(prompt), read_references(reference)
        answer = read_response(response).answer
        if is_blank(answer):
            result = Verification(correct=False, decided_by="empty")
        else:
            try:
                result = await asyncio.wait_for(
                    self._ask(conversation, answer, references), self.config.judge_timeout_s
                )
            except asyncio.TimeoutError:
                result = Verification(correct=None, decided_by="judge", failure=self._calls.timed_out().failure)
        if result.failure:
            self._calls.require_judge()
        if self._log:
            record = {
                "prompt": [turn._asdict() for turn in conversation],
                "response": answer,
                "references": references,
                "GRM_prompt": result.judge_prompt,
                "GRM_response": result.judge_output,
                "GRM_score": float(bool(result.correct)),
                "decided_by": result.decided_by,
                "failure": result.failure,
            }
            self._log.write({**record, **(self._extra_keys(record) if self._extra_keys else {})})
        return result

    async def _ask(self, conversation: tuple[Message, ...], answer: str, references: list[str]) -> Verification:
        if self._math and await self._math.matches(answer, references):
            return Verification(correct=True, decided_by="math_verify")
        messages = self._messages(conversation, answer, references)
        asked = await self._send(messages, conversation)
        result = Verification(
            correct=asked.value,
            decided_by="judge",
            failure=asked.failure,
            judge_prompt=messages,
            judge_output=asked.completion.full_text,
            tokens=asked.tokens,
        )
        # One unreadable reply may be chance, while an overflow or a refusal would only happen again.
        if asked.failure not in TEXT_FAILURES or (asked.calls == 1 and asked.failure in _MAY_BE_CHANCE):
            return result
        # If the judge can check the reference itself, then it is the response that it cannot.
        control = await self._send(self._messages(conversation, references[0], references), conversation)
        result = replace(result, tokens=asked.tokens + control.tokens)
        return result if control.failure else replace(result, correct=False, decided_by="broke_judge")

    def _messages(self, conversation: tuple[Message, ...], answer: str, references: list[str]) -> list[dict[str, str]]:
        listed = references[0] if len(references) == 1 else "\n".join(f"- {text}" for text in references)
        tokens = self.judge.client.special_tokens()
        question = self._template.replace(PLACEHOLDER, make_inert(listed, tokens))
        # Servers refuse a tool turn that answers no call of their own form.
        turns = [Message("user", f"{TOOL_RESULT} {t.content}") if t.role == "tool" else t for t in conversation]
        dialogue = inert_turns([*turns, Message("assistant", self._forgeries.sub(r"\g<0>\\", answer))], tokens)
        return [turn._asdict() for turn in (*dialogue, Message("user", question))]

    async def _send(self, messages: list[dict[str, str]], conversation: tuple[Message, ...]) -> Answer[bool]:
        request = partial(Request, messages, self._sampling)
        return await self._calls.ask(lambda slot: self._asker.ask(request, _read, slot=slot), conversation)


def read_template(config: PolicyRewardConfig) -> str:
    path = config.verifier_template or str(_TEMPLATE)
    text = read_text_file(path, "verifier template").strip()
    if PLACEHOLDER not in text:
        raise RubricRMError(f"The verifier template {path} does not show the reference. Put {PLACEHOLDER} in it.")
    return text


def read_references(label: object) -> list[str]:
    """Only a real list is several references: the text "[1, 2]" is one, and may be an interval."""
    given = label if isinstance(label, list | tuple) else [label]
    texts = [_as_text(item) for item in given if item is not None and item == item]  # a table's blank cell is NaN
    if references := [text.strip() for text in texts if text.strip()]:
        return references
    raise RubricRMError(f"The reference is {label!r:.60}. Give an answer or a list of them, in --data.label_key.")


def _as_text(reference: object) -> str:
    is_json = isinstance(reference, bool | list | tuple | dict)
    return json.dumps(reference, ensure_ascii=False, default=str) if is_json else str(reference)


def as_score(result: Verification) -> Score:
    logs = {
        "accuracy": float(bool(result.correct)),
        "failure_rate": float(result.failure is not None),
        "math_verified": float(result.decided_by == "math_verify"),
        "judge_tokens": float(result.tokens),
    }
    return Score(logs["accuracy"], logs["accuracy"], logs)


def _read(completion: Completion) -> bool | None:
    # The last judgment counts, and in an output that was cut short it may be a draft.
    return None if completion.failure else read_judgment(without_thinking(completion.full_text, completion.prompt))


_VERSION = 1


class SampleLog:
    def __init__(self, folder: Path) -> None:
        # Workers on several nodes share the folder, and appending to one file over NFS would tear lines.
        self._path = folder.expanduser() / f"samples-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.jsonl"

    def write(self, record: Mapping[str, Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"version": _VERSION, **record}, default=str) + "\n")
        except OSError as error:
            raise RubricRMError(f"Cannot write to {self._path}: {error.strerror}. Choose another log_dir.") from None
