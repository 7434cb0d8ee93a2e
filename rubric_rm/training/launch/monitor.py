"""Follow a running job: its steps, its warnings, and why it failed."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rubric_rm.core.progress import Progress
from rubric_rm.runs.folder import LOG_FILE
from rubric_rm.runs.history import METRICS_FILE, Metrics, read_metrics
from rubric_rm.runs.signs import describe_gain, missing_gradient, warning_signs
from rubric_rm.training.patches.sharing import NOTICE

Notify = Callable[[str], None]

_SHARES = ("accuracy", "both_right", "format", "verdict_a", "win_rate", "tie_rate", "failure_rate", "zero_variance")
_DIAGNOSTICS = ("kl", "entropy", "grad_norm")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ERROR_LINE = re.compile(r"^(?:\(.*?\) |\[rank\d+\]: )?((?:[\w.]*(?:Error|Exception)\b[\w()]*): .+)", re.MULTILINE)


def follow(
    job: subprocess.Popen[bytes], run: Path, steps: int, progress: Progress, notify: Notify, log_start: int = 0
) -> int:
    """Report each step until the job ends, and return its exit status."""
    seen = {kind: read_metrics(run, kind) for kind in ("train", "eval")}
    size, stage, done = _size(run), "Starting OpenRLHF", 0
    warned: set[str] = set()
    while True:
        with suppress(subprocess.TimeoutExpired):
            job.wait(timeout=1)
        if size != (size := _size(run)):
            train, held_out = read_metrics(run), read_metrics(run, "eval")
            for record in _unseen(train, seen["train"]):
                stage, done = "Training", record["step"]
                if "reward" in record or done % max(steps // 10, 1) == 0:
                    notify(f"step {done}/{steps}  {describe(record)}")
            for record in _unseen(held_out, seen["eval"]):
                notify(f"step {record['step']}/{steps}  held-out {describe(record)}")
            seen = {"train": train, "eval": held_out}
            for name, warning in warning_signs(train).items():
                if name not in warned:
                    warned.add(name)
                    notify(f"Warning: {warning}")
        # A worker decides on sharing before its first step.
        if "sharing" not in warned and (done > 1 or job.returncode is not None):
            warned.add("sharing")
            if notice := _sharing_notice(run / LOG_FILE, log_start):
                notify(notice)
        progress(stage, done, steps if done else None)
        if job.returncode is not None:
            return job.returncode


def closing_lines(run: Path, *, is_judge: bool) -> list[str]:
    """What a finished run's figures say of it, since exiting with 0 says only that it ran."""
    history = read_metrics(run)
    gain, no_gradient = describe_gain(run, history, is_judge=is_judge), missing_gradient(history)
    signs = warning_signs(history) | ({"stuck": no_gradient} if no_gradient else {})
    return [*filter(None, [gain]), *(f"Warning: {sign}" for sign in signs.values())]


def describe(record: Metrics) -> str:
    styles = {"loss": ".3f", "reward": ".3f"} | dict.fromkeys(_SHARES, ".0%") | dict.fromkeys(_DIAGNOSTICS, ".2g")
    return "  ".join(f"{key} {record[key]:{style}}" for key, style in styles.items() if record.get(key) is not None)


def failure_reason(log: Path, start: int) -> str:
    """The last error that the log holds after byte `start`, or else its last lines."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 200_000))
        text = _COLOURS.sub("", file.read().decode(errors="replace")).replace("\r", "\n")
    errors = _ERROR_LINE.findall(text)
    return errors[-1][:1000] if errors else "\n".join(text.strip().splitlines()[-5:])[-1000:]


def _sharing_notice(log: Path, start: int) -> str | None:
    with log.open("rb") as file:
        file.seek(start)
        found = re.search(f"{NOTICE}.*?instead\\.", file.read().decode(errors="replace"))
    return found[0] if found else None


def _unseen(records: list[Metrics], seen: list[Metrics]) -> list[Metrics]:
    known = {record["step"]: record for record in seen}
    return [record for record in records if repr(known.get(record["step"])) != repr(record)]  # NaN != NaN


def _size(run: Path) -> int:
    return (run / METRICS_FILE).stat().st_size if (run / METRICS_FILE).exists() else 0
