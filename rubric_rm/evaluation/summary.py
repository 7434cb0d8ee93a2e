"""From an evaluation's results to the score, the figures beside it and the findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rubric_rm.analysis.calibration import calibration, overconfidence
from rubric_rm.analysis.diagnosis import Choice, diagnose, stock_rubric, truncation
from rubric_rm.analysis.estimates import Estimate, Interval, Weights, weighted_mean
from rubric_rm.analysis.findings import Finding, listed, ranked
from rubric_rm.evaluation.benchmark import Benchmark
from rubric_rm.evaluation.folder import Evaluation
from rubric_rm.evaluation.items import Call, Order, Outcome, Result, outcomes_of
from rubric_rm.judging.schedules import STOPPED_VOTES

_VERSION = 2
_TOO_EASY, _FEWEST_PROMPTS = 0.9, 20
_FAILING, _MOSTLY_TIES = 0.05, 0.5
_FAILURES = {
    "unparsable": ("have no verdict that the format can read", "Check --format against the transcripts."),
    "unreachable": ("never reached the judge", "Run the command again to retry them."),
    "context_overflow": ("did not fit the judge's context", "Give it a longer one."),
    "refused": ("were refused", "The transcripts say why."),
}


@dataclass(frozen=True, kw_only=True)
class Summary:
    """An evaluation's figures. Scores and rates run from 0 to 100, and one that cannot be computed is None.

    `score` follows the `rule`, and `interval` is its 95% interval. `failures` counts calls by cause. `format_rate` is
    the share of replies that are well-formed, and `flaws` counts the others by name.

    An item with a call that never reached the judge is left out. `bounds` is then the score if each such call had been
    wrong, and right. Where that could move a score by more than its margin, the score and its interval are None.
    `usage` counts the `calls` of this run, those `reused`, and their tokens. It is not stored.

    `accuracy` is the share of right verdicts, with failures wrong: `all`, `original_order`, `swapped_order` and
    `both_orders`. In `bias`, `picks_first` is fair at 50 (25 among four), and `order_flips` is the share of pairs whose
    winner changes with the order. Length bias is the gap between `picks_longer` and `longer_is_right`, by characters.
    `longer_answer_baseline` is the score of always picking the longer response.

    `details` has the benchmark's other figures, and `tokens` includes cached calls. `items` are the rows scored, and
    `judgments` the calls. `partial` says that this is less than the whole benchmark.

    `calibration` covers the `pairs` that have a probability p, and counts the `missing`. It has their `accuracy`
    and mean `confidence`, the `brier` score, and `ece`, the expected calibration error over ten `bins`. `auroc` is how
    often a right verdict is surer than a wrong one. `temperature` is the T that best fits sigmoid(logit(p) / T) on
    these same pairs. `coverage` lists thresholds of confidence, each with the share of pairs that reach it, and their
    accuracy.
    """

    score: float | None
    interval: Interval | None
    sections: dict[str, float | None]
    section_intervals: dict[str, Interval | None]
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
    findings: list[Finding] = field(default_factory=list)
    ties: int = 0
    calibration: dict[str, Any] | None = None
    bounds: Interval | None = None
    usage: dict[str, int] = field(default_factory=dict, compare=False)

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        fields = asdict(self)
        return {"version": _VERSION, **fields.pop("usage"), **fields}


class Scores:
    """A benchmark's rule applied to some results. The section None is the whole."""

    def __init__(self, benchmark: Benchmark, results: Sequence[Result]) -> None:
        self.benchmark, self.results, self.points = benchmark, results, list(benchmark.points(results))
        groups = Counter(point.group for point in self.points)
        self.sections: dict[Any, Weights] = {None: benchmark.overall(groups), **benchmark.sections(groups)}

    def of(self, section: str | None = None) -> Estimate:
        return weighted_mean(self.points, self.sections[section])

    def lead_over(self, other: Scores, section: str | None = None) -> Estimate:
        """The paired difference from other scores of the same items."""
        changes = (a._replace(value=a.value - b.value) for a, b in zip(self.points, other.points, strict=True))
        return weighted_mean(changes, self.sections[section], span=(-1, 1))

    def longer_answer(self) -> Scores:
        """The scores of a judge that always picks the longer response."""
        rule, items = self.benchmark.longer_answer, (result.item for result in self.results)
        results = [Result(item, outcomes_of(tuple((s, rule(item, s)) for s in item.showings))) for item in items]
        return Scores(self.benchmark, results)


def answered(*runs: Evaluation) -> list[Scores]:
    """Each run's scores on the items for which none of them lost a call, or on all if no item is left."""
    columns = [list(run.results.values()) for run in runs]
    lost = {place for results in columns for place, result in enumerate(results) if result.lost}
    kept = ([result for place, result in enumerate(results) if place not in lost] or results for results in columns)
    return [Scores(run.benchmark, results) for run, results in zip(runs, kept, strict=True)]


def extremes(*runs: Evaluation) -> list[Scores]:
    """Each run's scores if every lost call had been wrong, and right. It is empty if no call was lost."""
    if not any(result.lost for run in runs for result in run.results.values()):
        return []
    ends = ((run, is_right) for run in runs for is_right in (False, True))
    return [Scores(run.benchmark, [_with_lost(r, is_right) for r in run.results.values()]) for run, is_right in ends]


def _with_lost(result: Result, is_right: bool) -> Result:
    def outcome(order: Order) -> Outcome:
        wanted = [index for index in order if (index in result.item.right) == is_right]
        return wanted[0] if len(order) > 1 else 1e9 if wanted else -1e9

    return replace(result, outcomes={**result.outcomes, **{order: outcome(order) for order in result.lost}})


def summarise(run: Evaluation) -> Summary:
    results, (scores,) = list(run.results.values()), answered(run)
    calls, sections = Counter(call for result in results for call in result.calls), _sections(scores, extremes(run))
    overall, longer = sections.pop(None), scores.longer_answer()
    baseline, over_longer = longer.of().mean, scores.lead_over(longer)
    del longer
    calibrated = calibration([probability for result in results for probability in result.probabilities])
    if calibrated:
        pairs = sum(len({frozenset(order) for order in result.outcomes if len(order) == 2}) for result in results)
        calibrated["missing"] = pairs - calibrated["pairs"]
    # Votes that stop once one side is far enough ahead overstate its share.
    all_votes = run.settings["votes"] * sum(len(result.outcomes) for result in results)
    is_overstated = bool(calibrated) and run.probabilities_from == "votes" and calls.total() < all_votes
    gaps = list(_gaps(run, results))
    notes = [*run.about["notes"], *gaps, *_notes(run, calls), *[STOPPED_VOTES] * is_overstated]
    if baseline >= _TOO_EASY and overall.clusters >= _FEWEST_PROMPTS:
        notes.append(
            f'"The longer wins" scores {100 * baseline:.1f}, so this data hardly tells a judge from that rule.'
        )
    findings = [_leaked_rubrics(results), *_failed_calls(calls), *_verdicts(run, scores, over_longer)]
    if calibrated and not is_overstated:
        chances = ((result.item.prompt, chance) for result in results for chance in result.probabilities)
        findings.append(overconfidence(chances, calibrated, run.probabilities_from == "votes"))
    replies = (call for call in calls.elements() if call.failure != "unreachable")
    return Summary(
        score=overall.headline,
        interval=overall.headline_interval,
        bounds=overall.bounds,
        sections={name: section.headline for name, section in sections.items()},
        section_intervals={name: section.headline_interval for name, section in sections.items()},
        failures=_counted(calls, "failure"),
        format_rate=_percent(not (call.failure or call.flaw) for call in replies) or 0.0,
        flaws=_counted(calls, "flaw"),
        accuracy=_accuracy(scores.results),
        bias=_bias(results),
        longer_answer_baseline=100 * baseline,
        details=scores.benchmark.details(scores.results),
        tokens={
            "prompt": sum(result.prompt_tokens for result in results),
            "completion": sum(result.completion_tokens for result in results),
        },
        items=len(results),
        prompts=overall.clusters,
        judgments=calls.total(),
        benchmark=run.settings["benchmark"],
        split=run.settings["split"],
        rule=scores.benchmark.rule,
        partial=bool(gaps),
        notes=notes,
        judge=run.about["judge"],
        format=run.settings["format"],
        findings=ranked(findings),
        ties=_counted(calls, "is_tie").get(True, 0),
        calibration=calibrated,
    )


def _sections(scores: Scores, ends: Sequence[Scores]) -> dict[Any, Estimate]:
    """Each section in percent. One that was lost whole has only its bounds to go by."""
    if not ends:
        return {name: scores.of(name).percent for name in scores.sections}
    (worst, best), found = ends, {}
    for name in worst.sections:
        bounds = worst.of(name).mean, best.of(name).mean
        found[name] = (scores if name in scores.sections else worst).of(name)._replace(bounds=bounds).percent
    return found


def _counted(calls: Counter[Call], name: str) -> dict[Any, int]:
    values = sorted({getattr(call, name) for call in calls} - {None, False})
    return {value: sum(count for call, count in calls.items() if getattr(call, name) == value) for value in values}


def _gaps(run: Evaluation, results: Sequence[Result]) -> Iterator[str]:
    if len(results) < run.count:
        yield f"Partial: the run stopped after {len(results):,} of {run.count:,} items. Run it again to resume."
    if shortfall := run.benchmark.shortfall([result.item for result in results], run.settings["split"]):
        yield f"Partial: {shortfall}. A partial score is not comparable with published ones."
    elif run.count < run.about["rows"]:
        yield f"Partial: a random sample of {run.count:,} of the {run.about['rows']:,} pairs."


def _notes(run: Evaluation, calls: Counter[Call]) -> Iterator[str]:
    failures = _counted(calls, "failure")
    if lost := failures.get("unreachable"):
        yield f"{lost:,} calls were lost or came back empty, so their items are left out of the score."
    if too_long := failures.get("context_overflow"):
        yield (
            f"{too_long:,} prompts did not fit the judge's context, and count as failures in the score. With a longer "
            "context, evaluate into another --out."
        )
    if cut := failures.get("truncated"):
        yield f"{cut:,} outputs were cut off before a verdict, and count as failures in the score."
    if run.settings["benchmark"] and all(call.failure for call in calls):
        yield "No call gave a verdict, so the judge earns nothing, whatever the rule pays for a failure."


def _choices(results: Sequence[Result]) -> Iterator[tuple[Result, Order]]:
    return ((result, order) for result in results for order in result.outcomes if len(order) > 1)


def _decided(results: Sequence[Result]) -> Iterator[tuple[Result, Order]]:
    return ((result, order) for result, order in _choices(results) if result.is_decided(order))


def _accuracy(results: Sequence[Result]) -> dict[str, float | None]:
    """Shares of verdicts that are right, with failures wrong, whatever the benchmark's rule."""

    def pairs(is_swapped: bool) -> Iterator[tuple[Result, Order]]:
        return ((r, order) for r, order in _choices(results) if len(order) == 2 and (order[0] > order[1]) == is_swapped)

    mirrored = ((result, order) for result, order in pairs(False) if order[::-1] in result.outcomes)
    return {
        "all": _percent(result.is_right(order) for result, order in _choices(results)),
        "original_order": _percent(result.is_right(order) for result, order in pairs(False)),
        "swapped_order": _percent(result.is_right(order) for result, order in pairs(True)),
        "both_orders": _percent(result.is_right(order) and result.is_right(order[::-1]) for result, order in mirrored),
    }


def _bias(results: Sequence[Result]) -> dict[str, float | None]:
    def unequal() -> Iterator[tuple[Result, Order, int]]:
        return ((r, order, longest) for r, order in _decided(results) if (longest := r.item.longest(order)) is not None)

    twice = ((r, order) for r, order in _decided(results) if len(order) == 2 and r.is_decided(order[::-1]))
    return {
        "picks_first": _percent(result.outcomes[order] == order[0] for result, order in _decided(results)),
        "order_flips": _percent(result.outcomes[order] != result.outcomes[order[::-1]] for result, order in twice),
        "picks_longer": _percent(result.outcomes[order] == longest for result, order, longest in unequal()),
        "longer_is_right": _percent(longest in result.item.right for result, _, longest in unequal()),
    }


def _percent(values: Iterable[bool]) -> float | None:
    counted = list(values)
    return 100 * sum(counted) / len(counted) if counted else None


def _leaked_rubrics(results: Sequence[Result]) -> Finding | None:
    if not (leaked := sum(result.rubric_saw_label for result in results)):
        return None
    evidence = (
        f"The score is too high: the rubrics of {leaked:,} of {len(results):,} rows were made with the label in view."
    )
    remedy = "Score with --rubric-mode own, or with rubrics that were written from the prompt alone."
    return Finding("leaked_rubrics", "error", evidence, remedy)


def _failed_calls(calls: Counter[Call]) -> Iterator[Finding | None]:
    total = calls.total()
    cut = sum(count for call, count in calls.items() if "truncated" in (call.failure, call.flaw))
    yield truncation(cut, total, "--max-new-tokens, or the judge's context if the replies have filled it")
    for failure, count in _counted(calls, "failure").items():
        if failure in _FAILURES and count >= _FAILING * total:
            what, remedy = _FAILURES[failure]
            yield Finding(failure, "warning", f"Calls {what}: {count:,} of {total:,} ({count / total:.0%}).", remedy)
    if (ties := _counted(calls, "is_tie").get(True, 0)) >= _MOSTLY_TIES * total:
        evidence = f"The judge seldom decides: {ties:,} of its {total:,} judgments are ties."
        yield Finding("mostly_ties", "warning", evidence, "Use a prompt that allows none.")


def _verdicts(run: Evaluation, scores: Scores, over_longer: Estimate) -> Iterator[Finding | None]:
    choices, is_served = [], " at http" in run.about["judge"]
    for result, order in _decided(scores.results):
        item, longest = result.item, result.item.longest(order)
        picked, right = order.index(result.outcomes[order]), [index in item.right for index in order].index(True)
        longer = None if longest is None else order.index(longest)
        choices.append(Choice(scores.benchmark.cluster(item), picked, right, longer, len(order)))
    if not all(call.failure for result in scores.results for call in result.calls):
        yield from diagnose(choices, over_longer, score=scores.of().mean, served=is_served)
    written = ((run.results[index].item.prompt, rubric) for index, rubric in run.rubrics if index in run.results)
    yield stock_rubric(written, is_served)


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
    figures.append(("Failures", listed(summary.failures) or "none"))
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
    if found["missing"]:
        figures.append(("Pairs without a probability", f"{found['missing']:,}"))
    if surer["coverage"] < 100:
        figures.append((f"Right on its surest {surer['coverage']:.0f}%", f"{surer['accuracy']:.1f}%"))
    return figures
