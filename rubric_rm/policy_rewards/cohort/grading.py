"""One comparison as two scores and a ranking, whatever the judge and its format."""

from __future__ import annotations

from functools import partial

from rubric_rm.clients import Completion
from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.formats.builtin.genrm import EVEN_RANKING, GenRMFormat
from rubric_rm.judging.asking import Answer, Slot
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge
from rubric_rm.judging.prompting import pair_request, write_rubric
from rubric_rm.judging.schedules import vote_for_first
from rubric_rm.policy_rewards.calls import model_asker
from rubric_rm.policy_rewards.config import PolicyRewardConfig

PairScores = tuple[float, float, float]

EVEN: PairScores = (3.0, 3.0, EVEN_RANKING)


def pair_scorer(judge: PairJudge, config: PolicyRewardConfig) -> VerdictScorer:
    return (
        ModelScorer(judge, config) if isinstance(judge, Judge) and not judge.is_scalar else VerdictScorer(judge, config)
    )


class VerdictScorer:
    """Scores a pair by any judge's verdict."""

    writes_scores = False

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig) -> None:
        self._judge, self._config = judge, config

    async def score(self, pair: Pair, vote: int, principle: str | None, slot: Slot) -> Answer[PairScores]:
        async with slot():
            judgment, completion = await self._judge.ask(pair, vote=vote)
        failure = judgment.failure.value if judgment.failure else None
        return Answer(self._by_verdict(judgment, completion), failure, completion, 1)

    def _by_verdict(self, judgment: Judgment, completion: Completion) -> PairScores | None:
        probability = completion.chance_of_a if self._config.uses_probabilities else None
        share = vote_for_first(judgment, probability)
        return None if share is None else (1 + 4 * share, 5 - 4 * share, 6 - 5 * share)


class ModelScorer(VerdictScorer):
    """A language model can also be given a principle, be asked again, and write a rubric or the scores themselves."""

    def __init__(self, judge: Judge, config: PolicyRewardConfig) -> None:
        super().__init__(judge, config)
        self._model, self.writes_scores = judge, isinstance(judge.format, GenRMFormat)
        self._asker, self._sampling = model_asker(judge, config)

    async def score(self, pair: Pair, vote: int, principle: str | None, slot: Slot) -> Answer[PairScores]:
        asked = self._model.client, self._model.format, pair, self._sampling
        request = partial(
            pair_request, *asked, vote=vote, principle=principle, probabilities=self._config.uses_probabilities
        )
        return await self._asker.ask(request, self._read, slot=slot)

    async def write_rubric(self, prompt: Prompt, principle: str | None, slot: Slot) -> Answer[str]:
        return await write_rubric(self._asker, self._model.format, prompt, self._sampling, principle, slot=slot)

    def _read(self, completion: Completion) -> PairScores | None:
        format, score = self._model.format, self._config.default_score
        if not isinstance(format, GenRMFormat):
            return self._by_verdict(self._model.read(completion, ()), completion)
        # The last object counts, and in an output that was cut short it may be a draft.
        if completion.failure or (grades := format.grades(completion.full_text, completion.prompt)) is None:
            return None
        return grades.score_1 or score, grades.score_2 or score, grades.ranking or self._config.default_ranking
