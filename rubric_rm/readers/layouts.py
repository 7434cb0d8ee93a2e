"""Recognise a row's layout by its columns, and find its responses and which of them it prefers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

from rubric_rm.core.episode import Episode, Message
from rubric_rm.core.messages import read_cell
from rubric_rm.core.pair import Verdict
from rubric_rm.core.values import snake_case, unpack
from rubric_rm.formats.render import recover_pair
from rubric_rm.readers.columns import JUDGE_PROMPT, Columns, find_columns
from rubric_rm.readers.conversations import prompt_of, read_sides
from rubric_rm.readers.rows import RawRow, Unusable, is_blank, number, open_mark
from rubric_rm.readers.votes import TIE, Scale, Vote, names_of, normalise_label, read_vote, require_handed_in, voted

MAX_RESPONSES = 64
_MAGNITUDES = {1.0: 1.0, 3.0: 0.8, 10.0: 0.5}
_SEPARATORS = "One such as 1,200 needs SOURCE::decimal=point or comma."
_VERL_LABEL = "reward_model_ground_truth"

# How Rubric-RM and RM-R1 write a pair into a judge's prompt.
_NAME = r"(?:Assistant|Chatbot|Chabot)"
_QUESTION = re.compile(r"\[(?:Client|User) Question\]\n")
_OPENING = re.compile(
    rf"\[The (?:Start of {_NAME} ([AB])'s (?:Response|Answer)"
    rf"|(?:following is the|Start of the) [Cc]onversation between {_NAME} ([AB]) and the (?:[Uu]ser|Client))\]:?"
)
_CLOSING = re.compile(rf"\[The End of (?:the Conversation between )?{_NAME} [AB][^\]\n]{{0,30}}\]")
# RM-R1's builder spells the name "Chabot" only when A wins. Reading it as a role removes that leak.
_SPEAKER = re.compile(rf"(?:\A\s*|\n)(User|Client|System|{_NAME} [AB]): ?")
_VERDICT = re.compile(r"\[\[([AB])\]\]")

# In `pointed`, `chosen` and `rejected` each name a response. In `rated`, each row has one response and its score. The
# last three hold a judge's prompt, made by `prepare`, by Rubric-RM or for verl. Only `prepare` keeps its parts too.
Kind = Literal["unlabelled", "chosen", "pointed", "battle", "list", "rated", "prepared", "processed", "verl"]
ToNumber = Callable[[Any], float | None]


class Preference(NamedTuple):
    """Two of a row's responses by their places, which of them is better, and how much that should count."""

    a: int
    b: int
    winner: Verdict
    weight: float = 1.0


# For each comparison in a row: its result, or why it has none.
Outcomes = Sequence[Preference | Unusable]


@dataclass
class Layout:
    """How to read the rows that have one set of columns. `kind` is None where responses are not compared.

    `problem` says why these rows are of no use. The columns settle that, and a look at the whole source the rest.
    """

    columns: Columns
    kind: Kind | None = None
    problem: Unusable | None = None
    scale: Scale = field(default_factory=Scale)
    first_turn: int = 1
    # Whether a pair needs nothing but the prompt, `chosen` and `rejected`.
    is_plain: bool = False
    # Finding the decimal mark takes a pass over the file, so it waits for a score that needs it.
    decimal: Callable[[], str | None] = field(default=lambda: None)
    # The columns that reach no judge and have not been named yet, each with whether it is only bookkeeping.
    unshown: dict[str, bool] | None = None

    def score(self, value: Any) -> float | None:
        return number(value, self.decimal() if open_mark(value) else None)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that hold the responses, where those do not stand side by side."""
        columns = self.columns
        is_listed = bool(columns.sides) or "responses" in columns
        if self.kind in ("chosen", "prepared") or ("chosen" in columns and "rejected" in columns and not is_listed):
            return "chosen", "rejected"
        return () if columns.sides else ("responses",) if is_listed else ("response",) * ("response" in columns)

    @property
    def used(self) -> list[str]:
        """The columns that hold the responses, copies of them, or the preference."""
        columns = self.columns
        roles = (*self.roles, *(("label", "scores", "ranks", "chosen", "rejected") if self.kind else ()))
        stored = (JUDGE_PROMPT, "target") if columns.has_judge_prompt else ()
        keys = [*columns.sides.values(), *filter(None, map(columns.names.get, stored))]
        return [*keys, *(key for role in roles for key in columns.roles.get(role, ()))]

    def describe(self) -> str:
        """Which response wins, where no label has to be interpreted."""
        columns = self.columns
        named = {role: "+".join(map(repr, keys)) for role, keys in columns.roles.items()}
        if self.kind == "chosen":
            return f"{named['chosen']} wins over {named['rejected']}."
        if self.kind == "battle":
            return f"Of {' and '.join(map(repr, columns.sides.values()))}, the one that is marked wins."
        if self.kind == "rated":
            return f"The lower {named['ranks']} wins." if _by_rank(columns) else f"The higher {named['score']} wins."
        if self.kind != "list":
            return "The stored verdict names the winner."
        if columns.side_scores:
            return f"The higher of {' and '.join(map(repr, columns.side_scores))} wins."
        for role, end in (("scores", "higher"), ("ranks", "lower")):
            if role in columns:
                return f"The {end} of {named[role]} wins."
        return f"In {named.get('responses')}, the higher score wins, or else the lower rank or the earlier place."


def recognise(columns: Columns) -> Kind:
    if columns.has_judge_prompt and "winner" in columns.names:
        columns.context, columns.chats = [], []
        return "prepared" if {"prompt", "chosen", "rejected"} <= columns.names.keys() else "processed"
    if "chosen" in columns and "rejected" in columns:
        return "chosen"
    is_rated = bool(columns.side_scores or columns.raters or _one_hot(columns) or "responses" in columns)
    if _VERL_LABEL in columns.names and "label" not in columns and not is_rated:
        if len(columns.sides) == 2:
            columns.roles["label"] = (columns.names[_VERL_LABEL],)
        elif not columns.sides and "prompt" in columns and "response" not in columns:
            columns.context, columns.chats = [], []
            return "verl"
    if len(columns.sides) == 2 and ("label" in columns or columns.raters or _one_hot(columns)):
        return "battle"
    if "responses" in columns and not columns.side_scores:
        columns.sides = {}
    if columns.side_scores or "responses" in columns or (columns.sides and "label" in columns):
        return "list"
    if columns.sides:
        raise Unusable("missing_label", "No column says which response is better. Name it with --column label=NAME.")
    if "response" in columns and "prompt" in columns and ("score" in columns or "ranks" in columns):
        return "rated"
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


def _one_hot(columns: Columns) -> list[str]:
    letters = list(columns.sides) if len(columns.sides) == 2 and "".join(columns.sides).isalpha() else ["a", "b"]
    for stem in ("winner_model_", "winner_"):
        if all(stem + letter in columns.names for letter in letters):
            return [stem + letter for letter in letters]
    return []


def listed_responses(row: RawRow, columns: Columns) -> list[Any]:
    """The responses that stand side by side, in a list, or under their systems' names."""
    if "a" in columns and "b" in columns:
        return [columns.get(row, "a"), columns.get(row, "b")]
    if columns.sides:
        return [row[key] for key in columns.sides.values()]
    if not isinstance(responses := unpack(columns.get(row, "responses")), list | dict):
        raise Unusable("malformed", f"The responses are {responses!r:.60}, not a list.")
    return list(responses.values()) if isinstance(responses, dict) else responses


def cells_of(layout: Layout, row: RawRow) -> list[Any]:
    """Each response as it is stored. There is none where the conversation ends with it."""
    columns, roles = layout.columns, layout.roles
    if roles == ("responses",) or (columns.sides and not roles):
        return listed_responses(row, columns)
    cells = [columns.get(row, role) for role in roles]
    if len(cells) == 2 and all(isinstance(cell, str) and cell in row for cell in cells):
        return [row[cell] for cell in cells]  # each system has a column, and `chosen` and `rejected` name them
    if len(cells) < 2 or not any(map(_is_texts, cells)):
        return cells
    if all(_is_texts(cell) and len(cell) > 1 for cell in (columns.get(row, "prompt"), cells[0])):
        raise Unusable("malformed", "The prompts and the responses are all lists. Save each pair as a row of its own.")
    return [cell for side in cells for cell in (side if _is_texts(side) else [side])]


def sides_of(layout: Layout, row: RawRow, cells: Sequence[Any]) -> tuple[Episode, list[Episode]]:
    """The row's prompt, and the turns in its `cells`."""
    columns = layout.columns
    if layout.kind in ("processed", "verl"):
        return read_sides(*_shown_sides(columns.filled(row, JUDGE_PROMPT) or columns.get(row, "prompt")))
    if layout.kind == "prepared":
        sides = [read_cell(columns.named(row, name), "assistant") for name in ("chosen", "rejected")]
        return read_cell(columns.named(row, "prompt"), "user"), sides[:: -1 if _stored_vote(layout, row)[0] else 1]
    if _is_texts(asked := unpack(columns.get(row, "prompt"))) and len(cells) > 1:
        answers = list(map(unpack, cells))
        if all(isinstance(side, list) and all(isinstance(text, str | None) for text in side) for side in answers):
            # Parallel lists: the user's turns, and each side's answers to them.
            if any(len(side) < len(asked) or any(map(is_blank, side)) for side in answers):
                raise Unusable("empty_response", "A turn has no answer.")
            if all(len(side) == len(asked) for side in answers):
                return read_sides((), [list(map(list, zip(asked, side, strict=True))) for side in answers])
    prompt = prompt_of(row, columns)
    if cells and _is_texts(asked) and prompt and prompt[-1].role == "assistant":
        raise Unusable("malformed", f"The prompt is {len(asked)} texts without roles. Join them, or give messages.")
    if _VERL_LABEL in columns.names and len(cells) == 2:
        # verl's `prompt` is for the model in training. Where that is a judge, the question stands beside the responses.
        asking = (key for key in columns.context if snake_case(key).endswith(("question", "query", "instruction")))
        question, shown = next(asking, columns.names.get("extra_info_prompt")), "\n".join(text for _, text in prompt)
        if question and all(isinstance(cell, str) and cell.strip() in shown for cell in cells):
            prompt = prompt_of(row, replace(columns, roles={**columns.roles, "prompt": (question,)}))
    return read_sides(prompt, cells)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def outcomes_of(layout: Layout, row: RawRow, cells: Sequence[Any], all_pairs: bool) -> Outcomes:
    """What the row says of its responses. Raises `Unusable` where it decides nothing at all."""
    columns = layout.columns
    if layout.kind == "chosen":
        return _chosen(layout, row, len(cells), all_pairs)
    require_handed_in(row, columns)
    if layout.kind == "list":
        return compare(_rated_list(layout, row, cells), all_pairs)
    if layout.kind == "pointed":
        names = names_of(row, columns, len(cells))
        good, bad = (read_vote(columns.get(row, role), layout.scale, names)[0] for role in ("chosen", "rejected"))
        if good is None or bad is None or good == bad:
            raise Unusable("tie", "The chosen and the rejected response are tied, or are the same one.")
        return [Preference(min(good, bad), max(good, bad), "A" if good < bad else "B", _weight(row, layout))]
    if layout.kind == "verl":
        _shown_sides(columns.get(row, "prompt"))  # in a policy's own prompts, the ground truth is no preference
    if layout.kind != "battle":
        place, weight = _stored_vote(layout, row)
    elif "label" in columns or columns.raters:
        place, weight = voted(row, columns, layout.scale, cells)
    else:
        marks = [number(columns.named(row, name)) for name in _one_hot(columns)]
        if marks == [None, None]:
            raise Unusable("missing_label", "The label is blank.")
        first, second = (mark or 0 for mark in marks)
        place, weight = TIE if first == second else (int(first < second), 1.0)
    if place is None:
        raise Unusable("tie", "The label is a tie.")
    return [Preference(0, 1, "B" if place else "A", weight * (_weight(row, layout) if layout.kind == "battle" else 1))]


def chosen_weight(layout: Layout, row: RawRow) -> float:
    """How much `chosen` over `rejected` should count. Raises `Unusable` where the rest of the row contradicts it."""
    columns, roles = layout.columns, layout.columns.roles
    if columns.status:
        require_handed_in(row, columns)
    if roles.get("label") not in (None, roles["chosen"]) and normalise_label(columns.get(row, "label"))[0] == "tie":
        raise Unusable("tie", "The label is a tie.")
    if "score_chosen" in roles:
        high, low = layout.score(columns.get(row, "score_chosen")), layout.score(columns.get(row, "score_rejected"))
        if high is not None and high == low:
            raise Unusable("tie", f"Both responses score {high:g}.")
        if high is not None and low is not None and high < low:
            raise Unusable("scores_disagree", f"The chosen response scores {high:g}, and the rejected one {low:g}.")
    return _weight(row, layout) if "margin" in roles else 1.0


def _chosen(layout: Layout, row: RawRow, count: int, all_pairs: bool) -> Outcomes:
    weight = chosen_weight(layout, row)
    if count == 2:
        return [Preference(0, 1, "A", weight)]
    good = len(chosen) if _is_texts(chosen := layout.columns.get(row, "chosen")) else 1
    outcomes = compare([1.0] * good + [0.0] * (count - good), all_pairs)
    return [outcome for outcome in outcomes if isinstance(outcome, Preference)]


def _weight(row: RawRow, layout: Layout) -> float:
    columns = layout.columns
    value = columns.get(row, "margin")
    if is_blank(value):
        return 1.0
    amount = layout.score(value)
    if amount is not None and snake_case(columns.roles["margin"][0]).endswith("magnitude"):
        amount = _MAGNITUDES.get(amount)
    if amount is None or amount <= 0:
        raise Unusable(
            "bad_weight",
            f"{value!r:.40} is neither a weight above 0 nor a magnitude of 1, 3 or 10. --column margin= ignores it.",
        )
    return amount


def _rated_list(layout: Layout, row: RawRow, cells: Sequence[Any]) -> list[float | None]:
    if (scores := list_scores(row, layout.columns, cells, layout.score)) is not None:
        return scores
    if "label" not in layout.columns:
        remedy = "Name them with --column scores=NAME (higher is better) or --column ranks=NAME (lower is better)."
        raise Unusable("missing_label", f"The responses have no scores or ranks. {remedy}")
    if (best := voted(row, layout.columns, layout.scale, cells)[0]) is None:
        raise Unusable("tie", "The label is a tie.")
    return [float(place == best) for place in range(len(cells))]


def _by_rank(columns: Columns) -> bool:
    return "ranks" in columns and snake_case(columns.roles.get("score", ("label",))[0]) == "label"


def score_of(row: RawRow, columns: Columns, to_number: ToNumber) -> float | None:
    """One response's score. A rank counts downwards, and yields only to a score that is not a bare label."""
    if _by_rank(columns):
        rank = to_number(columns.get(row, "ranks"))
        return None if rank is None else -rank
    return to_number(columns.get(row, "score"))


def list_scores(
    row: RawRow, columns: Columns, responses: Sequence[Any], to_number: ToNumber
) -> list[float | None] | None:
    """None where the row rates no response."""
    if columns.side_scores:
        return [to_number(row[key]) for key in columns.side_scores]
    for role, sign in (("scores", 1), ("ranks", -1)):
        values = unpack(columns.get(row, role))
        if values and isinstance(named := unpack(columns.get(row, "responses")), dict):
            if not isinstance(values, dict):
                raise Unusable("malformed", f"The responses stand under names. Give the {role} under the same names.")
            values = [values.get(name) for name in named]
        if isinstance(values, list):
            if len(values) != len(responses):
                raise Unusable("malformed", f"There are {len(responses)} responses and {len(values)} {role}.")
            return [None if (amount := to_number(value)) is None else sign * amount for value in values]
    if all(isinstance(item, dict) for item in responses):
        scores = [score_of(item, find_columns(item, {}), to_number) for item in responses]
        if any(score is not None for score in scores):
            return scores
    if "ranked" in snake_case(columns.roles.get("responses", ("",))[0]).split("_"):
        return [-float(rank) for rank in range(len(responses))]
    return None


def score_cells(row: RawRow, columns: Columns) -> list[Any]:
    """Every cell of the row that may be read as a score or a weight."""
    cells = [columns.get(row, role) for role in ("score", "score_chosen", "score_rejected", "margin", "ranks")]
    with suppress(Unusable):
        list_scores(row, columns, listed_responses(row, columns), cells.append)
    return cells


def compare(scores: Sequence[float | None], all_pairs: bool) -> Outcomes:
    """Every two scored responses, or only the best against the worst."""
    scored = [(score, place) for place, score in enumerate(scores) if score is not None]
    if len(scores) < 2:
        raise Unusable("unpaired", "The data is unpaired: this prompt has no second response.")
    if len(scored) < 2:
        raise Unusable("missing_label", f"Fewer than two of the responses have a number as their score. {_SEPARATORS}")
    unscored = Unusable("missing_label", f"A response has no number as its score, so it is in no pair. {_SEPARATORS}")
    outcomes: list[Preference | Unusable] = [unscored] * (len(scores) - len(scored))
    if not all_pairs:
        scored = [max(scored, key=lambda item: item[0]), min(scored, key=lambda item: item[0])]
    elif len(scored) > MAX_RESPONSES:
        detail = f"The prompt has {len(scored)} responses, over the limit of {MAX_RESPONSES}. Pass --best-and-worst."
        raise Unusable("too_many_responses", detail)
    for (first, a), (second, b) in combinations(scored, 2):
        preference = Preference(a, b, "A" if first > second else "B")
        outcomes.append(Unusable("tie", f"Two responses both score {first:g}.") if first == second else preference)
    return outcomes


def _stored_vote(layout: Layout, row: RawRow) -> Vote:
    """`winner` may hold a weight beside the label, or an SFT target that ends with its verdict."""
    label, weight = layout.columns.named(row, _VERL_LABEL if layout.kind == "verl" else "winner"), 1.0
    for value in (label, layout.columns.named(row, "weighted_winner")):
        if isinstance(both := unpack(value), list) and len(both) == 2 and isinstance(both[0], str):
            label, weight = both[0], number(both[1]) or 1.0
            break
    if isinstance(label, list | dict):
        label = "".join(turn.content for turn in read_cell(label, "assistant"))
    verdicts = _VERDICT.findall(label) if isinstance(label, str) else []
    return read_vote(verdicts[-1] if verdicts else label, layout.scale, ((), ()))[0], weight


def _shown_sides(context: Any) -> tuple[Episode, list[Any]]:
    """The shared turns in a judge's prompt, if they are shown apart, and sides A and B."""
    text = next((turn.content for turn in reversed(read_cell(context, "user")) if turn.role == "user"), "")
    openings = list(_OPENING.finditer(text))
    if [opening[1] or opening[2] for opening in openings] == ["A", "B"]:
        first, second = openings
        a, b = (_CLOSING.split(body)[0] for body in (text[first.end() : second.start()], text[second.end() :]))
        if first[2]:
            return (), [_transcript(a), _transcript(b)]
        return read_cell(_QUESTION.split(text[: first.start()], maxsplit=1)[-1].strip(), "user"), [a.strip(), b.strip()]
    if pair := recover_pair(text):
        return pair.conversation, [pair.a, pair.b]
    raise Unusable("unpaired", "The data is unpaired: the prompt shows no two responses in a known layout.")


def _transcript(text: str) -> Episode:
    _, *parts = _SPEAKER.split(text)
    roles = {"User": "user", "Client": "user", "System": "system"}
    return tuple(
        Message(roles.get(who, "assistant"), said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)
    )
