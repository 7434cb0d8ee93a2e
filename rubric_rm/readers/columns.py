"""Which column plays which role, going by common synonyms and the user's own mapping."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rubric_rm.core.values import snake_case, unpack
from rubric_rm.readers.rows import RawRow, Unusable, is_blank

_ANSWER = "response|answer|completion|output|reply|conversation|messages|candidate|solution|summary|generation|text"
_ANSWER += "|human_ref|option|assistant|model_output|model_response"
_SCORE = "score|rating|reward|scores|overall_score|avg_rating"


def _with(stems: str, *sides: str) -> list[str]:
    return [name for side in sides for stem in stems.split("|") for name in (f"{side}_{stem}", f"{stem}_{side}")]


def _side(words: str, *more: str) -> list[str]:
    return [*words.split(), *_with(_ANSWER, *words.split()), *more]


# Earlier names win where a file has several.
_SYNONYMS: dict[str, list[str]] = {
    role: names.split() if isinstance(names, str) else list(names)
    for role, names in {
        # NeMo Gym's request is what the model saw, and its other columns only repeat parts of that.
        "prompt": "responses_create_params prompt question instruction query conversations conversation messages "
        "input context history problem conversation_input conversation_history chat_history "
        "user_prompt user_message user_input user_query user request dialogue dialog inputs prompts instructions",
        "input": "input context",
        "system": "system system_prompt system_message responses_create_params_instructions",
        "history": "history conversation_history chat_history",
        "context": "",
        "tools": "tools functions available_tools",
        "turn": "turn turn_index turn_number",
        "chosen": _side("chosen accepted preferred better winning good positive", "winner_response", "response_j"),
        "rejected": _side(
            "rejected non_preferred dispreferred not_preferred worse losing bad negative",
            *("reject", "loser_response", "loser", "response_k"),
        ),
        "a": "",
        "b": "",
        "label": "winner label preference overall_preference preferred choice verdict better_response_id better "
        "human_preference vote best best_index chosen_index chosen preferred_response judgment labels votes "
        "annotations ratings preferences",
        "score_a": "",
        "score_b": "",
        "score_chosen": _with(_SCORE, "chosen"),
        "score_rejected": _with(_SCORE, "rejected"),
        "responses": "responses completions answers candidates generations outputs summaries ranked_responses "
        "ranked_answers response_objs",
        "scores": "scores ratings rewards all_rm_scores",
        "ranks": "ranks rank human_ranking",
        "response": "response completion answer output reply generation text",
        "score": "overall_score score rating reward pm_score helpfulness label",
        "group": "prompt_id question_id group_id group qid",
        "source": "source subset data_source datasource dataset domain category",
        "id": "id pair_id uid uuid idx instance_id case_id prompt_id question_id",
        "margin": "weight magnitude",
        "images": "images image image_path image_paths image_file image_bytes image_base64 image_url img",
        "rubric": "rubrics rubric",
        "reference": "reference reference_answer ref_answer reference_response ideal_answer gold_answer",
    }.items()
}
ROLES = tuple(_SYNONYMS)
# Columns that the responses may rest on. A reference answer or a rater's reasons would give the label away.
_CONTEXT = "input context contexts passage passages document documents docs article paragraph background knowledge post"
_CONTEXT += " source_text source_document input_text retrieved_context retrieved_contexts retrieved_documents table"
_CONTEXT += " retrieved_passages search_results schema history conversation_history chat_history"
_ASKING = "instruction instructions question query problem"
JUDGE_PROMPT = "context_messages"
SYSTEM_NAMES = ("system", "model", "generator", "name", "model_name")
_SYSTEM_LISTS = ("systems", "models", "model_names", "generators", "generation_models")
_CHATS = ("messages", "conversations", "conversation", "request", "request_body", "body", "raw_prompt")
_PATH = re.compile(r"[^.]+(?:\.[^\W\d][^.]*)+")
_OF_A_RUBRIC = ("criterion", "requirement", "points")
_KNOWN = frozenset(name for names in (*_SYNONYMS.values(), _OF_A_RUBRIC) for name in names)
_SHOWN_ROLES = ("prompt", "input", "system", "history", "tools", "images", "rubric", "reference")
_RESPONSE_ROLES = ("chosen", "rejected", "responses", "response")
_CONTENT = frozenset(name for role in ("prompt", "rubric", *_RESPONSE_ROLES) for name in _SYNONYMS[role])
_OF_THE_ROW = frozenset(
    name for role, names in _SYNONYMS.items() if role not in (*_SHOWN_ROLES, *_RESPONSE_ROLES) for name in names
)
_BOOKKEEPING = re.compile(
    r"(?:\w+_)?(?:u?ids?|uuid|idx|index|hash|at|timestamp|tstamp|split|version|models?|generators?|systems|saw_label"
    r"|scores?|ratings?|ranks?|ranking|winner|labels?|tags|raters|annotators?|confidence|labelled_by|agreement)"
    r"|(?:model|generator|system|name|winner|winner_model)(?:_names?)?_(?:[a-h]|\d{1,2}|tie|chosen|rejected)"
    r"|\w+_status|model_names?|given_rubric|weights|points|pass_criteria|human|human_annotation"
)
_SIDED_ANSWER = re.compile(rf"(?:({_ANSWER})_?)?([a-h]|\d{{1,2}}|left|right|first|second)(?:_({_ANSWER}))?")
_SIDED_SCORE = re.compile(rf"(?:(?:{_ANSWER})_?)?(?:(?:{_SCORE})_?)?([a-h]|\d{{1,2}})(?:_(?:{_SCORE}))?")
_RATER = re.compile(r"(?:annotator|rater|judge|worker|labeler|labeller|vote|label|human|reviewer)_?\d{1,2}")
_SIDE_NAMES = {"left": "a", "right": "b", "first": "a", "second": "b"}
_MAX_DEPTH, _MAX_COLUMNS = 4, 2000
# An object with more fields is a table of values, not a group of columns.
_MAX_FIELDS = 100
_ABSENT = object()


def is_known(name: str, names: Collection[str] = _KNOWN) -> bool:
    name = _own_name(name)
    return name in names or (len(name) > 2 and bool(_SIDED_ANSWER.fullmatch(name)))


def is_content(name: str) -> bool:
    """Whether a column of this name holds a prompt, a response or a rubric."""
    return is_known(name, _CONTENT)


def is_for_the_judge(name: str) -> bool:
    """Whether a column of this name would be shown beside the responses."""
    return snake_case(name) in {*_CONTEXT.split(), *(each for role in _SHOWN_ROLES for each in _SYNONYMS[role])}


def may_hold_a_response(name: str) -> bool:
    """Whether a name is like `output_llama`. A bare `answer` or `solution` is more likely the right one."""
    words = set(snake_case(name).split("_"))
    return len(words) > 1 and not is_bookkeeping(name) and not words.isdisjoint(_ANSWER.split("|"))


def is_bookkeeping(name: str) -> bool:
    """Whether a column of this name holds an id, an author, a label or the like, which no judge should see."""
    if _SIDED_ANSWER.fullmatch(name := _own_name(name)):
        return False
    return name in _OF_THE_ROW or any(pattern.fullmatch(name) for pattern in (_BOOKKEEPING, _SIDED_SCORE, _RATER))


def _own_name(key: str) -> str:
    return snake_case(key.rpartition(".")[2] if _PATH.fullmatch(key) else key)


@dataclass
class Columns:
    """The columns of one shape of row. A role has several where the user joined them with `+`."""

    names: dict[str, str]
    # The roles that the user named a column for, or told to go without.
    mapped: frozenset[str] = frozenset()
    roles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Responses side by side, such as response_a and response_b: their suffixes and columns, and their scores' columns.
    sides: dict[str, str] = field(default_factory=dict)
    side_scores: list[str] = field(default_factory=list)
    raters: list[str] = field(default_factory=list)
    # One column that lists who wrote the responses, or one for each side; and the column with each vote's status.
    systems: list[str] = field(default_factory=list)
    status: str = ""
    # Columns that add to the prompt, and columns that may hold more of its conversation.
    context: list[str] = field(default_factory=list)
    chats: list[str] = field(default_factory=list)

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    @property
    def has_judge_prompt(self) -> bool:
        """Whether rows hold the chat that a judge trains on, as those of `prepare` and of Rubric-RM do."""
        return JUDGE_PROMPT in self.names

    def get(self, record: RawRow, role: str) -> Any:
        if (keys := self.roles.get(role)) is None:
            return None
        if len(keys) == 1:
            return record[keys[0]]
        return "".join("" if record[key] is None else str(record[key]) for key in keys)

    def named(self, record: RawRow, name: str) -> Any:
        return record[self.names[name]] if name in self.names else None

    def first(self, names: Iterable[str]) -> str:
        """The first of these columns that there is, or an empty string."""
        return next((self.names[name] for name in names if name in self.names), "")

    def filled(self, record: RawRow, *names: str) -> Any:
        """The first of these columns that is not blank."""
        cells = (record[self.names[name]] for name in names if name in self.names)
        return next((cell for cell in cells if not is_blank(cell)), None)

    def unused(self, keys: Iterable[str], also_used: Iterable[str]) -> list[str]:
        """Those of a row's `keys` that play no part, less the fields inside them."""
        used = {key for role in (*_SHOWN_ROLES, *self.mapped) for key in self.roles.get(role, ())}
        used |= {*self.context, *self.chats, *self.raters, *also_used}
        found = dict.fromkeys(key for key in keys if not _overlaps(key, used))
        return [key for key in found if key.rpartition(".")[0] not in found]


def find_columns(keys: Iterable[str], mapping: Mapping[str, str], optional: Collection[str] = ()) -> Columns:
    """A row may lack the columns that `mapping` names for the `optional` roles, as rows of JSON often do."""
    columns = Columns(_names(list(keys)), frozenset(mapping))
    spellings = {role: map(snake_case, (name, *name.split("+"))) for role, name in mapping.items() if role in optional}
    lacking = {role for role, names in spellings.items() if not columns.first(names)}
    mapped = {role: _look_up(name, columns.names) for role, name in mapping.items() if name and role not in lacking}
    taken = {key for keys in mapped.values() for key in keys}
    free = {name: key for name, key in columns.names.items() if key not in taken}
    for role, synonyms in _SYNONYMS.items():
        if role not in mapping and (found := [free[name] for name in synonyms if name in free]):
            is_request = found[0] == free.get("responses_create_params")
            columns.roles[role] = (_outermost(found, may_be_group=role in ("prompt", "label") and not is_request),)
    roles = columns.roles
    # `input` and `context` always add to an instruction. Beside a whole prompt they may only repeat a part of it.
    asked = snake_case(str(roles["prompt"][0]).rpartition(".")[2]) if "prompt" in roles else ""
    if asked not in ("instruction", "question", "query") or "input" in mapping:
        roles.pop("input", None)
    if roles.get("history") == roles.get("prompt"):
        roles.pop("history", None)
    if {"initial_reason_steps", "full_chosen", "full_rejected"} <= free.keys():
        # Step-wise data: `chosen` and `rejected` hold a single step, which says nothing without the steps around it.
        for side in {"chosen", "rejected"} - mapping.keys():
            roles[side] = (free["initial_reason_steps"], free[f"full_{side}"])
    if "rejected" in roles and "chosen" not in roles and asked in ("messages", "conversations"):
        # An SFT conversation with a worse last answer beside it.
        roles["chosen"] = roles["prompt"]
    if "human_ranking" in free and "response" in roles:
        roles.setdefault("responses", roles["response"])  # VL-RewardBench's one column holds both
    if {"preference_strength", "preference_statement"} <= free.keys() and "label" not in mapping:
        # HelpSteer2 signs the strength. Elsewhere it says only by how much, and not which.
        roles.setdefault("label", (free["preference_strength"],))
    roles.update(mapped)
    _find_sides(columns, free)
    if "label" not in mapping:
        columns.raters = [key for name, key in sorted(free.items()) if _RATER.fullmatch(name)]
    elif "label" in mapped and len(mapped["label"]) > 1:
        columns.raters = list(roles.pop("label"))
    if mapped.keys() & {"a", "b", "responses", "response"}:
        roles.pop("chosen", None)
    if "response" in mapped and not mapped.keys() & {"a", "b", "responses"}:
        columns.sides, columns.side_scores = {}, []
        roles.pop("responses", None)
    _find_context(columns, free, mapping)
    label = roles.get("label", ("",))[0]
    authors = [columns.first(f"{name}_{side}" for name in SYSTEM_NAMES) for side in columns.sides]
    columns.systems = authors if authors and all(authors) else [*filter(None, [columns.first(_SYSTEM_LISTS)])]
    columns.status = columns.first(snake_case(f"{owner}_status") for owner in (label, label.rpartition(".")[0], ""))
    return columns


def _names(keys: list[str]) -> dict[str, str]:
    """A nested field also answers to its own name, unless another that lies no deeper has that name too."""
    names = {snake_case(key): key for key in reversed(keys)}
    nested: dict[str, list[str]] = {}
    for key in keys:
        group, _, name = key.rpartition(".") if isinstance(key, str) else ("", "", "")
        if group and len(name) == 1 and snake_case(group) in _SYNONYMS["responses"]:
            names.setdefault(f"response_{snake_case(name)}", key)
        elif group and _PATH.fullmatch(key):
            nested.setdefault(snake_case(name), []).append(key)
    for name, paths in nested.items():
        depths = [path.count(".") for path in paths]
        if depths.count(min(depths)) == 1:
            names.setdefault(name, paths[depths.index(min(depths))])
    return names


def _outermost(keys: list[str], may_be_group: bool) -> str:
    """The row's own column goes before a nested field, unless it is only the group that holds that field."""
    own = next((key for key in keys if "." not in key), keys[0])
    return next((key for key in keys if may_be_group and key.startswith(f"{own}.")), own)


def _overlaps(key: str, others: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def _find_context(columns: Columns, free: dict[str, str], mapping: Mapping[str, str]) -> None:
    roles = columns.roles
    added = list(roles.get("input", ())) if len(roles.get("input", ())) == 1 else []
    if "context" in mapping:
        columns.context = [*added, *roles.get("context", ())]
        return
    names = _CONTEXT.split() + ([] if "prompt" in mapping else _ASKING.split())
    ignored = {name for role in ("input", "history") if mapping.get(role) == "" for name in _SYNONYMS[role]}
    used = [
        key for role in ("prompt", "chosen", "rejected", "responses", "label", "system") for key in roles.get(role, ())
    ]
    used += columns.sides.values()
    found = [free[name] for name in names if name in free and name not in ignored]
    columns.context = list(dict.fromkeys([*added, *(key for key in found if not _overlaps(key, used))]))
    if "prompt" not in mapping:
        columns.chats = [free[name] for name in _CHATS if name in free and not _overlaps(free[name], used)]


def _look_up(name: str, names: dict[str, str]) -> tuple[str, ...]:
    parts = [name] if snake_case(name) in names else name.split("+")
    for part in parts:
        if snake_case(part) not in names:
            raise Unusable("missing_column", f"There is no column {part!r}.")
    return tuple(names[snake_case(part)] for part in parts)


def _find_sides(columns: Columns, free: dict[str, str]) -> None:
    by_stem: dict[str, dict[str, str]] = {}
    scores: dict[str, str] = {}
    for name, key in free.items():
        if match := _SIDED_ANSWER.fullmatch(name):
            by_stem.setdefault(match[1] or match[3] or "", {})[_SIDE_NAMES.get(match[2], match[2])] = key
        elif match := _SIDED_SCORE.fullmatch(name):
            scores[match[1]] = key
    roles = columns.roles
    if "a" in roles and "b" in roles:
        keys = roles["a"][0], roles["b"][0]
        # A column's own number or letter says which label, score and author are its own.
        numbers = ["".join(re.findall(r"(?<!\d)\d$", key)) for key in keys]
        letters = [_letter(key) for key in keys]
        own = next((marks for marks in (numbers, letters) if all(marks) and marks[0] != marks[1]), ["a", "b"])
        columns.sides = dict(zip(own, keys, strict=True))
    else:
        found = next((by_stem[stem] for stem in (*_ANSWER.split("|"), "") if len(by_stem.get(stem, ())) > 1), {})
        columns.sides = dict(sorted(found.items(), key=lambda side: side[0].zfill(2)))
    if "score_a" in roles and "score_b" in roles:
        columns.side_scores = [roles["score_a"][0], roles["score_b"][0]]
    elif columns.sides.keys() <= scores.keys():
        columns.side_scores = [scores[side] for side in columns.sides]
    elif "a" in roles and "b" in roles and {"a", "b"} <= scores.keys() and "".join(columns.sides).isdigit():
        columns.side_scores = [scores["a"], scores["b"]]


def _letter(key: str) -> str:
    match = _SIDED_ANSWER.fullmatch(snake_case(key))
    return _SIDE_NAMES.get(match[2], match[2]) if match and match[2].isalpha() else ""


def flattened(record: RawRow, paths: Iterable[str] = ()) -> RawRow:
    """`record` with a column for each field of its objects, and for each of the `paths` that leads somewhere."""
    flat, level = dict(record), record
    for _ in range(_MAX_DEPTH):
        objects = [
            (key, value) for key, value in level.items() if isinstance(value, dict) and len(value) <= _MAX_FIELDS
        ]
        level = {f"{key}.{name}": value for key, fields in objects for name, value in fields.items()}
        if not level or len(flat) + len(level) > _MAX_COLUMNS:
            break
        flat |= {key: value for key, value in level.items() if key not in flat}
    for path in paths:
        if path not in flat and (value := _follow(record, path.split("."))) is not _ABSENT:
            flat[path] = value
    return flat


def _follow(value: Any, steps: Sequence[str]) -> Any:
    """A number picks from a list, and a name is looked for in each of its items."""
    if not steps:
        return value
    value, step = unpack(value), steps[0]
    if isinstance(value, dict):
        key = step if step in value else next((key for key in value if snake_case(key) == snake_case(step)), _ABSENT)
        return _ABSENT if key is _ABSENT else _follow(value[key], steps[1:])
    if not isinstance(value, list):
        return _ABSENT
    if step.removeprefix("-").isdecimal():
        return _follow(value[int(step)], steps[1:]) if -len(value) <= int(step) < len(value) else _ABSENT
    found = [_follow(item, steps) for item in value]
    if found and all(item is _ABSENT for item in found):
        return _ABSENT
    # A gap stays, so that scores keep their places beside the responses.
    found = [None if item is _ABSENT else item for item in found]
    return [inner for item in found for inner in (item if isinstance(item, list) else [item])]
