"""How a row's rubric reaches a judge of pairs. OpenRLHF hands a reward one label, so the rubric travels inside it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import rubric_text
from rubric_rm.policy_rewards.cohort.judging import CohortJudge

_RUBRIC_KEY = "rubric_rm_rubric"


def with_rubric(label: Any, rubric: Any) -> Any:
    return label if rubric is None else {"label": label, _RUBRIC_KEY: rubric}


def split_label(label: Any) -> tuple[Any, Any]:
    """The label itself, and the row's rubric or None."""
    return (
        (label["label"], label[_RUBRIC_KEY]) if isinstance(label, Mapping) and _RUBRIC_KEY in label else (label, None)
    )


def shown_rubric(rubric: Any, cohorts: CohortJudge) -> str | None:
    """The text for the judge, or None if it takes none. A column that it cannot use must not stop a run."""
    config, traits = cohorts.config, cohorts._traits
    if rubric is None or not config.use_row_rubrics:
        return None
    if not traits.reads_rubric:
        warn_once(unused_rubrics(f"a judge in the format {traits.format}"))
        return None
    try:
        return rubric_text(rubric, "A row's rubric", pitfalls=config.pitfalls, say=warn_once)
    except RubricRMError as error:
        raise RubricRMError(f"{error} To go without the rubrics, set use_row_rubrics to false.") from None


def unused_rubrics(reader: str) -> str:
    return (
        f"The data's rubrics will not be used, because {reader} is not shown them. Use the criteria reward, or "
        "compare with a judge whose format takes a rubric."
    )


@cache
def warn_once(message: str) -> None:
    logging.getLogger("rubric_rm.policy_rewards").warning(message)
