"""Until `probe` reads its prompts itself."""

from typing import Any

from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.views import PromptReader


def prompts_in(source: Any) -> Any:
    rows = PromptReader(source, Guidance(rubrics=False, references=False))
    return ((row.place, row.prompt.conversation) for row in rows if isinstance(row, Record))
