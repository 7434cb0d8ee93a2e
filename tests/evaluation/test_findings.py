"""Each fault is named for a scripted judge that has it, and a sound judge is left alone."""

import json
import random
from collections import Counter

import pytest

from rubric_rm import Failure
from rubric_rm.analysis.diagnosis import Choice, diagnose
from rubric_rm.clients import Completion
from rubric_rm.evaluation import evaluate
from tests.evaluation.conftest import write_lines
from tests.scripted_server import ScriptedServer, judgment

KINDS = {
    "collapse": "collapsed to one letter",
    "position": "position bias",
    "length": "length bias",
    "longer": '"the longer wins"',
    "chance": "no better than chance",
    "reversed": "worse than chance",
    "truncation": "truncated",
    "rubric": "one rubric for every prompt",
    "overconfidence": "overconfident",
    "unparsable": "no verdict that the format can read",
}


def lengths_vary(count, longer_wins=0.5):
    def row(n):
        good, bad = ("answer " * 9, "answer") if n < longer_wins * count else ("answer", "answer " * 9)
        return {"prompt": f"question {n}", "chosen": f"good {n} {good}", "rejected": f"poor {n} {bad}"}

    return [row(n) for n in range(count)]


def judge(accuracy=0.85, *, first=0, longer=0, cut=0, garbled=0, rubric=None, confidence=None, seed=0):
    """Right on a share of the pairs, unless one of its faults, each with its own probability, takes over."""

    def script(call):
        a, b = call.responses
        number = int(a.split()[1])
        is_right, *draws = (random.Random(f"{seed} {number} {n}").random() for n in range(5))
        picks_a = a.startswith("good") == (is_right < accuracy)
        picks_a = True if draws[0] < first else len(a) > len(b) if draws[1] < longer else picks_a
        if draws[2] < cut:
            return Completion(text="<rubric>Is", failure=Failure.TRUNCATED)
        text = judgment("BA"[picks_a], rubric or f"Answers question {number} correctly.")
        probability = confidence and (confidence if picks_a else 1 - confidence)
        return Completion(text="Hm." if draws[3] < garbled else text, chance_of_a=probability)

    return script


def kinds(findings):
    named = [next(kind for kind, words in KINDS.items() if words in finding[:100]) for finding in findings]
    assert all(any(sign.isdigit() for sign in finding) and ". " in finding for finding in findings)
    return set(named)


@pytest.mark.parametrize(
    ("script", "longer_wins", "expected"),
    [
        (judge(), 0.5, set()),
        (judge(confidence=0.85), 0.65, set()),
        (judge(0.8), 0.1, set()),
        (judge(1), 1, set()),
        (judge(first=1), 0.5, {"collapse"}),
        (judge(first=0.35), 0.5, {"position"}),
        (judge(longer=0.4), 0.5, {"length"}),
        (judge(longer=1), 0.7, {"length", "longer"}),
        (judge(longer=1), 0, {"length", "longer"}),
        (judge(0.7), 0.75, {"longer"}),
        (judge(0.5), 0.2, {"chance"}),
        (judge(0.15), 0.5, {"reversed", "longer"}),
        (judge(cut=0.1), 0.5, {"truncation"}),
        (judge(garbled=0.15), 0.5, {"unparsable"}),
        (judge(rubric="Is helpful."), 0.5, {"rubric"}),
        (judge(confidence=0.99), 0.5, {"overconfidence"}),
    ],
)
def test_each_fault_is_named_and_no_other(script, longer_wins, expected, score):
    assert kinds(score(lengths_vary(200, longer_wins), script).findings) == expected


def test_a_judge_that_only_counts_characters_is_known_by_a_dozen_pairs(score):
    assert kinds(score(lengths_vary(12, 0.75), judge(longer=1)).findings) == {"length", "longer"}


def test_a_given_rubric_for_all_prompts_is_no_fault(score):
    assert not score(lengths_vary(30), judge(1, rubric="Is helpful."), rubric="Is helpful.").findings


@pytest.mark.parametrize("both_orders", [True, False])
def test_false_alarms_are_rare_at_every_size(both_orders):
    """The judge is right 85% of the time, errs alike on the pairs of one prompt, and sometimes flips with the order."""
    generator, alarms, trials = random.Random(0), Counter(), 200
    for prompts in (5, 10, 20, 50, 200):
        for _ in range(trials):
            choices = []
            for prompt in range(prompts):
                skill = generator.betavariate(3.4, 0.6)
                for _ in range(generator.choice((1, 1, 3))):
                    right, longer = generator.randrange(2), generator.randrange(2)
                    for swap in range(1 + both_orders):
                        picked = right ^ (generator.random() > skill)
                        choices.append(Choice(prompt, picked ^ swap, right ^ swap, longer ^ swap))
            alarms[prompts] += bool(diagnose(choices))
    assert max(alarms.values()) <= 0.03 * trials, alarms


def test_the_commands_open_with_the_findings(rubric_rm, tmp_path):
    data = write_lines(tmp_path / "pairs.jsonl", lengths_vary(12))
    with ScriptedServer(lambda call: judge(first=1)(call).text) as server:
        shown = rubric_rm("eval", data, "--judge", server.url, "--out", tmp_path / "run").stdout
    (finding,) = json.loads(rubric_rm("report", tmp_path / "run", "--json").stdout)["findings"]
    assert shown.startswith(finding) and "24 of its 24 verdicts are A" in finding


def test_a_served_judge_gets_remedies_that_need_no_training(score, tmp_path):
    rows, script = lengths_vary(200), judge(first=0.3, longer=0.5)
    with ScriptedServer(lambda call: script(call).text) as server:
        served = evaluate(write_lines(tmp_path / "pairs.jsonl", rows), server.url, tmp_path / "run").findings
    assert {finding.code for finding in served} == {"position_bias", "length_bias"}
    assert all("rubric-rm tune" in finding.remedy and "rain it" not in finding for finding in served)
    assert "guideline:FILE" in served[1] and "--rubric" in served[1]
    assert all("rain it" in finding.remedy for finding in score(rows, script).findings)
