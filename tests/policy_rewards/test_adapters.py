import asyncio
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from rubric_rm import RubricRMError
from rubric_rm.adapters import trl
from rubric_rm.policy_rewards import CohortJudge, PolicyRewardConfig, Verifier
from tests.conftest import REPOSITORY
from tests.policy_rewards.test_verifier import contains_reference
from tests.scripted_server import error, grades_by_digit, judgment, prefers_longer
from tests.serving.running import Served

VERL = runpy.run_path(str(REPOSITORY / "reward_functions/verl_compute_score.py"))
ONE_RANK = """
import json, sys, torch.distributed as distributed
from rubric_rm import Judge
from rubric_rm.adapters.trl import cohort_reward
from rubric_rm.policy_rewards import CohortJudge

url, store, rank, rows = sys.argv[1], sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4])
distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
prompts, completions = zip(*rows)
print(cohort_reward(CohortJudge(Judge.load(url, format="genrm")))(prompts=prompts, completions=completions))
distributed.destroy_process_group()
"""


def chat(role, text):
    return [{"role": role, "content": text}]


def test_trl_judge_and_verifier_rewards(scripted):
    logged = {}
    batch = {"prompts": [chat("user", "Q")] * 2, "log_metric": logged.__setitem__, "trainer_state": None}
    outputs = [chat("assistant", text) for text in (judgment("A"), "[[A]]")]
    assert trl.judge_reward()(completions=outputs, winner=["model_a"] * 2, **batch) == [1, -1]
    assert logged["judge/format"] == 0.5
    with pytest.raises(RubricRMError, match="no column 'winner'"):
        trl.judge_reward()(completions=outputs, **batch)

    _, judge = scripted(lambda call: "Hmm" if "?" in str(call.body["messages"][1]) else contains_reference(call))
    reward = trl.verifier_reward(Verifier(judge, PolicyRewardConfig(genrm_parse_retries=0)), column="answer")
    assert reward(prompts=["Q"] * 3, completions=["7", "8", "?"], answer=["7"] * 3) == [1, 0, None]


def test_reasoning_that_the_template_opened_stays_private(scripted):
    server, judge = scripted(contains_reference)
    batch = {"prompts": [chat("user", "Q")] * 2, "reference": ["7"] * 2}
    outputs = [chat("assistant", text) for text in ("maybe 7, but", "maybe 8</think>7")]
    assert trl.verifier_reward(Verifier(judge), opens_think=True)(completions=outputs, **batch) == [0, 1]
    assert "maybe" not in str(server.calls)


def test_trl_cohorts_of_one_repeated_prompt_stay_apart(scripted):
    _, judge = scripted(prefers_longer)
    reward = trl.cohort_reward(CohortJudge(judge, PolicyRewardConfig(num_rollouts_per_prompt=2)))
    assert reward(prompts=["Q"] * 4, completions=["a", "aa", "aaa", "aaaa"]) == [1, 5, 1, 5]
    with pytest.raises(RubricRMError, match=r"red\.png"):
        reward(prompts=["Q"] * 2, completions=["a", "aa"], images=[["red.png"]] * 2)


@pytest.mark.slow
def test_trl_cohorts_may_span_processes(scripted, tmp_path):
    server, _ = scripted(grades_by_digit)
    slices = [[["P", "1"], ["P", "2"], ["Q", "3"]], [["Q", "4"], ["R", "5"], ["R", "2"]]]
    command = [sys.executable, "-c", ONE_RANK, server.url, str(tmp_path / "store")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank), json.dumps(rows)], stdout=subprocess.PIPE, text=True, env=environment)
        for rank, rows in enumerate(slices)
    ]
    assert [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks] == [[1, 2, 3], [4, 5, 2]]
    assert len(server.calls) == 6


@pytest.mark.slow
def test_a_real_grpo_trainer_takes_a_step_on_all_three_rewards(scripted, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    server, judge = scripted(prefers_longer)
    checking, checker = scripted(
        lambda call: error(500) if call is checking.calls[0] else "Judgment: Correct", retries=0
    )
    verify, verified = trl.verifier_reward(Verifier(checker, PolicyRewardConfig(outage_timeout_s=0))), []

    def verifier(**batch):
        verified.extend(verify(**batch))
        return verified

    rewards = [trl.cohort_reward(CohortJudge(judge)), verifier, trl.judge_reward()]
    rows = [{"prompt": chat("user", f"Say {n}"), "reference": "e", "winner": "model_a"} for n in range(2)]
    settings = GRPOConfig(
        output_dir=str(tmp_path),
        **{"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 12},
        **{"learning_rate": 1e-3, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"},
    )
    trainer = GRPOTrainer(
        model=str(tiny_model), reward_funcs=rewards, args=settings, train_dataset=Dataset.from_list(rows)
    )
    before = [weights.detach().clone() for weights in trainer.model.parameters()]
    trainer.train()
    assert not any(old.equal(new) for old, new in zip(before, trainer.model.parameters(), strict=True))
    logs = trainer.state.log_history[0]
    assert len(server.calls) == 8
    assert (logs["rewards/rubric_rm_cohort/mean"], logs["rewards/rubric_rm_judge/mean"]) == (3, -1)
    assert logs["rewards/rubric_rm_cohort/std"] > 0 == logs["cohort/failure_rate"]
    assert logs["verifier/failure_rate"] == 1 / 8 and 0 not in verified and None not in verified, (
        "None would count as 0"
    )


def test_verl_judge_and_verifier_scores(scripted):
    sample = {"data_source": "mine", "extra_info": {"prompt": np.array(chat("user", "Q"))}}
    assert VERL["judge_score"](solution_str=judgment("B"), ground_truth="model_b", **sample)["score"] == 1
    assert VERL["judge_score"](solution_str="B", ground_truth="model_a", format="direct", **sample)["score"] == -1
    hosted = {"reward_router_address": scripted(contains_reference)[0].url[7:-3], "reward_model_tokenizer": None}
    call = VERL["verifier_score"](solution_str="It is 8", ground_truth=np.array(["7", "8"]), **sample, **hosted)
    assert asyncio.run(call)["score"] == 1
    with pytest.raises(RubricRMError, match="extra_info"):
        asyncio.run(VERL["verifier_score"](solution_str="8", ground_truth="8", extra_info={}, **hosted))


def test_verl_cohorts_are_gathered_by_the_server(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("RUBRIC_RM_SERVE_TOKEN", "a token of some length")
    with Served(scripted(grades_by_digit)[0].url, tmp_path, num_rollouts_per_prompt=2) as served:

        async def score_all():
            info = ({"prompt": "Q", "index": index, "rubrics": ["Unused by genrm"]} for index in (0, 1, 0, 1))
            calls = (VERL["cohort_score"](solution_str=text, extra_info=next(info), url=served.url) for text in "1254")
            return await asyncio.gather(*calls)

        assert [result["score"] for result in asyncio.run(score_all())] == [1, 2, 5, 4]


def test_a_judge_earns_nothing_for_a_verdict_inside_thinking_that_the_template_opened():
    draft, parts = "Seven eights are 56. <answer>[[A]]</answer>", chat("user", [{"type": "text", "text": "Q"}])
    for opens_think, reward in ((False, 1), (True, -1)):
        judge = trl.judge_reward("reasoning", opens_think=opens_think)
        assert judge(prompts=[parts], completions=[draft], winner=["model_a"]) == [reward]
        assert VERL["judge_score"](draft, "model_a", format="reasoning", opens_think=opens_think)["score"] == reward


def test_thinking_that_trl_has_moved_to_its_own_field_is_not_opened_again():
    outputs = [[{"role": "assistant", "reasoning_content": "Hm.", "content": text}] for text in (judgment("A"), "")]
    reward = trl.judge_reward(opens_think=True)
    assert reward(prompts=[chat("user", "Q")] * 2, completions=outputs, winner=["model_a"] * 2) == [1, -1]


def test_verl_reads_a_rendered_prompt_as_trl_does(scripted):
    server, judge = scripted(contains_reference)
    prompt, outputs = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n", ["maybe 7", "maybe</think>7"]
    calls = (VERL["verifier_score"](text, "7", {"prompt": prompt, "image": 17}, judge=server.url) for text in outputs)
    by_trl = trl.verifier_reward(Verifier(judge))(prompts=[prompt] * 2, completions=outputs, reference=["7"] * 2)
    assert [asyncio.run(call)["score"] for call in calls] == by_trl == [0, 1]
    assert len({call.shown for call in server.calls}) == 1


@pytest.mark.parametrize("format", ["evidence", "classify"])
def test_verl_checks_no_quote_without_the_prompt(format):
    with pytest.raises(RubricRMError, match="extra_info"):
        VERL["judge_score"](judgment("A"), "model_a", format=format)
