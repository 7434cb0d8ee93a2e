"""Every view reads a row alike, and nothing in a row is lost in silence. All rows are synthetic."""

import gzip
import json
import random
from pathlib import Path

import pytest

from rubric_rm import Pair, RubricRMError
from rubric_rm.readers import Rejection, read_pairs
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import parse_source, written_rows
from rubric_rm.readers.views import ListReader, PairReader, PromptReader, ResponseReader
from tests.data.look_alikes import chat, jsonl
from tests.readers.test_layouts import LAYOUTS, outcomes

VIEWS = [PairReader, ListReader, ResponseReader, PromptReader]
SIDES = {"prompt": "Q", "response_1": "good", "response_2": "bad"}
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}


@pytest.fixture
def view(tmp_path):
    def view(reader, *rows, **options):
        source = parse_source(jsonl(tmp_path / "rows.jsonl", rows), **options)
        return reader(source, Guidance(fallback=["Is right."] if reader is ResponseReader else None))

    return view


def conversation(item):
    return item.pair.conversation if not hasattr(item, "prompt") else item.prompt.conversation


@pytest.mark.parametrize("layout", [name for name, row in LAYOUTS.items() if "context_messages" not in row])
def test_every_view_finds_the_same_prompt_and_responses(layout, view):
    row = LAYOUTS[layout]
    [listed], [alone], graded = (list(view(reader, row)) for reader in (ListReader, PromptReader, ResponseReader))
    [(better, worse)] = listed.preferred
    assert Pair.of("Q", "good", "bad") == listed.pair(better, worse)
    assert {conversation(item) for item in (alone, *graded)} == {(("user", "Q"),)}
    assert {"good", "bad"} <= {record.response[-1].content for record in graded}


@pytest.mark.parametrize("reader", VIEWS)
@pytest.mark.parametrize("column", ["question", "problem", "instruction", "prompt"])
@pytest.mark.parametrize("holder", ["responses_create_params", "messages"])
def test_a_whole_request_goes_before_the_bare_question(holder, column, reader, view):
    turns = [{"role": "system", "content": "In French."}, *chat("Notice: it opens at seven.\n\nWhen does it open?")]
    for request in (turns, turns[1:]):
        cell = request if holder == "messages" else {"input": request}
        row = {column: "When does it open?", holder: cell, "chosen": "Sept.", "rejected": "Six."}
        assert conversation(next(iter(view(reader, row)))) == tuple(tuple(turn.values()) for turn in request)


@pytest.mark.parametrize("reader", VIEWS)
def test_a_sample_reads_only_its_own_rows(reader, view):
    rows = [
        {**PAIR, "id": f"r{n}", "prompt": [{"role": "narrator", "content": "Q"}] if n % 2 else "Q"} for n in range(6)
    ]
    each = 2 if reader is ResponseReader else 1
    found = view(reader, *rows)
    assert found.count() == 6 * each
    assert [item.id.partition("/")[0] for item in found.only([0, 4 * each + each - 1])] == ["r0", "r4"]


def test_rated_responses_are_sampled_by_prompt(view):
    reader = view(PairReader, *({"prompt": q, "response": r, "score": n} for q, r, n in ("Qx1", "Ry1", "Qz2", "Rw2")))
    assert (reader.count(), outcomes(reader.only([1])), reader.rows_read) == (2, [("w", "y")], 4)


@pytest.mark.parametrize("reader", VIEWS)
def test_repeated_ids_are_noted(reader, view):
    found = view(reader, *({**PAIR, "id": id} for id in "aaba"))
    assert not any(isinstance(item, Rejection) for item in found)
    assert found.notes == ["Rows with the id of an earlier row: 2. --column id= numbers the rows instead."]


@pytest.mark.parametrize("reader", VIEWS)
def test_passages_in_a_list_are_named_and_bookkeeping_is_not(reader, view):
    row = {**PAIR, "id": 1, "chosen_model": "m", "created_at": "May", "chunks": [], "source": "web"}
    found = view(reader, row, row | {"id": 2, "chunks": ["Deep."], "source": "A long passage. " * 9})
    list(found)
    assert found.notes == ["The judge does not see 'chunks', 'source'. --column context=NAME shows it."]
    shown, *_ = view(reader, row | {"chunks": ["Deep."]}, columns={"context": "chunks"})
    assert conversation(shown) == (("user", "Q\n\nDeep."),)


VOTES = ["response_1", "response_2", "response_2"]
STATUSES = ["submitted", "discarded", "draft"]


@pytest.mark.parametrize(
    ("votes", "column"),
    [
        ({"preference.responses": VOTES, "preference.responses.status": STATUSES}, "preference.responses"),
        ({"preference": {"responses": VOTES, "status": STATUSES}}, "preference.responses"),
        ({"preference": [{"value": vote, "status": its} for vote, its in zip(VOTES, STATUSES, strict=True)]}, None),
        ({"votes": json.dumps(VOTES), "votes_status": json.dumps(STATUSES)}, None),
    ],
)
def test_only_votes_that_were_handed_in_count(votes, column, read):
    assert outcomes(read(SIDES | votes, columns=column and {"label": column})) == [("good", "bad")]


def test_a_row_whose_only_vote_was_withdrawn_gives_no_pair(read):
    rows = [SIDES | {"votes": ["A"], "votes.status": [status]} for status in ("submitted", "discarded", "flagged")]
    rows.append(SIDES | {"winner": "A", "status": "discarded"})
    assert outcomes(read(*rows)) == [("good", "bad"), "missing_label", "unknown_label", "missing_label"]


@pytest.mark.parametrize("reader", [PairReader, ListReader])
def test_names_of_systems_are_never_taken_for_responses(reader, view):
    row = {"prompt": "Q", "response_a": "bad", "response_b": "good", "chosen": "sys-y", "rejected": "sys-x"}
    with pytest.raises(RubricRMError, match=r"hold names such as 'sys-y'.*model_a"):
        list(view(reader, row))
    listed = {"prompt": "Q", "responses": ["bad", "good"], "models": ["sys-x", "sys-y"]}
    for [found] in (
        view(reader, row | {"system_a": "sys-x", "system_b": "sys-y"}),
        view(reader, row, labels="sys-x/sys-y"),
        view(reader, listed | {"chosen": "sys-y", "rejected": "sys-x"}),
    ):
        assert found.pair.winner == "B" if reader is PairReader else found.preferred == [(1, 0)]


def test_chosen_and_rejected_may_name_each_systems_own_column(view):
    reader = view(PairReader, {"prompt": "Q", "sys-x": "bad", "sys-y": "good", "chosen": "sys-y", "rejected": "sys-x"})
    assert (outcomes(reader), reader.notes) == ([("good", "bad")], [])


def test_a_group_of_unreadable_rows_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "f.json").write_text(json.dumps({"chat": [PAIR], "math": [{"q": "Q"}]}))
    assert outcomes(read_pairs(str(tmp_path / "f.json"))) == [("good", "bad"), "unknown_layout"]


@pytest.mark.parametrize(
    "response",
    [
        {"output": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Three and"}]}]},
        {"status": "incomplete", "output": []},
        "<think>Three and",
    ],
)
def test_a_response_that_ran_out_of_tokens_while_thinking_is_graded_as_empty(response, view):
    [record] = view(ResponseReader, {"prompt": "Q", "response": response})
    assert record.response[-1] == ("assistant", "")


def test_thinking_stays_with_its_answer_and_a_lone_mark_is_counted(view):
    rows = [PAIR | {"chosen": f"{start}</think>good", "rejected": f"{start}</think>bad"} for start in ("<think>", "Hm")]
    rows.append(PAIR | {"chosen": "<think>a</think>same", "rejected": "<think>b</think>same"})
    first, _, same = reader = view(PairReader, *rows)
    assert first.pair.conversation == (("user", "Q"),) and same.reason == "identical_responses"
    assert reader.notes == ["Responses whose text up to a lone closing mark was taken for thinking: 2."]


@pytest.mark.parametrize(
    "rubric",
    [
        {"score_rubric": {"criteria": "Right?", "score1_description": "No.", "score2_description": "Yes."}},
        {"checklist": [{"name": "Facts", "criteria_description": "Right?", "1-2": "No.", "3-4": "Yes."}]},
        {"rubric_json": json.dumps([{"score": 2, "criterion": "Right?", "rubric_item_id": "x"}])},
        {"rubric": "Right?", "PASS_CRITERIA": "NO"},
    ],
)
def test_published_rubrics_need_no_flag(rubric, tmp_path):
    [record] = ResponseReader(parse_source(jsonl(tmp_path / "f.jsonl", [{"query": "Q", "response": "x", **rubric}])))
    [criterion] = record.rubric.criteria
    assert criterion.text.endswith("Right?") and (criterion.levels or criterion.points == 2 or criterion.inverted)


@pytest.mark.parametrize("old", [{"rubric": ["Old one.", "Old two."]}, {}])
@pytest.mark.parametrize("column", ["human_labels", "labels", "verdicts"])
def test_labels_of_old_criteria_are_not_attached_to_new_ones(column, old, view, tmp_path):
    columns = {"label": column} if column == "verdicts" else {}
    [record] = view(PromptReader, {"prompt": "Q", "response": "x", column: [True, False], **old}, columns=columns)
    jsonl(tmp_path / "r" / "rubrics.jsonl", [record.with_rubric("1. New one.\n2. New two.", False)])
    header = {"version": 1, "command": "rubrics", "reading": {"columns": columns}}
    (tmp_path / "r" / "rubrics.json").write_text(json.dumps(header))
    [graded] = ResponseReader(parse_source(tmp_path / "r"))
    assert graded.labels == []
    if old:
        [graded] = ResponseReader(parse_source(tmp_path / "r", {"rubric": "given_rubric"}))
        assert graded.labels == [[(True, None)], [(False, None)]]


@pytest.mark.parametrize(
    "document",
    [
        {"dataset": "trees", "annotations": [{"metric": "quality"}], "instances": [PAIR, PAIR]},
        {"id": "batch-7", "source": "survey", "pairs": [PAIR, PAIR]},
        {"id": 7, "instructions": "Pick one.", "results": {"spring": [PAIR], "autumn": [PAIR]}},
        {"name": "trees", "metrics": [{"name": "quality"}], "train": [PAIR, PAIR], "test": [PAIR]},
        {"id": 7, "category": "trees", "items": {"x": PAIR, "y": PAIR}},
        {"prompt": {"7": "Q", "3": "Q"}, "chosen": {"3": "good", "7": "good"}, "rejected": {"7": "bad", "3": "bad"}},
    ],
)
def test_rows_are_found_under_any_header(document, tmp_path):
    (tmp_path / "f.json").write_text(json.dumps(document, indent=1))
    assert outcomes(read_pairs(str(tmp_path / "f.json"))) == [("good", "bad")] * 2


@pytest.mark.parametrize("keys", [("7", "3"), ("tree", "fish")])
def test_columns_are_joined_by_their_keys(keys, tmp_path):
    one, other = keys
    document = {"question": {one: "Tree?", other: "Fish?"}, "chosen": {other: "Cod", one: "Oak"}}
    (tmp_path / "f.json").write_text(json.dumps(document | {"rejected": {one: "Cod", other: "Elm"}}))
    pairs = [row.pair for row in read_pairs(str(tmp_path / "f.json"))]
    assert pairs == [Pair.of("Tree?", "Oak", "Cod", "A"), Pair.of("Fish?", "Cod", "Elm", "A")]


def test_a_policys_rows_stay_as_they_were_written(tmp_path):
    (tmp_path / "f.csv").write_text("prompt;code;n\nAdd 1, 2, 3, 4;007;1.5\nR;7;2\n", encoding="utf-16")
    first, _ = map(json.loads, written_rows(str(tmp_path / "f.csv")))
    assert first == {"prompt": "Add 1, 2, 3, 4", "code": "007", "n": 1.5}
    (tmp_path / "g.csv").write_text("prompt\nOne; two; three\n")
    assert list(written_rows(str(tmp_path / "g.csv"))) == ['{"prompt": "One; two; three"}']
    (tmp_path / "f.jsonl").write_text(line := '{"prompt": "7", "labels": [1.50, {"n": 1e3}, null]}')
    assert list(written_rows(str(tmp_path / "f.jsonl"))) == [line]


def test_a_policy_runs_folder_gives_its_samples_step_by_step(tmp_path):
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    judged = {"criteria": [{"criterion": "Is kind.", "points": 2, "met": True, "reason": "It is."}]}
    texts = ["<think>Hm.</think>Yes.<|im_end|>", "Rude. </think> Yes."]
    group = {"prompt": prompt, "label": "", "samples": [{"completion": text, "judged": judged} for text in texts]}
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "run.json").write_text('{"flags": {}}')
    for step in (1, 12):
        (tmp_path / "rollouts" / f"step_{step:06}.jsonl.gz").write_bytes(gzip.compress(json.dumps(group).encode()))
    first, second = ResponseReader(parse_source(tmp_path, split="step_12"))
    assert (first.prompt.conversation, first.rubric.as_text()) == ((("user", "Q"),), "1. Is kind. (2 points)")
    assert (first.response[-1].content, second.response[-1].content) == ("Yes.", "Rude. </think> Yes.")
    listed = [(record.source, record.preferred) for record in ListReader(parse_source(tmp_path))]
    assert listed == [("step_1", []), ("step_12", [])]
    with pytest.raises(RubricRMError, match="one of: step_1, step_12"):
        ListReader(parse_source(tmp_path, split="step_2"))
    with pytest.raises(RubricRMError, match="a judge's rollout"):
        list(ListReader(parse_source(Path(__file__).parents[1] / "stored" / "v1" / "run")))


def test_a_judge_that_takes_rubrics_apart_has_them_checked_with_their_rows(tmp_path):
    source = parse_source(jsonl(tmp_path / "f.jsonl", [PAIR | {"rubric": "Never:\n- swear"}]))
    assert outcomes(PairReader(source)) == [("good", "bad")]
    with pytest.raises(RubricRMError, match="line 1: the rubric, criterion 1 stands under"):
        list(PairReader(source, Guidance(parses=True)))


def test_a_column_without_a_heading_is_named_unless_it_is_an_index(tmp_path):
    (tmp_path / "f.csv").write_text(",prompt,chosen,rejected,,\n0,Q,good,bad,A passage.,\n")
    reader = PairReader(parse_source(tmp_path / "f.csv"))
    assert outcomes(reader) == [("good", "bad")] and "does not see 'column 5'." in reader.notes[0]


def unknown_value(rng, mark):
    text = rng.choice([mark, f"See {mark} first.", f"{mark} " * 30])
    return rng.choice([text, [text], {"inner": text}, [{"inner": text}], False, True, -2])


def with_something_unknown(rng, name, value):
    """A good row, with a column, a part of a message or a key of a criterion that no reader knows."""
    parts = {role: [{"type": "text", "text": text}] for role, text in (("user", "Q"), ("assistant", "good"))}
    criterion = {"criterion": "Is right.", "points": 2}
    row = {
        "prompt": [{"role": "user", "content": parts["user"]}],
        **rng.choice([{"rejected": "bad"}, {"response_b": "bad", "winner": "A"}]),
        "rubric": rng.choice([[criterion], {"criteria": [criterion]}]),
    }
    row["chosen" if "rejected" in row else "response_a"] = [{"role": "assistant", "content": parts["assistant"]}]
    place = rng.choice([row, criterion, *parts.values(), *[row["rubric"]] * isinstance(row["rubric"], dict)])
    if isinstance(place, dict):
        place[name] = value
    else:
        place.append(rng.choice([{"type": name, "text": value}, {"type": name, name: value}, {name: value}]))
    return row


@pytest.mark.parametrize("reader", [PairReader, ListReader, ResponseReader])
def test_whatever_is_unknown_is_shown_named_or_refused(reader, view):
    rng, ends = random.Random(reader.__name__), set()
    for _ in range(200):
        name = "".join(rng.choices("bcdfgklmnprstvz", k=7)) + rng.choice(["", "_notes", "Text", "_flag", " 2"])
        row = with_something_unknown(rng, name, unknown_value(rng, "MARK"))
        try:
            items = list(found := view(reader, row))
        except RubricRMError as error:
            end, text = "refused", str(error)
        else:
            end, text = "named", str(found.notes)
            if isinstance(item := items[0], Rejection):
                end, text = "refused", item.detail
            elif name not in text:
                end, text = (
                    "shown",
                    str(item.pair if reader is PairReader else (item.prompt, item.responses, item.rubric)),
                )
        assert name in text, row
        ends.add(end)
    assert ends == {"shown", "named", "refused"}
