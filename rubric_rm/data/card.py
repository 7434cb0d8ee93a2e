"""The dataset card. Its header tells `datasets` which files are rows, so that it skips the records beside them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from rubric_rm.core.errors import printable
from rubric_rm.data.auditing import audit_table

_TARGETS = {
    "templated": "A judgment templated from the label. It teaches the layout, not how to reason",
    "applied_rubrics": "A rubric applied to both responses. `winner` is its verdict, and says nothing of a preference",
    "teacher": "A judgment written by a teacher model",
}
_OTHER_COLUMNS = {
    "images": "A data URI for each `<image>` in the chat",
    "transcript": "The chat with both of the judge's turns",
    "rubric": "The rubric in the chat, unless it is templated or there is none",
    "reference": "The reference answer in the chat",
    "rubric_saw_label": "Whether the rubric was written or kept with the label in view. If so, do not evaluate with it",
}


def dataset_card(manifest: Mapping[str, Any]) -> str:
    files = [{"split": name, "path": split["files"]} for name, split in manifest["splits"].items()]
    header = {
        "tags": ["rubric-rm", "llm-as-a-judge", "preference"],
        "task_categories": ["text-generation"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    settings = {key: value for key, value in manifest.get("settings", {}).items() if value not in (None, [], "")}
    facts = {key: manifest[key] for key in ("format", "prompt_hash", "fingerprint", "targets")} | settings
    counts = [
        (key.replace("_", " "), manifest[key]) for key in ("rows_read", "comparisons", "pairs") if key in manifest
    ]
    counts += [(f"dropped: {reason}", count) for reason, count in manifest.get("dropped", {}).items()]
    counts += [(f"rows in {name}", split["rows"]) for name, split in manifest["splits"].items()]
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "# Judge dataset",
        "Pairs of responses for training a judge model, made with rubric-rm. The text and the labels are those of the "
        "sources, whose licences and credits apply.",
        _table(("Setting", "Value"), [(key.replace("_", " "), _code(value)) for key, value in facts.items()]),
    ]
    if sources := manifest.get("sources"):
        rows = [(_code(s["name"]), _code(s["options"] or "none"), s["rows_read"], s["pairs"]) for s in sources]
        sections += ["## Sources", _table(("Source", "Options", "Rows read", "Pairs"), rows)]
    sections += ["## Counts", _table(("What", "Count"), counts)]
    if audit := manifest.get("audit"):
        by_source = [(_code(name), s["pairs"], f"{s['longer_wins']:.1%}") for name, s in audit["sources"].items()]
        sections += [
            "## Audit",
            _table(("Check", "Result"), [(_plain(check), found) for check, found in audit_table(audit)]),
            _table(("Source column", "Pairs", "Longer wins"), by_source),
        ]
    if warnings := manifest.get("warnings"):
        sections += ["## Warnings", "\n".join(f"- {_code(warning, in_table=False)}" for warning in warnings)]
    columns = [
        ("`context_messages`", "The chat that asks for a judgment"),
        ("`winner`", "`model_a` or `model_b`"),
        ("`weighted_winner`", "The winner and the pair's weight, as JSON"),
        ("`target`", _TARGETS.get(manifest["targets"], "A judgment")),
        ("`prompt`, `chosen`, `rejected`", "The pair itself, as lists of messages"),
        ("`source`, `id`", "Where the pair came from"),
        *((f"`{name}`", content) for name, content in _OTHER_COLUMNS.items() if name in manifest["columns"]),
    ]
    return printable("\n\n".join([*sections, "## Columns", _table(("Column", "Content"), columns)]) + "\n")


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = ([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *cells))


def _code(value: object, in_table: bool = True) -> str:
    """Names and tokens come from the data, and must not act as Markdown or HTML."""
    text = " ".join(str(value).split()).replace("`", "'")
    return "`{}`".format(text.replace("|", "\\|") if in_table else text)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
