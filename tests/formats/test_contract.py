"""What every format must do. A format added to `builtin.FORMATS` is tested here without further work."""

import json
import runpy
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings

from rubric_rm import Failure, RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.rewards.openrlhf import shipped_reward_files
from rubric_rm.rewards.scoring import WINNER_LABELS
from tests.formats.examples import EVERY_FORMAT, MARKUP, MULTI_TURN, PAIR, chatml, hostile_pairs, hostile_text

every_format = pytest.mark.parametrize("format", EVERY_FORMAT.values(), ids=EVERY_FORMAT)


@cache
def reward_file(name):
    return runpy.run_path(str(shipped_reward_files()[name]))["reward_func"]


def reward(format, pair, completion):
    prompt = chatml(format, pair)
    return reward_file(format.reward)([prompt + completion], [prompt], [WINNER_LABELS[pair.winner]])["rewards"]


def check_target(format, pair):
    target = format.target(pair)
    judgment = format.parse(target, chatml(format, pair), strict=True)
    assert (judgment.verdict, judgment.flaw, judgment.text) == (pair.winner, None, target)
    assert reward(format, pair, target + "<|im_end|>") == 1


@every_format
@pytest.mark.parametrize("pair", [PAIR, MULTI_TURN], ids=["single-turn", "multi-turn"])
def test_target_earns_the_full_reward_and_swapping_flips_it(format, pair):
    check_target(format, pair)
    check_target(format, pair.swapped())
    assert format.parse(format.target(pair.swapped())).verdict == "B"
    assert reward(format, pair.swapped(), format.target(pair)) == -1
    assert format.messages(pair) != format.messages(pair.swapped())


@settings(deadline=None, max_examples=150)
@given(hostile_pairs)
def test_no_pair_breaks_a_target_or_is_paid_for_by_itself(pair):
    for format in EVERY_FORMAT.values():
        check_target(format, pair)
        assert reward(format, pair, "<|im_end|>") == -1
        assert format.messages(pair) == format.messages(replace(pair, winner=None))


@settings(deadline=None, max_examples=100)
@given(hostile_text)
def test_judged_text_adds_no_markup(text):
    for format in EVERY_FORMAT.values():
        plain, hostile = (chatml(format, PAIR.of(content, content, content)) for content in ("", text))
        assert [hostile.count(mark) for mark in MARKUP] == [plain.count(mark) for mark in MARKUP]


@settings(deadline=None, max_examples=200)
@given(hostile_text, hostile_text)
def test_any_output_gives_a_verdict_or_a_failure(text, prompt):
    for format in EVERY_FORMAT.values():
        target = format.target(PAIR)
        for output in (text, target + text, target.replace("</eval>", text + "</eval>")):
            flexible, strict = format.parse(output, prompt), format.parse(output, prompt, strict=True)
            assert flexible.verdict in ("A", "B") or (flexible.failure is Failure.UNPARSABLE and flexible.flaw)
            assert strict.verdict == flexible.verdict
            assert flexible.well_formed or not strict.well_formed


@every_format
def test_a_target_cut_short_or_only_thought_loses(format):
    target = format.target(PAIR)
    assert {reward(format, PAIR, target[:end]) for end in range(len(target))} == {-1}
    judgment = target.rpartition("</think>")[2]
    assert reward(format, PAIR, f"<think>{judgment}") == reward(format, PAIR, f"<think>{judgment}</think>") == -1
    assert reward(format, PAIR, f"<think>B, or perhaps <answer>[[B]]</answer>?</think>{judgment}") == 1


@every_format
def test_a_target_needs_a_label(format):
    with pytest.raises(RubricRMError, match="labelled pair"):
        format.target(replace(PAIR, winner=None))


@every_format
def test_the_record_restores_the_format(format, tmp_path):
    write_format(format, tmp_path)
    assert read_format(tmp_path) == get_format(str(tmp_path)) == format


def test_released_prompts_keep_their_hashes():
    assert get_format("rubric").prompt_hash == "6023bebe32ac652e"
    assert get_format("rubric-compact").prompt_hash == "831b8cec73d9fd01"


def test_published_outputs_parse_to_their_recorded_verdicts(shared_data):
    files = (shared_data / "judge_outputs").glob("*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    assert len(rows) >= 7
    for row in rows:
        parser = "classify" if "Instruct" in row["source"] else "reasoning"
        for format in (get_format(parser), EVERY_FORMAT[f"custom-{parser}"]):
            judgment = format.parse(row["text"])
            assert judgment.verdict == row["verdict"]
            assert judgment.flaw == ("repeated_answer" if row["text"].count("</answer>") == 2 else None)
            assert judgment.reasoning
