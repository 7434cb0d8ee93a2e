"""Have a policy answer the prompts of a source, in rows that `grade` and `label` read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

from rubric_rm.analysis.estimates import text_key
from rubric_rm.clients import Client, Completion, Request, Sampling, load_client
from rubric_rm.clients.base import DEFAULT_MAX_NEW_TOKENS
from rubric_rm.core import options
from rubric_rm.core.episode import Episode, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_response
from rubric_rm.core.options import Option, argument
from rubric_rm.core.pair import Failure
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.formats.render import Chat, plain_chat, token_escaper
from rubric_rm.judging.asking import Answer, Answerer, Question
from rubric_rm.readers import Rejection
from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance, rubric_cell, without_labels
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PromptReader
from rubric_rm.store import CallEstimate, FolderKind, Rows, open_run
from rubric_rm.store.results import RunResult
from rubric_rm.training.plan.prompts import asked_turns

__all__ = ["AnswerSummary", "answer"]

ANSWERS = FolderKind("answer", "answering.json", 1)
ANSWERS_FILE, PAIRS_FILE, LEFT_OUT_FILE = "answers.jsonl", "pairs.jsonl", "left_out.jsonl"
# What `grade` reads of a row beside its rubric, or in its place.
_FOR_GRADING = ("tags", "example_tags", "pass_criteria", "score_rubric", "rubric_json", "checklist")


@dataclass(frozen=True, kw_only=True)
class AnswerSummary(RunResult):
    """Of the `rows`, `answered` have an answer, and `left_out` counts the others by cause.

    `truncated` answers were cut off at the token limit, and are kept as they are. `pairs` counts those whose row had
    one response already.
    """

    rows: int
    answered: int
    truncated: int
    pairs: int
    left_out: dict[str, int]
    policy: str
    notes: list[str]


@options.checked
def answer(
    data: Annotated[
        options.PathLike,
        argument("DATA", "Prompts in a file, a folder or a hub id, or the folder of another policy's answers."),
    ],
    policy: Annotated[
        Client | options.PathLike,
        Option("MODEL", "The model that answers, as a folder, a hub id or an OpenAI-compatible base URL."),
    ],
    out: options.ResumedOut,
    *,
    model: Annotated[
        str | None, options.judge_model(flag="--policy-model", help="The policy's name on its server.")
    ] = None,
    split: options.Split = None,
    columns: options.Columns = None,
    limit: options.Limit = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: options.Temperature = 1.0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
    **client_options: Annotated[Any, options.OptionsOf(load_client)],
) -> AnswerSummary | CallEstimate:
    """Write the answer of `policy` to each prompt in `data`, with the row's rubric. Calling it again resumes.

    Where a row has one response already, the two also make a pair, of the systems `after` and `before`.
    """
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
    hidden = Guidance(rubrics=False, references=False, withheld=True)
    reader = PromptReader(parse_source(data, columns, split=split), hidden)
    rows = Rows.of(reader, lambda row: row.prompt.conversation, limit, seed, progress)
    counts, left_out, details = Counter[str](), Counter[str](), dict[str, str]()
    limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "progress": progress}
    with (
        _opened(policy, model=model, **client_options) as client,
        open_run(out, ANSWERS, rows, (given := Answerer(client, sampling)).settings, **limits) as run,
    ):
        asked = run.logged(given)

        async def work(row: Record | Rejection) -> Answer[Episode]:
            if isinstance(row, Rejection):
                return Answer(None, row.reason, Completion(detail=row.detail))
            # With the luck that drew the earlier response, a policy that has changed little would write it again.
            vote = text_key(before[-1].content) if (before := _earlier_response(row)) else 0
            return await asked.answer(_Prompted(asked_turns(row), row.prompt.images), vote=vote)

        def take(row: Record | Rejection, result: Answer[Episode]) -> None:
            if isinstance(row, Rejection) or result.value is None:
                left_out[reason := str(result.failure)] += 1
                details.setdefault(reason, f"{row.place}: {result.detail}")
                write_left_out({"id": row.id, "place": row.place, "reason": reason, "detail": result.detail})
                return
            run.see(None)
            shared, response, before = _shared_fields(row), to_messages(result.value), _earlier_response(row)
            write_answer(shared | {"response": response})
            if before:
                sides = {"response_a": response, "response_b": to_messages(before)}
                write_pair(shared | sides | {"model_a": "after", "model_b": "before"})
            counts.update(answered=1, truncated=result.completion.failure is Failure.TRUNCATED, pairs=bool(before))

        with (
            run.writing(ANSWERS_FILE) as write_answer,
            run.writing(PAIRS_FILE) as write_pair,
            run.writing(LEFT_OUT_FILE) as write_left_out,
        ):
            run.each(rows, work, take, stage="Answering")
        if dry_run:
            return run.estimate()
        notes = [f"Left out as {reason}: {left_out[reason]:,}, such as {detail}" for reason, detail in details.items()]
        if not counts["answered"]:
            raise RubricRMError(f"{client.name} answered no prompt. {' '.join(notes)}")
        summary = AnswerSummary(
            rows=rows.count,
            left_out=dict(left_out),
            policy=client.name,
            notes=[*map(_about_policy, run.notes), *notes],
            **{name: counts[name] for name in ("answered", "truncated", "pairs")},
            **run.usage,
        )
        run.finish(summary.to_json())
    return summary


@contextmanager
def _opened(policy: Client | options.PathLike, **loading: Any) -> Iterator[Client]:
    try:
        with nullcontext(policy) if isinstance(policy, Client) else closing(load_client(policy, **loading)) as client:
            yield client
    except RubricRMError as error:
        error.args = (_about_policy(str(error)),)  # its type and its counts stay
        raise


def _about_policy(message: str) -> str:
    """Clients and readers speak of a judge, and of flags that this command does not have."""
    return re.sub(r"(\b[Tt]he |--)judge(?=-model\b|[^\w/-]|$)", r"\1policy", message)


@dataclass(frozen=True)
class _Prompted(Question[Episode]):
    turns: Episode
    images: tuple[str, ...]

    def messages(self, tokens: Sequence[str]) -> Chat:
        return plain_chat(self.turns, token_escaper(tokens), results_as="user")

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        """Leaving out its empty answers would flatter a policy that has fallen silent."""
        return super().request(tokens, sampling, vote, may_be_empty=True, **more)

    def parse(self, reply: Completion, shown: str) -> Episode:
        return read_response(reply.full_text, prompt=reply.prompt)


def _earlier_response(row: Record) -> Episode:
    """Empty for a row with none or several, and for one whose last turns still await the policy's answer."""
    return row.response if len(row.responses) == 1 and row.response[-1:] != asked_turns(row)[-1:] else ()


def _shared_fields(row: Record) -> dict[str, Any]:
    """The rubric stays as it is stored, with its points, tags and levels, but not the earlier response's labels."""
    entry = row.entry
    fields: dict[str, Any] = {"id": row.id, "prompt": to_messages(asked_turns(row))}
    fields |= {"images": row.prompt.images, "source": row.source}
    rubric = rubric_cell(entry.fields, entry.layout.columns, row.place)
    fields |= {"rubric": without_labels(rubric), "reference": row.reference}
    fields |= {name: without_labels(entry.filled(name)) for name in _FOR_GRADING}
    return {name: value for name, value in fields.items() if value not in (None, "", ())}
