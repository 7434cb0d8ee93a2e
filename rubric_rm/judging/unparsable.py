"""Stopping a run whose judge is being read with the wrong parser, before it pays for every call and scores 50."""

from __future__ import annotations

from collections.abc import Sequence

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.formats.builtin import FORMATS, PARSERS
from rubric_rm.judging.pair_judge import PairJudge, traits_of

MOST_UNPARSABLE = 32
_SHOWN = 400


class ParseGuard:
    """Watches a run's first replies. One that parses ends the watch, and other kinds of failure say nothing."""

    def __init__(self, judge: PairJudge, *, keep_unparsable: bool = False) -> None:
        self._name, self._format = judge.name, traits_of(judge).format
        self._replies: list[str] = []
        self._is_watching = not keep_unparsable

    def see(self, failure: str | None, text: str) -> None:
        """Takes each judgment's failure and text. Raises at the 32nd that is unparsable, if none has parsed."""
        self._is_watching &= failure is not None
        if self._is_watching and failure == Failure.UNPARSABLE:
            self._replies.append(text)
            if len(self._replies) >= MOST_UNPARSABLE:
                raise self._error(parser_for(self._replies))

    def finish(self) -> None:
        """For the end of a shorter run. So few replies show a mistake only if another parser reads them."""
        if self._is_watching and self._replies and (parser := parser_for(self._replies)):
            raise self._error(parser)

    def _error(self, parser: str | None) -> RubricRMError:
        reply = next(text for text in self._replies if not (parser and PARSERS[parser].parse(text).failure))
        if parser is None:
            remedy = "No other parser reads them either. Check --format, and that the model was trained for it."
        else:
            remedy = f"The parser {parser} reads them. {how_to_use(parser)}"
        return RubricRMError(
            f"None of the first {len(self._replies)} replies of {self._name} has a verdict that the format "
            f"{self._format} can read. One {'ends' if len(reply) > _SHOWN else 'is'}:\n\n{reply[-_SHOWN:]}\n\n"
            f"{remedy} To go on all the same, pass --keep-unparsable."
        )


def how_to_use(parser: str) -> str:
    whole = f"--format {parser}, or " * (parser in FORMATS)
    return f"Use {whole}--format custom:{parser}:FILE with the judge's own prompt."


def parser_for(replies: Sequence[str]) -> str | None:
    """The parser that reads the most of `replies`, if that is over half. Of equals, the one that finds fewest flaws."""

    def merit(name: str) -> tuple[int, int]:
        judgments = [PARSERS[name].parse(reply) for reply in replies]
        return sum(not each.failure for each in judgments), sum(each.well_formed for each in judgments)

    best = max(PARSERS, key=merit)
    return best if 2 * merit(best)[0] > len(replies) else None
