"""Where a local model's files are, and which version of them this is."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rubric_rm import hub
from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats import Format
from rubric_rm.formats.base import SCALAR

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MODEL_FILES = re.compile(
    r".*\.(safetensors|jinja|model|tiktoken)|(pytorch|adapter)_model.*\.bin|merges\.txt"
    r"|(.*config|tokenizer|vocab|special_tokens_map|added_tokens|chat_template)\.json"
)
_OTHER_HEAD = re.compile(r"Reward|Critic|ForTokenClassification|ForScore")
_SAMPLES, _SAMPLE_BYTES = 2048, 8192
_NETWORK = "Check the network. A private or gated model needs HF_TOKEN."
_KINDS = "Give a model folder, a hub id, or a server's URL such as http://localhost:8000/v1."


@dataclass(frozen=True)
class Checkpoint:
    """`source` and `revision` are what `from_pretrained` takes."""

    source: str
    revision: str | None
    identity: str
    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def find(cls, judge: str) -> Checkpoint:
        folder = Path(judge).expanduser()
        if judge and folder.is_dir():
            if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
                inside = sorted(folder.glob("*/config.json"))
                hint = f"Did you mean {inside[-1].parent}?" if inside else _KINDS
                raise RubricRMError(f"{judge} holds no model: it has no config.json. {hint}")
            return cls(str(folder), None, f"files {_fingerprint(folder)}", read_config(folder))
        if folder.exists() or not _HUB_ID.fullmatch(judge):
            raise RubricRMError(f"The judge {judge!r} is not a folder. {_KINDS}")
        config = hub.download(judge, "config.json", None, "model", f"It is not a folder. {_KINDS} {_NETWORK}")
        if config is None:
            raise RubricRMError(
                f"The judge {judge!r} is not a folder, and the hub gave no config.json. {_KINDS} {_NETWORK}"
            )
        commit = config.parent.name
        return cls(judge, commit, f"{judge}@{commit}", read_config(config.parent))

    @property
    def is_scalar(self) -> bool:
        return is_scalar(self.config)

    @property
    def is_from_openrlhf(self) -> bool:
        return _is_from_openrlhf(self.config)

    def check_head(self) -> None:
        """Refuse, before any weights are read, a model that neither writes text nor gives one reward."""
        names = ", ".join(_architectures(self.config))
        labels = len(self.config.get("id2label") or ()) or self.config.get("num_labels", 1)
        if self.is_scalar and not self.is_from_openrlhf and labels != 1:
            raise RubricRMError(
                f"{self.source} is a classifier with {labels} labels, and a reward model has one. Choose another judge."
            )
        if not self.is_scalar and _OTHER_HEAD.search(names):
            raise RubricRMError(
                f"{self.source} is a {names}, whose head needs code of its own. Use a language model, or a reward "
                "model that loads as AutoModelForSequenceClassification."
            )

    def recorded_format(self) -> Format | None:
        if self.is_scalar:
            return SCALAR
        remedy = f"{_NETWORK} Or name its format with --format."
        return hub.recorded_format(self.source, self.revision, repo_type="model", remedy=remedy)


def read_config(folder: Path) -> dict[str, Any]:
    """A model's or an adapter's. One that is damaged says nothing here, and is reported when the model is loaded."""
    for name in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def is_scalar(config: dict[str, Any]) -> bool:
    is_classifier = any(name.endswith("ForSequenceClassification") for name in _architectures(config))
    return is_classifier or _is_from_openrlhf(config) or config.get("task_type") == "SEQ_CLS"


def _is_from_openrlhf(config: dict[str, Any]) -> bool:
    return _architectures(config) == ["RewardModel"] and config.get("value_head_prefix") == "score"


def _architectures(config: dict[str, Any]) -> list[str]:
    return list(map(str, config.get("architectures") or ()))


def _fingerprint(folder: Path) -> str:
    """A hash of the model's files, wherever they lie. Big files are sampled throughout, since training moves it all."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if not (_MODEL_FILES.fullmatch(path.name) and path.is_file()):
            continue
        size = path.stat().st_size
        digest.update(f"{path.name} {size}\n".encode(errors="replace"))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
