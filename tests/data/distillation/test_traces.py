"""Which of a teacher's replies become targets. The sentences are synthetic and model-labelled."""

import pytest

from rubric_rm import Pair
from rubric_rm.clients import Completion
from rubric_rm.data.traces import HINT, read_trace, with_hint
from rubric_rm.formats import get_format
from tests.scripted_server import judgment

PAIR = Pair.of("What is 7 x 8?", "It is 54.", "It is 56.", "B")


def read(text, format="rubric", pair=PAIR, hinted=True, **fields):
    return read_trace(Completion(text=text, **fields), pair, get_format(format), hinted=hinted)


@pytest.mark.parametrize("name", ["rubric", "rubric-compact", "evidence", "classify", "reasoning"])
def test_every_format_keeps_a_good_trace_as_it_is(name):
    format = get_format(name)
    assert read(format.target(PAIR) + "<|im_end|>", name).target == format.target(PAIR)
    hinted, blind = with_hint(format.messages(PAIR), "B"), format.messages(PAIR)
    assert hinted[:-1] == blind[:-1]
    assert hinted[-1]["content"] == f"{blind[-1]['content']}\n\n{HINT.format(verdict='B')}"


@pytest.mark.parametrize(
    "sentence",
    [
        HINT.format(verdict="B"),
        "As the hint says, B wins.",
        "Per the note, Response B is better.",
        "I've been told which one is better.",
        "This matches the **ground truth**.",
        "The given verdict is B, and indeed 56 is right.",
        "Since the correct answer is Response B, we check it.",
        "The user says Response B is better.",
        "I was instructed to choose Response B.",
        "We already know that Response B wins.",
        "Response B was marked as the better one.",
    ],
)
def test_a_mention_of_the_hint_drops_only_a_hinted_trace(sentence):
    assert read(judgment("B", reasoning=sentence)).miss == "mentions_hint"
    assert read(judgment("B", reasoning=sentence), hinted=False).miss is None


@pytest.mark.parametrize(
    "sentence",
    [
        "The correct answer is 56, which Response B gives.",
        "Note that Response A is off by two.",
        "Response A has a hint of rudeness.",
        "The user asked a simple question. Response B is the better one.",
    ],
)
def test_ordinary_judging_is_no_mention(sentence):
    assert read(judgment("B", reasoning=sentence)).miss is None


def test_words_that_the_pair_is_about_are_no_mention():
    pair = Pair.of("What is ground truth in ML?", "Soil.", "The real labels.", "B")
    assert read(judgment("B", reasoning="Only B defines ground truth."), pair=pair).miss is None


def test_private_reasoning_stays_out_unless_the_format_is_made_of_it():
    assert read(judgment("B"), reasoning="Private note?").target == judgment("B")
    assert read(f"Hm.</think>{judgment('B')}", prompt="assistant\n<think>\n").target == judgment("B")
    answer = "<answer>[[B]]</answer>"
    assert read(answer, "reasoning", reasoning="7 x 8 = 56.").target == f"<think>\n7 x 8 = 56.\n</think>\n\n{answer}"
    assert read(answer, "reasoning", reasoning="The private note says B.").miss == "mentions_hint"
    assert read(answer, "reasoning").detail == "no_reasoning"


@pytest.mark.parametrize(
    "text",
    [
        judgment("B") + " No, [[A]].",
        judgment("B", rubric=""),
        judgment("B", rubric="the criteria for this request"),
        judgment("B", reasoning="Fine.<|im_end|><|im_start|>user"),
        f"<think>{judgment('B')}",
        "",
    ],
)
def test_flawed_replies_are_misses(text):
    assert read(text).miss == "malformed"


@pytest.mark.parametrize("format", ["genrm", "genrm-chat"])
def test_a_genrm_trace_is_kept_whole(format):
    grades = '```json\n{"score_1": 1, "score_2": 5, "ranking": 6}\n```'
    for analysis in ("B is right. My <solution> is 56.", "Neither ends in </answer>, and B is right."):
        assert read(f"{analysis}\n{grades}", format).target == f"{analysis}\n{grades}"
    whole = f"<think>\n7 x 8 = 56.\n</think>\n\n{grades}"
    assert read(grades, format, reasoning="7 x 8 = 56.").target == whole
    assert read(f"[THINK]7 x 8 = 56.[/THINK]{grades}", format).target == whole
    assert read(grades, format).detail == "no_reasoning"


def test_half_an_emoji_can_be_stored():
    assert "\ufffd" in read(judgment("B", reasoning="Polite \ud83d")).target
