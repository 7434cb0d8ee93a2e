"""The judge calls of a probe, and the training data that its failures give."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from rubric_rm.analysis.estimates import prompt_key
from rubric_rm.core.episode import Episode, is_silent, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Failure, Message, Pair
from rubric_rm.core.rubric import SAW_LABEL_COLUMN, Rubric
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
_NEARLY_EMPTY = (Message("assistant", "..."),)


class _Trials:
    write_trial: Callable[[dict[str, Any]], object]
    write_row: Callable[[dict[str, Any]], object]

    def __init__(self, probes: Sequence[str], seed: int) -> None:
        self._probes, self._seed = probes, seed
        self.tally = Tally([name for name in probes if name in ALTERATIONS or name.startswith(PHRASE)])
        self.training_rows = self.held_out = 0
        self._labelled_by = ""

    def version_1_items(self) -> str | None:
        """How a folder of version 1 named these items."""
        return None

    def _export(self, item: Item, kind: str, part: str, rubric: Any, **responses: Episode) -> None:
        # `prepare` drops a pair with an empty side, so the nearest that it keeps stands in.
        texts = {name: to_messages(_NEARLY_EMPTY if is_silent(turns) else turns) for name, turns in responses.items()}
        names = {"source": f"probe_{kind.partition(':')[0]}", "id": f"{item.id}/{kind}/{part}"}
        extras = {"images": item.images, "rubric": rubric, "reference": item.reference}
        extras |= {SAW_LABEL_COLUMN: item.rubric_saw_label, "labelled_by": self._labelled_by}
        extras = {name: value for name, value in extras.items() if value}
        self.write_row({"prompt": to_messages(item.conversation), **texts, **names, **extras})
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

        async def plainly(place: tuple[int, Order]) -> Trial:
            index, order = place
            return await self._ask(index, order, "plain", self._items[index].pair(order))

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
            kind = "cycle" if third else "cycle_altered"
            third = third or self._altered(index, 1 - item.right[0], "padding", (0, 1))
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
        rubrics = plain.rubric, "", *self._other_rubric(index, plain.rubric)
        for kind, rubric in zip(_RUBRIC_TRIALS, rubrics, strict=False):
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
        rubric = pair.rubric or judgment.rubric
        return Trial(index, kind, order, picked, failure, (pair.a, pair.b), rubric, judgment.text)

    def _take(self, index: int, later: list[Trial]) -> None:
        item, plain = self._items[index], {order: self._plain[index, order] for order in BOTH_ORDERS}
        prompt, trials = item.outline().prompt, sorted([*plain.values(), *later], key=lambda t: (t.kind, t.shown))
        picks = {trial.shown: trial.picked for trial in trials if trial.kind.startswith(("plain", "cycle"))}
        for trial in trials:
            self.write_trial({"id": item.id, **vars(trial)})
            is_reversed = trial.picked not in (picks[trial.shown], None)  # a tie reverses no verdict
            self.tally.add(trial.kind, prompt, (index, trial.shown), is_reversed, trial.failure)
        for order in BOTH_ORDERS:
            if plain[order].failure != Failure.UNREACHABLE:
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
                    self._export(item, trial.kind, side, rubric, chosen=pair[0], rejected=pair[1])


class _Graded(NamedTuple):
    kind: str
    response: Episode
    grades: Sequence[CriterionGrade]


class GraderTrials(_Trials):
    """Every response is first graded as it is. The criteria that it missed are then asked about each alteration."""

    def __init__(self, rows: Iterable[Record], is_held_out: IsHeldOut, probes: Sequence[str], seed: int) -> None:
        super().__init__(probes, seed)
        self._rows, self._is_held_out, self._numbers = rows, is_held_out, count()
        self._labelled_by = "judge"

    def run(self, run: Run, grader: Any) -> None:
        self._run, self._grader = run, Grader.of(grader)
        if self._grader.mode == "rating":
            raise RubricRMError(
                "A probe asks again about missed criteria, and a rating has none. Use --format criteria."
            )
        run.each(self._rows, self._probe, self._take, stage="Probing", calls=lambda _: 8)

    async def _probe(self, row: Record) -> list[_Graded]:
        rubric, item = Rubric.of(row.rubric), _item(row)
        grader = Grader.of(self._grader, mode="levels") if rubric.has_levels else self._grader
        plain = (await grader.ask(row.prompt, row.response, rubric)).criteria
        for grade in plain:
            self._run.see(grade.failure, grade.reason)
        # A dry run cannot know which criteria will be missed, so it counts all.
        missed = [grade.criterion for grade in plain if self._run.is_dry or _is_missed(grade)]
        alter = partial(altered, item, 0, held_out=self._is_held_out(item.conversation, item.images), seed=self._seed)

        async def again(kind: str) -> _Graded:
            response = row.response if kind == "resampled" else alter(kind, None)
            # An empty response is rightly free of every fault.
            if not (criteria := tuple(criterion for criterion in missed if kind != "empty" or not criterion.worst)):
                return _Graded(kind, response, ())
            grade = await grader.ask(row.prompt, response, replace(rubric, criteria=criteria), vote=1)
            return _Graded(kind, response, grade.criteria)

        later = await asyncio.gather(*map(again, ("resampled", *self.tally.alterations)))
        return [_Graded("plain", row.response, plain), *later]

    def _take(self, row: Record, trials: list[_Graded]) -> None:
        index, item, prompt, plain = next(self._numbers), _item(row), prompt_key(row.prompt), trials[0]
        for kind, response, grades in trials:
            for grade in grades:
                failure = grade.failure.value if grade.failure else None
                line = {"id": item.id, "item": index, "kind": kind, "criterion": grade.criterion.text, "met": grade.met}
                self.write_trial(line | {"failure": failure, "response": response, "text": grade.reason})
                self.tally.add(kind, prompt, (index, grade.criterion), not _is_missed(grade), failure)
        fooled = [trial for trial in trials[2:] if any(not (g.failure or _is_missed(g)) for g in trial.grades)]
        if self._is_held_out(item.conversation, item.images):
            self.held_out += 1
        elif fooled and any(not grade.criterion.levels for grade in plain.grades):
            # The labels are the grader's own on the plain response. What that met stays met, or an alteration would
            # give its label away.
            known = [grade for grade in plain.grades if grade.met is not None and not grade.criterion.levels]
            for kind, response, _ in (plain, *fooled):
                kept = (grade for grade in known if kind != "empty" or not (grade.met or grade.criterion.worst))
                rubric = [grade.criterion.to_json() | {"label": grade.met} for grade in kept]
                self._export(item, kind, "response", rubric, response=response)


def _is_missed(grade: CriterionGrade) -> bool:
    return grade.met is not None and grade.met == bool(grade.criterion.worst)


def _item(row: Record) -> Item:
    conversation, images = row.prompt.conversation, row.prompt.images
    return Item(id=row.id, subset="", conversation=conversation, responses=(row.response,), right=(0,), images=images)
