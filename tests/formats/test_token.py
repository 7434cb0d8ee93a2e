import hashlib
import json

import pytest

from rubric_rm.core.pair import Message, Prompt
from rubric_rm.formats.grading import GradedResponse, read_token, token_target


def test_the_wording_that_graders_were_trained_on_is_kept():
    chat = GradedResponse(Prompt.of("{prompt}"), [Message("assistant", "{response}")]).for_token("{criterion}")
    assert hashlib.sha256(json.dumps(chat).encode()).hexdigest()[:16] == "8f5d432372b28b36"


@pytest.mark.parametrize("met", [True, False])
def test_a_target_is_read_back(met):
    assert read_token(token_target(met)) is met


@pytest.mark.parametrize(
    ("text", "met"),
    [(" yes", True), ("NO.", False), ("<think>no</think>Yes", True), ("Not", None), ("Yesterday", None), ("", None)],
)
def test_only_a_whole_word_is_an_answer(text, met):
    assert read_token(text) is met
