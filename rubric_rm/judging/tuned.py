"""The judge that `tune` writes: calibrated probabilities, and a cheap judge that passes on what it is unsure of."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.clients import Client, Sampling, load_client
from rubric_rm.clients.loading import is_url, second_key_variables
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, read_json, write_json
from rubric_rm.core.pair import Judgment, Message, Pair, Prompt, Verdict
from rubric_rm.formats import Format
from rubric_rm.formats.registry import write_format
from rubric_rm.judging.asking import Answer, gather
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.tournament import Decision

JUDGE_FILE, RULEBOOK_FILE = "tuned_judge.json", "rulebook.md"
SUREST = 1e-6  # the nearest that a probability counts as being to 0 or 1
_VERSION = 1
_FOR_LOCAL, _FOR_SERVERS = ("backend", "engine_args"), ("model", "extra_body")
_OVERTURNED = "(The verdict changed once the judge's position bias was corrected.)"
_REMEDY = "Run `rubric-rm tune` again."


class Calibration(NamedTuple):
    """`position_bias` is the judge's liking for the first response, in log-odds. The default changes nothing."""

    temperature: float = 1.0
    position_bias: float = 0.0

    def __call__(self, probability: float) -> float:
        if self == Calibration():
            return probability
        clipped = min(max(probability, SUREST), 1 - SUREST)
        odds = (math.log(clipped / (1 - clipped)) - self.position_bias) / self.temperature
        return (1 + math.tanh(odds / 2)) / 2


@dataclass(frozen=True)
class CheapDecision(Decision):
    """One that the cheap judge made alone."""


class TunedJudge(Judge):
    """`judge`, behind a `cheap` one that decides the pairs of which it is at least as sure as `threshold`.

    `calibrations` belong to the parts, in the order in which these are asked.
    """

    writes_scores = False  # those would pass the calibration by

    def __init__(
        self, judge: Judge, calibrations: list[Calibration], cheap: Judge | None = None, threshold: float = 1.0
    ) -> None:
        super().__init__(judge.client, judge.format, judge.sampling)
        # The cheap judge sees both orders of whichever is asked for, so the other order then costs nothing.
        self.parts = (cheap.using(shares_calls=True), judge) if cheap else (judge,)
        self.calibrations, self.threshold = calibrations, threshold
        self.name, self.writes, self.reads_images = f"{judge.name}, tuned", judge.writes, judge.reads_images
        self.scores_responses, self.is_scalar = judge.scores_responses and not cheap, judge.is_scalar and not cheap

    async def decide(self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False) -> Decision:
        tried: list[Decision] = []
        if not prefill and self.suits_cheap_judge(pair):
            tried = await gather(self._decide(0, shown, vote) for shown in (pair, pair.swapped()))
            is_measured = {each.probability is not None for each in tried}
            # A bare verdict would outweigh the other order's probability.
            if tried[0].share is not None and tried[1].share is not None and len(is_measured) == 1:
                share = round((tried[0].share + 1 - tried[1].share) / 2, 12)
                if round(max(share, 1 - share), 12) >= self.threshold:
                    decided = _restated(tried[0], share, all(is_measured), tried[1:])
                    return CheapDecision(**vars(decided))
        decided = await self._decide(-1, pair, vote, prefill)
        return replace(decided, **_cost(decided, tried))

    async def score(self, prompt: Prompt, response: Sequence[Message]) -> Answer[float]:
        scored: Answer[float] = await self.parts[-1].score(prompt, response)
        return scored

    def chance(self, gap: float) -> float:
        return self.calibrations[-1](self.parts[-1].chance(gap)) if self.scores_responses else super().chance(gap)

    def probability_of(self, a: Answer[float], b: Answer[float]) -> float | None:
        probability = self.parts[-1].probability_of(a, b)
        return None if probability is None else self.calibrations[-1](probability)

    def using(self, **options: Any) -> TunedJudge:
        other = super().using(**options)
        for mine, theirs in zip(self.parts[:-1], other.parts, strict=False):
            theirs.sampling = mine.sampling  # that with which the threshold was fitted
        return other

    def require_writer(self, purpose: str) -> None:
        self.parts[-1].require_writer(purpose)

    @property
    def settings(self) -> dict[str, Any]:
        cheap = [self.parts[0].settings, self.threshold] if len(self.parts) > 1 else []
        return {**self.parts[-1].settings, "tuning": [*map(list, self.calibrations), *cheap]}

    def suits_cheap_judge(self, pair: Pair) -> bool:
        """It may decide only where it is shown all that the dear one would be."""
        cheap = self.parts[0]
        if len(self.parts) == 1 or (self.principle and not cheap.writes):
            return False
        try:
            cheap.check(pair)
        except RubricRMError:
            return False
        return True

    async def _decide(self, part: int, pair: Pair, vote: int, prefill: str = "") -> Decision:
        decided: Decision = await self.parts[part].decide(pair, vote=vote, prefill=prefill, probabilities=True)
        if decided.probability is None:
            return decided
        return _restated(decided, self.calibrations[part](decided.probability), True, [])


def _restated(decided: Decision, share: float, is_measured: bool, others: list[Decision]) -> Decision:
    """`decided`, with the verdict that follows from the first response's `share`."""
    verdict: Verdict | None = "A" if share > 0.5 else "B" if share < 0.5 else None
    judgment: Judgment = replace(decided.judgment, verdict=verdict, tie=verdict is None)
    if verdict != decided.judgment.verdict:
        judgment = replace(judgment, reasoning=f"{judgment.reasoning}\n{_OVERTURNED}".strip())
    probability, cost = share if is_measured else None, _cost(decided, others)
    completion = replace(cost["completion"], chance_of_a=probability)
    return Decision.of(judgment, Answer(None, None, completion, cost["calls"]), probability)


def _cost(decided: Decision, others: list[Decision]) -> dict[str, Any]:
    completion = decided.completion
    for other in others:
        completion = completion.after(other.completion)
    return {"completion": completion, "calls": decided.calls + sum(other.calls for other in others)}


def save_tuned(judge: TunedJudge, folder: Path, *, has_rulebook: bool) -> None:
    """Of `--extra-body` only the fields' names are kept, since a value may be a key."""
    parts: list[dict[str, Any]] = []
    for name, part, calibration in zip(("judge", "cheap"), judge.parts[::-1], judge.calibrations[::-1], strict=False):
        format = RULEBOOK_FILE if has_rulebook and name == "judge" else "scalar" if part.is_scalar else f"{name}_format"
        if format.endswith("_format"):
            (folder / format).mkdir(exist_ok=True)
            write_format(part.format, folder / format)
        about: dict[str, Any] = {
            "identity": part.client.identity,
            "format": format,
            "prompt_hash": part.format.prompt_hash,
        }
        about["sampling"] = asdict(part.sampling)
        parts.insert(0, {**(part.client.loaded_from or {}), **about, **calibration._asdict()})
    write_json(folder / JUDGE_FILE, {"version": _VERSION, "parts": parts, "threshold": judge.threshold})


def is_tuned(judge: str | os.PathLike[str]) -> bool:
    return os.path.isfile(f"{os.path.expanduser(judge)}/{JUDGE_FILE}")  # noqa: PTH111, PTH113 (pathlib's may raise)


class _Part(NamedTuple):
    judge: str
    model: str | None
    extra_body: list[str]
    identity: str
    format: str
    prompt_hash: str
    sampling: Sampling
    calibration: Calibration


def _read(folder: Path) -> tuple[list[_Part], float]:
    record, parts = read_json(folder / JUDGE_FILE, _VERSION, _REMEDY), []
    with damaged(folder / JUDGE_FILE, _REMEDY):
        for part in record["parts"]:
            calibration = Calibration(*(float(part.pop(name)) for name in Calibration._fields))
            if not (0 < calibration.temperature < math.inf and math.isfinite(calibration.position_bias)):
                raise ValueError("a temperature or a position bias is out of range")
            parts.append(_Part(**part | {"sampling": Sampling(**part["sampling"])}, calibration=calibration))
        if len(parts) not in (1, 2):
            raise ValueError("it needs one part or two")
        return parts, float(record["threshold"])


def models_of(judge: str) -> list[str]:
    """Where the models behind any `--judge` are, the cheap one first."""
    return [part.judge for part in _read(Path(judge).expanduser())[0]] if is_tuned(judge) else [judge]


def load_tuned(
    given: str | os.PathLike[str],
    format: str | Format | None,
    sampling: Sampling,
    load: Callable[..., Client] = load_client,
    **options: Any,
) -> Judge:
    """The judge in a folder from `tune`. `sampling` replaces the recorded values where it differs from the default."""
    parts, threshold = _read(folder := Path(given).expanduser())
    *cheaper, dear = parts

    def opened(part: _Part, sampling: Sampling, left_out: Sequence[str], **more: Any) -> Judge:
        own = {key: value for key, value in options.items() if key not in left_out and value is not None} | more
        if missing := sorted({*part.extra_body} - {*own.get("extra_body", ())}):
            raise RubricRMError(
                f"{folder} was tuned with {', '.join(missing)} in --extra-body, whose values it does not keep. Pass "
                "the same --extra-body."
            )
        client = load(part.judge, **({"model": part.model} if part.model else {}) | own)
        if client.identity != part.identity:
            warnings.warn(f"{client.name} or its settings have changed since {folder} was tuned.", stacklevel=2)
        recorded = {RULEBOOK_FILE: f"guideline:{folder / RULEBOOK_FILE}", "scalar": "scalar"}.get(part.format)
        return Judge(client, format or recorded or str(folder / part.format), sampling)

    changed = {key: value for key, value in asdict(sampling).items() if value != getattr(Sampling(), key)}
    judge = opened(dear, replace(dear.sampling, **changed), _FOR_LOCAL if is_url(dear.judge) else _FOR_SERVERS)
    if not cheaper and dear.calibration == Calibration():
        return judge
    if format or judge.format.prompt_hash != dear.prompt_hash:
        unfitted = f"The prompt is not the one that {folder} was tuned with, so its calibration and cascade are off."
        warnings.warn(unfitted, stacklevel=2)
        return judge
    cheap = None
    for part in cheaper:
        keys = {"key_variables": second_key_variables(dear.judge, part.judge)} if is_url(part.judge) else {}
        cheap = opened(part, part.sampling, _FOR_LOCAL + _FOR_SERVERS, **keys)
    return TunedJudge(judge, [part.calibration for part in parts], cheap, threshold)
