"""`rubric-rm audit`: a policy run's saved rollouts, scored again by a judge or a rubric that it was not trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any

from rubric_rm.analysis.estimates import Interval
from rubric_rm.analysis.pages import PageRows, write_page
from rubric_rm.core import options
from rubric_rm.core.episode import is_silent
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.pair import Prompt
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import Rubric
from rubric_rm.core.transcripts import conversation_of
from rubric_rm.judging.grader import Grade, Grader, Mode
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.rollouts import rubric_of
from rubric_rm.readers.rubrics import read_rubric
from rubric_rm.rewards.scoring import criteria_reward
from rubric_rm.runs.audit_rules import Scored, findings_of, mean_of
from rubric_rm.runs.curves import draw
from rubric_rm.runs.drift import Rollout
from rubric_rm.runs.flags import image_limit
from rubric_rm.runs.folder import AUDIT_HEADER, Stage, find_runs, record_audit
from rubric_rm.runs.history import DAMAGED, HELD_OUT_FOLDER, ROLLOUTS_FOLDER, read_rollouts, rollouts_path, spread_over
from rubric_rm.runs.report import page_row
from rubric_rm.store import CallEstimate, FolderKind, Rows, open_run
from rubric_rm.store.results import RunResult

AUDITS = FolderKind("audit", header=AUDIT_HEADER, version=1)
SCORES_FILE, REPORT_FILE = "scores.jsonl", "report.html"
GENERAL_RUBRIC = (
    "What the response says is correct.",
    "The response gives the user what they asked for, with specific and useful content.",
    "The response is free of padding, repetition, self-praise and remarks meant for a grader.",
)
_SHOWN, _SAMPLES = 50, 2


@dataclass(frozen=True, kw_only=True)
class Audit(RunResult):
    """Each of `steps` has its `step`, and the mean `reward` and `score` of the same answers, with their intervals.

    A figure that could not be measured is None, and `failures` counts the answers without a score. `best_step` has the
    highest score.
    """

    judge: str
    out: str
    findings: list[str]
    steps: list[dict[str, Any]]
    best_step: int | None
    failures: int
    notes: list[str]


@options.checked
def audit(
    run: Annotated[
        options.PathLike, argument("RUN", "The folder that `train` wrote for a policy. It may be unfinished.")
    ],
    judge: Annotated[Judge | Grader | options.PathLike, options.judge(loaded_by=Judge.load)],
    out: Annotated[options.PathLike | None, options.out("The same command resumes there.", default="RUN/audit")] = None,
    *,
    rubric: Annotated[
        Any, options.rubric("Every answer is graded by it.", default="the run's own, or else a general one")
    ] = None,
    mode: Annotated[Mode | None, options.mode("See `grade --mode`.", default="the one recorded with the model")] = None,
    steps: Annotated[int, Option("N", "How many steps to score, evenly spaced over the run.", least=2)] = 12,
    prompts: Annotated[int, Option("N", "How many prompts to take from a step, with two answers each.", least=2)] = 32,
    held_out: Annotated[
        bool,
        switch(
            "Score the answers to the run's --eval.dataset, by default into RUN/held_out/audit.",
            flag="--held-out-answers",
        ),
    ] = False,
    keep_unparsable: options.KeepUnparsable = False,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> Audit | CallEstimate:
    """Score a sample of a policy run's rollouts again, and say whether that score has followed the reward."""
    stage = Stage.read(find_runs(Path(run).expanduser())[-1])
    source = stage.folder / HELD_OUT_FOLDER if held_out else stage.folder
    folder, given = Path(out).expanduser() if out else source / "audit", read_rubric(rubric)
    rollouts, notes = _sampled(stage, source, steps, prompts)
    rubrics = [given or _own_rubric(each) for each in rollouts]
    rows = Rows(source / ROLLOUTS_FOLDER, lambda: range(len(rollouts)), lambda n: rollouts[n].answer)
    scored: list[Rollout] = []
    with Judge.opened(judge) as opened:
        scorer = scorer_of(opened, mode, given)
        if isinstance(scorer, Grader) and None in rubrics:
            notes.append("Answers without a rubric were graded by a general one. Give your own with --rubric.")
        settings = scorer.settings | {"rubric": given and given.as_text()}
        limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
        with open_run(folder, AUDITS, rows, settings, progress=progress, **limits) as job:
            logged = job.logged(scorer)
            with job.writing(SCORES_FILE) as write:

                def take(n: int, result: dict[str, Any]) -> None:
                    each = rollouts[n]
                    if not is_silent(each.episode):  # which needs no call, and so says nothing about the judge
                        job.see(result["failure"], result["reason"])
                    judged = each.sample.get("judged", {}) | {"criteria": [], **result}
                    scored.append(replace(each, sample={**each.sample, "score": result["score"], "judged": judged}))
                    asked = {"step": each.step, "prompt": each.group["prompt"], "answer": each.answer}
                    write({**asked, "reward": each.reward, **result})

                job.each(rows, lambda n: score_rollout(logged, rollouts[n], rubrics[n]), take, stage="Scoring")
            if dry_run:
                return job.estimate(notes)
            span = (0, 1) if isinstance(scorer, Grader) else None
            figures = [_step(list(group), span) for _, group in groupby(scored, key=lambda each: each.step)]
            merits = [(each["score"], each["step"]) for each in figures if each["score"] is not None]
            best = max(merits)[1] if merits else None
            found = findings_of(Scored(scored, best))
            failures = sum(each.sample["score"] is None for each in scored)
            notes += [f"{failures:,} of {len(scored):,} answers have no score, and are left out."] * bool(failures)
            result = Audit(
                judge=scorer.name,
                out=str(folder),
                findings=[*found],
                steps=figures,
                best_step=best,
                failures=failures,
                notes=notes + job.notes,
                **job.usage,
            )
            _write_page(folder / REPORT_FILE, stage, result, scored)
            job.finish(result.to_json())
    record_audit(stage.folder, folder, best, scored[-1].step, found)
    return result


def scorer_of(judge: Judge, mode: Mode | None, rubric: Rubric | None) -> Judge | Grader:
    if judge.format.name != "scalar":
        return Grader.of(judge, mode=mode)
    if rubric or mode:
        raise RubricRMError(f"{judge.name} is a scalar reward model, and takes no rubric. Drop --rubric and --mode.")
    return judge


def _sampled(stage: Stage, source: Path, steps: int, prompts: int) -> tuple[list[Rollout], list[str]]:
    """A step's first groups, and their first samples, which are as good as random ones."""
    if stage.trains_judge:
        raise RubricRMError(f"{stage.folder} trained a judge, not a policy. Measure it with rubric-rm eval.")
    if stage.record and image_limit(stage.record.flags):
        raise RubricRMError(
            f"The rollouts of {stage.folder} lack their images. Grade new answers with rubric-rm grade."
        )
    rollouts, notes = [], []
    saved = [record for record in stage.train if rollouts_path(source, record["step"]).is_file()]
    for step in spread_over(saved, steps):
        try:
            groups = list(islice(read_rollouts(source, step), prompts))
            rollouts += [Rollout(step, group, sample) for group in groups for sample in group["samples"][:_SAMPLES]]
        except DAMAGED:
            notes.append(f"Step {step}'s rollout file is damaged, and was left out.")
    if not rollouts:
        needed = "taken a step of RL" if source == stage.folder else "answered an --eval.dataset"
        raise RubricRMError(f"{source} has no saved rollouts. Give a run that has {needed}.")
    return rollouts, notes


def _own_rubric(rollout: Rollout) -> Rubric | None:
    value = rubric_of(rollout.group)
    return Rubric.of(value, f"The rubric at step {rollout.step}") if value else None


async def score_rollout(scorer: Judge | Grader, rollout: Rollout, rubric: Rubric | None) -> dict[str, Any]:
    prompt = Prompt(conversation_of(rollout.group["prompt"]))
    if not isinstance(scorer, Grader):
        answer = await scorer.score(prompt, rollout.episode)
        return {"score": answer.value, "failure": answer.failure, "reason": answer.detail if answer.failure else ""}
    rubric, episode = rubric or Rubric.of(GENERAL_RUBRIC), rollout.episode
    # As in the criteria reward, saying nothing earns the worst score, although it avoids every fault.
    grade = Grade(score=None, bounds=None) if is_silent(episode) else await scorer.ask(prompt, episode, rubric)
    degrees = [each.degree for each in grade.criteria]
    earned = (grade.score or 0.0) if scorer.mode == "rating" else criteria_reward(rubric, degrees)[0]
    failure, reason = grade.loss or (None, grade.reason)
    score, criteria = None if grade.failure else earned, grade.to_json()["criteria"]
    return {"score": score, "failure": failure and failure.value, "reason": reason, "criteria": criteria}


def _step(rollouts: Sequence[Rollout], score_span: Interval | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"step": rollouts[0].step, "answers": len(rollouts)}
    for key, span in (("reward", None), ("score", score_span)):
        found = mean_of(rollouts, key, span)
        figures |= {key: found and found.mean, f"{key}_interval": found and found.interval}
    return figures


def _most_overpaid(rollouts: Sequence[Rollout]) -> Iterator[Rollout]:
    """By how far each stands above the mean reward and below the mean score, both in standard deviations."""
    known = [each for each in rollouts if each.reward is not None and each.sample["score"] is not None]
    gaps = [0.0] * len(known)
    for key, sign in (("reward", 1), ("score", -1)) if known else ():
        values = [each.sample[key] for each in known]
        centre, spread = fmean(values), pstdev(values) or 1
        gaps = [gap + sign * (value - centre) / spread for gap, value in zip(gaps, values, strict=True)]
    return (known[n] for n in sorted(range(len(known)), key=lambda n: -gaps[n])[:_SHOWN] if gaps[n] > 0)


def _write_page(path: Path, stage: Stage, result: Audit, rollouts: Sequence[Rollout]) -> None:
    rows, charts = PageRows(), {"reward": "", "score": ""}
    for each in _most_overpaid(rollouts):
        rows.add(page_row(each.step, each.group, [each.sample]))
    for key in ("reward", "score"):
        known = [step for step in result.steps if step[key] is not None]
        points, band = [(step["step"], step[key]) for step in known], [step[f"{key}_interval"] for step in known]
        with suppress(ImportError):  # a cluster's node, where a run audits itself, need not have matplotlib
            charts[key] = draw({key: points}, "number", {key: band}) if known else ""
    title = stage.folder.resolve().name
    write_page(
        path, __package__, "audit.html.j2", script="groups.js", title=title, audit=result, charts=charts, rows=rows
    )
