"""`train --pilot`: real samples through OpenRLHF's executor, and the advice for figures that are set by hand."""

import json

import pytest

from rubric_rm import Pair, RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.rewards import make_reward_func
from rubric_rm.training import train
from rubric_rm.training.launch.advice import assess
from rubric_rm.training.plan.dataset import open_data
from tests.scripted_server import ScriptedServer, prefers_longer

FORMAT = get_format("rubric-compact")
SAYS = {letter: FORMAT.target(Pair.of("Say hello", "Hello, friend.", "Go away.", letter)) for letter in "AB"}


@pytest.fixture
def pilot(rubric_rm, greetings, tmp_path):
    def run(recipe, model, *flags):
        options = ["--model", model, "--data", greetings, "--out", tmp_path / "run", "--pilot", "16", "--json"]
        done = rubric_rm("train", recipe, *options, "--rollout.max_new_tokens", "80", *flags)
        assert not (tmp_path / "run").exists()
        result = json.loads(done.stdout)
        assert "as the pilot measured" in result["plan"]["assumptions"]
        assert 0 < result["plan"]["hours"][1] < 1.5 * result["plan"]["hours"][0]
        return result["pilot"]

    return run


@pytest.mark.slow
def test_a_pilot_tells_a_starting_model_from_its_cold_start(pilot, tiny_model, cold_start):
    before, after = (pilot("grpo_kl_free", model) for model in (tiny_model, cold_start / "model"))
    assert (before["advice"], before["well_formed"], before["groups_with_gradient"]) == ("cold_start", 0, 0)
    assert after["advice"] == "go_ahead" and after["samples"] == 64 and 0 < after["accuracy"] < 1
    example = after["example"]
    assert example["prompt"].endswith("<|im_start|>assistant\n") and "good guest" in example["prompt"]
    scored = make_reward_func()([example["prompt"] + example["output"]], [example["prompt"]], [example["label"]])
    assert example["reward"] == scored["rewards"]


@pytest.mark.slow
def test_a_policys_pilot_is_paid_by_its_judge(pilot, tiny_model):
    with ScriptedServer(prefers_longer) as judge:
        found = pilot("policy_grpo", tiny_model, "--judge", judge.url, "--rollout.max_new_tokens", "12")
    assert len(judge.calls) == 1 + 16 * 4 and found["groups_with_gradient"] > 0.5
    assert found["advice"] == "raise_limit" and found["well_formed"] is found["example"]["parse"] is None


@pytest.mark.slow
def test_a_pilot_flags_a_judge_that_has_learned_one_letter(pilot, rubric_rm, cold_start, greetings, tmp_path):
    rows = open_data(str(greetings), "train").parts[0][1].select_columns(["context_messages", "target"])
    (tmp_path / "a.json").write_text(json.dumps([row for row in rows if "[[A]]" in str(row["target"])]))
    options = ["--model", cold_start / "model", "--data", tmp_path / "a.json", "--out", tmp_path / "sft"]
    rubric_rm("train", "sft_traces", *options, "--adam.lr", "5e-3", "--train.max_epochs", "8")
    found = pilot("grpo_kl_free", tmp_path / "sft/model")
    assert found["advice"] == "collapsed" and found["verdict_a"] >= 0.95


def advice_for(write, *, cut=False, labels="AB", kept=None):
    """`write(label, place)` is the output of one of a prompt's four samples."""
    reward, cohorts = make_reward_func(), []
    for label in (labels * 16)[:16]:
        samples = []
        for text in (write(label, place) for place in range(4)):
            paid = reward([text], [""], [f"model_{label.lower()}"])
            facts = {"prompt": "", "label": f"model_{label.lower()}", "tokens": 9, "truncated": cut}
            facts["score"] = paid["rewards"]  # as for a reward file that returns no scores
            samples.append({**facts, "completion": text, "reward": paid["rewards"], "logs": paid["extra_logs"]})
        cohorts.append({"samples": samples})
    return assess(cohorts, FORMAT, kept=kept)


@pytest.mark.parametrize(
    ("write", "options", "advice", "said"),
    [
        (lambda label, place: SAYS["AB"[place % 2]], {}, "go_ahead", "100% of the groups"),
        (lambda label, place: SAYS["AB"[place % 2]], {"kept": (0, 1)}, "no_signal", "dynamic filtering drops"),
        (lambda label, place: SAYS["AB"[place % 2]], {"kept": (-1, 1)}, "go_ahead", "100% of the groups"),
        (lambda label, place: SAYS["B"], {}, "collapsed", "verdicts are B"),
        # Flaws give such a judge a gradient, and it has collapsed all the same.
        (lambda label, place: SAYS["A"] if place else "A", {}, "collapsed", "verdicts are A"),
        (lambda label, place: SAYS[label], {}, "no_signal", "harder rows"),
        (lambda label, place: SAYS["A"], {"labels": "A"}, "no_signal", "harder rows"),
        (lambda label, place: SAYS[label][:30], {"cut": True}, "raise_limit", "--rollout.max_new_tokens"),
        (lambda label, place: "<think>Let me see", {"cut": True}, "raise_limit", "100% of the outputs were cut"),
        (lambda label, place: "Hello, hello, hello", {"cut": True}, "cold_start", "no signal"),
    ],
)
def test_the_advice(write, options, advice, said):
    found = advice_for(write, **options)
    assert found.advice == advice and said in found.reason == found.lines()[-1]
    assert found.example["output"] in found.lines()


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("sft_traces", {"pilot": 4}, "is supervised"),
        ("grpo_kl_free", {"pilot": 0}, "--pilot is 0"),
    ],
)
def test_a_pilot_that_makes_no_sense(recipe, options, message, tiny_model, greetings, tmp_path):
    with pytest.raises(RubricRMError, match=message):
        train(recipe, model=tiny_model, data=greetings, out=tmp_path / "run", **options)
