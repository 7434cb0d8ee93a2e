"""The grammar of a rubric that is written as text: a list of criteria, or the levels of a scale.

An item is a number or a bullet, a text, and optional points in brackets. A grader is shown one item at a time, so any
other line that could change what an item means is refused.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rubric_rm.core.errors import RubricRMError

_ITEM = re.compile(r"([ \t\xa0]*)(\d{1,3}[.)]|[-*•])(?:[ \t\xa0]+|(?<=[.)])(?=[A-Z]))")
_NUMBER, _UNIT = r"[-+−–]?\d{1,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?", r"(?:points?|pts?|marks?)\b"
_POINTS = re.compile(
    rf"\s?[(\[](?:({_NUMBER})\s?{_UNIT}( if not met)?|(?:weight|points):?\s?({_NUMBER})"
    rf"|(?=-)({_NUMBER}) points: a fault)[)\]]",
    re.IGNORECASE,
)
# A number in any of these places may be a weight or a part of the criterion. Taken for text, a fault would earn points.
_LIKE_POINTS = re.compile(
    rf"[(\[][^()\[\]]{{0,20}}(?:\d ?{_UNIT}|(?:penalty|deduct\w*|bonus|score):? ?{_NUMBER})[^()\[\]]{{0,20}}[)\]]"
    rf"|\A(?:\[{_NUMBER}\]|\(?[-+−]\d{{1,3}}[):]|{_NUMBER} ?{_UNIT} ?[-:–—])"
    rf"|(?:[(\[](?=[-+−–]){_NUMBER}[)\]]|[-:–—|,] {_NUMBER} ?{_UNIT}|(?:weight|points) ?[:=] ?{_NUMBER})\.?\Z",
    re.IGNORECASE,
)
_SIGNED_ENDING = re.compile(rf"[:–—|] ?(?=[-+−–]){_NUMBER}\.?\Z")
_OPENRUBRICS_TAG = re.compile(r"\[(Hard Rule|Principle)\]\.?$", re.IGNORECASE)
# A heading that has only these words leaves the items below it to mean what they say.
_HARMLESS_WORDS = frozenset(
    """a all an and answer are award based below by check checklist consider criteria criterion each evaluate evaluation
    following for good grade grading have here ideal include is it item items judge meet must of on output please
    reply requirements response rubric rules satisfy score scoring should that the these this to use using whether
    accuracy clarity coherence communication completeness conciseness content correctness empathy factuality fluency
    format formatting general hard helpfulness honesty instruction organization principles quality reasoning relevance
    safety structure style tone""".split()  # noqa: SIM905
)
# So do these phrases, and a title such as "Support rubric" that does not speak of faults.
_HARMLESS_PHRASE = re.compile(
    r"against (?:the|these)\b|\d+ points (?:in )?total|one point (?:for )?each"
    r"|\A(?!.*(?:penal|deduct|fault|error|negativ|violat|avoid|not\b))"
    r"(?:.{0,40}\brubric\W*\Z|\W*rubric for [\w ]{1,40}\W*\Z)"
)
# "Kriterien:" and "Ausschlusskriterien:" stand alike above a list, so in other languages only a whole heading is known.
_CRITERIA_HEADINGS = frozenset(
    (
        *("kriterien", "bewertungskriterien", "critères", "critères d'évaluation", "criteri", "criteri di valutazione"),
        *("criterios", "criterios de evaluación", "critérios", "critérios de avaliação", "beoordelingscriteria"),
        *("kriterier", "kryteria", "критерии", "критерии оценки", "评分标准", "評価基準", "평가 기준", "मानदंड"),
    )
)
_LEVEL = re.compile(
    r"(?:^[ \t]*(?P<bullet>[-*•] +|\d{1,3}[.)] +(?=\**score))?|(?<=[.;:?] )(?=score \d+:))\**"
    r"(?P<word>(?:score|rating|level)(?: of)? *)?(?P<low>\d{1,3})(?: ?[-–] ?(?P<high>\d{1,3}))?\**"
    r"(?: ?(?P<name>\([^()\n]{1,40}\))\**)? *(?P<sign>[-–—:=.)])\**[ \t]+",
    re.IGNORECASE | re.MULTILINE,
)
_LIKE_A_LEVEL = re.compile(
    r"\W*(?:(?:(?:give|award|assign) (?:it )?(?:a )?)?(?:score(?: of)?|rating|level) \d|\d+(?:/\d+| stars?)"
    r"|(?:give|award|assign) (?:it )?(?:a )?\d+ (?:if|when|for)\b"
    r"|(?:excellent|outstanding|very good|good|adequate|satisfactory|average|fair|poor|very poor|bad)\W{0,3}[:(–—-])",
    re.IGNORECASE,
)
# Levels that nothing announces are known only by their words. Either one end describes a poor response outright...
_FAULTY = (
    r"(?:wrong|incorrect|inaccurate|mistaken|irrelevant|off.topic|poor|bad|terrible|useless|unusable|unacceptable"
    r"|unsatisfactory|inadequate|unhelpful|unclear|incoherent|incomprehensible|unreadable|nonsens\w+|false|worst)"
)
_POOR = re.compile(
    r"\W*(?:\d+\W+)?(?:it |(?:the |this )?(?:answer|response|reply|output|summary|solution|text|code|essay) )?"
    rf"(?:(?:is )?(?:very |\w+ly )?{_FAULTY}(?:\W*$|[,.:;]| [-–—(]| (?:or|and|with|answer|response)\b)"
    r"|(?:\w+ly )?(?:fails to|does not) (?:answer|address) the (?:question|prompt|request|task)(?:\W*$| at all| or\b)"
    r"|(?:has|contains) (?:many|major|serious|significant|numerous) (?:\w+ )?(?:errors|mistakes|inaccuracies))",
    re.IGNORECASE,
)
# ...or they run from nothing, through a part, to all.
_NOTHING, _PART, _ALL = (
    re.compile(rf"\b(?:{words})\b", re.IGNORECASE)
    for words in (
        rf"not?|none|nothing|never|lacks?|fails?|misses|missing|ignores|barely|{_FAULTY}",
        "partly|partial(?:ly)?|somewhat|mostly|half|moderately|sometimes|some(?! of the following)|minor",
        r"all|every|always|fully|completely|wholly|entirely|highly|perfect\w*|flawless\w*|excellent|thorough\w*",
    )
)
_NUMBERED = re.compile(r"(?:^|(?<=[,;.] ))[^\w\n]*(?:\d{1,2} ?[-–—:=.)|]|[A-F][.):]) +", re.MULTILINE)
_BRACKETED_NUMBER = re.compile(r"[(\[]x?\d{1,2}(?:\.\d\d?)? ?[%x]?[)\]]\.?\Z")
_RANGE = re.compile(r"\b(\d{1,3})(?: \([^()]{1,60}\))? ?(?:to|and|through|[-–]) ?(\d{1,3})\b")
_HEADING_NOTE = "A rubric's headings are not shown to the grader, so each item has to be clear by itself."
_ONE_CRITERION_NOTE = (
    "A rubric of several lines that is no list was read as one criterion. Number them to grade each, or begin them "
    "with 'Score 1:', 'Score 2:' and so on if they are the levels of a scale."
)


class AmbiguousListError(RubricRMError):
    """Text that a judge of pairs can be shown as it stands, but that cannot safely be taken apart into criteria."""


def read_list(text: str, place: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The fields of each criterion in `text`, and notes on how it was read."""
    text = text.replace("\r\n", "\n").strip("\n")
    question, levels = split_levels(text, is_whole_rubric=True)
    if levels and not any(map(_ITEM.match, question.splitlines())):
        if re.search("criteria|each", question, re.IGNORECASE) and not re.search(r"(?i)score \d", text):
            raise AmbiguousListError(
                f"{place} may be a list of criteria or the levels of one scale. Remove the line {question!r:.80} from "
                "a list, or begin each level with 'Score 1:', 'Score 2:' and so on."
            )
        return [{"text": question, "levels": levels}], []
    lines = text.split("\n")
    marks = {number: mark for number, line in enumerate(lines) if (mark := _ITEM.match(line))}
    if not marks:
        return [_item(text.strip(), place)] if text.strip() else [], [_ONE_CRITERION_NOTE] * ("\n" in text.strip())
    first, *later = marks.values()
    # Stripping an indented list takes the indent of its first item only.
    is_stripped = bool(later) and (first[2][:-1], later[0][2][:-1]) == ("1", "2")
    depth = max(len(first[1]), len(later[0][1]) if is_stripped else 0)
    bodies: list[list[str]] = []
    headings: dict[int, str] = {}
    for number, line in enumerate(lines):
        mark = marks.get(number)
        if mark and len(mark[1]) <= depth and mark[2][0].isdigit() == first[2][0].isdigit():
            bodies.append([line[mark.end() :]])
        elif bodies and len(bodies) not in headings and (mark or _continues(line, lines[number - 1], depth)):
            bodies[-1].append(line.removeprefix("   "))
        elif line.strip():
            headings[len(bodies)] = f"{headings.get(len(bodies), '')} {line.strip()}".strip()
    items = [_item("\n".join(body).strip(), f"{place}, criterion {n}") for n, body in enumerate(bodies, 1)]
    if len(items) > 1 and all("points" not in item and _BRACKETED_NUMBER.search(item["text"][-30:]) for item in items):
        raise AmbiguousListError(
            f"{place} ends each item with a number, which may be a weight. Write weights as in (5 points), or give "
            "the criteria as JSON."
        )
    for (start, heading), end in zip(headings.items(), [*list(headings)[1:], None], strict=False):
        are_faults = start < len(items) and all(item.get("points", 1) < 0 for item in items[start:end])
        if not (are_faults or _is_harmless(heading.lower())):
            where = f"criterion {start + 1} stands under" if start < len(items) else "the list ends with"
            raise AmbiguousListError(
                f"{place}, {where} {heading!r:.80}, which a grader would not be shown. Remove that line, or indent it "
                "if it continues an item, and end each fault with (-1 points). Or give the criteria as JSON."
            )
    return items, [_HEADING_NOTE] * bool(headings)


def split_levels(text: str, is_whole_rubric: bool = False) -> tuple[str, list[tuple[int, int, str]]]:
    """What stands before the levels of a scale, and each level's lowest score, highest score and description.

    Lines that begin as in "Score 2:" are levels. In a whole rubric, so are numbered lines that cannot be a list.
    """
    marks = list(_LEVEL.finditer(text))
    if scored := [mark for mark in marks if (mark["word"] or "").lower().startswith("score")]:
        marks = scored
    bands = [sorted((int(mark["low"]), int(mark["high"] or mark["low"]))) for mark in marks]
    if len(marks) < 2 or not (scored or is_whole_rubric):
        return text, []
    question, lows = text[: marks[0].start()].strip(), [low for low, _ in bands]
    ends = [min(lows), max(high for _, high in bands)]
    is_announced = any(sorted(map(int, pair)) == ends for pair in _RANGE.findall(question))
    is_no_list = lows[0] == 0 or lows == sorted(set(lows), reverse=True)
    are_marked = all(any(mark.group("bullet", "word", "high", "name")) or mark["sign"] == "=" for mark in marks)
    if not (is_announced or is_no_list or are_marked):
        return text, []
    stops = [*(mark.start() for mark in marks[1:]), len(text)]
    texts = [f"{mark['name'] or ''} {text[mark.end() : stop]}".strip() for mark, stop in zip(marks, stops, strict=True)]
    return question, [(low, high, said) for (low, high), said in zip(bands, texts, strict=True)]


def are_like_levels(texts: Sequence[str], by_wording: bool) -> bool:
    """Whether `texts` seem to be degrees of one quality, of which a response can have only one."""
    if len(texts) > 1 and all(map(_LIKE_A_LEVEL.match, texts)):
        return True
    if not by_wording or not 1 < len(texts) <= 11:
        return False
    has_part = len(texts) <= 7 and any(map(_PART.search, texts[1:-1]))
    return any(
        (_POOR.match(low) and not _POOR.match(high)) or (has_part and _NOTHING.search(low) and _ALL.search(high))
        for low, high in ((texts[0], texts[-1]), (texts[-1], texts[0]))
    )


def holds_levels(text: str) -> bool:
    """Whether the numbered or lettered parts of one criterion seem to be levels."""
    return are_like_levels([part.strip() for part in _NUMBERED.split(text)[1:]], by_wording=True)


def runs_downwards(question: str, lowest: str, highest: str) -> bool:
    """Whether a scale gives its highest score to the worst response."""
    is_announced = re.search(r"(?i)\b[01] ?(?:\(|= ?|is (?:the )?|being (?:the )?)best", question)
    return bool(is_announced or (_POOR.match(highest) and not _POOR.match(lowest)))


def _is_harmless(heading: str) -> bool:
    if heading.strip("#*_:： \xa0").replace("’", "'") in _CRITERIA_HEADINGS:
        return True
    return _HARMLESS_WORDS.issuperset(re.findall(r"[^\W_]+|[^\x00-\x7f]", _HARMLESS_PHRASE.sub(" ", heading)))


def _continues(line: str, previous: str, depth: int) -> bool:
    """Whether `line` is blank, is indented, or is the rest of a sentence that was wrapped."""
    is_wrapped = (
        line[:1].islower() and not line.rstrip().endswith(":") and bool(re.search(r"[\w,]\s?\Z", previous[-2:]))
    )
    return not line[: depth + 1].strip() or is_wrapped


def _item(text: str, place: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if len(found := list(_POINTS.finditer(text))) == 1:
        number = found[0][1] or found[0][3] or found[0][4]
        fields = {"points": float(re.sub("[−–]", "-", number)), "pass_criteria": not found[0][2]}
        text = (text[: found[0].start()] + text[found[0].end() :]).strip()
    like = _POINTS.search(text) or _LIKE_POINTS.search(text) or (None if fields else _SIGNED_ENDING.search(text))
    if like:
        raise AmbiguousListError(
            f"{place} has {like[0].strip()!r}, which may be a weight. End each item of a numbered list with one, as "
            "in (5 points) or (-2 points), or give the criteria as JSON."
        )
    tag = _OPENRUBRICS_TAG.search(text[-20:])
    return fields | {"text": text, "tags": tag and tag[1].lower()}
