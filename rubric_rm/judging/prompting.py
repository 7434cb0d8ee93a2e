"""What a model is shown in a format, and what its reply says. Judged text cannot act as the model's own tokens."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rubric_rm.clients.base import Client, Completion, Request, Sampling
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.marks import split_thinking
from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.formats import Format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.formats.builtin.genrm import GenRMFormat
from rubric_rm.formats.builtin.rubric import ReasoningFormat, SharedRubricFormat
from rubric_rm.formats.inert import make_inert
from rubric_rm.judging.asking import Answer, Asker, Slot

Chat = list[dict[str, str]]


def pair_messages(client: Client, format: Format, pair: Pair, principle: str | None = None) -> Chat:
    return format.chat(pair, client.special_tokens(), principle)


def pair_request(
    client: Client,
    format: Format,
    pair: Pair,
    sampling: Sampling,
    *,
    vote: int = 0,
    principle: str | None = None,
    probabilities: bool = False,
    prefill: str = "",
) -> Request:
    # GenRM's verdict is three numbers, and no one token's.
    wanted = probabilities and not isinstance(_parser(format), GenRMFormat)
    messages = pair_messages(client, format, pair, principle)
    return Request(messages, sampling, vote, pair.images, prefill, wanted, format._grammar if wanted else "")


def read_judgment(
    format: Format, completion: Completion, messages: Sequence[Mapping[str, Any]], prefill: str = ""
) -> Judgment:
    text = prefill + completion.full_text
    if completion.failure not in (None, Failure.TRUNCATED):
        return Judgment(failure=completion.failure, text=text)
    judgment = format.parse(text, prompt := _shown(completion, messages).removesuffix(prefill))
    if completion.reasoning and not judgment.reasoning:
        judgment = replace(judgment, reasoning=completion.reasoning)
    if not completion.failure:
        return judgment
    # Where the last verdict counts, one in an output that was cut short may be a draft.
    may_be_draft = format._grammar or isinstance(_parser(format), GenRMFormat)
    # So may one in thinking that the server's chat template opened, of which the reply shows no sign.
    may_be_thinking = isinstance(_parser(format), ReasoningFormat) and not split_thinking(text, prompt)[0]
    if judgment.failure or may_be_draft or may_be_thinking:
        return replace(judgment, verdict=None, tie=False, failure=Failure.TRUNCATED, flaw=judgment.flaw or "truncated")
    return replace(judgment, flaw="truncated")


async def write_rubric(
    asker: Asker,
    format: Format,
    prompt: Prompt | Pair,
    sampling: Sampling,
    principle: str | None = None,
    vote: int = 0,
    slot: Slot = nullcontext,
) -> Answer[str]:
    """The first stage of a shared-rubric format, which is asked once for each prompt."""
    assert isinstance(format, SharedRubricFormat)
    client = asker.client
    chat = format.rubric_messages(prompt, client.special_tokens(), principle)
    request = Request(chat, sampling, vote, prompt.images)
    return await asker.ask(
        lambda: request, lambda c: format.read_rubric(c.full_text, _shown(c, chat)), once=True, slot=slot
    )


def _parser(format: Format) -> Format:
    return PARSERS.get(getattr(format, "parser", ""), format)


def _with_principle(client: Client, format: Format, messages: Chat, principle: str | None) -> Chat:
    return format.with_principle(messages, make_inert(principle, client.special_tokens())) if principle else messages


def _shown(completion: Completion, messages: Sequence[Mapping[str, Any]]) -> str:
    return completion.prompt or "\n".join(message["content"] for message in messages)
