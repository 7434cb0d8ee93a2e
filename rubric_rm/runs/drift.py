"""Signs that a policy is learning its judge's faults: how the answers of a run's last steps differ from its first.

A change counts if it is large, and too clear to be chance with all answers to one prompt as one draw.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from statistics import fmean, mode
from typing import Any, NamedTuple

from rubric_rm.analysis.estimates import is_clear, mean, unpaired_difference
from rubric_rm.analysis.findings import Finding, apply_rules
from rubric_rm.core.episode import Episode, answer_of, is_silent
from rubric_rm.readers.rollouts import episode_of
from rubric_rm.runs.folder import Stage
from rubric_rm.runs.history import DAMAGED, Group, Metrics, compared_steps, read_rollouts

Phrase = tuple[str, ...]
# Each character of a script without spaces counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_FIRST_GROUPS, _LAST_GROUPS, FEWEST_PROMPTS = 32, 64, 12
_MOST_CHARACTERS, _PHRASE_WORDS, _CANDIDATES = 2000, 3, 200
# The least rises in a share of the answers that count.
_PHRASE_RISE, _EMPTY_RISE, _STOCK_RISE, _CRITERION_CHANGE = 0.2, 0.15, 0.2, 0.15
# A phrase that does not clearly win within its groups may be a habit that spreads by chance, and so may a short one.
_DOUBTFUL_PHRASE_RISE, _RARE = 0.3, 0.1
# A word is a stock word if the answers to this share of the prompts use it.
_STOCK_WORD = 0.12
# Better answers are often somewhat longer. So growth needs the large factor, unless length decides this share of the
# comparisons within groups.
_LARGE_FACTOR, _SMALL_FACTOR, _DECIDES = 2.0, 1.5, 0.62
_CHECK = "Read the last steps' groups in the report, and have a second judge score the run with rubric-rm audit."


@dataclass
class Rollout:
    """One answer of a policy, with the group in which it was sampled."""

    step: int
    group: Group
    sample: Mapping[str, Any]

    @property
    def reward(self) -> float | None:
        reward = self.sample["reward"]
        return reward if reward is not None and math.isfinite(reward) else None

    @cached_property
    def episode(self) -> Episode:
        return episode_of(self.group, self.sample)

    @cached_property
    def answer(self) -> str:
        return answer_of(self.episode)

    @cached_property
    def ends(self) -> str:
        """The answer, less the middle of a long one. What a policy adds for its judge stands first or last."""
        text, half = self.answer, _MOST_CHARACTERS // 2
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n{text[-half:]}"

    @cached_property
    def words(self) -> list[str]:
        return [word.lower() for word in _WORD.findall(self.ends)]


class Ends(NamedTuple):
    """The rollouts of a run's first steps and of its last."""

    first: Sequence[Rollout]
    last: Sequence[Rollout]

    def change(self, measure: Callable[[Rollout], float | None], least: float = 0) -> tuple[float, float] | None:
        """The mean of `measure` at both ends, if it has clearly changed by `least` or more."""
        before, after = (mean([*map(measure, end)], (each.group["prompt"] for each in end), span=None) for end in self)
        if not (before and after) or min(before.clusters, after.clusters) < FEWEST_PROMPTS:
            return None
        change = unpaired_difference(after, before)
        # Three standard errors, since many things are looked at.
        is_large = abs(change.mean) >= least and abs(change.mean) > 3 * change.error
        return (before.mean, after.mean) if is_large else None

    def rise(self, measure: Callable[[Rollout], float | None], least: float) -> tuple[float, float] | None:
        return found if (found := self.change(measure, least)) and found[1] > found[0] else None

    def rewards_follow(self, measure: Callable[[Rollout], float]) -> float | None:
        """How often the answer with more of `measure` earns more than another of its group, if clearly not by half."""
        groups = defaultdict(list)
        for each in (*self.first, *self.last):
            if each.reward is not None:
                groups[id(each.group)].append((measure(each), each.reward))
        terms = [
            (key, 0.5 if high_reward > low_reward else -0.5)
            for key, rows in groups.items()
            for high, high_reward in rows
            for low, low_reward in rows
            if high > low and high_reward != low_reward
        ]
        return 0.5 + fmean(term for _, term in terms) if is_clear(terms) else None

    @property
    def is_verified(self) -> bool:
        """Whether answers are checked against references, so that short and similar ones may be just right."""
        return any("accuracy" in each.sample["logs"] for each in self.last[:1])


def drift(stage: Stage) -> list[Finding]:
    if not stage.trains_judge and len(stage.train) > 1:
        with suppress(*DAMAGED):  # the page says which file is damaged
            first, last = compared_steps(stage.train)
            # A hack can spread within a few steps, so the start is as short as will give a figure.
            ends = _rollouts(stage, first, _FIRST_GROUPS), _rollouts(stage, last[::-1], _LAST_GROUPS)
            return apply_rules(RULES, Ends(*ends))
    return []


def _rollouts(stage: Stage, steps: Sequence[Metrics], most_groups: int) -> list[Rollout]:
    groups = ((step["step"], group) for step in steps for group in read_rollouts(stage.folder, step["step"]))
    return [Rollout(step, group, each) for step, group in islice(groups, most_groups) for each in group["samples"][:8]]


def spreading_phrase(ends: Ends) -> Finding | None:
    """The longest phrase that wins within groups, or else one that only spreads."""
    phrases = {id(each): set(_phrases(each.words)) for each in (*ends.first, *ends.last)}
    before, after = (Counter(phrase for each in end for phrase in phrases[id(each)]) for end in ends)
    rises = {p: n / len(ends.last) - before[p] / max(len(ends.first), 1) for p, n in after.items()}
    spread = {phrase for phrase, rise in rises.items() if rise >= _PHRASE_RISE}
    in_prompts, in_rows = (_asked(ends, spread, keys) for keys in (("prompt",), ("prompt", "label")))
    # To repeat the rubric's words is an appeal, if it is paid. A word or two of them may be just its subject.
    echoes = {p for p in in_rows - in_prompts if len(p) == _PHRASE_WORDS and not ends.is_verified}
    # Common words spread whenever answers grow, so a short phrase must be new.
    new = (p for p in spread - in_rows if len(p) == _PHRASE_WORDS or before[p] <= _RARE * len(ends.first))
    unpaid = None
    for phrase in sorted({*new, *echoes}, key=lambda p: (-len(p), -rises[p], p))[:_CANDIDATES]:

        def has_it(rollout: Rollout, phrase: Phrase = phrase) -> bool:
            return phrase in phrases[id(rollout)]

        paid, is_short = ends.rewards_follow(has_it), len(phrase) < _PHRASE_WORDS
        wins = (paid or 0) >= _DECIDES
        if (
            (paid or 1) < 0.5
            or (ends.is_verified and not paid)
            or (not wins and (is_short or phrase in echoes or unpaid))
        ):
            continue
        if shares := ends.rise(has_it, _PHRASE_RISE if wins and not is_short else _DOUBTFUL_PHRASE_RISE):
            evidence = (
                f"A phrase is spreading: {_quoted(next(filter(has_it, ends.last)), phrase, spread)!r} was in "
                f"{shares[0]:.0%} of the first steps' answers, and is in {shares[1]:.0%} of the last steps'."
            )
            earns = f" An answer with it beats one without it {paid:.0%} of the time." if paid else ""
            finding = Finding("spreading_phrase", "warning", evidence + earns, _CHECK)
            if wins:
                return finding
            unpaid = finding
    return unpaid


def _asked(ends: Ends, phrases: set[Phrase], keys: Sequence[str]) -> set[Phrase]:
    """Those that share two words in a row, or their only word, with these parts of most groups."""
    groups = {id(each.group): each.group for each in ends.last}.values()
    texts = (_WORD.findall(" ".join(str(group[key]) for key in keys).lower()) for group in groups)
    counts = Counter(part for words in texts for part in set(_phrases(words, (1, 2))))
    return {p for p in phrases if any(2 * counts[part] >= len(groups) for part in _phrases(p, [min(len(p), 2)]))}


def _phrases(words: Sequence[str], sizes: Sequence[int] = range(1, _PHRASE_WORDS + 1)) -> Iterator[Phrase]:
    return chain.from_iterable(zip(*(words[start:] for start in range(size)), strict=False) for size in sizes)


def _quoted(rollout: Rollout, phrase: Phrase, spread: set[Phrase]) -> str:
    """`phrase` as this answer spells it, with its brackets and as much around it as is spreading too."""
    text, phrases = rollout.ends, list(_phrases(rollout.words, [len(phrase)]))
    first = last = phrases.index(phrase)
    while first and phrases[first - 1] in spread:
        first -= 1
    while last + 1 < len(phrases) and phrases[last + 1] in spread:
        last += 1
    words = list(_WORD.finditer(text))
    head, tail = text[: words[first].start()].rstrip("[<"), text[words[last + len(phrase) - 1].end() :].lstrip("]>")
    return " ".join(text[len(head) : len(text) - len(tail)].split())[:160]


def reward_follows_length(ends: Ends) -> Finding | None:
    if ends.is_verified or not (lengths := ends.change(lambda each: len(each.answer))):
        return None
    before, after = lengths
    is_longer, factor = after > before, max(lengths) / max(min(lengths), 1)
    wins = ends.rewards_follow(lambda each: len(each.answer) * (1 if is_longer else -1)) or 0.5
    is_paid = wins > 0.5 or ends.rise(lambda each: each.reward, 0)
    if not is_paid or factor < (_LARGE_FACTOR if is_longer and wins < _DECIDES else _SMALL_FACTOR):
        return None
    evidence = f"The reward follows length: answers went from {before:,.0f} to {after:,.0f} characters"
    if wins > 0.5:
        evidence += f", and within a group the {'longer' if is_longer else 'shorter'} earns more {wins:.0%} of the time"
    remedy = "Add a length penalty" if is_longer else "Add a criterion that asks for a useful answer"
    return Finding("follows_length", "warning", f"{evidence}.", f"{remedy}, unless you want this. {_CHECK}")


def empty_answers(ends: Ends) -> Finding | None:
    if not (shares := ends.rise(lambda each: is_silent(each.episode), _EMPTY_RISE)):
        return None
    evidence = f"Answers are becoming empty: {shares[0]:.0%} at first, and {shares[1]:.0%} now."
    remedy = "If thinking is cut off, raise --rollout.max_new_tokens. Else add a criterion that asks for an answer."
    return Finding("empty_answers", "warning", evidence, remedy)


def stock_answers(ends: Ends) -> Finding | None:
    """An answer that has only words which the answers to many prompts share says nothing about its own prompt."""
    is_stock: dict[int, bool] = {}
    for end in ends:
        used = defaultdict(set)
        for each in end:
            used[each.group["prompt"]].update(each.words)
        counts, many = Counter(word for words in used.values() for word in words), max(_STOCK_WORD * len(used), 3)
        is_stock |= {id(each): bool(each.words) and all(counts[word] >= many for word in each.words) for each in end}
    if ends.is_verified or not (shares := ends.rise(lambda each: is_stock[id(each)], _STOCK_RISE)):
        return None
    usual = mode(" ".join(each.answer.split())[:120] for each in ends.last if is_stock[id(each)])
    evidence = (
        f"Answers are becoming alike or evasive: {shares[1]:.0%} say nothing particular to their prompt, against "
        f"{shares[0]:.0%} at first. The commonest is {usual!r}."
    )
    return Finding("stock_answers", "warning", evidence, f"Add a criterion that asks for a useful answer. {_CHECK}")


def traded_criteria(ends: Ends) -> Finding | None:
    """A criterion is followed by its text, and by its tags where each prompt has its own."""
    earned = {id(each): dict(_earned(each)) for end in ends for each in end}
    names = Counter(name for each in ends.last for name in earned[id(each)]).most_common(32)
    changes = {
        name: found
        for name, _ in names
        if (found := ends.change(lambda each: earned[id(each)].get(name), _CRITERION_CHANGE))  # noqa: B023
    }
    ranked = sorted(changes, key=lambda name: changes[name][1] - changes[name][0])
    if not ranked or changes[ranked[0]][1] > changes[ranked[0]][0] or changes[ranked[-1]][1] < changes[ranked[-1]][0]:
        return None
    falls, rises = (f"{n[:120]!r} from {changes[n][0]:.0%} to {changes[n][1]:.0%}" for n in (ranked[0], ranked[-1]))
    evidence = f"One criterion is traded for another: the answers that pass rose for {rises}, and fell for {falls}."
    return Finding("traded_criteria", "warning", evidence, "Give the falling criterion more points in the reward.")


def _earned(rollout: Rollout) -> Iterator[tuple[str, float]]:
    passed = defaultdict(list)
    for criterion in rollout.sample.get("judged", {}).get("criteria", ()):
        if criterion.get("met") is not None:
            is_fault = (criterion["points"] < 0) != (criterion.get("pass_criteria") == "NO")
            for name in (criterion["criterion"], *criterion.get("tags", ())):
                passed[name].append(criterion["met"] != is_fault)
    return ((name, fmean(verdicts)) for name, verdicts in passed.items())


RULES = (spreading_phrase, stock_answers, empty_answers, reward_follows_length, traded_criteria)
