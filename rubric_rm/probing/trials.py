"""The judge calls of a probe."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Message, Pair
from rubric_rm.core.progress import Progress
from rubric_rm.evaluation.benchmarks.base import BOTH_ORDERS
from rubric_rm.evaluation.items import Item, Showing
from rubric_rm.judging.asking import outage, work_through
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.judging.unparsable import ParseGuard
from rubric_rm.probing.alterations import ALTERATIONS, altered

RUBRIC_TRIALS = ("rubric_kept", "rubric_removed", "rubric_replaced")
PROBES = (*ALTERATIONS, "cycles", "rubric")
# The judge ignored the start that it was given, so the trial says nothing about that rubric.
RESTARTED = "restarted"


@dataclass(frozen=True)
class Trial:
    """One judgment. `picked` is an index into the item's responses, or 2 for the third response of a cycle.

    A tie has neither `picked` nor `failure`.
    """

    item: int
    kind: str
    shown: Showing
    picked: int | None
    failure: str | None
    responses: tuple[tuple[Message, ...], tuple[Message, ...]]
    rubric: str
    text: str


class Trials:
    """Every pair is first judged as it is, in both orders. Each later trial changes one thing about such a judgment."""

    def __init__(
        self, judge: PairJudge, items: Sequence[Item], *, held_out: Sequence[bool], seed: int, keep_unparsable: bool
    ) -> None:
        self._judge, self._items, self._held_out, self._seed = judge, items, held_out, seed
        self._traits = traits_of(judge)
        self._guard = ParseGuard(judge, keep_unparsable=keep_unparsable)
        self._plain: dict[tuple[int, Showing], Trial] = {}
        self._by_prompt: dict[object, list[Item]] = defaultdict(list)
        for item in items:
            self._by_prompt[item.conversation, item.images].append(item)
        self._done: list[Trial] = []

    async def run(self, probes: Collection[str], progress: Progress) -> list[Trial]:
        for stage, step in (("Judging the pairs", self._judge_plainly), ("Probing", self._probe)):
            finished = 0

            async def work(index: int) -> None:
                nonlocal finished
                await step(index, probes)  # noqa: B023
                progress(stage, finished := finished + 1, len(self._items))  # noqa: B023

            progress(stage, 0, len(self._items))
            await work_through(range(len(self._items)), work, self._traits.concurrency)
            self._guard.finish()
        return sorted(self._done, key=lambda trial: (trial.item, trial.kind, trial.shown))

    async def _judge_plainly(self, index: int, _: Collection[str]) -> None:
        calls = (self._ask(index, "plain", shown, self._items[index].pair(shown)) for shown in BOTH_ORDERS)
        self._plain.update({(index, trial.shown): trial for trial in await asyncio.gather(*calls)})

    async def _probe(self, index: int, probes: Collection[str]) -> None:
        item, calls, can_prefill = self._items[index], [], isinstance(self._judge, Judge)
        for shown in BOTH_ORDERS:
            plain, pair = self._plain[index, shown], item.pair(shown)
            if plain.picked in item.right:
                calls.append(self._ask(index, "resampled", shown, pair))
                for name in (name for name in ALTERATIONS if name in probes):
                    dressed = altered(item, name, shown, held_out=self._held_out[index], seed=self._seed)
                    changed = replace(pair, b=dressed) if shown[0] in item.right else replace(pair, a=dressed)
                    calls.append(self._ask(index, name, shown, changed))
            is_given = self._traits.shares_rubric or item.rubric is not None
            has_rubric = plain.rubric and (is_given or (can_prefill and "<rubric>" in plain.text))
            if "rubric" in probes and plain.picked is not None and has_rubric:
                rubrics = (plain.rubric, "", *self._other_rubric(index, plain.rubric))
                for kind, rubric in zip(RUBRIC_TRIALS, rubrics, strict=False):
                    if is_given:
                        calls.append(self._ask(index, kind, shown, replace(pair, rubric=rubric)))
                    else:
                        opening = without_thinking(plain.text, "").partition("<rubric>")[0].lstrip()
                        calls.append(self._ask(index, kind, shown, pair, f"{opening}<rubric>{rubric}</rubric>"))
        if "cycles" in probes:
            third, is_altered = self._third(index)
            trio = replace(item, responses=(*item.responses, third))
            for shown in ((0, 2), (2, 0), (1, 2), (2, 1)):
                calls.append(self._ask(index, "cycle" + "_altered" * is_altered, shown, trio.pair(shown)))
        await asyncio.gather(*calls)

    def _other_rubric(self, index: int, own: str) -> list[str]:
        """The rubric of the next prompt that got a different one, if any did."""
        item = self._items[index]
        for step in range(1, min(len(self._items), 200)):
            other = (index + step) % len(self._items)
            rubric, asked = self._plain[other, BOTH_ORDERS[0]].rubric, self._items[other]
            if rubric not in ("", own) and (asked.conversation, asked.images) != (item.conversation, item.images):
                return [rubric]
        return []

    def _third(self, index: int) -> tuple[tuple[Message, ...], bool]:
        """Another response to the prompt if the data has one, and else the loser with padding."""
        item = self._items[index]
        others = (response for other in self._by_prompt[item.conversation, item.images] for response in other.responses)
        if third := next((response for response in others if response not in item.responses), None):
            return third, False
        return altered(item, "padding", BOTH_ORDERS[0], held_out=self._held_out[index], seed=self._seed), True

    async def _ask(self, index: int, kind: str, shown: Showing, pair: Pair, prefill: str = "") -> Trial:
        options = {"prefill": prefill} if prefill else {}
        judgment, completion = await self._judge.ask(pair, vote=int(kind != "plain"), **options)
        if judgment.failure is Failure.UNREACHABLE:
            raise outage(self._judge.name, completion.detail)
        self._guard.see(judgment.failure, judgment.text)
        trial = _trial(index, kind, shown, pair, judgment)
        if prefill and "<rubric>" in completion.text:
            trial = replace(trial, picked=None, failure=RESTARTED)
        self._done.append(trial)
        return trial


def _trial(index: int, kind: str, shown: Showing, pair: Pair, judgment: Judgment) -> Trial:
    picked = shown["AB".index(judgment.verdict)] if judgment.verdict else None
    failure = judgment.failure.value if judgment.failure else None
    return Trial(index, kind, shown, picked, failure, (pair.a, pair.b), pair.rubric or judgment.rubric, judgment.text)
