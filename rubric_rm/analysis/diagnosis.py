"""What is wrong with a judge, from its verdicts in a training run or an evaluation.

A bias has to be large enough to matter, and too clear to be chance, with all verdicts on one prompt as one draw.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from rubric_rm.analysis.estimates import Estimate, difference, is_clear, text_key
from rubric_rm.analysis.findings import Finding

ONE_LETTER = 0.95
_FEWEST_PROMPTS = 8
_POSITION_LEAN, _LENGTH_EXCESS, _LENGTH_GAP, _TRUNCATED, _STOCK_RUBRIC = 0.1, 0.02, 0.15, 0.02, 0.5
_LARGE_GAIN, _PROMPTS_TO_RANK, _NEARLY_PERFECT = 0.2, 30, 0.9

_LEVERS = "learn a rulebook from your labels (rubric-rm tune), or write one (--format guideline:FILE, --rubric FILE)"
# By code: the remedy for a judge whose weights are at hand, and for one behind a URL.
_REMEDIES = {
    "one_letter": (
        "Check its --format. If it was trained here, lower the learning rate and train on both orders "
        "(--position_consistency soft).",
        "Check its --format, or use a stronger model.",
    ),
    "position_bias": (
        "Ask it in both orders, and train it on both (prepare --both-orders, train --position_consistency soft).",
        "Ask it in both orders, as label does, and correct the bias with rubric-rm tune.",
    ),
    "weak": (
        "Start from a stronger model or a teacher's traces (rubric-rm distill).",
        f"Use a stronger model, or tell it what counts: {_LEVERS}.",
    ),
    "stock_rubric": (
        "Train it on a teacher's traces (rubric-rm distill), or give each row a rubric (rubric-rm rubrics).",
        f"Give each row a rubric (rubric-rm rubrics), or {_LEVERS}.",
    ),
}


class Choice(NamedTuple):
    """One verdict, as places in the order shown. `longer` is None between equals, or where it is not known."""

    prompt: Hashable
    picked: int
    right: int
    longer: int | None
    options: int = 2


def diagnose(
    choices: Sequence[Choice], over_longer: Estimate | None = None, *, score: float | None = None, served: bool = False
) -> list[Finding]:
    """Findings on verdicts. A judge that is `served` gets remedies that need no training.

    A benchmark's `score`, and its lead `over_longer`, take the place of the verdicts' plain accuracy.
    """
    if collapsed := collapse(choices, served):
        return [collapsed]  # which explains all the rest
    pairs = [choice for choice in choices if choice.options == 2]
    found = list(filter(None, (_position_bias(pairs, served), _length_bias(pairs, served))))
    if over_longer is None and any(choice.longer is not None for choice in pairs):
        over_longer = _lead(pairs, [0.5 if c.longer is None else c.longer == c.right for c in pairs])
    if over_longer:
        score = _accuracy(pairs) if score is None else score
        if _is_no_better(over_longer, score) or (over_longer.low <= 0 and _goes_by_length(pairs, longer=True)):
            lead = over_longer.percent
            evidence = (
                f'The judge is no better than "the longer wins": it scores {100 * score:.1f} and that rule '
                f"{100 * score - lead.mean:.1f} (95% interval of the difference {lead.low:+.1f} to {lead.high:+.1f})."
            )
            found.append(Finding("no_better_than_length", "warning", evidence, _REMEDIES["weak"][served]))
    return [*filter(None, [_chance(choices, found, served)]), *found]


def collapse(choices: Sequence[Choice], served: bool = False) -> Finding | None:
    if len({choice.prompt for choice in choices}) < _FEWEST_PROMPTS:
        return None
    ((letter, count),) = Counter(choice.picked for choice in choices).most_common(1)
    deserved = fmean(choice.right == letter for choice in choices)
    if count < ONE_LETTER * len(choices) or deserved > 0.75:
        return None
    evidence = (
        f"The judge has collapsed to one letter: {count:,} of its {len(choices):,} verdicts are {'ABCD'[letter]}, "
        f"which is right in {deserved:.0%}."
    )
    return Finding("one_letter", "error", evidence, _REMEDIES["one_letter"][served])


def truncation(cut: int, outputs: int, flag: str) -> Finding | None:
    if not cut or cut < _TRUNCATED * outputs:
        return None
    evidence = f"Outputs are truncated: {cut:,} of {outputs:,} ({cut / outputs:.0%}) hit the token limit."
    return Finding("truncated", "warning", evidence, f"Raise {flag}.")


def stock_rubric(rubrics: Iterable[tuple[Hashable, str]], served: bool = False) -> Finding | None:
    """From prompts and the rubrics that the judge wrote for them. Case, numbering and line order are ignored."""
    written: dict[Hashable, list[int]] = defaultdict(list)
    starts: dict[int, str] = {}
    for prompt, rubric in rubrics:
        lines = (re.findall(r"\w+", re.sub(r"^\s*\d+[.)]\s", "", line)) for line in rubric.casefold().splitlines())
        if wording := "\n".join(sorted({" ".join(line) for line in lines if line})):
            written[prompt].append(key := text_key(wording))
            starts.setdefault(key, " ".join(rubric.split())[:80])
    if len(written) < _FEWEST_PROMPTS:
        return None
    usual = Counter(max(its, key=its.count) for its in written.values())
    ((key, count),) = usual.most_common(1)
    if count < _FEWEST_PROMPTS or count <= _STOCK_RUBRIC * len(written):
        return None
    evidence = (
        f"The judge writes one rubric for {'every prompt' if len(usual) == 1 else 'most prompts'}: {count:,} of "
        f"{len(written):,} got the same ({starts[key]!r})."
    )
    return Finding("stock_rubric", "warning", evidence, _REMEDIES["stock_rubric"][served])


def _chance(choices: Sequence[Choice], found: Sequence[Finding], served: bool) -> Finding | None:
    """A bias that has been `found` already explains a low accuracy."""
    lead = _lead(choices, [1 / choice.options for choice in choices])
    if lead is None or lead.clusters < _FEWEST_PROMPTS or any(finding.code.endswith("_bias") for finding in found):
        return None
    accuracy = _accuracy(choices)
    if lead.high < -0.1:
        evidence = f"The judge is worse than chance: {accuracy:.0%} of its verdicts are right."
        remedy = "Unless the data is adversarial, check that --labels and --format do not swap the sides."
        return Finding("worse_than_chance", "error", evidence, remedy)
    if found or not _is_no_better(lead, accuracy):
        return None
    evidence = (
        f"The judge is no better than chance: {accuracy:.0%} of its verdicts are right, where guessing gets "
        f"{accuracy - lead.mean:.0%}."
    )
    return Finding("no_better_than_chance", "warning", evidence, _REMEDIES["weak"][served])


def _position_bias(pairs: Sequence[Choice], served: bool) -> Finding | None:
    if not is_clear((choice.prompt, choice.right - choice.picked) for choice in pairs):
        return None
    if abs(lean := fmean(choice.right - choice.picked for choice in pairs)) < _POSITION_LEAN:
        return None
    place = int(lean < 0)
    evidence = (
        f"The judge has a position bias: it picks the {('first', 'second')[place]} response in "
        f"{fmean(c.picked == place for c in pairs):.0%} of its verdicts, and that one is right in "
        f"{fmean(c.right == place for c in pairs):.0%}."
    )
    return Finding("position_bias", "warning", evidence, _REMEDIES["position_bias"][served])


def _length_bias(pairs: Sequence[Choice], served: bool) -> Finding | None:
    """It has to show in two ways, since each misleads alone.

    A judge's own noise moves its share of longer picks towards a half, and noise in labels that favour the longer
    response lowers its accuracy where the shorter one wins.
    """
    rows = [(c.prompt, c.longer == c.right, c.longer == c.picked) for c in pairs if c.longer is not None]
    if not rows:
        return None
    deserved, picked = fmean(row[1] for row in rows), fmean(row[2] for row in rows)
    side = picked > deserved
    # The verdicts on the pairs that the favoured length should win, and on those that it should lose.
    easy, hard = ([pick == right for _, right, pick in rows if (right == side) == wanted] for wanted in (True, False))
    if not hard or abs(picked - deserved) < _LENGTH_EXCESS:
        return None
    if easy:
        accuracy = fmean(easy + hard)
        terms = ((prompt, (right - deserved) * ((pick == right) - accuracy)) for prompt, right, pick in rows)
        is_biased = fmean(easy) - fmean(hard) >= _LENGTH_GAP and is_clear(terms)
    else:
        is_biased = 0.5 - fmean(hard) >= _LENGTH_GAP and is_clear((prompt, pick - 0.5) for prompt, _, pick in rows)
    if not (is_biased or _goes_by_length(pairs, side)):
        return None
    favoured, other = ("longer", "shorter") if side else ("shorter", "longer")
    evidence = (
        f"The judge has a length bias, towards {favoured} responses: it picks the {favoured} one in "
        f"{picked if side else 1 - picked:.0%} of its verdicts, where the labels do in "
        f"{deserved if side else 1 - deserved:.0%}, and is right in {fmean(hard):.0%} when the {other} one is better."
    )
    training = f"Train it on more pairs that the {other} response wins{', such as those from rubric-rm probe' * side}."
    return Finding("length_bias", "warning", evidence, f"Tell it what counts: {_LEVERS}." if served else training)


def _goes_by_length(pairs: Sequence[Choice], longer: bool) -> bool:
    """Whether nearly every verdict is for the longer response, or the shorter, which few pairs suffice to show."""
    unequal = [choice for choice in pairs if choice.longer is not None]
    against = [choice for choice in unequal if (choice.picked == choice.longer) != longer]
    if len(against) > (1 - ONE_LETTER) * len(unequal) or any(choice.picked == choice.right for choice in against):
        return False
    return len({c.prompt for c in unequal if (c.picked == c.longer) == longer and c.picked != c.right}) >= 3


def _accuracy(choices: Sequence[Choice]) -> float:
    return fmean(choice.picked == choice.right for choice in choices)


def _lead(choices: Sequence[Choice], baseline: Sequence[float]) -> Estimate | None:
    return difference([c.picked == c.right for c in choices], baseline, (choice.prompt for choice in choices))


def _is_no_better(lead: Estimate, score: float) -> bool:
    """Whether the interval of a lead over a baseline shows no gain and rules out a large one, or there is no lead."""
    if lead.clusters < _FEWEST_PROMPTS or lead.low > 0 or (score >= _NEARLY_PERFECT and lead.high >= 0):
        return False
    return lead.high < _LARGE_GAIN or (lead.mean <= 0 and lead.clusters >= _PROMPTS_TO_RANK)
