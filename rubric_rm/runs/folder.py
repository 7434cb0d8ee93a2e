"""What a run folder records about its run and its audits, whether a command may resume it, and how to find it."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rubric_rm.analysis.findings import Finding
from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, is_unused, read_json, write_json
from rubric_rm.rewards.openrlhf import shipped_name
from rubric_rm.runs.flags import AGENT_FLAG, DATA_FLAG, REWARD_FLAG, SHARING_FLAG, Device, Flags, Trainer, trains_policy
from rubric_rm.runs.history import HELD_OUT_FOLDER, METRICS_FILE, ROLLOUTS_FOLDER, Metrics, read_metrics

RUN_FILE = "run.json"
LOG_FILE = "train.log"
MODEL_FOLDER = "model"
CHECKPOINTS_FOLDER = "checkpoints"
AUDIT_HEADER = "audit.json"
_VERSION = 1
_AUDITS_FILE, _AUDITS_VERSION = "audits.json", 1
# It begins the code of each finding by which an audit says that it cannot tell.
TOO_LITTLE = "too_little_"
_DEMO_STAGES = ("verdicts", "sft", "grpo")
_NO_RUN = f"is not a training run: it has no {RUN_FILE}. Give the --out of `rubric-rm train` or `rubric-rm demo`."
# These decide speed, memory, logging or where things are, but not what is learned.
_MAY_CHANGE = ("logger.", "eval.", "audit.", "vllm.", "ckpt.", "verbose_", *DATA_FLAG.values(), SHARING_FLAG)
_MAY_CHANGE_ENDINGS = (
    "micro_batch_size",
    "gradient_checkpointing_enable",
    "max_tokens_per_gpu",
    "packing_samples",
    "dynamic_batch_enable",
)
# What it may take to get a judge working again after an outage.
_MAY_CHANGE_FOR_A_JUDGE = re.compile(
    r"judge\.(replicas|concurrency|tensor_parallel_size|engine_args|max_new_tokens|debug_logging|genrm_parse_.*|.*_s)"
)


class RunRecord(BaseModel):
    version: int = _VERSION
    recipe: str
    trainer: Trainer
    device: Device
    model: str
    data: list[str]
    data_fingerprint: str
    flags: Flags
    command: list[str]
    versions: dict[str, str]
    steps: int
    finished: bool = False
    # Why a run whose trainer ended without an error does not count as finished.
    failure: str | None = None

    @property
    def trains_judge(self) -> bool:
        return not trains_policy(self.trainer, self.flags)

    def save(self, folder: Path) -> None:
        write_json(folder / RUN_FILE, self.model_dump())


def read_run(folder: Path) -> RunRecord:
    path = folder / RUN_FILE
    if not path.is_file():
        raise RubricRMError(f"{folder} {_NO_RUN}")
    remedy = "If it is a training run's, restore it. Otherwise use another folder."
    with damaged(path, remedy):
        return RunRecord.model_validate(read_json(path, _VERSION, remedy))


def claim(folder: Path, new: RunRecord) -> bool:
    """Record `new` in a locked folder that is empty or holds the same run. Returns whether that run has finished."""
    if not is_unused(folder):
        if not (folder / RUN_FILE).exists():
            raise RubricRMError(f"{folder} holds other files. Choose a new or empty folder for --out.")
        old = read_run(folder)
        has_results = _has_results(old)
        if has_results and (changes := _differences(old, new)):
            raise RubricRMError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat its command to resume it, or choose another --out."
            )
        if old.finished:
            return True
        if not has_results:
            _set_aside_failed_start(folder, new)
    new.save(folder)
    return False


def earlier_run(folder: Path) -> RunRecord | None:
    """The run that a command would carry on in `folder`, or find finished."""
    run = read_run(folder) if (folder / RUN_FILE).is_file() else None
    return run if run and _has_results(run) else None


def _has_results(run: RunRecord) -> bool:
    # A run that saved nothing, such as one that ran out of memory at once, has nothing to lose.
    return run.finished or saved_step(run) is not None


def saved_step(run: RunRecord) -> str | None:
    """The name of the checkpoint that DeepSpeed would resume from, such as `global_step20`."""
    latest = _state_folder(run) / "latest"
    return latest.read_text().strip() if latest.is_file() else None


def _state_folder(run: RunRecord) -> Path:
    return Path(run.flags["ckpt.path"][0], "_actor" if run.trainer == "ppo" else "")


def _set_aside_failed_start(folder: Path, run: RunRecord) -> None:
    # OpenRLHF takes any checkpoint folder for a whole checkpoint, and crashes on one that was cut short.
    names, earlier = (METRICS_FILE, ROLLOUTS_FOLDER, HELD_OUT_FOLDER, _AUDITS_FILE, "tensorboard"), "earlier_attempts"
    audits = (header.parent for header in folder.glob(f"*/**/{AUDIT_HEADER}"))
    leftovers = [folder / name for name in names] + [out for out in audits if not out.is_relative_to(folder / earlier)]
    if _state_folder(run).is_relative_to(folder):
        leftovers.append(folder / CHECKPOINTS_FOLDER)
    aside = folder / earlier / str(len(list(folder.glob(f"{earlier}/*"))) + 1)
    for path in filter(Path.exists, leftovers):
        (place := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place)


def _differences(old: RunRecord, new: RunRecord) -> list[str]:
    def facts(run: RunRecord) -> dict[str, Any]:
        flags = {
            f"--{name}": "a server" if is_url("".join(values)) else " ".join(values) or "on"
            for name, values in run.flags.items()
            if name == "ckpt.path" or not (name.startswith(_MAY_CHANGE) or name.endswith(_MAY_CHANGE_ENDINGS))
            if not _MAY_CHANGE_FOR_A_JUDGE.fullmatch(name)
        }
        return {"the trainer": run.trainer, "the data's fingerprint": run.data_fingerprint, **flags}

    before, now = facts(old), facts(new)
    for name in (f"--{REWARD_FLAG}", f"--{AGENT_FLAG}"):
        if name in before and name in now and _moved_with_the_package(Path(before[name]), Path(now[name])):
            before[name] = now[name]
    return [
        f"{name} was {before.get(name, 'unset')}, now {now.get(name, 'unset')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def _moved_with_the_package(old: Path, new: Path) -> bool:
    """An upgrade into a new environment moves the shipped rewards. A copy that was edited is another reward."""
    is_same_name = bool(shipped_name(str(new))) and old.parts[-2:] == new.parts[-2:]
    return is_same_name and (not old.is_file() or old.read_bytes() == new.read_bytes())


@dataclass(frozen=True)
class Stage:
    """What one run has recorded so far. A demo's folder holds several."""

    folder: Path
    # A trainer that was started by hand with --verbose_training leaves metrics and rollouts, but no record.
    record: RunRecord | None
    train: list[Metrics]
    held_out: list[Metrics]

    @classmethod
    def read(cls, folder: Path) -> Stage:
        record = read_run(folder) if (folder / RUN_FILE).exists() else None
        return cls(folder, record, read_metrics(folder), read_metrics(folder, "eval"))

    @property
    def name(self) -> str:
        return self.record.recipe if self.record else self.folder.resolve().name

    @property
    def step(self) -> int:
        return int(self.train[-1]["step"]) if self.train else 0

    @property
    def status(self) -> str:
        if self.record is None:
            return f"at step {self.step:,}"
        if self.record.finished:
            return f"finished after {self.step:,} steps"
        if self.record.failure:
            return f"failed after {self.step:,} steps"
        return f"at step {self.step:,} of {self.record.steps:,}, still running or stopped"

    def until(self, step: int) -> Stage:
        train, held_out = ([each for each in part if each["step"] <= step] for part in (self.train, self.held_out))
        return replace(self, train=train, held_out=held_out)

    @property
    def trains_judge(self) -> bool:
        return self.record.trains_judge if self.record else any(step.get("format") is not None for step in self.train)


def find_runs(folder: Path) -> list[Path]:
    """`folder` itself, or the stages of the demo that it holds, in the order in which they train."""
    if _is_run(folder):
        return [folder]
    if stages := [folder / name for name in _DEMO_STAGES if _is_run(folder / name)]:
        return stages
    if not folder.exists():
        raise RubricRMError(f"{folder} does not exist. Give the --out of `rubric-rm train` or `rubric-rm demo`.")
    nearby = sorted(path.parent for path in folder.glob(f"*/{RUN_FILE}"))[:5]
    nearby += [parent for parent in folder.absolute().parents[:2] if _is_run(parent)]
    guess = f" Did you mean {' or '.join(map(str, nearby))}?" if nearby else ""
    raise RubricRMError(f"{folder} {_NO_RUN}{guess}")


def _is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file() or (folder / METRICS_FILE).is_file()


def read_audits(run: Path) -> dict[str, dict[str, Any]]:
    """By each audit's folder: its `best_step`, its `last_step`, and its `findings` by their codes."""
    if not (path := run / _AUDITS_FILE).is_file():
        return {}
    with damaged(path, remedy := "Delete it, and run rubric-rm audit again."):
        saved = read_json(path, _AUDITS_VERSION, remedy)["audits"]
        return {out: {key: each[key] for key in ("best_step", "last_step", "findings")} for out, each in saved.items()}


def record_audit(run: Path, out: Path, best_step: int | None, last_step: int, findings: Sequence[Finding]) -> None:
    """An audit that cannot tell leaves its folder's earlier faults standing. A read-only run is left as it is."""
    out, texts = out.resolve(), {finding.code: str(finding) for finding in findings}
    name = str(out.relative_to(run.resolve()) if out.is_relative_to(run.resolve()) else out)
    earlier = (audits := read_audits(run)).get(name, {"findings": {}})
    faults = {code: text for code, text in earlier["findings"].items() if not code.startswith(TOO_LITTLE)}
    if faults.keys() - texts.keys() and any(code.startswith(TOO_LITTLE) for code in texts):
        best_step, texts = earlier["best_step"], faults | texts
    audits[name] = {"best_step": best_step, "last_step": last_step, "findings": texts}
    with suppress(OSError):
        write_json(run / _AUDITS_FILE, {"version": _AUDITS_VERSION, "audits": audits})


def audit_findings(stage: Stage) -> Iterator[Finding]:
    """What audits have found in the run, unless `stage` ends at or before their best step."""
    for out, result in read_audits(stage.folder).items():
        is_spared = result["best_step"] is not None and stage.step <= result["best_step"] < result["last_step"]
        for code, text in () if is_spared else result["findings"].items():
            if code.startswith(TOO_LITTLE):
                yield Finding(f"{code} in {out}", "note", f"The audit in {out} cannot tell. {text}")
            else:
                yield Finding(f"{code} in {out}", "warning", f"The audit in {out} found a fault. {text}")
