"""Recognise a row's layout by its shape, and read the comparisons that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from rubric_rm.core.pair import Pair, Verdict
from rubric_rm.readers.assembly import build_pair, join_turns, parted, prompt_of, says
from rubric_rm.readers.columns import Columns, find_columns, normal
from rubric_rm.readers.labels.cells import labels_of, names_of
from rubric_rm.readers.labels.numbers import number, reads_two_ways
from rubric_rm.readers.labels.votes import TIE, Names, Scale, Vote, majority, read_place, read_vote
from rubric_rm.readers.processed import shown_sides, stated_label
from rubric_rm.readers.rows import RawRow, Unusable, is_blank
from rubric_rm.readers.turns import Messages, to_turns, unpack

MAX_RESPONSES = 64
_MAGNITUDES = {1.0: 1.0, 3.0: 0.8, 10.0: 0.5}
_SEPARATORS = "One such as 1,200 needs SOURCE::decimal=point or comma."
_VERL_LABEL = "reward_model_ground_truth"

# A pair and its weight, or why this one comparison of the row is of no use.
Parsed = tuple[Pair, float] | Unusable
ToNumber = Callable[[Any], float | None]


@dataclass
class Layout:
    """How to read the rows that have one set of columns. `read` is None where each row holds one rated response.

    The columns settle `read` in most cases. The rest is settled by a look at the whole source.
    """

    columns: Columns
    read: Callable[[Layout, RawRow], Sequence[Parsed]] | None
    scale: Scale = field(default_factory=Scale)
    all_pairs: bool = True
    first_turn: int = 1
    # Finding the decimal mark takes a pass over the file, so it waits for a score that needs it.
    decimal: Callable[[], str | None] = field(default=lambda: None)
    is_settled: bool = False

    def score(self, value: Any) -> float | None:
        return number(value, self.decimal() if reads_two_ways(value) else None)

    def describe(self) -> str:
        """Which response wins, where no label has to be interpreted."""
        columns = self.columns
        named = {role: "+".join(map(repr, keys)) for role, keys in columns.roles.items()}
        if self.read is chosen_and_rejected:
            return f"{named['chosen']} wins over {named['rejected']}."
        if self.read is battle:
            return f"Of {' and '.join(map(repr, columns.sides.values()))}, the one that is marked wins."
        if self.read is None:
            return f"The lower {named['ranks']} wins." if _by_rank(columns) else f"The higher {named['score']} wins."
        if self.read is not rated_list:
            return "The stored verdict names the winner."
        if columns.side_scores:
            return f"The higher of {' and '.join(map(repr, columns.side_scores))} wins."
        if "scores" in columns or "ranks" in columns:
            return (
                f"The higher of {named['scores']} wins."
                if "scores" in columns
                else f"The lower of {named['ranks']} wins."
            )
        return f"In {named.get('responses')}, the higher score wins, or else the lower rank or the earlier place."


def recognise(columns: Columns) -> Layout:
    if "context_messages" in columns.names and "winner" in columns.names:
        columns.context, columns.chats = [], []
        return Layout(columns, _prepared if {"prompt", "chosen", "rejected"} <= columns.names.keys() else _processed)
    if "chosen" in columns and "rejected" in columns:
        return Layout(columns, chosen_and_rejected)
    is_rated = bool(columns.side_scores or columns.raters or _one_hot(columns) or "responses" in columns)
    if _VERL_LABEL in columns.names and "label" not in columns and not is_rated:
        if len(columns.sides) == 2:
            columns.roles["label"] = (columns.names[_VERL_LABEL],)
        elif not columns.sides and "prompt" in columns and "response" not in columns:
            columns.context, columns.chats = [], []
            return Layout(columns, _verl_processed)
    if len(columns.sides) == 2 and ("label" in columns or columns.raters or _one_hot(columns)):
        return Layout(columns, battle)
    if "responses" in columns and not columns.side_scores:
        columns.sides = {}
    if columns.side_scores or "responses" in columns or (columns.sides and "label" in columns):
        return Layout(columns, rated_list)
    if columns.sides:
        raise Unusable("missing_label", "No column says which response is better. Name it with --column label=NAME.")
    if "response" in columns and "prompt" in columns and ("score" in columns or "ranks" in columns):
        return Layout(columns, None)
    if ("chosen" in columns) != ("rejected" in columns):
        absent = "rejected" if "chosen" in columns else "chosen"
        raise Unusable("unpaired", f"The data is unpaired: there is no {absent} response. Try --column {absent}=NAME.")
    if "response" in columns or columns.names.keys() & {"messages", "conversations"}:
        raise Unusable("unpaired", "The data is unpaired: a row has one response, and a judge learns from two.")
    raise Unusable(
        "unknown_layout",
        "No columns hold two responses and a preference. Name them, as in --column prompt=NAME --column chosen=NAME "
        "--column rejected=NAME, or with the roles a, b and label.",
    )


def _weight(record: RawRow, layout: Layout) -> float:
    columns = layout.columns
    value = columns.get(record, "margin")
    if value is None or is_blank(value):
        return 1.0
    amount = layout.score(value)
    if amount is not None and normal(columns.roles["margin"][0]).endswith("magnitude"):
        amount = _MAGNITUDES.get(amount)
    if amount is None or amount <= 0:
        raise Unusable(
            "bad_weight",
            f"{value!r:.40} is neither a weight above 0 nor a magnitude of 1, 3 or 10. --column margin= ignores it.",
        )
    return amount


def chosen_and_rejected(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    columns = layout.columns
    if "score_chosen" in columns:
        high, low = (layout.score(columns.get(record, role)) for role in ("score_chosen", "score_rejected"))
        if high is not None and high == low:
            raise Unusable("tie", f"Both responses score {high:g}.")
        if high is not None and low is not None and high < low:
            raise Unusable("scores_disagree", f"The chosen response scores {high:g}, and the rejected one {low:g}.")
    chosen, rejected = columns.get(record, "chosen"), columns.get(record, "rejected")
    weight = _weight(record, layout)
    if not (_is_texts(chosen) or _is_texts(rejected)):
        return [(_pair(record, columns, chosen, rejected, "A"), weight)]
    good, bad = (side if _is_texts(side) else [side] for side in (chosen, rejected))
    scores = [1.0] * len(good) + [0.0] * len(bad)
    return compare(prompt_of(record, columns), good + bad, scores, layout.all_pairs, count_ties=False)


def pointed_at(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    """`chosen` and `rejected` each name one of the row's responses."""
    columns = layout.columns
    responses = responses_of(record, columns)
    names = names_of(record, columns, len(responses))
    good, bad = (read_place(columns.get(record, role), layout.scale, names) for role in ("chosen", "rejected"))
    if good is None or bad is None or good == bad:
        raise Unusable("tie", "The chosen and the rejected response are tied, or are the same one.")
    a, b = (responses[place] for place in sorted((good, bad)))
    return [(_pair(record, columns, a, b, "A" if good < bad else "B"), _weight(record, layout))]


def _pair(record: RawRow, columns: Columns, a: Any, b: Any, winner: Verdict) -> Pair:
    asked = unpack(columns.get(record, "prompt"))
    if _is_texts(asked):
        answers = [unpack(side) for side in (a, b)]
        if all(isinstance(side, list) and all(isinstance(text, str | None) for text in side) for side in answers):
            # Parallel lists: the user's turns, and each side's answers to them.
            if any(len(side) < len(asked) or any(map(is_blank, side)) for side in answers):
                raise Unusable("empty_response", "A turn has no answer.")
            if all(len(side) == len(asked) for side in answers):
                a, b = (to_turns(list(map(list, zip(asked, side, strict=True))), "user") for side in answers)
                return join_turns((), a, b, winner)
    return build_pair(prompt_of(record, columns), a, b, winner)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _one_hot(columns: Columns) -> list[str]:
    letters = list(columns.sides) if len(columns.sides) == 2 and "".join(columns.sides).isalpha() else ["a", "b"]
    for stem in ("winner_model_", "winner_"):
        if all(stem + letter in columns.names for letter in letters):
            return [stem + letter for letter in letters]
    return []


def responses_of(record: RawRow, columns: Columns) -> list[Any]:
    if "a" in columns and "b" in columns:
        return [columns.get(record, "a"), columns.get(record, "b")]
    if columns.sides:
        return [record[key] for key in columns.sides.values()]
    if not isinstance(responses := unpack(columns.get(record, "responses")), list):
        raise Unusable("malformed", f"The responses are {responses!r:.60}, not a list.")
    return responses


def battle(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    columns = layout.columns
    a, b = responses_of(record, columns)
    vote: Vote
    if "label" in columns or columns.raters:
        names = names_of(record, columns, 2)
        vote = majority([_vote(label, layout.scale, names, (a, b)) for label in labels_of(record, columns)])
    else:
        first, second = (number(columns.named(record, name)) or 0 for name in _one_hot(columns))
        vote = TIE if first == second else ("A" if first > second else "B", 1.0)
    winner, weight = vote
    if winner == "tie":
        raise Unusable("tie", "The label is a tie.")
    if _VERL_LABEL in columns.names:
        columns = _without_judge_prompt(record, columns, (a, b))
    return [(_pair(record, columns, a, b, winner), weight * _weight(record, layout))]


def _vote(label: Any, scale: Scale, names: Names, responses: tuple[Any, Any]) -> Vote:
    """A label that names no side may be a copy of the better response."""
    try:
        return read_vote(label, scale, names)
    except Unusable:
        if is_blank(label) or number(label) is not None or responses.count(label) != 1:
            raise
        return "B" if responses.index(label) else "A", 1.0


def _without_judge_prompt(record: RawRow, columns: Columns, responses: Sequence[Any]) -> Columns:
    """verl's `prompt` is for the model in training. Where that is a judge, the question stands beside the responses."""
    prompt = prompt_of(record, columns)
    question = next(
        (key for key in columns.context if normal(key).endswith(("question", "query", "instruction"))), None
    )
    question = question or columns.names.get("extra_info_prompt")
    if question and all(isinstance(response, str) and says(prompt, response) for response in responses):
        return replace(columns, roles={**columns.roles, "prompt": (question,)})
    return columns


def rated_list(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    columns = layout.columns
    responses = responses_of(record, columns)
    scores = list_scores(record, columns, responses, layout.score)
    if scores is None and "label" not in columns:
        raise Unusable(
            "missing_label",
            "The responses have no scores or ranks. Name them with --column scores=NAME (higher is better) or "
            "--column ranks=NAME (each response's place, lower is better).",
        )
    if scores is None:
        best = read_place(columns.get(record, "label"), layout.scale, names_of(record, columns, len(responses)))
        if best is None:
            raise Unusable("tie", "The label is a tie.")
        scores = [float(place == best) for place in range(len(responses))]
    return compare(prompt_of(record, columns), responses, scores, layout.all_pairs)


def _by_rank(columns: Columns) -> bool:
    return "ranks" in columns and normal(columns.roles.get("score", ("label",))[0]) == "label"


def score_of(record: RawRow, columns: Columns, to_number: ToNumber) -> float | None:
    """One response's score. A rank counts downwards, and yields only to a score that is not a bare label."""
    if _by_rank(columns):
        rank = to_number(columns.get(record, "ranks"))
        return None if rank is None else -rank
    return to_number(columns.get(record, "score"))


def list_scores(
    record: RawRow, columns: Columns, responses: list[Any], to_number: ToNumber
) -> list[float | None] | None:
    """None where the row rates no response."""
    if columns.side_scores:
        return [to_number(record[key]) for key in columns.side_scores]
    for role, sign in (("scores", 1), ("ranks", -1)):
        if isinstance(values := unpack(columns.get(record, role)), list):
            if len(values) != len(responses):
                raise Unusable("malformed", f"There are {len(responses)} responses and {len(values)} {role}.")
            return [None if (amount := to_number(value)) is None else sign * amount for value in values]
    if all(isinstance(item, dict) for item in responses):
        scores = [score_of(item, find_columns(item, {}), to_number) for item in responses]
        if any(score is not None for score in scores):
            return scores
    if "ranked" in normal(columns.roles.get("responses", ("",))[0]).split("_"):
        return [-float(rank) for rank in range(len(responses))]
    return None


def score_cells(record: RawRow, columns: Columns) -> list[Any]:
    """Every cell of the row that may be read as a score or a weight."""
    cells = [columns.get(record, role) for role in ("score", "score_chosen", "score_rejected", "margin", "ranks")]
    cells += [record[key] for key in columns.side_scores]
    if isinstance(responses := unpack(columns.get(record, "responses")), list):
        with suppress(Unusable):
            list_scores(record, columns, responses, cells.append)
    return cells


def compare(
    prompt: Messages, responses: Sequence[Any], scores: Sequence[float | None], all_pairs: bool, count_ties: bool = True
) -> list[Parsed]:
    """Every two scored responses, or only the best against the worst."""
    scored = [(score, response) for score, response in zip(scores, responses, strict=True) if score is not None]
    if len(responses) < 2:
        raise Unusable("unpaired", "The data is unpaired: this prompt has no second response.")
    if len(scored) < 2:
        raise Unusable("missing_label", f"Fewer than two of the responses have a number as their score. {_SEPARATORS}")
    unscored = Unusable("missing_label", f"A response has no number as its score, so it is in no pair. {_SEPARATORS}")
    outcomes: list[Parsed] = [unscored] * (len(responses) - len(scored))
    if not all_pairs:
        scored = [max(scored, key=lambda item: item[0]), min(scored, key=lambda item: item[0])]
    elif len(scored) > MAX_RESPONSES:
        detail = f"The prompt has {len(scored)} responses, over the limit of {MAX_RESPONSES}. Pass --best-and-worst."
        raise Unusable("too_many_responses", detail)
    for (first, a), (second, b) in combinations(scored, 2):
        try:
            if first != second:
                outcomes.append((build_pair(prompt, a, b, "A" if first > second else "B"), 1.0))
            elif count_ties:
                outcomes.append(Unusable("tie", f"Two responses both score {first:g}."))
        except Unusable as problem:
            outcomes.append(problem)
    return outcomes


def _stored_vote(layout: Layout, record: RawRow, column: str = "winner") -> tuple[Any, float]:
    label, weight = layout.columns.named(record, column), 1.0
    for value in (label, layout.columns.named(record, "weighted_winner")):
        if isinstance(both := unpack(value), list) and len(both) == 2 and isinstance(both[0], str):
            label, weight = both[0], number(both[1]) or 1.0
            break
    winner, _ = read_vote(stated_label(label), layout.scale)
    if winner == "tie":
        raise Unusable("tie", "The label is a tie.")
    return winner, weight


def _prepared(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    winner, weight = _stored_vote(layout, record)
    prompt, chosen, rejected = (layout.columns.named(record, name) for name in ("prompt", "chosen", "rejected"))
    a, b = (chosen, rejected) if winner == "A" else (rejected, chosen)
    return [(parted(to_turns(prompt, "user"), to_turns(a, "assistant"), to_turns(b, "assistant"), winner), weight)]


def _processed(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    winner, weight = _stored_vote(layout, record)
    return [(join_turns(*shown_sides(layout.columns.named(record, "context_messages")), winner), weight)]


def _verl_processed(layout: Layout, record: RawRow) -> Sequence[Parsed]:
    try:
        sides = shown_sides(layout.columns.get(record, "prompt"))
    except Unusable:
        raise Unusable("unpaired", "The data is unpaired: verl's `prompt` shows no two responses.") from None
    winner, weight = _stored_vote(layout, record, _VERL_LABEL)
    return [(join_turns(*sides, winner), weight)]
