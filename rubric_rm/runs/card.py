"""Where a run's models and inputs are now, and the model card that tells their history."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined

from rubric_rm.core.errors import RubricRMError, printable
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.registry import read_format
from rubric_rm.readers.sources import read_manifest
from rubric_rm.runs.curves import curves_of
from rubric_rm.runs.findings import warnings_of
from rubric_rm.runs.flags import DATA_FLAG, MODEL_FLAG, image_limit, value_of
from rubric_rm.runs.folder import CHECKPOINTS_FOLDER, MODEL_FOLDER, RUN_FILE, RunRecord, Stage, read_run

_SAVED_STEP = re.compile(r"(?:best_)?global_step(\d+)_hf")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/")
# Numbers and short words: no path, address or key has this shape.
_PLAIN_VALUE = re.compile(r"[\w.+-]{1,24}")
_UNLISTED_FLAGS = ("logger.", "audit.", "ckpt.", "verbose_", *MODEL_FLAG.values(), *DATA_FLAG.values())
_PACKAGES = ("python", "rubric-rm", "openrlhf", "torch", "transformers", "deepspeed", "vllm", "peft")
_METHODS = {"ppo": "reinforcement learning", "sft": "supervised fine-tuning", "dpo": "direct preference optimisation"}


@dataclass(frozen=True)
class Run:
    """Where a run's models and inputs are now, wherever the run was when it recorded them."""

    folder: Path
    record: RunRecord

    @classmethod
    def read(cls, folder: Path) -> Run:
        return cls(folder, read_run(folder))

    @cached_property
    def stage(self) -> Stage:
        return Stage.read(self.folder)

    @property
    def last_step(self) -> int:
        return self.stage.step or self.record.steps

    def locate(self, recorded: str) -> Path:
        """What lay inside the run moved with it. What lay outside is where it was, or else as near as it was."""
        path, origin = Path(recorded), value_of(self.record.flags, "verbose_directory")
        if origin is None or not path.is_absolute():
            return path
        if path.is_relative_to(origin):
            return self.folder / path.relative_to(origin)
        moved = Path(os.path.normpath(self.folder.resolve() / os.path.relpath(path, origin)))
        return moved if moved.exists() and not path.exists() else path

    def model_folder(self, step: int | None) -> Path:
        final = self._output("ckpt.output_dir", MODEL_FOLDER)
        checkpoints = self._output("ckpt.path", CHECKPOINTS_FOLDER).glob("*_hf/config.json")
        saved = {
            int(match[1]): path.parent for path in checkpoints if (match := _SAVED_STEP.fullmatch(path.parent.name))
        }
        if step in saved:
            return saved[step]
        if step is None and self.record.failure:
            raise RubricRMError(
                f"{self.folder} failed. {self.record.failure} To export a model all the same, give its --step."
            )
        if (final / "config.json").is_file() and step in (None, self.last_step):
            return final
        steps = ", ".join(map(str, sorted(saved)))
        remedy = (
            f"Pass --step with one of {steps}." if saved else "Only a run with --ckpt.save_hf keeps earlier models."
        )
        if step is not None:
            raise RubricRMError(f"{self.folder} has no model of step {step}. {remedy}")
        if self.record.finished:
            raise RubricRMError(f"The final model is missing from {final}. Restore it. {remedy}")
        raise RubricRMError(f"{self.folder} has not finished. Wait for it, or resume it with its command. {remedy}")

    def base_model(self) -> str:
        """The folder or hub id that training started from."""
        if not Path(self.record.model).is_absolute():
            return self.record.model
        if not (path := self.locate(self.record.model)).is_dir():
            raise RubricRMError(f"The adapter's base model is no longer at {path}. Name it with --base-model.")
        return str(path)

    def grader_format(self) -> Format | None:
        """The format of a run on a grader's dataset from a release that recorded none."""
        is_grader = any((self.locate(data) / "grader_data.json").is_file() for data in self.record.data)
        return get_format("criteria") if is_grader else None

    def earlier(self) -> tuple[Run, int] | None:
        """The run, and its step, whose model this one started from."""
        if not Path(self.record.model).is_absolute():
            return None
        start = self.locate(self.record.model)
        match = _SAVED_STEP.fullmatch(start.name)
        folder = start.parent.parent if match else start.parent
        if not (match or start.name == MODEL_FOLDER) or not (folder / RUN_FILE).is_file():
            return None
        try:
            run = Run.read(folder)
        except RubricRMError:
            return None
        return run, int(match[1]) if match else run.last_step

    def _output(self, flag: str, default: str) -> Path:
        recorded = value_of(self.record.flags, flag)
        return self.locate(recorded) if recorded else self.folder / default


def model_card(run: Run, step: int, format: Format | None, merged_adapter: bool) -> str:
    """It is published, so it is built from chosen facts, and never from whole paths or commands."""
    lineage = [(run, step)]
    while (earlier := lineage[0][0].earlier()) and not any(earlier[0].folder.samefile(r.folder) for r, _ in lineage):
        lineage.insert(0, earlier)
    start = lineage[0][0].record.model
    cached = _IN_HUB_CACHE.search(start)
    base_id = "/".join(cached.groups()) if cached else start if _HUB_ID.fullmatch(start) else None
    is_judge, sees_images = run.record.trains_judge, bool(image_limit(run.record.flags))
    datasets = sorted({name for stage, _ in lineage for name in stage.record.data if "/" in name})
    header = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if sees_images else "text-generation",
        "base_model": base_id,
        "datasets": [name for name in datasets if _HUB_ID.fullmatch(name)],
        "tags": [
            "rubric-rm",
            "openrlhf",
            "llm-as-a-judge" if is_judge else "dpo" if run.record.trainer == "dpo" else "rlhf",
        ],
    }
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["code"] = _code
    template = files(__package__).joinpath("card.md.j2").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        header=yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False),
        base=base_id or Path(start).name,
        base_is_local=base_id is None,
        is_judge=is_judge,
        is_grader=bool(format and format.name == "criteria"),
        sees_images=sees_images,
        format=format,
        merged_adapter=merged_adapter,
        stages=[_stage(*stage) for stage in lineage],
    )


def _stage(run: Run, step: int) -> dict[str, Any]:
    record, history = run.record, run.stage.until(step)
    return {
        "record": record,
        "recipe": Path(record.recipe).name,
        "method": _METHODS[record.trainer],
        "step": step,
        "data": [name if _HUB_ID.fullmatch(name) else Path(name).name for name in record.data],
        "targets": sorted({_targets(run, name) for name in record.data}) if record.trainer == "sft" else [],
        "is_model_labelled": any(_is_model_labelled(run.locate(name)) for name in record.data),
        "rewards": [_reward(url) for urls in record.flags.get("reward.remote_url", ()) for url in urls.split(",")],
        "settings": {
            name: " ".join(values) or "on"
            for name, values in sorted(record.flags.items())
            if not name.startswith(_UNLISTED_FLAGS)
            and not name.endswith(("key", "token", "_url", "path"))
            and all(map(_PLAIN_VALUE.fullmatch, values))
        },
        "versions": {name: record.versions[name] for name in _PACKAGES if name in record.versions},
        "curves": curves_of(history.train, history.held_out),
        "warnings": warnings_of(history, only_current=True),
    }


def _targets(run: Run, data: str) -> str:
    """What the dataset's manifest says, if it is still there and is in the run's format."""
    with suppress(RubricRMError, OSError):
        manifest, format = read_manifest(run.locate(data)), read_format(run.folder)
        if manifest and format and manifest["prompt_hash"] == format.prompt_hash:
            if manifest["targets"] == "templated":
                return "templated from the labels, which teaches the layout and the verdict but not how to reason"
            if manifest["targets"] == "applied_rubrics":
                return "templated without any preference label, which teaches how to apply a given rubric"
            teachers = dict.fromkeys(_code(teacher["model"]) for teacher in manifest.get("teachers", ()))
            return f"written by a teacher model ({', '.join(teachers) or 'not recorded'})"
    return "of unknown origin"


def _is_model_labelled(data: Path) -> bool:
    with suppress(RubricRMError, OSError, ValueError):
        earlier = data / "grader_data.json"
        record = json.loads(earlier.read_bytes()) if earlier.is_file() else read_manifest(data) or {}
        return str(record.get("labels") or record.get("settings", {}).get("labels")).startswith("model-labelled")
    return False


def _reward(url: str) -> str:
    return _code(Path(url).name) if url.endswith(".py") and "://" not in url else "a server"


def _code(value: object) -> str:
    """Names come from the user, and must not act as Markdown or HTML."""
    text = printable(" ".join(str(value).encode(errors="replace").decode().split()))
    return "`{}`".format(text.replace("`", "'").replace("|", "\\|"))
