"""The request bodies of OpenRLHF, NeMo Gym and the plain routes. Fields that are not named here are ignored."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from rubric_rm.core.pair import Message, Prompt
from rubric_rm.core.rubric import row_rubric
from rubric_rm.policy_rewards.config import LARGEST_COHORT
from rubric_rm.policy_rewards.responses import Response
from rubric_rm.serving.admission import Refusal
from rubric_rm.serving.items import Item, Several, read_prompt, read_response, tools_turn

Body = TypeVar("Body", bound=BaseModel)
_Texts = Annotated[list[str], Field(fail_fast=True)]
_COORDINATES = ("_ng_group_id", "_ng_group_attempt", "_ng_task_index", "_ng_rollout_index")
# Some part of what opens a turn in each chat template. Reading a turn costs far more than finding one.
_TURN_MARKS, _MOST_TURN_MARKS = ("<|", "<｜", "_turn>", "_utterance>", "INST]", "_PROMPT]"), 400_000
# Every call to the judge holds its own copy of the prompt. A turn counts as some characters, for the work it takes.
_MOST_COPIED, _TURN_COST = 64 << 20, 256
_MOST_VOTES = 16


class _ResponseObject(BaseModel):
    output: Several[Item]

    def read(self) -> Response:
        return read_response(self.output)


class _CreateParams(BaseModel):
    input: str | Several[Item]
    instructions: str | None = None
    tools: Several[Any] | None = None

    async def read(self, rubric: str | None) -> Prompt:
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        system = (Message("system", self.instructions),) if self.instructions else ()
        return await read_prompt(items, "responses_create_params.input", rubric, system + tools_turn(self.tools))


class WithRubric(BaseModel):
    """In any layout that `Rubric.of` reads, under either name."""

    rubric: Any = None
    rubrics: Any = None

    @property
    def criteria(self) -> Any:
        return row_rubric({"rubric": self.rubric, "rubrics": self.rubrics}, "The request")


class _Plain(WithRubric):
    prompt: str | Several[Item]

    async def read(self) -> Prompt:
        items = [Item(role="user", content=self.prompt)] if isinstance(self.prompt, str) else self.prompt
        return await read_prompt(items, "prompt", None)


class JudgePair(_Plain):
    a: Annotated[str | Several[Item], Field(validation_alias=AliasChoices("a", "response_a"))]
    b: Annotated[str | Several[Item], Field(validation_alias=AliasChoices("b", "response_b"))]
    reference: str | None = None
    both_orders: bool = True
    probabilities: bool = True
    votes: Annotated[int, Field(ge=1, le=_MOST_VOTES)] = 1


class GradeResponse(_Plain):
    response: str | Several[Item]


def said(response: str | list[Item]) -> str:
    """What a judge is shown of a response: all but its thinking."""
    return read_response([Item(content=response)] if isinstance(response, str) else response).answer


class GetReward(BaseModel):
    query: _Texts
    prompts: _Texts
    labels: list[Any] | None = None
    rubrics: list[Any] | None = None

    def check_size(self, most_samples: int) -> None:
        if len(self.query) > most_samples:
            raise Refusal(413, f"The request has over {most_samples} samples. Split it, or raise --max-queue.")
        if sum(prompt.count(mark) for prompt in self.prompts for mark in _TURN_MARKS) > _MOST_TURN_MARKS:
            raise Refusal(413, f"`prompts` hold over {_MOST_TURN_MARKS:,} marks of a chat template. Split the request.")


class Compare(WithRubric):
    conversation_history: Several[Item]
    response_objs: Annotated[list[_ResponseObject], Field(max_length=LARGEST_COHORT, fail_fast=True)]
    tools: Several[Any] | None = None
    principle: str | None = None

    async def read(self, rubric: str | None) -> tuple[Prompt, list[Response]]:
        asked = await read_prompt(self.conversation_history, "conversation_history", rubric, tools_turn(self.tools))
        size = sum(len(turn.content) + _TURN_COST for turn in asked.conversation)
        if (size + len(rubric or "") + len(self.principle or "")) * len(self.response_objs) > _MOST_COPIED:
            raise Refusal(413, "`conversation_history` is too long for so many responses. Shorten it, or send fewer.")
        return asked, [item.read() for item in self.response_objs]


class Verify(WithRubric):
    responses_create_params: _CreateParams
    response: _ResponseObject
    principle: str | None = None
    prompt_id: str | int | None = None
    group: Annotated[str | int | None, Field(alias="_ng_group_id")] = None
    attempt: Annotated[int | None, Field(alias="_ng_group_attempt", ge=0)] = None
    task: Annotated[int | str | None, Field(alias="_ng_task_index")] = None
    rollout: Annotated[int | None, Field(alias="_ng_rollout_index")] = None

    @property
    def scope(self) -> Hashable:
        """What sets this cohort apart from others with the same prompt. Each attempt at a group is its own."""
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
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # Of the ways in which a field may be written, the one that came furthest is the one that was meant.
        problems = error.errors(include_input=False)
        first = max(problems, key=lambda problem: (len(problem["loc"]), problem["type"] == "too_long"))
        place = ".".join(str(step) for step in first["loc"] if "[" not in str(step))
        raise Refusal(422, f"`{place or 'The body'}`: {first['msg']}.") from None
