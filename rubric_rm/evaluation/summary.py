"""From stored judgments to the score and the figures beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rubric_rm.analysis.intervals import Point, difference_interval, estimate, share_interval
from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import Benchmark
from rubric_rm.evaluation.calibration import calibration, is_from_stopped_votes, label_probabilities
from rubric_rm.evaluation.findings import findings
from rubric_rm.evaluation.items import TIE, Result, Showing
from rubric_rm.evaluation.store import VERSION, Evaluation
from rubric_rm.judging.schedules import STOPPED_VOTES
from rubric_rm.runs.diagnosis import Lead

Interval = tuple[float, float]
_TOO_EASY, _FEWEST_PROMPTS = 0.9, 20


@dataclass(frozen=True, kw_only=True)
class Summary:
    """An evaluation's figures. Scores and rates run from 0 to 100, and one that cannot be computed is None.

    `score` follows the `rule`, and `interval` is its 95% interval. `failures` counts calls by cause. `format_rate` is
    the share of calls that are well-formed, and `flaws` counts the others by name.

    `accuracy` is the share of right verdicts, with failures wrong: `all`, `original_order`, `swapped_order` and
    `both_orders`. In `bias`, `picks_first` is fair at 50 (25 among four), and `order_flips` is the share of pairs whose
    winner changes with the order. Length bias is the gap between `picks_longer` and `longer_is_right`, by characters.
    `longer_answer_baseline` is the score of always picking the longer response.

    `details` has the benchmark's other figures, and `tokens` includes cached calls. `items` are the rows scored, and
    `judgments` the calls. `partial` says that this is less than the whole benchmark.

    `calibration` covers the `pairs` that have a probability p. It has their `accuracy` and mean `confidence`, the
    `brier` score, and `ece`, the expected calibration error over ten `bins`. `auroc` is how often a right verdict is
    surer than a wrong one. `temperature` is the T that best fits sigmoid(logit(p) / T) on these same pairs. `coverage`
    lists thresholds of confidence, each with the share of pairs that reach it, and their accuracy.
    """

    score: float
    interval: Interval
    sections: dict[str, float]
    section_intervals: dict[str, Interval]
    failures: dict[str, int]
    format_rate: float
    flaws: dict[str, int]
    accuracy: dict[str, float | None]
    bias: dict[str, float | None]
    longer_answer_baseline: float
    details: dict[str, Any]
    tokens: dict[str, int]
    items: int
    prompts: int
    judgments: int
    benchmark: str | None
    split: str | None
    rule: str
    partial: bool
    notes: list[str]
    judge: str
    format: str
    findings: list[str] = field(default_factory=list)
    ties: int = 0
    calibration: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return {"version": VERSION, **asdict(self)}


def summarise(run: Evaluation, finished: Mapping[int, Result] | None = None) -> Summary:
    """`finished` are those of the run's results to cover, if not all."""
    benchmark, finished = run.benchmark, run.results() if finished is None else finished
    if not finished:
        raise RubricRMError(f"{run.folder} has no finished item yet. Run its eval command again to resume it.")
    results = list(finished.values())
    records = [record for record in run.records.values() if record.item in finished]
    points = list(benchmark.points(results))
    groups = Counter(point.group for point in points)
    overall = estimate(points, benchmark.overall(groups))
    sections = {name: estimate(points, coefficients) for name, coefficients in benchmark.sections(groups).items()}
    failures = Counter(record.failure for record in records if record.failure)
    gaps = list(_gaps(run, benchmark, results))
    notes = [*run.about["notes"], *gaps]
    if failures["unreachable"]:
        notes.append(
            f"{failures['unreachable']:,} calls never reached the judge or came back empty, and count as failures in "
            "the score. Run the command again to retry them."
        )
    if failures["context_overflow"]:
        notes.append(
            f"{failures['context_overflow']:,} prompts did not fit the judge's context, and count as failures in the "
            "score. With a longer context, evaluate into another --out."
        )
    if failures["truncated"]:
        notes.append(f"{failures['truncated']:,} outputs were cut off before a verdict. See --max-new-tokens.")
    if not run.has_verdict and run.settings["benchmark"]:
        notes.append("No call gave a verdict, so the judge earns nothing, whatever the rule pays for a failure.")
    longer = list(longer_answer_points(benchmark, results))
    baseline = estimate(longer, benchmark.overall(groups)).mean
    if baseline >= _TOO_EASY and overall.clusters >= _FEWEST_PROMPTS:
        notes.append(
            f'"The longer wins" scores {100 * baseline:.1f}, so this data hardly tells a judge from that rule.'
        )
    gains = [own._replace(value=own.value - other.value) for own, other in zip(points, longer, strict=True)]
    low, high = difference_interval(estimate(gains, benchmark.overall(groups)))
    probabilities = list(label_probabilities(run, finished))
    calibrated = calibration([probability for _, probability in probabilities])
    if is_overstated := bool(calibrated) and is_from_stopped_votes(run):
        notes.append(STOPPED_VOTES)
    lead = Lead(overall.mean, baseline, low / 100, high / 100, overall.clusters)
    return Summary(
        score=100 * overall.mean,
        interval=share_interval(overall),
        sections={name: 100 * section.mean for name, section in sections.items()},
        section_intervals={name: share_interval(section) for name, section in sections.items()},
        failures=dict(sorted(failures.items())),
        format_rate=100 * sum(not (record.failure or record.flaw) for record in records) / len(records),
        flaws=dict(sorted(Counter(record.flaw for record in records if record.flaw).items())),
        accuracy=_accuracy(results),
        bias=_bias(results),
        longer_answer_baseline=100 * baseline,
        details=benchmark.details(results),
        tokens={
            "prompt": sum(record.prompt_tokens for record in records),
            "completion": sum(record.completion_tokens for record in records),
        },
        items=len(results),
        prompts=overall.clusters,
        judgments=len(records),
        benchmark=run.settings["benchmark"],
        split=run.settings["split"],
        rule=benchmark.rule,
        partial=bool(gaps),
        notes=notes,
        judge=run.about["judge"],
        format=run.settings["format"],
        findings=findings(run, finished, lead, probabilities, None if is_overstated else calibrated),
        ties=sum(len(record.shown) == 2 and record.outcome == TIE for record in records),
        calibration=calibrated,
    )


def longer_answer_points(benchmark: Benchmark, results: Sequence[Result]) -> Iterator[Point]:
    items = [result.item for result in results]
    return benchmark.points(
        [Result(i, {shown: benchmark.longer_answer(i, shown) for shown in i.showings}) for i in items]
    )


def _gaps(run: Evaluation, benchmark: Benchmark, results: Sequence[Result]) -> Iterator[str]:
    if len(results) < len(run.items):
        yield f"Partial: the run stopped after {len(results):,} of {len(run.items):,} items. Run it again to resume."
    if shortfall := benchmark.shortfall([result.item for result in results], run.settings["split"]):
        yield f"Partial: {shortfall}. The score covers the sections present, and is not comparable with published ones."
    elif len(run.items) < run.about["rows"]:
        yield f"Partial: a random sample of {len(run.items):,} of the {run.about['rows']:,} pairs."


def _choices(results: Sequence[Result]) -> list[tuple[Result, Showing]]:
    return [(result, shown) for result in results for shown in result.outcomes if len(shown) > 1]


def _accuracy(results: Sequence[Result]) -> dict[str, float | None]:
    """Shares of verdicts that are right, with failures wrong, whatever the benchmark's rule."""
    choices = _choices(results)
    pairs = [(result, shown) for result, shown in choices if len(shown) == 2]
    original = [(result, shown) for result, shown in pairs if shown[0] < shown[1]]
    mirrored = [(result, shown) for result, shown in original if shown[::-1] in result.outcomes]
    return {
        "all": _percent(result.is_right(shown) for result, shown in choices),
        "original_order": _percent(result.is_right(shown) for result, shown in original),
        "swapped_order": _percent(result.is_right(shown) for result, shown in pairs if shown[0] > shown[1]),
        "both_orders": _percent(result.is_right(shown) and result.is_right(shown[::-1]) for result, shown in mirrored),
    }


def _bias(results: Sequence[Result]) -> dict[str, float | None]:
    decided = [(result, shown) for result, shown in _choices(results) if result.is_decided(shown)]
    twice = [(r, shown) for r, shown in decided if len(shown) == 2 and r.is_decided(shown[::-1])]
    unequal = [(r, shown, longest) for r, shown in decided if (longest := r.item.longest(shown)) is not None]
    return {
        "picks_first": _percent(result.outcomes[shown] == shown[0] for result, shown in decided),
        "order_flips": _percent(result.outcomes[shown] != result.outcomes[shown[::-1]] for result, shown in twice),
        "picks_longer": _percent(result.outcomes[shown] == longest for result, shown, longest in unequal),
        "longer_is_right": _percent(longest in result.item.right for result, _, longest in unequal),
    }


def _percent(values: Iterable[bool]) -> float | None:
    counted = list(values)
    return 100 * sum(counted) / len(counted) if counted else None


def side_figures(summary: Summary) -> list[tuple[str, str]]:
    """A label and a value for each figure that this run has."""
    accuracy, bias = summary.accuracy, summary.bias
    shares = {
        "Longer-answer baseline": summary.longer_answer_baseline,
        "Right in the original order": accuracy["original_order"],
        "Right in the swapped order": accuracy["swapped_order"],
        "Right in both orders": accuracy["both_orders"],
        "Picks the first response": bias["picks_first"],
        "Flips with the order": bias["order_flips"],
        "Picks the longer response": bias["picks_longer"],
        "The longer response is right": bias["longer_is_right"],
        "Well formed": summary.format_rate,
    }
    figures = [(label, f"{value:.1f}%") for label, value in shares.items() if value is not None]
    if summary.calibration:
        figures += _calibration_figures(summary.calibration)
    if summary.ties:
        figures.append(("Ties", f"{summary.ties:,}"))
    figures.append(("Failures", ", ".join(f"{n:,} {reason}" for reason, n in summary.failures.items()) or "none"))
    figures.append(("Tokens", f"{summary.tokens['prompt']:,} read, {summary.tokens['completion']:,} written"))
    return figures


def _calibration_figures(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    surer = next(point for point in found["coverage"] if point["coverage"] >= 50)
    figures = [
        ("Right by its probability", f"{found['accuracy']:.1f}% of {found['pairs']:,} pairs"),
        ("Mean confidence", f"{found['confidence']:.1f}%"),
        ("Brier score", f"{found['brier']:.4f}"),
        ("Calibration error", f"{found['ece']:.3f}"),
    ]
    if surer["coverage"] < 100:
        figures.append((f"Right on its surest {surer['coverage']:.0f}%", f"{surer['accuracy']:.1f}%"))
    return figures
