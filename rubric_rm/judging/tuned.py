"""The judge that `tune` writes: calibrated probabilities, and a cheap judge that passes on what it is unsure of."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.clients import Client, Sampling, load_client
from rubric_rm.clients.loading import is_url, second_key_variables
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, read_json, write_json
from rubric_rm.core.pair import Judgment, Pair, Verdict
from rubric_rm.formats import Format
from rubric_rm.formats.registry import write_format
from rubric_rm.judging.asking import Answer, gather
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.tournament import Decision

JUDGE_FILE, RULEBOOK_FILE = "tuned_judge.json", "rulebook.md"
SUREST = 1e-6  # the nearest that a probability counts as being to 0 or 1
_VERSION = 1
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

    async def decide(self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False) -> Decision:
        tried: list[Decision] = []
        if not prefill and self.suits_cheap_judge(pair):
            tried = await gather(self._decide(0, shown, vote) for shown in (pair, pair.swapped()))
            if tried[0].share is not None and tried[1].share is not None:
                share = round((tried[0].share + 1 - tried[1].share) / 2, 12)
                if round(max(share, 1 - share), 12) >= self.threshold:
                    is_measured = None not in (tried[0].probability, tried[1].probability)
                    decided = _restated(tried[0], share, is_measured, tried[1:])
                    return CheapDecision(**vars(decided))
        decided = await self._decide(-1, pair, vote, prefill)
        return replace(decided, **_cost(decided, tried))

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
        about = {"identity": part.client.identity, "format": format, "sampling": asdict(part.sampling)}
        parts.insert(0, {**(part.client.loaded_from or {}), **about, **calibration._asdict()})
    write_json(folder / JUDGE_FILE, {"version": _VERSION, "parts": parts, "threshold": judge.threshold})


def is_tuned(judge: str | os.PathLike[str]) -> bool:
    return os.path.isfile(f"{os.path.expanduser(judge)}/{JUDGE_FILE}")  # noqa: PTH111, PTH113 (pathlib's may raise)


def models_of(judge: str) -> list[str]:
    """Where the models behind any `--judge` are, the cheap one first."""
    if not is_tuned(judge):
        return [judge]
    path = Path(judge).expanduser() / JUDGE_FILE
    with damaged(path, _REMEDY):
        return [str(part["judge"]) for part in read_json(path, _VERSION, _REMEDY)["parts"]]


def load_tuned(
    given: str | os.PathLike[str],
    format: str | Format | None,
    sampling: Sampling,
    load: Callable[..., Client] = load_client,
    **options: Any,
) -> Judge:
    """The judge in a folder from `tune`. `sampling` replaces the recorded values where it differs from the default."""
    folder, dearest = Path(given).expanduser(), models_of(os.fspath(given))[-1]
    record = read_json(folder / JUDGE_FILE, _VERSION, _REMEDY)
    changed = {key: value for key, value in asdict(sampling).items() if value != getattr(Sampling(), key)}

    def open_part(part: dict[str, Any], is_cheap: bool) -> Judge:
        location = part["judge"]
        for_others = ("backend", "engine_args") if is_url(location) else ("model", "extra_body")
        own = {key: value for key, value in options.items() if key not in for_others and value is not None}
        if is_cheap:
            own = {key: value for key, value in own.items() if key not in ("model", "extra_body")}
            own |= {"key_variables": second_key_variables(dearest, location)} if is_url(location) else {}
        if missing := sorted({*part["extra_body"]} - {*own.get("extra_body", ())}):
            raise RubricRMError(
                f"{folder} was tuned with {', '.join(missing)} in --extra-body, whose values it does not keep. Pass "
                "the same --extra-body."
            )
        client = load(location, **({"model": part["model"]} if part["model"] else {}) | own)
        if client.identity != part["identity"]:
            warnings.warn(f"{client.name} or its settings have changed since {folder} was tuned.", stacklevel=2)
        recorded = {RULEBOOK_FILE: f"guideline:{folder / RULEBOOK_FILE}", "scalar": "scalar"}.get(part["format"])
        return Judge(client, format or recorded or str(folder / part["format"]), Sampling(**part["sampling"] | changed))

    with damaged(folder / JUDGE_FILE, _REMEDY):
        *cheaper, last = record["parts"]
        calibrations = [Calibration(float(p["temperature"]), float(p["position_bias"])) for p in record["parts"]]
        threshold = float(record["threshold"])
        if not all(0 < each.temperature < math.inf and math.isfinite(each.position_bias) for each in calibrations):
            raise ValueError("a temperature or a position bias is out of range")
        judge = open_part(last, is_cheap=False)
        if format:
            warnings.warn(f"In another format, the model of {folder} is asked without its tuning.", stacklevel=2)
        if format or calibrations == [Calibration()]:
            return judge
        return TunedJudge(judge, calibrations, open_part(cheaper[0], is_cheap=True) if cheaper else None, threshold)
