"""One pass's calls. Each answer is saved as it arrives, so that none is paid for twice."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from rubric_rm.clients import CachedClient, Completion, Request
from rubric_rm.clients.base import ProxyClient
from rubric_rm.clients.loop import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.pair import Pair
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.distillation.traces import HINT, Trace, read_trace, with_hint
from rubric_rm.formats import Format
from rubric_rm.formats.base import label_of
from rubric_rm.formats.builtin.rubric import SharedRubricFormat
from rubric_rm.judging.asking import OUTAGE_CALLS, UNREACHABLE, Asker, outage, work_through
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.prompting import pair_messages, write_rubric

# If so many blind answers hold not one well-formed judgment, the rest would be paid for in vain.
_FIRST_ANSWERS = 64
_UNSAVED = (Failure.UNREACHABLE, Failure.CONTEXT_OVERFLOW)


class Teacher:
    """`judge` gives the model and its sampling. The format is the dataset's, whichever the judge has."""

    def __init__(self, judge: Judge, format: Format, *, hinted: bool) -> None:
        self._judge, self._format, self._hinted = judge, format, hinted
        self._usage: Counter[str] = Counter()

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the answers. The identity is hashed, since --extra-body is part of it and may hold a secret."""
        client = self._judge.client
        identity = hashlib.sha256((client.identity + HINT * self._hinted).encode()).hexdigest()[:16]
        return {"teacher": f"{_model_name(client.name)} ({identity})", **asdict(self._judge.sampling)}

    @property
    def record(self) -> dict[str, Any]:
        """For the manifest, which is published: it names no server and no local path."""
        name = _model_name(self._judge.client.name)
        return {"pass": 1 + self._hinted, "model": name, **asdict(self._judge.sampling), **self._usage}

    def saved(self, pairs: Mapping[int, Pair], calls: Path) -> dict[int, Trace]:
        """The traces of those pairs whose answers are in the file `calls` already."""
        if not calls.exists():
            return {}
        traces = self._run(Asker(CachedClient(_Silent(self._judge.client), calls)), pairs, lambda *_: None)
        return {index: trace for index, trace in traces.items() if trace.miss != UNREACHABLE}

    def ask(
        self, pairs: Mapping[int, Pair], calls: Path, on_saved: Callable[[], None], progress: Progress = no_progress
    ) -> dict[int, Trace]:
        """A trace for each pair. `on_saved` is called once `calls` holds an answer of this pass."""
        stage = "Second pass, with the verdict" if self._hinted else "First pass, blind"
        done, lost_in_a_row = count(1), 0
        opening: list[Trace] = []
        asker, has_saved, last_detail = Asker(CachedClient(self._judge.client, calls)), False, ""

        def watch(index: int, completion: Completion, trace: Trace) -> None:
            nonlocal lost_in_a_row, has_saved, last_detail
            if not has_saved and completion.failure not in _UNSAVED:
                on_saved()
                has_saved = True
            last_detail = trace.detail
            self._usage.update(prompt_tokens=completion.prompt_tokens, completion_tokens=completion.completion_tokens)
            progress(stage, finished := next(done), len(pairs))
            lost_in_a_row = lost_in_a_row + 1 if trace.miss == UNREACHABLE else 0
            if lost_in_a_row >= OUTAGE_CALLS and finished < len(pairs):
                raise outage(self._judge.name, trace.detail, "teacher")
            # The first pairs and not the first answers, since failures tend to come back soonest.
            if not self._hinted and index < _FIRST_ANSWERS:
                opening.append(trace)
                _check_well_formed(opening)

        progress(stage, 0, len(pairs))
        traces = self._run(asker, pairs, watch)
        if pairs and asker.failures[UNREACHABLE] == len(pairs):
            raise outage(self._judge.name, last_detail, "teacher")
        self._usage["calls"] += len(pairs) - asker.failures[UNREACHABLE]
        return traces

    def _run(
        self, asker: Asker, pairs: Mapping[int, Pair], watch: Callable[[int, Completion, Trace], None]
    ) -> dict[int, Trace]:
        traces: dict[int, Trace] = {}

        async def work(index: int) -> None:
            with teacher_flags(second=self._hinted):
                completion, traces[index] = await self._trace(asker, pairs[index])
            watch(index, completion, traces[index])

        try:
            run_sync(work_through(pairs, work, asker.client.concurrency))
        finally:
            asker.client.close()  # which also frees a local teacher's weights before the next is loaded
        return traces

    async def _trace(self, asker: Asker, pair: Pair) -> tuple[Completion, Trace]:
        """A shared rubric is written without the hint, and without the responses."""
        first, format, sampling = Completion(), self._format, self._judge.sampling
        if pair.rubric is None and isinstance(format, SharedRubricFormat):
            first = (rubric := await write_rubric(asker, format, pair, sampling)).completion
            if rubric.value is None:
                miss = first.failure.value if first.failure else "malformed"
                return first, Trace(miss=miss, detail=first.detail or "missing_rubric")
            pair = replace(pair, rubric=rubric.value)
        messages = pair_messages(asker.client, format, pair)
        request = Request(with_hint(messages, label_of(pair)) if self._hinted else messages, sampling, 0, pair.images)
        read = partial(read_trace, pair=pair, format=format, hinted=self._hinted)
        answer = await asker.ask(lambda: request, read)
        return answer.completion.after(first), answer.value or read(answer.completion)


@contextmanager
def teacher_flags(*, second: bool) -> Iterator[None]:
    """The clients' errors speak of --judge, which `distill` does not have."""
    try:
        yield
    except RubricRMError as error:
        message = str(error).replace("--judge", "--second-teacher" if second else "--teacher")
        if second:
            message = message.replace("--extra-body", "--second-extra-body")
        raise RubricRMError(message) from None


def _check_well_formed(traces: list[Trace]) -> None:
    if len(traces) < _FIRST_ANSWERS or any(trace.miss in (None, "wrong_verdict", UNREACHABLE) for trace in traces):
        return
    reasons = Counter(trace.detail if trace.miss == "malformed" else trace.miss for trace in traces)
    counts = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
    raise RubricRMError(
        f"The teacher gave no well-formed judgment for the first {len(traces)} pairs ({counts}). Raise "
        "--max-new-tokens, or choose another --teacher or --format, with another --out."
    )


class _Silent(ProxyClient):
    """Passes for `client` but never answers, so that a cache in front of it shows what it holds."""

    async def _complete(self, request: Request) -> Completion:
        return Completion(failure=Failure.UNREACHABLE)


def _model_name(client_name: str) -> str:
    model = client_name.partition(" at http")[0]
    if Path(model).is_dir():
        return Path(model).resolve().name
    return PurePosixPath(model).name if model.startswith(("/", ".", "~")) else model
