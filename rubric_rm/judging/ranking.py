"""What a judge makes of one row: a pair in both orders, or a ranked list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import combinations, permutations
from math import tanh
from statistics import fmean
from typing import Annotated, Any, Literal

from rubric_rm.core import options
from rubric_rm.core.episode import public
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option
from rubric_rm.core.pair import Failure, Judgment, Pair, Prompt
from rubric_rm.core.progress import Progress
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.schedules import Match, Schedule, mean_over_orders
from rubric_rm.judging.tournament import Comparison, Decision, Response, Tournament, compare, probability_source, shares
from rubric_rm.readers.rubrics import read_rubric_text

Places = tuple[int, int]
# Without a budget, this is what a list with labels may take. It covers all pairs of nine responses.
_MOST_MATCHES_PER_RESPONSE = 8


@dataclass
class Ranking:
    """`scores` are each response's share of wins against the others, and None for one that was not judged.

    `beats` has one response's share of the win against another, for those that met in both orders. `confidence` has
    those of them that are probabilities, and not bare verdicts. `probability` is the confidence that A is better, for a
    pair. `unchecked` counts the labelled pairs that the budget had no calls for.
    """

    scores: list[float | None]
    beats: dict[Places, float] = field(default_factory=dict)
    confidence: dict[Places, float] = field(default_factory=dict)
    probability: float | None = None
    probability_from: Literal["judge", "votes"] | None = None
    judgments: list[Judgment] = field(default_factory=list)
    rubric: str = ""
    reasoning: str = ""
    swapped: bool = False
    detail: str = ""
    has_stopped_early: bool = False
    unchecked: int = 0

    @property
    def ranking(self) -> list[int]:
        scores = {place: score for place, score in enumerate(self.scores) if score is not None}
        return sorted(scores, key=lambda place: -scores[place])

    @property
    def failures(self) -> list[Failure]:
        return [judgment.failure for judgment in self.judgments if judgment.failure]

    def score(self, wins: dict[Places, float], index_of: dict[int, int]) -> None:
        """`wins` has the first one's share in each order that was judged. Identical responses have one index."""
        # Verdicts from one position alone would pass the judge's liking for it off as a score.
        scored = {first for first, _ in wins} & {second for _, second in wins}
        shares_of = wins | {(index, index): 0.5 for index in scored}
        for place, index in index_of.items():
            if index in scored and len(scored) > 1:
                others = [other for at, other in index_of.items() if at != place]
                won = [shares_of[index, other] for other in others if (index, other) in shares_of]
                won += [1 - shares_of[other, index] for other in others if (other, index) in shares_of]
                self.scores[place] = round(fmean(won), 12)

    def record(self, first: int, second: int, share: float, source: Literal["judge", "votes"] | None) -> None:
        both = {(first, second): share, (second, first): round(1 - share, 12)}
        self.beats.update(both)
        if source:
            self.confidence.update(both)
            self.probability_from = "votes" if self.probability_from == "votes" else source


def check_schedule(strategy: str, budget: int | None) -> None:
    if budget and strategy != "swiss":
        raise RubricRMError("--comparison-budget is for swiss, and all_pairs judges every pair. Drop one of them.")


def calls_at_once(judge: Judge, size: int, strategy: str, budget: int | None) -> int:
    if judge.scores_responses:
        return size
    return size * (size - 1) if _plays_all(size, strategy, budget) else size // 2


async def rank(
    judge: Judge,
    prompt: Prompt,
    responses: Sequence[Response],
    *,
    preferred: Sequence[Places] = (),
    votes: int = 1,
    all_votes: bool = False,
    probabilities: bool = True,
    strategy: str = "swiss",
    budget: int | None = None,
) -> Ranking:
    """A blank place in a list is a response without turns.

    The pairs that will be trained on then meet in both orders: those in `preferred`, or else the best and the worst.
    `budget` bounds a list's matches, each of `votes` calls. Only the two of the best and the worst may pass it.
    """
    if len(responses) == 2:
        return await _rank_pair(judge, prompt.between(*responses), votes, all_votes, probabilities)
    # Responses that look the same to the judge enter once, and so have one score.
    indices: dict[Response, int] = {}
    index_of = {at: indices.setdefault(public(turns), len(indices)) for at, turns in enumerate(responses) if turns}
    distinct = [responses[min(at for at in index_of if index_of[at] == index)] for index in range(len(indices))]
    result = Ranking([None] * len(responses))
    with closing(Tournament(judge, prompt, distinct, probabilities=probabilities)) as tournament:
        if len(distinct) < 2:
            result.scores = [0.5 if turns else None for turns in responses]
        elif judge.scores_responses:
            result.rubric = prompt.rubric or ""
            await _rank_by_scores(judge, tournament, index_of, result)
        else:
            await _rank_by_matches(tournament, index_of, result, preferred, votes, strategy, budget)
    return result


async def _rank_pair(judge: Judge, pair: Pair, votes: int, all_votes: bool, probabilities: bool) -> Ranking:
    result = Ranking([None, None])
    if public(pair.a) == public(pair.b):
        result.record(0, 1, 0.5, "judge")
    else:
        found = await compare(
            judge, pair, both_orders=True, votes=votes, probabilities=probabilities, all_votes=all_votes, balanced=True
        )
        result.judgments = [*found.judgments, *found.swapped_judgments]
        if found.share is None:
            result.detail = found.text or found.detail
            return result
        result.record(0, 1, found.share, found.probability_from)
        result.rubric, result.reasoning, result.swapped = found.rubric, found.reasoning, found.swapped
        result.has_stopped_early = len(found.judgments) < votes and not judge.scores_responses
    result.scores, result.probability = [result.beats[0, 1], result.beats[1, 0]], result.confidence.get((0, 1))
    return result


async def _rank_by_scores(judge: Judge, tournament: Tournament, index_of: dict[int, int], result: Ranking) -> None:
    """One call for each response. The order is that of the scores."""
    answers = await tournament.score_each()
    for answer in answers:
        result.judgments.append(Judgment(failure=answer.named_failure, tie=not answer.failure, text=answer.detail))
        result.detail = answer.detail if answer.failure else result.detail
    wins = {}
    for (first, i), (second, j) in combinations(index_of.items(), 2):
        a, b = answers[i], answers[j]
        if a.value is not None and b.value is not None and i != j:
            probability, verdict = judge.probability_of(a, b), (1 + (a.value > b.value) - (a.value < b.value)) / 2
            share = verdict if probability is None else round(probability, 12)
            result.record(first, second, share, None if probability is None else "judge")
            # A grader is surer of some grades than of others, so its probabilities could upset the order of its scores.
            wins[i, j] = judge.chance(a.value - b.value) if judge.is_scalar else verdict
            wins[j, i] = 1 - wins[i, j]
    result.score(wins, index_of)


async def _rank_by_matches(
    tournament: Tournament,
    index_of: dict[int, int],
    result: Ranking,
    preferred: Sequence[Places],
    votes: int,
    strategy: str,
    budget: int | None,
) -> None:
    size = len(tournament.responses)
    met: dict[Places, list[Decision]] = {}

    async def play(orders: Iterable[Places]) -> None:
        matches = [Match(*order, vote) for order in dict.fromkeys(orders) if order not in met for vote in range(votes)]
        for match, decision in zip(matches, await tournament.play(matches), strict=True):
            met.setdefault((match.first, match.second), []).append(decision)

    if _plays_all(size, strategy, budget):
        await play(permutations(range(size), 2))
        # Both orders of a pair count by their probabilities, or else both by their verdicts.
        cast = {order: shares([met[order], met[order[::-1]]])[0] for order in met}
        wins = {order: share for order in met if (share := mean_over_orders(cast[order])) is not None}
    else:
        usual = Schedule("swiss", size).swiss_calls
        # What a list with labels does not need for its tournament goes to checking them.
        standings = await tournament.swiss(min(budget or usual, usual) if preferred else budget or usual, votes=votes)
        await play((match.first, match.second) for match in standings.matches)
        fitted = [(index, score) for index, score in enumerate(standings.scores) if score is not None]
        wins = {(i, j): (1 + tanh((mine - theirs) / 2)) / 2 for (i, mine), (j, theirs) in permutations(fitted, 2)}
    result.score(wins, index_of)
    if ranking := result.ranking:
        wanted, most = dict.fromkeys(met), budget or _MOST_MATCHES_PER_RESPONSE * size
        for first, second in preferred or [(ranking[0], ranking[-1])]:
            i, j = index_of[first], index_of[second]
            new = [order for order in ((i, j), (j, i)) if i != j and order not in wanted]
            if preferred and len(wanted) + len(new) > most:
                result.unchecked += bool(new)
            else:
                wanted.update(dict.fromkeys(new))
        await play(wanted)
    for first, second in combinations(index_of, 2):
        i, j = index_of[first], index_of[second]
        orders = [met.get((i, j), []), met.get((j, i), [])]
        if all(any(not decision.failure for decision in order) for order in orders):
            share = mean_over_orders(*shares(orders))
            assert share is not None
            result.record(first, second, share, probability_source(orders))
    for decision in (decision for order in met.values() for decision in order):
        result.judgments.append(judgment := decision.judgment)
        result.rubric = result.rubric or judgment.rubric
        result.detail = judgment.text or decision.completion.detail if judgment.failure else result.detail


def _plays_all(size: int, strategy: str, budget: int | None) -> bool:
    return size < 3 or strategy == "all_pairs" or Schedule("swiss", size, 1, budget).swiss_calls >= size * (size - 1)


def judge_pair(
    judge: Annotated[Judge, options.judge(loaded_by=Judge.load)],
    prompt: Annotated[str, Option("TEXT", "What the user asked.")],
    a: Annotated[str, Option("TEXT", "The first response.")],
    b: Annotated[str, Option("TEXT", "The second response.")],
    *,
    both_orders: Annotated[bool, options.both_orders("That cancels a judge's position bias.")] = False,
    images: Annotated[
        Sequence[str] | None, Option("FILE", "An image that goes with the prompt. Repeatable.", flag="--image")
    ] = None,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    reference: Annotated[str | None, Option("TEXT", "A good answer, to check both responses against.")] = None,
    votes: options.Votes = 1,
    all_votes: options.AllVotes = False,
    probabilities: options.Probabilities = False,
    notify: Callable[[str], None],
    progress: Progress,
) -> Comparison:
    """The job of `rubric-rm judge`."""
    text = read_rubric_text(rubric, pitfalls, notify)
    progress("Judging", 0, None)
    voting: dict[str, Any] = {"votes": votes, "all_votes": all_votes, "probabilities": probabilities}
    given: dict[str, Any] = {"images": images or (), "rubric": text, "reference": reference}
    result = judge.compare(prompt, a, b, both_orders=both_orders, **given, **voting)
    if result.failure is Failure.UNREACHABLE:
        raise RubricRMError(f"The judge {judge.name} is unreachable ({result.detail}). Check --judge and the server.")
    return result
