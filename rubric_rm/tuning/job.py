"""`tune`: try each part on labelled pairs, keep those that help, and report on pairs that chose nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from rubric_rm.analysis.estimates import difference, mean, prompt_key, text_key
from rubric_rm.clients.loading import second_key_variables
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import replacing
from rubric_rm.core.options import Option, argument
from rubric_rm.core.pair import Pair
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.pool import first_of_group, split_keys
from rubric_rm.formats.builtin.rubric import guideline_format
from rubric_rm.judging.asking import UNREACHABLE, gather, remedy
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.tournament import Decision
from rubric_rm.judging.tuned import RULEBOOK_FILE, Calibration, CheapDecision, TunedJudge, save_tuned
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PairReader
from rubric_rm.store import CallEstimate, FolderKind, Rows, Run, open_run
from rubric_rm.store.results import RunResult
from rubric_rm.tuning.fitting import (
    CASCADE_CONFIDENCE,
    Judged,
    cascade_threshold,
    fit_calibration,
    is_better_calibrated,
    is_more_accurate,
)
from rubric_rm.tuning.rulebook import MOST_RULES, MergeRules, ProposeRules, rulebook_text

TUNING = FolderKind("tune", header="tuning.json", version=1)
PARTS = ("rulebook", "calibration", "cascade")
# Where the prompts that propose end, and those that select. The rest report.
_CUTS = (0.25, 0.65)
_FEWEST_PROMPTS, _MOST_MISTAKES, _FEWEST_MEASURED = 40, 24, 10
_LEAST_SAVING = 0.1


@dataclass(frozen=True, kw_only=True)
class Tuned(RunResult):
    """`kept` names the parts that helped, and `parts` says in a sentence what became of each.

    `before`, `after` and their paired `change` come from the `held_out` pairs, which chose nothing. The first two have
    the `score` in percent with its `interval`, the `brier` score or None, the `tokens_per_pair`, and the percentage of
    the pairs that went to the `dear` judge. `is_better` holds only if the interval of the change lies above zero.
    """

    kept: list[str]
    parts: dict[str, str]
    before: dict[str, Any]
    after: dict[str, Any]
    change: float
    interval: tuple[float, float]
    is_better: bool
    pairs: int
    held_out: int
    rulebook: str | None
    notes: list[str]


@options.checked
def tune(
    data: Annotated[options.PathLike, argument("DATA", "Labelled pairs in a file, a folder or a hub id.")],
    judge: Annotated[Judge | options.PathLike, options.judge(loaded_by=Judge.load)],
    out: options.ResumedOut,
    *,
    cheap: Annotated[
        Judge | options.PathLike | None,
        Option(
            "JUDGE",
            "A second judge, which is asked first and passes on the pairs of which it is unsure. The key of another "
            "server is read from RUBRIC_RM_SECOND_API_KEY.",
        ),
    ] = None,
    cheap_model: Annotated[str | None, Option("NAME", "The cheap judge's name on its server.")] = None,
    cheap_format: Annotated[
        str | None, Option("FORMAT", "The cheap judge's format.", default="the one recorded with it, else rubric")
    ] = None,
    max_loss: Annotated[
        float,
        Option("POINTS", "The most accuracy that the cascade may cost, with 90% confidence.", least=0, most=100),
    ] = 2.0,
    only: Annotated[
        Sequence[str], options.only("The parts are `rulebook`, `calibration` and `cascade`, and commas may join them.")
    ] = (),
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    split: options.Split = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    keep_unparsable: options.KeepUnparsable = False,
    progress: Progress = no_progress,
) -> Tuned | CallEstimate:
    """Learn a rulebook, a calibration and a cascade from labelled pairs, and write them to `out` as a judge.

    Calling it again resumes. `Judge.load(out)` then loads the result.
    """
    wanted = [part.strip() for part in ",".join(only).split(",") if part.strip()]
    if unknown := [part for part in wanted if part not in PARTS]:
        raise RubricRMError(f"--only has {unknown[0]!r:.40}. Use rulebook, calibration or cascade.")
    if cheap is None and (cheap_model or cheap_format or "cascade" in wanted):
        raise RubricRMError("A cascade needs a second judge. Name it with --cheap.")
    if cheap is not None and "cascade" not in (wanted or PARTS):
        raise RubricRMError("--cheap is for the cascade, which --only leaves out. Add it there, or drop --cheap.")
    with ExitStack() as stack:
        first = _loadable(stack.enter_context(Judge.opened(judge)))
        second = None
        if cheap is not None:
            keys = second_key_variables((first.client.loaded_from or {})["judge"], str(cheap))
            loading = {"model": cheap_model, "format": cheap_format, "key_variables": keys}
            second = _loadable(stack.enter_context(Judge.opened(cheap, **loading)), may_have_extra_body=False)
        source = parse_source(data, columns, split=split, labels=labels, pitfalls=pitfalls)
        reader = PairReader(source, first.guidance(rubric))
        rows = Rows.of(reader, _text, limit, seed, progress)
        pairs, cuts, notes = _split(rows, seed)
        rules: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
        run = stack.enter_context(open_run(out, TUNING, rows, first.settings, progress=progress, **rules))
        book = run.folder / RULEBOOK_FILE
        written = book.read_text(encoding="utf-8") if book.is_file() else None
        if written is not None and written not in (run.saved or {}).get("rulebooks", ()):
            raise RubricRMError(
                f"{book} was edited, and would be written over. To tune further from it, choose another --out and "
                f"pass --format guideline:{book}."
            )
        tuner = _Tuner(run, pairs, cuts[0], cuts[1])
        tuned = tuner.fit(first, second, wanted or PARTS, max_loss / 100)
        # Fresh twins, since a judge counts the tokens of a shared call only the first time.
        before, after = (tuner.judged(run.logged(each), tuner.reporting, "Reporting") for each in (first, tuned))
        if dry_run:
            return run.estimate([*notes, "This is the most that it can take. A part that fails takes fewer."])
        if (change := difference(after.right, before.right, after.prompts)) is None:
            raise RubricRMError(f"No held-out pair reached {first.name}. Run the same command once it is back.")
        for (name, failure), count in tuner.failures.most_common():
            notes.append(f"{count:,} replies of {name} had no verdict ({failure}). {remedy(failure)}")
        result = Tuned(
            kept=tuner.kept,
            parts=tuner.said,
            before=_figures(before),
            after=_figures(after),
            change=change.percent.mean,
            interval=change.percent.interval,
            is_better=change.low > 0,
            pairs=len(pairs),
            held_out=len(after),
            rulebook=tuner.rulebook,
            notes=[*notes, *run.notes],
            **run.usage,
        )
        # Both are noted first, so that a kill before the next line does not pass for an edit.
        run.finish(result.to_json(), rulebooks=[written, tuner.rulebook])
        _write_rulebook(book, tuner.rulebook)
        save_tuned(tuned, run.folder, has_rulebook=tuner.rulebook is not None)
    return result


@dataclass
class _Tuner:
    """`pairs` have the better response first. They propose up to `selects_from`, and report from `reports_from`."""

    run: Run
    pairs: list[Pair]
    selects_from: int
    reports_from: int
    kept: list[str] = field(default_factory=list)
    said: dict[str, str] = field(default_factory=dict)
    rulebook: str | None = None
    failures: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.proposing, self.selecting = slice(self.selects_from), slice(self.selects_from, self.reports_from)
        self.fitting, self.reporting = slice(self.reports_from), slice(self.reports_from, None)

    def fit(self, judge: Judge, cheap: Judge | None, wanted: Sequence[str], most_loss: float) -> TunedJudge:
        dear = self.judged(self.run.logged(judge), self.fitting, "Judging")
        if "rulebook" in wanted and (rulebook := self._learn_rulebook(judge, dear)):
            self.rulebook, judge = rulebook, judge.with_format(guideline_format(rulebook))
            dear = self.judged(self.run.logged(judge), self.fitting, "Judging by the rulebook")
        calibration = Calibration()
        if "calibration" in wanted:
            calibration, said = self._calibrate(dear)
            self._decide("calibration", calibration != Calibration(), said)
        if cheap:
            judged = self.judged(self.run.logged(cheap), self.fitting, "Asking the cheap judge", cheap_for=judge)
            own = self._calibrate(judged)[0] if "calibration" in wanted else Calibration()
            if threshold := self._find_threshold(judged.calibrated(own), dear.calibrated(calibration), most_loss):
                return TunedJudge(judge, [own, calibration], cheap, threshold)
        return TunedJudge(judge, [calibration])

    def judged(self, judge: Judge, rows: slice, stage: str, cheap_for: Judge | None = None) -> Judged:
        lines: list[tuple[Any, ...]] = []

        async def work(pair: Pair) -> list[Decision]:
            if cheap_for and not TunedJudge(cheap_for, [], judge).suits_cheap_judge(pair):
                return [Decision(failure="unparsable")] * 2
            return await gather(judge.decide(shown, probabilities=True) for shown in (pair, pair.swapped()))

        def take(pair: Pair, orders: list[Decision]) -> None:
            for each in orders:
                self.run.see(each.failure, each.detail)
                self.failures.update([(judge.name, each.failure)] if each.failure and each.calls else [])
            shares = [math.nan if each.share is None else each.share for each in orders]
            is_measured = all(each.probability is not None for each in orders)
            is_lost, tokens = any(each.failure == UNREACHABLE for each in orders), sum(each.tokens for each in orders)
            is_cheap = all(isinstance(each, CheapDecision) for each in orders)
            lines.append((prompt_key(pair), shares, is_measured, is_lost, tokens, is_cheap))

        self.run.each(self.pairs[rows], work, take, stage=stage, calls=lambda _: 2)
        prompts, *columns = zip(*lines, strict=True)
        return Judged(np.array(list(map(str, prompts))), *map(np.array, columns))

    def _decide(self, part: str, is_kept: bool, reason: str) -> None:
        self.kept += [part] * is_kept
        self.said[part] = f"{'Kept' if is_kept else 'Left out'}: {reason}"

    def _learn_rulebook(self, judge: Judge, baseline: Judged) -> str | None:
        if not judge.writes:
            self._decide("rulebook", False, "this judge scores each response alone, and reads no rulebook.")
            return None
        # A reply without a verdict says nothing of what the judge misses.
        is_wrong = baseline[self.proposing].probability <= 0.5
        mistakes = [self.pairs[row] for row in np.flatnonzero(is_wrong)[:_MOST_MISTAKES]]
        if not (rules := self._propose(self.run.logged(judge), mistakes)):
            cause = "the judge proposed no rule that could be read." if mistakes else "it had no mistake to learn from."
            self._decide("rulebook", False, cause)
            return None
        before = baseline[self.selecting]

        def trial(chosen: Sequence[str]) -> tuple[float, Judged, Sequence[str]]:
            asked = self.run.logged(judge.with_format(guideline_format(rulebook_text(judge.format, chosen))))
            judged = self.judged(asked, self.selecting, "Trying a rulebook")
            return float(np.nansum(judged.right - before.right)) / len(before), judged, chosen

        trials = sorted((trial([rule]) for rule in rules), key=lambda each: -each[0])
        helpful = [chosen[0] for gain, _, chosen in trials if gain > 0 or self.run.is_dry]
        trials += [trial(helpful)] if len(helpful) > 1 else []
        gain, judged, chosen = max(trials, key=lambda each: each[0])
        is_kept = is_more_accurate(judged, before, len(trials))
        found = f"the best of {len(trials)} rulebooks gained {100 * gain:+.1f} points on the {len(before):,} pairs that"
        self._decide("rulebook", is_kept, f"{found} select{'.' if is_kept else ', which chance can explain.'}")
        return rulebook_text(judge.format, chosen) if is_kept or self.run.is_dry else None

    def _propose(self, judge: Judge, mistakes: list[Pair]) -> list[str]:
        proposed: list[str] = []
        merged: list[str] = []
        questions: list[Any] = list(map(ProposeRules, mistakes))
        self.run.each(questions, judge.answer, lambda _, found: proposed.extend(found.value or ()), stage="Proposing")
        commonest = [rule for rule, _ in Counter(proposed).most_common()]
        if len(commonest) > MOST_RULES or self.run.is_dry:
            questions = [MergeRules(proposed)]
            self.run.each(questions, judge.answer, lambda _, found: merged.extend(found.value or ()), stage="Merging")
        return (merged or commonest)[:MOST_RULES]

    def _calibrate(self, judged: Judged) -> tuple[Calibration, str]:
        proposing, selecting = judged[self.proposing], judged[self.selecting]
        if min(proposing.is_measured.sum(), selecting.is_measured.sum()) < _FEWEST_MEASURED:
            return Calibration(), "the judge gave too few probabilities."
        tried = selecting.calibrated(fit_calibration(proposing))
        if not is_better_calibrated(tried, selecting):
            return Calibration(), "it did not clearly improve the probabilities."
        fitted = fit_calibration(judged)
        return fitted, f"the temperature is {fitted[0]:.2f}, and the bias towards response A is {fitted[1]:+.2f}."

    def _find_threshold(self, cheap: Judged, dear: Judged, most_loss: float) -> float | None:
        threshold = cascade_threshold(cheap, dear, most_loss)
        confidence = cheap.confidence
        saving = float(np.mean(confidence >= (threshold or math.inf)))
        promise = f"within {100 * most_loss:g} points of the main one with {CASCADE_CONFIDENCE:.0%} confidence"
        if threshold and saving >= _LEAST_SAVING:
            found = f"the cheap judge decides where it is {threshold:.3f} sure, and the two stay {promise}."
            self._decide("cascade", True, found)
            return threshold
        surest = (confidence > 0.5) & (confidence >= np.median(confidence))
        rates = [100 * np.nan_to_num(each.right[surest]).sum() / max(surest.sum(), 1) for each in (cheap, dear)]
        seen = "On its {:,} surest pairs it scores {:.1f}, and the main judge {:.1f}.".format(surest.sum(), *rates)
        seen = seen if surest.any() else "It was sure of no pair, or could not be shown their rubrics or images."
        self._decide(
            "cascade", False, f"the cheap judge is refused, since it cannot be shown to stay {promise}. {seen}"
        )
        return 1.0 if self.run.is_dry else None


def _loadable(judge: Judge, *, may_have_extra_body: bool = True) -> Judge:
    if judge.parts:
        raise RubricRMError(f"{judge.name} is a result of tune. Give the judge that it was tuned from.")
    if not (origin := judge.client.loaded_from):
        raise RubricRMError(f"A folder could not load {judge.name} again. Give a model folder, a hub id or a URL.")
    if origin["extra_body"] and not may_have_extra_body:
        raise RubricRMError("A folder keeps no extra_body, which may hold a key. Load the cheap judge without one.")
    return judge


def _text(row: Any) -> object:
    return row.pair.conversation, row.pair.a, row.pair.b


def _split(rows: Rows[Row | Rejection], seed: int) -> tuple[list[Pair], list[int], list[str]]:
    """The pairs in a random order of their prompts, where the parts begin, and notes. No dialogue is in two parts."""
    pairs: list[Pair] = []
    skipped: Counter[str] = Counter()
    for row in rows:
        if isinstance(row, Rejection):
            skipped[row.reason] += 1
            continue
        if row.rubric_saw_label:
            raise RubricRMError(f"{row.place}: the rubric was written with the label in view. Pass --column rubric=")
        pairs.append(row.pair if row.pair.winner == "A" else row.pair.swapped())
    first = first_of_group({prompt_key(pair): split_keys(pair.conversation, pair.images) for pair in pairs})
    groups: dict[int, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(first[prompt_key(pair)], []).append(pair)
    if len(groups) < _FEWEST_PROMPTS:
        raise RubricRMError(
            f"{rows.location} gives {len(groups)} prompts with a labelled pair, and tune needs {_FEWEST_PROMPTS}. "
            "Give it a few hundred."
        )
    ordered = [groups[key] for key in sorted(groups, key=lambda key: text_key(f"{seed} {key}"))]
    cuts = [sum(map(len, ordered[: round(share * len(ordered))])) for share in _CUTS]
    notes = [f"Rows that give no pair were left out: {count:,} {reason}." for reason, count in skipped.items()]
    return [pair for group in ordered for pair in group], cuts, notes


def _figures(judged: Judged) -> dict[str, Any]:
    score, measured = mean(judged.right, judged.prompts), judged.probability[judged.is_measured]
    return {
        "score": score and score.percent.mean,
        "interval": score and score.percent.interval,
        "brier": float(np.mean((1 - measured) ** 2)) if len(measured) else None,
        "tokens_per_pair": float(judged.tokens.mean()),
        "dear": 100 * float(1 - judged.is_cheap.mean()),
    }


def _write_rulebook(path: Path, text: str | None) -> None:
    if text is None:
        return path.unlink(missing_ok=True)
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", newline="\n")
