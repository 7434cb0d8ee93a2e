"""From the bytes that a caller sends to a request of OpenRLHF, NeMo Gym or the plain routes, within limits."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from rubric_rm.core.episode import Episode, as_json
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_response, read_turns
from rubric_rm.core.pair import Prompt
from rubric_rm.core.parts import IMAGE_PART, image_parts
from rubric_rm.core.rubric import row_rubric
from rubric_rm.judging.grader import Mode
from rubric_rm.policy_rewards.base import warn_once
from rubric_rm.policy_rewards.config import LARGEST_COHORT

T = TypeVar("T")
Body = TypeVar("Body", bound="_Request")
# Without `fail_fast`, each wrong item would cost an error of its own.
_Several = Annotated[list[T], Field(max_length=10_000, fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_Said = str | _Several[dict[str, Any]]
_COORDINATES = ("_ng_group_id", "_ng_group_attempt", "_ng_task_index", "_ng_rollout_index")
# A caller's own names for a request, which say nothing to a judge.
_HARMLESS = {"id", "uuid", "dataset", "source", "metadata", "agent_ref"}
# Some part of what opens a turn in each chat template. Reading a turn costs far more than finding one.
_TURN_MARKS, _MOST_TURN_MARKS = ("<|", "<｜", "_turn>", "_utterance>", "INST]", "_PROMPT]"), 400_000
# Every call to the judge holds its own copy of the prompt. A turn counts as some characters, for the work it takes.
_MOST_COPIED, _TURN_COST = 64 << 20, 256
_MOST_VOTES = 16


class Refusal(Exception):
    """Ends a request with an HTTP status and a message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def as_bad_request() -> Iterator[None]:
    """Elsewhere a RubricRMError is about the judge, and gets a 503."""
    try:
        yield
    except RubricRMError as error:
        raise Refusal(422, str(error)) from None


class Limits(NamedTuple):
    """Parsed, an empty object takes 25 times its bytes, so a limit on bytes alone does not bound memory."""

    size: int
    containers: int
    fields: int
    values: int = 3_000_000  # Gym's rollouts carry a number or three for each token


USUAL = Limits(16 << 20, 200_000, 400_000)
# Gym sends a line about every rollout of a collection in one request.
WHOLE_COLLECTION = Limits(64 << 20, 1_000_000, 3_000_000)
_PATIENCE_S, _LEAST_PROGRESS = 3.0, 16 << 10
# Only a few large bodies are received at once, and the network holds back the rest.
_LARGE, _LARGE_AT_ONCE = 1 << 20, asyncio.Semaphore(8)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[,:'))


async def read_json(request: web.Request, limits: Limits = USUAL) -> Any:
    """aiohttp decompresses the body, and holds it to its size."""
    if limits is not USUAL:
        request = request.clone(client_max_size=limits.size)
    length = request.content_length or math.inf
    try:
        if limits.size < length < math.inf:
            raise web.HTTPRequestEntityTooLarge(limits.size)
        if request.content.is_eof():
            body = await request.read()
        elif length <= _LARGE and "Content-Encoding" not in request.headers:
            body = await _receive(request)
        else:
            async with _LARGE_AT_ONCE:
                body = await _receive(request)
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(413, f"The body is over {limits.size >> 20} MiB. Send fewer or shorter responses.") from None
    except (web.RequestPayloadError, HttpProcessingError):
        request.content.feed_eof()  # or aiohttp would read on, and log the same error as its own
        raise Refusal(400, "The body broke off, or its compression is damaged. Send it again.") from None
    _check_items(body, limits)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON ({error}).") from None


async def _receive(request: web.Request) -> bytes:
    """The first wait never counts as a stall, since this process may have been too busy to listen."""
    reading, received = asyncio.ensure_future(request.read()), -math.inf
    try:
        while request.content.total_bytes >= received + _LEAST_PROGRESS:
            received = request.content.total_bytes
            if (await asyncio.wait([reading], timeout=_PATIENCE_S))[0]:
                return reading.result()
    finally:
        reading.cancel()
    raise Refusal(408, f"The upload stalled for {_PATIENCE_S:g} s after {received:,} bytes. Try again.")


def _check_items(body: bytes, limits: Limits) -> None:
    """Count without parsing. Brackets and commas inside strings are text, and a long response has many."""
    if len(body) <= limits.containers:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') <= 2 * limits.values:
        outside = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        values, fields = outside.count(b","), outside.count(b":")
        if values <= limits.values and fields <= limits.fields and len(outside) - values - fields <= limits.containers:
            return
    raise Refusal(
        413,
        f"The body has over {limits.containers:,} objects and lists, {limits.fields:,} fields or {limits.values:,} "
        "values. Split it.",
    )


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in _HARMLESS and not name.startswith("_ng_")]

    @property
    def is_from_gym(self) -> bool:
        """Gym sends every column of a row, and adds fields of its own."""
        return any(name == "agent_ref" or name.startswith("_ng_") for name in self.model_extra or ())


class Asked(_Request):
    """What may stand beside a prompt. A rubric is in any layout that `Rubric.of` reads, under either name."""

    rubric: Any = None
    rubrics: Any = None
    reference: Any = None
    images: _Several[str] | None = None

    @property
    def criteria(self) -> Any:
        return row_rubric({"rubric": self.rubric, "rubrics": self.rubrics}, "The request")

    async def _prompt(self, said: Any, place: str, **opening: Any) -> Prompt:
        """No folder is given for the images, so no request can have a file read."""
        if not said and not isinstance(said, str):
            raise RubricRMError(f"`{place}` holds no message, so the judge would not see the prompt.")
        turns = read_turns({"input": said, **opening}, place=f"`{place}`")
        reference = (self.reference or None) if isinstance(self.reference, str | None) else as_json(self.reference)
        parts = sum(turn.content.count(IMAGE_PART) for turn in turns)
        if len(images := [*image_parts(said if parts else None), *(self.images or ())]) < parts:
            raise RubricRMError(f"`{place}` has an image part without its image. Give that as a data URI.")
        if images:
            return await asyncio.to_thread(Prompt.of, turns, images, None, reference, folders=())
        return Prompt(turns, reference=reference)


class _Plain(Asked):
    prompt: _Said

    async def read(self) -> Prompt:
        return await self._prompt(self.prompt, "prompt")


class JudgePair(_Plain):
    a: Annotated[_Said, Field(validation_alias=AliasChoices("a", "response_a"))]
    b: Annotated[_Said, Field(validation_alias=AliasChoices("b", "response_b"))]
    both_orders: bool = True
    probabilities: bool = True
    votes: Annotated[int, Field(ge=1, le=_MOST_VOTES)] = 1


class GradeResponse(_Plain):
    response: _Said
    mode: Mode | None = None


class GetReward(_Request):
    query: _Texts
    prompts: _Texts
    labels: list[Any] | None = None
    rubrics: list[Any] | None = None

    def check_size(self, most_samples: int) -> None:
        lists = (self.prompts, self.labels or self.query, self.rubrics or self.query)
        if any(len(each) != len(self.query) for each in lists):
            raise Refusal(422, "`query`, `prompts`, `labels` and any `rubrics` must be lists of one length.")
        if len(self.query) > most_samples:
            raise Refusal(413, f"The request has over {most_samples} samples. Split it, or raise --max-queue.")
        if sum(prompt.count(mark) for prompt in self.prompts for mark in _TURN_MARKS) > _MOST_TURN_MARKS:
            raise Refusal(413, f"`prompts` hold over {_MOST_TURN_MARKS:,} marks of a chat template. Split the request.")


class _ResponseObject(BaseModel):
    output: _Several[dict[str, Any]]

    def read(self, place: str) -> Episode:
        return read_response(self.output, place=f"`{place}.output`")


class _CreateParams(BaseModel):
    """Its other fields say how the policy was sampled."""

    input: _Said
    instructions: str | None = None
    tools: _Several[Any] | None = None


class Compare(Asked):
    conversation_history: _Several[dict[str, Any]]
    response_objs: Annotated[list[_ResponseObject], Field(max_length=LARGEST_COHORT, fail_fast=True)]
    tools: _Several[Any] | None = None
    principle: str | None = None

    async def read(self) -> tuple[Prompt, Sequence[Episode]]:
        asked = await self._prompt(self.conversation_history, "conversation_history", tools=self.tools)
        size = sum(len(turn.content) + _TURN_COST for turn in asked.conversation)
        size += sum(len(str(text or "")) for text in (self.criteria, self.reference, self.principle))
        if size * len(self.response_objs) > _MOST_COPIED:
            raise Refusal(413, "`conversation_history` is too long for so many responses. Shorten it, or send fewer.")
        return asked, [each.read(f"response_objs.{index}") for index, each in enumerate(self.response_objs)]


class Verify(Asked):
    responses_create_params: _CreateParams
    response: _ResponseObject
    principle: str | None = None
    prompt_id: str | int | None = None
    group: Annotated[str | int | None, Field(alias="_ng_group_id")] = None
    attempt: Annotated[int | None, Field(alias="_ng_group_attempt", ge=0)] = None
    task: Annotated[int | str | None, Field(alias="_ng_task_index")] = None
    rollout: Annotated[int | None, Field(alias="_ng_rollout_index")] = None

    async def read(self) -> tuple[Prompt, Episode]:
        given = self.responses_create_params
        place, opening = "responses_create_params.input", {"instructions": given.instructions, "tools": given.tools}
        return await self._prompt(given.input, place, **opening), self.response.read("response")

    @property
    def is_from_gym(self) -> bool:
        return super().is_from_gym or not self.model_fields_set.isdisjoint(("group", "task", "rollout"))

    @property
    def scope(self) -> Hashable:
        """What sets this group apart from others with the same prompt. Each attempt at a group is its own."""
        names = (("group", self.group), ("task", self.task), ("prompt", self.prompt_id))
        return next((name for name in names if name[1] is not None), None), self.attempt or 0

    @property
    def number(self) -> int | None:
        """A rollout's index names one sample only within a group or a task."""
        return None if self.group is None and self.task is None else self.rollout

    @property
    def echoed(self) -> tuple[str, ...]:
        """The fields that Gym expects back."""
        return ("responses_create_params", "response", *(() if self.group is None else _COORDINATES))


def read_body(fields: Any, schema: type[Body]) -> Body:
    """A field that would not be used is refused, or, among the columns of a row that Gym passes on, named."""
    try:
        body = schema.model_validate(fields)
    except ValidationError as error:
        # Of the ways in which a field may be written, the one that came furthest is the one that was meant.
        problems = error.errors(include_input=False)
        first = max(problems, key=lambda problem: (len(problem["loc"]), problem["type"] == "too_long"))
        place = ".".join(str(step) for step in first["loc"] if "[" not in str(step))
        raise Refusal(422, f"`{place or 'The body'}`: {first['msg']}.") from None
    if unknown := body.unknown:
        if not body.is_from_gym:
            known = ", ".join(field.alias or name for name, field in schema.model_fields.items())
            raise Refusal(422, f"`{unknown[0]:.60}` would not be used. Leave it out, or use one of {known}.")
        warn_once(f"The judge is not shown these columns of NeMo Gym's rows: {', '.join(sorted(unknown)):.300}.")
    return body
