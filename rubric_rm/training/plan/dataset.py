"""The training data, opened the way OpenRLHF will open it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError, explained
from rubric_rm.formats import Format
from rubric_rm.hub import recorded_format
from rubric_rm.readers.sources import read_manifest

# As a limit of pixels. The model's own processor scales the images.
UNSCALED = 2**62
_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".arrow": "arrow"}
_DATA_REMEDY = "Give --data a folder from `rubric-rm prepare`, or a hub id."
_OFFLINE_REMEDY = (
    "The format decides the reward. Repeat this once with the network (--dry-run is enough), or give --data a "
    "downloaded folder."
)


@dataclass(frozen=True)
class TrainingData:
    # Each source with its rows: a `datasets.Dataset`, or for a policy a list of samples.
    parts: list[tuple[str, Any]]
    format: Format | None
    templated_targets: bool
    is_prepared: bool
    # The name of a held-out split that every source has.
    held_out: str | None = None
    findings: tuple[Finding, ...] = ()

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.parts)

    def image_counts(self, column: str) -> set[int]:
        """The numbers of images that rows have."""
        import pyarrow as pa
        import pyarrow.compute as pc

        counts = set()
        for _, rows in self.parts:
            if isinstance(rows, list):
                counts |= {len(sample.images) for sample in rows}
                continue
            cells = rows.data.column(column) if column in rows.column_names else pa.nulls(1)
            lengths = pc.list_value_length(cells) if pa.types.is_list(cells.type) else pc.is_valid(cells)
            counts |= {int(length or 0) for length in pc.unique(lengths).to_pylist()}
        return counts


def source_names(sources: str) -> list[str]:
    """`sources` is a folder, a file or a hub id, or several with commas between them."""
    return [sources] if Path(sources).expanduser().exists() else [name.strip() for name in sources.split(",")]


def open_data(sources: str, split: str) -> TrainingData:
    loaded = [(name, open_splits(name, split)) for name in source_names(sources)]
    for name, splits in loaded:
        if split not in splits:
            raise RubricRMError(f"{name} has no split {split!r}, only {', '.join(splits)}. Name one with a flag.")
    held_out = "validation" if all("validation" in splits for _, splits in loaded) else None
    return describe([(name, splits[split]) for name, splits in loaded], held_out=held_out)


def describe(parts: list[tuple[str, Any]], **known: Any) -> TrainingData:
    """Add what the sources record about themselves."""
    names = [name.partition("::")[0] for name, _ in parts]
    places = (name if Path(name).expanduser().exists() else name.partition("@")[0] for name in names)
    formats = {recorded_format(place, repo_type="dataset", remedy=_OFFLINE_REMEDY) for place in places}
    if len(formats) > 1:
        raise RubricRMError(
            f"{', '.join(names)} were prepared in different formats. Mix them in one `rubric-rm prepare`."
        )
    manifests = [read_manifest(Path(name).expanduser()) or {} for name in names]
    is_templated = any(manifest.get("targets") == "templated" for manifest in manifests)
    return TrainingData(parts, formats.pop(), is_templated, all("targets" in each for each in manifests), **known)


def open_splits(source: str, split: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    if not path.exists() and (path.suffix in _BUILDERS or source.count("/") != 1 or source[0] in "/.~"):
        raise RubricRMError(f"{source} does not exist. {_DATA_REMEDY}")
    with explained(f"Cannot open {source} as a dataset", _DATA_REMEDY):
        if path.suffix in _BUILDERS:
            return datasets.load_dataset(_BUILDERS[path.suffix], data_files=str(path))
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            data = datasets.load_from_disk(str(path))
            return {split: data} if isinstance(data, datasets.Dataset) else data
        name, _, folder = (str(path), "", "") if path.exists() else source.partition("@")
        return datasets.load_dataset(name, data_dir=folder or None)
