"""What all rewards share: a row's label, and the rule that the judge's failure never moves an advantage.

A lost call is asked again (`JudgeCalls`). A failure that remains counts against a response only if the judge works
without that response. Any other leaves the sample unscored, and `Reward.pay` gives it its group's mean, or stops.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from rubric_rm.clients.base import on_client_loop, run_sync
from rubric_rm.core.episode import Episode
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_response
from rubric_rm.core.pair import Failure, Prompt
from rubric_rm.core.rubric import rubric_text
from rubric_rm.core.values import is_empty
from rubric_rm.judging.asking import gather, remedy
from rubric_rm.judging.schedules import Schedule
from rubric_rm.judging.tournament import Tournament
from rubric_rm.policy_rewards.calls import NO_ANSWER, JudgeCalls, logger
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.rewards.scoring import Score

Say = Callable[[str], object]
# A response that no judge should fail on.
HARMLESS = read_response("No.")
_TRIAL_PROMPT, _TRIAL_CRITERION = Prompt.of("What is two plus two?"), "Says that the sum is four."
_RUBRIC, _PRINCIPLE, _JUDGED = "rubric_rm_rubric", "rubric_rm_principle", "rubric_rm_judged"
_MAY_BE_CHANCE = (Failure.UNPARSABLE.value, Failure.TRUNCATED.value)
_LONGEST_TRIAL_S = 180
_RECENT, _ROUNDING = 1024, 2**-21
# The logs that would count an unscored sample as a loss.
_SHARES = {"accuracy", "win_rate"}


class Label(NamedTuple):
    """All that a row gives a reward beside its prompt."""

    value: Any = None
    rubric: Any = None
    principle: str | None = None


def with_rubric(label: Any, rubric: Any, principle: str | None = None) -> Any:
    """OpenRLHF hands a reward one label, so the row's rubric and principle travel inside it."""
    return label if rubric is None and not principle else {"label": label, _RUBRIC: rubric, _PRINCIPLE: principle}


def split_label(label: Any) -> Label:
    is_packed = isinstance(label, Mapping) and _RUBRIC in label
    return Label(label["label"], label[_RUBRIC], label.get(_PRINCIPLE)) if is_packed else Label(label)


def with_judged(label: Any, details: dict[str, Any]) -> Any:
    """A sample's label is also the only text that OpenRLHF carries back from a reward to the trainer."""
    return {"label": label, _JUDGED: details}


def split_judged(label: Any) -> tuple[Any, dict[str, Any] | None]:
    return (label["label"], label[_JUDGED]) if isinstance(label, Mapping) and _JUDGED in label else (label, None)


def unused_rubrics(reader: str) -> str:
    return (
        f"The data's rubrics will not be used, because {reader} is not shown them. Use the criteria reward, or "
        "compare with a judge whose format takes a rubric."
    )


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


class Task(NamedTuple):
    """What a prompt's samples are judged by. `target` is the reward's own: references, a baseline or criteria."""

    prompt: Prompt
    target: Any = None
    principle: str | None = None


class Judged(NamedTuple):
    """One sample's result. `details` hold the judge's `reason` and any `failure`, as a run's rollouts keep them."""

    score: Score
    details: dict[str, Any]
    is_scored: bool = True


class Reward:
    """A subclass reads a label into a `Task`, and judges one sample or a whole group."""

    # A label and responses to `_TRIAL_PROMPT`.
    _TRIAL: ClassVar[tuple[Any, Sequence[str]]]

    def __init__(self, judge: Any, config: PolicyRewardConfig | None = None) -> None:
        self.judge, self.config = judge, config or PolicyRewardConfig()
        self._calls = JudgeCalls(judge, self.config)
        self._judge = self._calls.judge
        self._recent: deque[float] = deque(maxlen=_RECENT)

    @property
    def outage(self) -> str | None:
        """What is wrong, while the judge has given nothing usable for `outage_timeout_s`."""
        return self._calls.outage

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        """Raises for what this reward cannot read or its judge cannot be shown, before any call is made."""
        raise NotImplementedError

    async def pay(self, task: Task, responses: Sequence[Episode], *, is_whole_group: bool) -> list[Judged]:
        """Each response's reward. One that the judge left unscored gets the others' mean, which is no advantage.

        If none was scored, a whole group gets the mean of recent rewards. For a part of a group no value is neutral,
        so this raises, as it does in a lasting outage.
        """
        started = time.monotonic()
        judged = await on_client_loop(gather(self._judge_one(task, response) for response in responses))
        scores = [each.score for each in judged if each.is_scored]
        self._recent.extend(score.reward for score in scores)
        if len(scores) < len(judged):
            self._calls.require_judge(started)
            if not (scores or is_whole_group):
                raise self._unscored(judged[0].details)
            reward = fmean([score.reward for score in scores] or self._recent or [0])
            share = fmean([score.score for score in scores] or [0])
            for index, (score, details, is_scored) in enumerate(judged):
                if not is_scored:
                    logs = score.logs | dict.fromkeys(score.logs.keys() & _SHARES, share)
                    judged[index] = Judged(Score(reward, share, logs), details, False)
        if is_whole_group and len(judged) > 1 and not any(is_ahead([each.score.reward for each in judged])):
            # Such a group teaches nothing, and dynamic filtering drops it only if its mean score is 0 or 1.
            end = float(round(judged[0].score.score))
            return [each._replace(score=each.score._replace(score=end)) for each in judged]
        return judged

    async def pay_one(self, prompt: Prompt, response: Episode, label: Label) -> Score:
        """For a trainer that shows a reward one sample at a time."""
        return (await self.pay(self.task(prompt, label), [response], is_whole_group=False))[0].score

    def note(self, label: Any) -> str | None:
        """What to tell the user about a row's label. Raises for a label that cannot be read."""
        row = split_label(label)
        notes: list[str] = []
        if self.task(_TRIAL_PROMPT, row, notes.append).prompt.rubric and row.rubric and self.config.use_row_rubrics:
            notes += ["The judge is shown each row's rubric. To hide them, add --judge.use_row_rubrics false."]
        return " ".join(notes) or None

    def calls(self, label: Any, samples: int) -> int:
        """How many calls a prompt's samples take, if none fails."""
        return samples

    def trial(self) -> str | None:
        """Ask one real question, and raise if no answer comes. An unreadable one may be chance, so it is a warning."""
        once: dict[str, Any] = {"genrm_parse_retries": 0, "outage_timeout_s": 0, "log_dir": None, "math_verify": False}
        once |= {"comparison_strategy": "all_pairs", "comparison_budget": None, "num_judges_per_comparison": 1}
        once |= {"judge_timeout_s": min(self.config.judge_timeout_s, _LONGEST_TRIAL_S), "use_row_rubrics": True}
        reward, (label, responses) = type(self)(self.judge, self.config.model_copy(update=once)), self._TRIAL
        rubric = _TRIAL_CRITERION if self._judge.needs_rubric else None
        task = reward.task(_TRIAL_PROMPT, Label(label, rubric), lambda _: None)
        details = run_sync(reward.pay(task, list(map(read_response, responses)), is_whole_group=True))[0].details
        failure, said = details["failure"], details["reason"][-300:]
        if failure in NO_ANSWER:
            raise RubricRMError(
                f"The judge {self._judge.name} gave no answer to a trial question ({failure}{said and ': '}{said}). "
                "Start it or mend it, and check --judge."
            )
        return failure and (
            f"The judge's answer to a trial question was of no use ({failure}). It wrote {said!r}. If that is "
            "usual, every reward will fail: check --judge.format and --judge.max_new_tokens."
        )

    async def _judge_one(self, task: Task, response: Episode) -> Judged:
        raise NotImplementedError

    async def _is_at_fault(self, failures: Collection[Any], control: Callable[[], Awaitable[Any]]) -> bool:
        """Whether a response caused its `failures`. `control` asks the same about a harmless response."""
        # One unreadable reply may be chance, while an overflow or a refusal would only happen again.
        excused = (*NO_ANSWER, *(() if self.config.genrm_parse_retries else _MAY_BE_CHANCE))
        return bool(failures) and not any(each in excused for each in failures) and not (await control()).failure

    def _unscored(self, details: Mapping[str, Any]) -> RubricRMError:
        failure, said = details["failure"], details["reason"][-200:]
        advice = (
            "Check that it is running, or raise outage_timeout_s." if failure in NO_ANSWER else remedy(failure, said)
        )
        return RubricRMError(
            f"The judge {self._judge.name} left a sample unscored ({failure}, {said!r}), and any reward would change "
            f"its rank in its group. {advice} Then resume the run."
        )


class PairReward(Reward):
    """A reward whose judge compares two responses, by the row's rubric and principle where it takes them."""

    def __init__(self, judge: Any, config: PolicyRewardConfig | None = None) -> None:
        super().__init__(judge, config)
        self._rubric = self.config.rubric_for_pairs()
        self._judge.check_rubric(self._rubric)
        if self.config.use_principle and not self._judge.writes:
            raise RubricRMError(f"Only a judge that writes takes a principle, not {judge.name}. Drop use_principle.")

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        judge, config, rubric = self._judge, self.config, prompt.rubric
        if rubric is None and config.use_row_rubrics and not is_empty(label.rubric):
            if not judge.reads_rubric:  # a column that the judge cannot use must not stop a run
                say(unused_rubrics(f"a judge in the format {judge.format.name}"))
            else:
                try:
                    rubric = rubric_text(label.rubric, "A row's rubric", pitfalls=config.pitfalls, say=say)
                except RubricRMError as error:
                    raise RubricRMError(f"{error} To go without the rubrics, set use_row_rubrics to false.") from None
        if (rubric := rubric or self._rubric) != prompt.rubric:
            prompt = replace(prompt, rubric=rubric)
        judge.check(prompt)
        if label.principle and not config.use_principle:
            say("The judge is not shown the `principle` that was given. To show it, set use_principle to true.")
        return Task(prompt, None, (label.principle or config.default_principle) if config.use_principle else None)

    def _tournament(self, task: Task, schedule: Schedule, *, has_deadline: bool = True) -> Tournament:
        config, judge = self.config, self._judge.using(principle=task.principle) if task.principle else self._judge
        return Tournament(
            self._calls.watched(judge, task.prompt, has_deadline=has_deadline),
            task.prompt,
            probabilities=config.uses_probabilities,
            schedule=schedule,
            defaults=(config.default_score, config.default_ranking),
        )


def is_ahead(rewards: Sequence[float]) -> list[bool]:
    """Which rewards lie above their mean. None does where they differ only as the trainer's float32 rounds them."""
    is_even = not rewards or max(rewards) - min(rewards) <= _ROUNDING * max(1, *map(abs, rewards))
    mean = 0 if is_even else fmean(rewards)
    return [not is_even and reward > mean + _ROUNDING for reward in rewards]
