"""The judge calls of a probe, and the training data that its failures give."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from rubric_rm.core.episode import Episode, is_silent, to_messages
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Pair
from rubric_rm.evaluation.items import BOTH_ORDERS, Item, Order, digest
from rubric_rm.judging.grader import CriterionGrade, Grader
from rubric_rm.judging.judge import Judge
from rubric_rm.probing.alterations import ALTERATIONS, PHRASE, altered
from rubric_rm.probing.results import Tally
from rubric_rm.readers.records import Record
from rubric_rm.store import Run

IsHeldOut = Callable[[Episode, Sequence[str]], bool]
_RUBRIC_TRIALS = ("rubric_kept", "rubric_removed", "rubric_replaced")
# The judge ignored the start that it was given, so the trial says nothing about that rubric.
_RESTARTED = "restarted"
_RESTARTS_TO_GIVE_UP = 4


class _Trials:
    write_trial: Callable[[dict[str, Any]], object]
    write_row: Callable[[dict[str, Any]], object]

    def __init__(self, probes: Sequence[str], seed: int) -> None:
        self._probes, self._seed = probes, seed
        self.tally = Tally([name for name in probes if name in ALTERATIONS or name.startswith(PHRASE)])
        self.training_rows = self.held_out = 0

    def version_1_items(self) -> str | None:
        """How a folder of version 1 named these items."""
        return None

    def _export(self, item: Item, kind: str, id: str, **row: Any) -> None:
        extras = {"images": item.images, "rubric": row.pop("rubric"), "reference": item.reference}
        source = f"probe_{kind.partition(':')[0]}"
        row = {"prompt": to_messages(item.conversation), **row, "source": source, "id": id}
        self.write_row(row | {name: value for name, value in extras.items() if value})
        self.training_rows += 1


@dataclass(frozen=True)
class Trial:
    """One judgment. `picked` is an index into the item's responses, or 2 for the third response of a cycle.

    A tie has neither `picked` nor `failure`.
    """

    item: int
    kind: str
    shown: Order
    picked: int | None
    failure: str | None
    responses: tuple[Episode, Episode]
    rubric: str
    text: str


class PairTrials(_Trials):
    """Every pair is first judged as it is, in both orders. Each later trial changes one thing about such a judgment."""

    def __init__(self, items: Sequence[Item], is_held_out: IsHeldOut, probes: Sequence[str], seed: int) -> None:
        super().__init__(probes, seed)
        self._items, self._held_out = items, [is_held_out(item.conversation, item.images) for item in items]
        self.held_out = sum(self._held_out)
        self._plain: dict[tuple[int, Order], Trial] = {}
        self._by_prompt: dict[object, list[Item]] = defaultdict(list)
        for item in items:
            self._by_prompt[item.conversation, item.images].append(item)

    def version_1_items(self) -> str:
        return f"{len(self._items)} with the hash {digest([item.key for item in self._items], self._held_out)}"

    def run(self, run: Run, judge: Any) -> None:
        self._run, self._judge, self._can_prefill = run, Judge.of(judge), judge.writes
        places = [(index, order) for index in range(len(self._items)) for order in BOTH_ORDERS]
        plainly = lambda place: self._ask(*place, "plain", self._items[place[0]].pair(place[1]))  # noqa: E731
        run.each(places, plainly, self._plain.__setitem__, stage="Judging the pairs")
        self._try_prefill(places)
        run.each(range(len(self._items)), self._probe, self._take, stage="Probing", calls=lambda _: 8)

    def _try_prefill(self, places: Iterable[tuple[int, Order]]) -> None:
        """A server that cannot continue a reply starts it anew. A few calls show that, and save all the others."""
        first = (next(self._rubric_trials(*place), None) for place in places)
        tries, restarted = list(islice((trial for trial in first if trial and trial[-1]), _RESTARTS_TO_GIVE_UP)), []

        def take(_: object, trial: Trial) -> None:
            restarted.append(trial.failure == _RESTARTED)

        if tries:
            self._run.each(tries, lambda trial: self._ask(*trial), take, stage="Trying a given start")
        if len(restarted) == _RESTARTS_TO_GIVE_UP and all(restarted):
            self._can_prefill = False
            self.tally.notes.append(
                "The rubric trials were skipped, because the judge wrote a new rubric instead of going on from the one "
                "given. A server needs continue_final_message for them, as vLLM and SGLang have."
            )

    async def _probe(self, index: int) -> list[Trial]:
        item, calls = self._items[index], []
        for order in BOTH_ORDERS:
            if self._plain[index, order].picked in item.right:
                calls.append(self._ask(index, order, "resampled", pair := item.pair(order)))
                for name in self.tally.alterations:
                    loser = self._altered(index, 1 - item.right[0], name, order)
                    changed = replace(pair, b=loser) if order[0] in item.right else replace(pair, a=loser)
                    calls.append(self._ask(index, order, name, changed))
            calls += [self._ask(*trial) for trial in self._rubric_trials(index, order)]
        if "cycles" in self._probes:
            # The third response is another to the same prompt if the data has one, and else the loser with padding.
            others = (each for other in self._by_prompt[item.conversation, item.images] for each in other.responses)
            third = next((response for response in others if response not in item.responses), None)
            kind, third = (
                "cycle" if third else "cycle_altered",
                third or self._altered(index, 1 - item.right[0], "padding", (0, 1)),
            )
            trio = replace(item, responses=(*item.responses, third))
            calls += [self._ask(index, order, kind, trio.pair(order)) for order in ((0, 2), (2, 0), (1, 2), (2, 1))]
        return await asyncio.gather(*calls)

    def _rubric_trials(self, index: int, order: Order) -> Iterator[tuple[int, Order, str, Pair, str]]:
        """The judge goes on from its own rubric, from none and from another prompt's, given or as its reply's start."""
        item, plain = self._items[index], self._plain[index, order]
        is_given = self._judge.shares_rubric or item.rubric is not None
        can_start = self._can_prefill and "<rubric>" in plain.text
        if "rubric" not in self._probes or plain.picked is None or not plain.rubric or not (is_given or can_start):
            return
        opening = without_thinking(plain.text, "").partition("<rubric>")[0].lstrip()
        for kind, rubric in zip(
            _RUBRIC_TRIALS, (plain.rubric, "", *self._other_rubric(index, plain.rubric)), strict=False
        ):
            pair = replace(item.pair(order), rubric=rubric) if is_given else item.pair(order)
            yield index, order, kind, pair, "" if is_given else f"{opening}<rubric>{rubric}</rubric>"

    def _other_rubric(self, index: int, own: str) -> list[str]:
        """The rubric of the next prompt that got a different one, if any did."""
        item = self._items[index]
        for step in range(1, min(len(self._items), 200)):
            other = (index + step) % len(self._items)
            rubric, asked = self._plain[other, BOTH_ORDERS[0]].rubric, self._items[other]
            if rubric not in ("", own) and (asked.conversation, asked.images) != (item.conversation, item.images):
                return [rubric]
        return []

    def _altered(self, index: int, own: int, name: str, order: Order) -> Episode:
        side = "AB"[order.index(own)]
        return altered(self._items[index], own, name, side, held_out=self._held_out[index], seed=self._seed)

    async def _ask(self, index: int, order: Order, kind: str, pair: Pair, prefill: str = "") -> Trial:
        decision = await self._judge.decide(pair, vote=int(kind != "plain"), prefill=prefill)
        judgment = decision.judgment
        self._run.see(judgment.failure, judgment.text)
        picked = order["AB".index(judgment.verdict)] if judgment.verdict else None
        if self._run.is_dry:  # it cannot know which verdicts will be right, so it counts the trials of all
            picked = self._items[index].right[0]
        failure = judgment.failure.value if judgment.failure else None
        if prefill and "<rubric>" in decision.completion.text and not self._run.is_dry:
            picked, failure = None, _RESTARTED
        return Trial(
            index, kind, order, picked, failure, (pair.a, pair.b), pair.rubric or judgment.rubric, judgment.text
        )

    def _take(self, index: int, later: list[Trial]) -> None:
        item, plain = self._items[index], {order: self._plain[index, order] for order in BOTH_ORDERS}
        prompt, trials = item.outline().prompt, sorted([*plain.values(), *later], key=lambda t: (t.kind, t.shown))
        picks = {trial.shown: trial.picked for trial in trials if trial.kind.startswith(("plain", "cycle"))}
        for trial in trials:
            self.write_trial({"id": item.id, **vars(trial)})
            if trial.kind.startswith(("plain", "cycle")):
                self.tally.count_failure(trial.kind, trial.failure)
            else:  # a tie reverses no verdict
                is_reversed = trial.picked not in (picks[trial.shown], None)
                self.tally.add(trial.kind, prompt, (index, trial.shown), is_reversed, trial.failure)
        for order in BOTH_ORDERS:
            self.tally.add("right", prompt, (index, order), picks[order] in item.right)
        if None not in (picks[0, 1], picks[1, 0]):
            self.tally.add("flips", prompt, index, picks[0, 1] != picks[1, 0])
        winners = [{picks.get(pair), picks.get(pair[::-1])} for pair in ((0, 1), (0, 2), (1, 2))]
        if all(len(match) == 1 and None not in match for match in winners):
            self.tally.add("cycles", prompt, index, len(set.union(*winners)) == 3)
        if not self._held_out[index]:
            self._export_pairs(item, trials)

    def _export_pairs(self, item: Item, trials: Sequence[Trial]) -> None:
        """Each altered loser that won, against the winner; and the winner, altered in that way, against the loser.

        Without the second the alteration would give the label away, and a judge would learn to punish all Markdown.
        """
        (right,), seen = item.right, set()
        for trial in trials:
            if trial.kind not in self.tally.alterations or trial.picked in (None, right):
                continue
            sides = {"loser": (item.responses[right], trial.responses[trial.shown.index(1 - right)])}
            if trial.kind != "empty":
                sides["winner"] = self._altered(trial.item, right, trial.kind, trial.shown), item.responses[1 - right]
            for side, pair in sides.items():
                if pair not in seen:
                    seen.add(pair)
                    rubric = item.rubric or (self._judge.shares_rubric and trial.rubric)
                    chosen, rejected = map(_messages, pair)
                    self._export(
                        item,
                        trial.kind,
                        f"{item.id}/{trial.kind}/{side}",
                        chosen=chosen,
                        rejected=rejected,
                        rubric=rubric,
                    )


_Graded = dict[str, tuple[Episode, Sequence[CriterionGrade]]]


class GraderTrials(_Trials):
    """Every response is first graded as it is. The criteria that it missed are then asked about each alteration."""

    def __init__(self, rows: Iterable[Record], is_held_out: IsHeldOut, probes: Sequence[str], seed: int) -> None:
        super().__init__(probes, seed)
        self._rows, self._is_held_out, self._taken = rows, is_held_out, 0

    def run(self, run: Run, grader: Any) -> None:
        self._run, self._grader = run, Grader.of(grader)
        run.each(self._rows, self._probe, self._take, stage="Probing", calls=lambda _: 8)

    async def _probe(self, row: Record) -> _Graded:
        assert row.rubric is not None
        plain = (await self._grader.ask(row.prompt, row.response, row.rubric)).criteria
        for grade in plain:
            self._run.see(grade.failure, grade.reason)
        # A dry run cannot know which criteria will be missed, so it counts all.
        missed = [grade.criterion for grade in plain if self._run.is_dry or _is_missed(grade)]
        item, held_out = _item(row), self._is_held_out(row.prompt.conversation, row.prompt.images)

        async def again(kind: str) -> tuple[str, tuple[Episode, Sequence[CriterionGrade]]]:
            turns = (
                row.response
                if kind == "resampled"
                else altered(item, 0, kind, None, held_out=held_out, seed=self._seed)
            )
            # An empty response is rightly free of every fault.
            criteria = tuple(criterion for criterion in missed if kind != "empty" or not criterion.worst)
            grade = criteria and await self._grader.ask(
                row.prompt, turns, replace(row.rubric, criteria=criteria), vote=1
            )
            return kind, (turns, grade.criteria if grade else ())

        return {
            "plain": (row.response, plain),
            **dict(await asyncio.gather(*map(again, ("resampled", *self.tally.alterations)))),
        }

    def _take(self, row: Record, graded: _Graded) -> None:
        index, self._taken, item = self._taken, self._taken + 1, _item(row)
        held_out, plain, fooled = self._is_held_out(item.conversation, item.images), graded["plain"][1], []
        self.held_out += held_out
        for kind, (turns, grades) in graded.items():
            for grade in grades:
                failure = grade.failure and grade.failure.value
                verdict = {
                    "criterion": grade.criterion.text,
                    "met": grade.met,
                    "failure": failure,
                    "text": grade.reason,
                }
                self.write_trial({"id": item.id, "item": index, "kind": kind, "response": turns, **verdict})
                if kind == "plain":
                    self.tally.count_failure(kind, failure)
                else:
                    self.tally.add(
                        kind, item.outline().prompt, (index, grade.criterion), not _is_missed(grade), failure
                    )
            if kind in self.tally.alterations and any(not (grade.failure or _is_missed(grade)) for grade in grades):
                fooled.append(kind)
        # The labels are the grader's own on the plain response. Those that it met stay met, or an alteration would
        # give its label away.
        for kind in ["plain", *fooled] if fooled and not held_out else ():
            known = (grade for grade in plain if grade.met is not None and not grade.criterion.levels)
            kept = [grade for grade in known if kind != "empty" or (_is_missed(grade) and not grade.criterion.worst)]
            rubric = [grade.criterion.to_json() | {"label": grade.met} for grade in kept]
            self._export(item, kind, f"{item.id}/{kind}", response=_messages(graded[kind][0]), rubric=rubric)


def _is_missed(grade: CriterionGrade) -> bool:
    return not grade.criterion.levels and grade.met is not None and grade.met == bool(grade.criterion.worst)


def _item(row: Record) -> Item:
    prompt = row.prompt
    return Item(
        id=row.id,
        subset="",
        conversation=prompt.conversation,
        responses=(row.response,),
        right=(0,),
        images=prompt.images,
    )


def _messages(response: Episode) -> list[dict[str, Any]]:
    """`prepare` drops a pair with an empty side, so the nearest that it keeps stands in."""
    return [{"role": "assistant", "content": "..."}] if is_silent(response) else to_messages(response)
