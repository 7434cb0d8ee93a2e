"""Probe a judge, and keep what was found."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rubric_rm.clients import CachedClient
from rubric_rm.clients.base import require_at_least, run_sync
from rubric_rm.clients.served import check_again
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import is_unused, locked, replacing, write_json
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation.benchmarks.own_pairs import OwnPairs
from rubric_rm.evaluation.guidance import for_mode
from rubric_rm.evaluation.items import digest
from rubric_rm.evaluation.running import sample_items
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.probing.findings import VERSION, Findings, summarise
from rubric_rm.probing.training_pairs import training_pairs, which_are_held_out
from rubric_rm.probing.trials import PROBES, Trials
from rubric_rm.readers.row_rubrics import FirstReleaseRubrics
from rubric_rm.readers.sources import parse_source

PROBE_FILE, TRIALS_FILE, PAIRS_FILE, _CALLS_FILE = "probe.json", "trials.jsonl", "training_pairs.jsonl", "calls.sqlite"


def probe(
    data: str | os.PathLike[str],
    judge: PairJudge,
    out: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    limit: int | None = None,
    only: Sequence[str] = (),
    held_out: Sequence[str] = (),
    seed: int = 0,
    rubric: Any = None,
    pitfalls: str = "faults",
    keep_unparsable: bool = False,
    progress: Progress = no_progress,
) -> Findings:
    """Probe `judge` on the labelled pairs in `data`, and write the findings to `out`. Calling it again resumes.

    `only` names the probes to run. `held_out` are sources whose prompts must not be exported as training pairs.
    `rubric` is for each row that has none of its own.
    """
    for name in set(only) - set(PROBES):
        raise RubricRMError(f"There is no probe {name!r}. Choose among {', '.join(PROBES)}.")
    require_at_least("--limit", 1 if limit is None else limit, 1)
    progress("Reading", 0, None)
    source, folder, traits = os.path.expanduser(data), Path(out).expanduser(), traits_of(judge)  # noqa: PTH111
    is_older = rubric is None and _predates_given_rubrics(folder)
    rubrics = FirstReleaseRubrics(traits.shares_rubric) if is_older else for_mode(judge, None, rubric, None)[1]
    rules = OwnPairs(columns, labels, rubrics, pitfalls)
    found = rules.load(source, split)
    items = sample_items(found.items, rules, limit, seed)
    reserved = which_are_held_out(parse_source(source, columns, split=found.split, labels=labels), items, held_out)
    probes = [name for name in PROBES if name in only or not only]
    settings = {
        "items": f"{len(items)} with the hash {digest([item.key for item in items], reserved)}",
        "judge": digest(traits.identity),
        "prompt_hash": traits.prompt_hash,
        "probes": probes,
        "wording_seed": seed,
        **traits.sampling,
        **({} if is_older else {"rubrics": digest([(item.rubric, item.reference) for item in items])}),
    }
    header = {"version": VERSION, "settings": settings, "judge": judge.name, "data": source}
    with locked(folder):
        _claim(folder, header)
        with _cached(judge, folder / _CALLS_FILE) as cached:
            trials = run_sync(
                Trials(cached, items, held_out=reserved, seed=seed, keep_unparsable=keep_unparsable).run(
                    probes, progress
                )
            )
            servers = judge.client._servers if isinstance(judge, Judge) else ()
            run_sync(check_again(servers))
        trainable = [trial for trial in trials if not reserved[trial.item]]
        pairs = list(training_pairs(items, trainable, seed=seed, with_rubrics=traits.shares_rubric))
        notes = [note for note in found.notes if "held-out split" not in note]
        notes += [note for server in servers for note in server.notes]
        if any(reserved):
            notes.append(
                f"{sum(reserved):,} pairs are held out, and give no training pairs. Probe training data for those."
            )
        findings = summarise(items, trials, len(pairs), notes)
        _write_lines(folder / TRIALS_FILE, ({"id": items[trial.item].id, **vars(trial)} for trial in trials))
        if pairs:
            _write_lines(folder / PAIRS_FILE, pairs)
        write_json(folder / PROBE_FILE, {**header, "findings": findings.to_json()})
    return findings


def _predates_given_rubrics(folder: Path) -> bool:
    """Whether `folder` was begun when only a shared-rubric judge was shown a row's rubric. It goes on as it began."""
    try:
        return "rubrics" not in json.loads((folder / PROBE_FILE).read_bytes())["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _cached(judge: PairJudge, calls: Path) -> AbstractContextManager[PairJudge]:
    """Only a model's completions can be kept."""
    if isinstance(judge, Judge):
        return Judge(CachedClient(judge.client, calls), judge.format, judge.sampling)
    return nullcontext(judge)


def _claim(folder: Path, header: dict[str, Any]) -> None:
    """A probe that never finished has only cached calls, which are keyed by all that decides them."""
    if not is_unused(folder):
        try:
            old = json.loads((folder / PROBE_FILE).read_bytes())
            is_newer, settings = old["version"] > VERSION, dict(old["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.") from None
        if is_newer:
            raise RubricRMError(f"{folder} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
        if "findings" in old:
            if changed := [name for name, value in header["settings"].items() if settings.get(name) != value]:
                raise RubricRMError(f"{folder} holds a probe with other {', '.join(changed)}. Choose another --out.")
            return
    write_json(folder / PROBE_FILE, header)


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
