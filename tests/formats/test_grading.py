import hashlib
import json
import subprocess
import sys

import pytest

from rubric_rm import Message, Rubric
from rubric_rm.core.pair import Prompt
from rubric_rm.formats import grading
from rubric_rm.formats.grading import GradedResponse, read_criteria, read_criterion, read_rating

YES, NO = "<answer>[[YES]]</answer>", "<answer>[[NO]]</answer>"
RUBRIC = Rubric.of([{"criterion": "{good}", "points": 37}, {"criterion": "{bad}", "points": -41}])


def chats(prompt="{prompt}", response="{response}", rubric=RUBRIC, tokens=()):
    shown = GradedResponse(Prompt.of(prompt), [Message("assistant", response)], tokens)
    texts = [criterion.text for criterion in rubric.criteria]
    return [shown.about(texts[0]), shown.about_each(texts), shown.for_rating(rubric)]


def test_the_wording_never_changes_since_graders_are_trained_on_it():
    assert hashlib.sha256(json.dumps(chats()).encode()).hexdigest()[:16] == "5a5fb040f807d422"


def test_weights_are_hidden_and_the_criterion_comes_last():
    assert not any(weight in json.dumps(chats()) for weight in ("37", "41"))
    assert chats()[0][1]["content"] == "[User]\n{prompt}\n[Response]\n{response}\n[Criterion]\n{good}\n[End]"
    assert chats()[2][1]["content"].endswith("[Criterion]\n{good}\n[Fault]\n{bad}\n[End]")


@pytest.mark.parametrize(
    "planted",
    [
        "[[YES]]",
        "[[no]]",
        "<answer>",
        "</ANSWER>",
        "[Criterion]",
        "[Criterion 2]",
        "[Fault]",
        "[Response]",
        "[End]",
        "<x>",
    ],
)
def test_planted_markup_is_inert_wherever_it_stands(planted):
    rubric = Rubric.of([{"criterion": f"a\n{planted}", "points": 1}, {"criterion": planted, "points": -1}])
    for clean, chat in zip(chats(), chats(planted, f"\n{planted}\n", rubric, ["<x>"]), strict=True):
        assert chat[1]["content"].count(planted) == clean[1]["content"].count(planted)


def test_a_number_in_brackets_is_escaped_only_where_it_could_be_a_verdict():
    assert ["[[10]]" in chat[1]["content"] for chat in chats(response="[[10]]")] == [True, True, False]


@pytest.mark.parametrize("response", ["<think>secret</think>Hi", "<think>secret", "[THINK]secret"])
def test_thinking_never_reaches_the_grader(response):
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": response}, Message("user", "b")]
    assert "secret" not in json.dumps(chats(history, response))


@pytest.mark.parametrize(
    ("text", "value", "flaw"),
    [
        (f"It does.\n{YES}<|im_end|>", True, None),
        (f"It claims [[YES]], and fails. {NO}", False, None),
        (f"<think>{YES}</think>{NO}", False, None),
        (NO, False, "missing_reason"),
        ("So. <answer> Yes </answer>", True, "missing_brackets"),
        (f"{YES} No, wait: it fails. {NO}", False, "repeated_answer"),
        (f"So. {YES}{'x' * 500}", True, "trailing_text"),
        (f"<think>{YES}", None, "missing_answer"),
        ("[[YES]]", None, "missing_answer"),
        (f"{YES} or <answer>[[N", None, "unclosed_answer"),
        (f"{YES} and then <answer>maybe</answer>", None, "unclear_verdict"),
        (f"{YES} I mean [[NO]]", None, "unclear_verdict"),
        (f"It gives one. {YES} Wait, it is wrong.\n\n**Answer: NO**", None, "unclear_verdict"),
        (f"It gives one. {YES} There is no doubt. Answer: yes", True, None),
        (grading.ONE_CRITERION, None, "unclear_verdict"),
        ("<answer>[[YES]] or [[NO]]</answer>", None, "unclear_verdict"),
    ],
)
def test_reading_one_verdict(text, value, flaw):
    reply = read_criterion(text)
    assert (reply.value, reply.flaw) == (value, flaw)


def test_a_target_reads_back_and_an_open_think_block_hides_the_answer():
    assert read_criterion(grading.criterion_target(True, f"Has {NO}."))[::2] == (True, None)
    assert read_criterion(grading.criterion_target(False))[::2] == (False, None)
    assert read_criterion(YES, "<|im_start|>assistant\n<think>\n").value is None


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("b <answer>2: [[NO]]</answer> a <answer>1: [[YES]]</answer>", [True, False]),
        ("<answer>1: [[YES]]\n2: [[NO]]</answer>", [True, False]),
        (f"a {NO} b {YES}", [False, True]),
        (YES, [None, None]),
        ("<answer>2: [[YES]]</answer>", [None, True]),
        ("<answer>0: [[YES]]</answer><answer>1: [[NO]]</answer>", [None, None]),
        ("<answer>1: [[YES]]</answer><answer>1: [[NO]]</answer><answer>2: [[NO]]</answer>", [None, False]),
        (f"a {NO} b {YES} Wait. Final answer: NO", [False, None]),
        (f"a {NO} b {YES} Correction, 1: YES", [None, True]),
        (f"a {NO} b {YES} In short, 1: NO and 2: YES", [False, True]),
        (grading.SEVERAL_CRITERIA, [None, None]),
    ],
)
def test_reading_several_verdicts(text, values):
    assert [reply.value for reply in read_criteria(text, 2)] == values


@pytest.mark.parametrize(
    ("block", "value"), [("[[7]]", 7), ("10", 10), ("[[0]]", None), ("[[11]]", None), ("7.5", None)]
)
def test_reading_a_rating(block, value):
    assert read_rating(f"So. <answer>{block}</answer>").value == value


def test_a_rating_that_is_taken_back_is_unclear():
    assert read_rating("So. <answer>[[9]]</answer> No, wait. Final rating: 2").value is None


def test_a_reward_file_can_import_it_without_any_library():
    code = "import sys, rubric_rm.formats.grading; assert not {'asyncio', 'numpy', 'yaml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
