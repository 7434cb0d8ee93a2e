"""A policy trained in OpenRLHF against a judge, by each route."""

import asyncio
import json
import os
import re
import zlib
from types import SimpleNamespace

import psutil
import pytest
import torch

from rubric_rm import Judge, RubricRMError
from rubric_rm.core.transcripts import conversation_of
from rubric_rm.formats.registry import get_format, read_format, write_format
from rubric_rm.policy_rewards import CohortJudge
from rubric_rm.runs.history import read_metrics, read_rollouts
from rubric_rm.training import train
from rubric_rm.training.plan.flags import read_flags
from rubric_rm.training.plan.planning import completed
from rubric_rm.training.plan.settings import gpus_needed, resolve_settings
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedServer, error, grades_by_digit, judgment, prefers_longer
from tests.serving.running import Served
from tests.training.launch.processes import Watched
from tests.training.launch.test_real_runs import LOOPBACK, SCRIPTS, TRAIN, weights_differ

SHORT = ["--rollout.max_new_tokens", "20", "--actor.adam.lr", "1e-3", "--actor.lr_warmup_ratio", "0"]
TOKEN = "a-secret/of:some@length"


@pytest.fixture
def prompts(tmp_path):
    """Twelve rows of only two prompts."""
    rows = [{"prompt": f"Say hello {number % 2}", "reference": ["Hello", "Hi"]} for number in range(12)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "prompts.jsonl"


@pytest.fixture
def coin_judge(tiny_model, tmp_path):
    """The tiny model, taught to answer any text with A or B and stop."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    opening = "<|im_end|>\n<|im_start|>assistant\n"
    endings = torch.tensor([tokenizer(f"{opening}{letter}<|im_end|>")["input_ids"] for letter in "ABAB"])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(80):
        rows = torch.cat([torch.randint(3, len(tokenizer), (4, 100)), endings], dim=1)
        model(rows, labels=rows.masked_fill(torch.arange(rows.shape[1]) < rows.shape[1] - 2, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    write_format(get_format("direct"), tmp_path / "judge")
    return tmp_path / "judge"


def cohorts_of(run):
    return [cohort["samples"] for step in read_metrics(run) for cohort in read_rollouts(run, step["step"])]


def test_the_executor_keeps_equal_prompts_apart_however_many_wait(tiny_model):
    from transformers import AutoTokenizer

    from rubric_rm.training.cohort_executor import CohortExecutor

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def engine(group):
        digits = iter("1524")

        async def generate(*_, **__):
            digit = next(digits)
            await asyncio.sleep(int(digit) / 100)
            tokens = tokenizer(f"<think>secret</think>{digit} of {group}<|im_end|>")["input_ids"]
            return SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens, finish_reason="stop", logprobs=None)])

        return SimpleNamespace(generate=generate)

    async def roll_out(executor, group):
        shared = ("Hi", "", SimpleNamespace(max_tokens=50, logprobs=None), 100, tokenizer, engine(group))
        return [output["reward"] for output in await asyncio.gather(*(executor.execute(*shared) for _ in range(4)))]

    async def roll_out_all(executor):
        return await asyncio.gather(*(roll_out(executor, group) for group in range(64)))

    with ScriptedServer(grades_by_digit) as server, Judge.load(server.url, format="genrm") as judge:
        assert asyncio.run(roll_out_all(CohortExecutor(CohortJudge(judge)))) == [[1, 5, 2, 4]] * 64
    assert len(server.calls) == 256 and all(a[1:] == b[1:] for a, b in (call.responses for call in server.calls))
    assert "secret" not in str(server.calls)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("policy_grpo", "", "needs --judge"),
        ("policy_grpo", "--judge nowhere/at/all", "is not a folder"),
        ("policy_grpo", "--judge MODEL --judge.answer_bonnus 1", "Did you mean `answer_bonus`"),
        ("policy_grpo", "--judge MODEL --judge.format rubrik", "no format 'rubrik'"),
        ("policy_grpo", "--remote_rm_url http://me:hush@127.0.0.1:1/get_reward", "holds a secret"),
        ("policy_grpo", "--remote_rm_url http://127.0.0.1:1/get_reward?token=hush", "holds a secret"),
        ("policy_grpo", "--remote_rm_url http://127.0.0.1:$PORT/get_reward", "is malformed"),
        ("policy_grpo", "--judge MODEL --judge MODEL", "given twice"),
        ("policy_grpo", "--judge MODEL --audit.judge MODEL", "needs held-out prompts"),
        ("policy_grpo", "--judge MODEL --audit.stop", "--audit.judge: Field required"),
        ("policy_grpo", "--judge MODEL --audit.judge MODEL --audit.rubrik x", "--audit.rubrik: .* --audit.rubric"),
        ("policy_grpo", "--judge MODEL AUDIT --eval.steps 3 --ckpt.save_steps 2", "a multiple of --ckpt.save_steps"),
        ("policy_grpo", "--judge MODEL AUDIT --audit.rubric nowhere.txt", "audit failed.*nowhere.txt"),
        ("policy_grpo", "--judge MODEL --eval.dataset nowhere.jsonl", "nowhere.jsonl"),
        ("policy_dapo_verifier", "--judge MODEL --data.label_key false", "line 1: The reference is ''"),
    ],
)
def test_the_preflight_refuses(recipe, flags, message, tiny_model, prompts, tmp_path):
    flags = flags.replace("AUDIT", f"--audit.judge MODEL --eval.dataset {prompts}").replace("MODEL", str(tiny_model))
    with pytest.raises(RubricRMError, match=message) as refusal:
        train(recipe, model=tiny_model, data=prompts, out=tmp_path / "run", flags=flags.split(), dry_run=True)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("flag", ["judge", "audit.judge"])
@pytest.mark.parametrize("url", ["http://me:hush@127.0.0.1:1/v1", "http://127.0.0.1:1/v1, http://127.0.0.1:2?key=hush"])
def test_a_judges_url_with_a_secret_is_refused_also_where_no_judge_is_tried(flag, url):
    """`completed` is all that a job for another machine, or one that is submitted by hand, is sure to pass."""
    with pytest.raises(RubricRMError, match=f"in --{flag} holds a login or a query") as refusal:
        completed("ppo", {"judge": ["model"], flag: [url]}, "cpu", (), print)
    assert "hush" not in str(refusal.value)


def test_the_held_out_rows_are_checked_before_the_run(tiny_model, prompts, tmp_path):
    options = {"model": tiny_model, "data": REPOSITORY / "docs/examples/answers.jsonl", "out": tmp_path / "run"}
    flags = ["--judge", str(tiny_model), "--eval.dataset", str(prompts)]
    with pytest.raises(RubricRMError, match=r"prompts\.jsonl.*rubrics"):
        train("policy_criteria", flags=flags, dry_run=True, **options)


def test_gyms_file_sizes_the_pool_from_a_machine_without_vllm(tiny_model, greetings, tmp_path):
    flags = ["--judge", str(tiny_model), "--judge.config", str(REPOSITORY / "tests/cases/genrm_compare.yaml")]
    options = {"model": tiny_model, "data": greetings, "out": tmp_path / "run", "device": "gpu", "dry_run": True}
    command = train("policy_grpo", flags=flags, **options).command
    settings = resolve_settings("ppo", read_flags("ppo", command[command.index("rubric_rm.train_ppo_ray") + 1 :]))
    assert gpus_needed(settings) == {"actor": 4, "judge": 8}


def test_the_preflight_compares_the_servers_cohort_size(tiny_model, prompts, tmp_path):
    with ScriptedServer() as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=8) as served:
        flags = ["--remote_rm_url", f"{served.url}/get_reward"]
        with pytest.raises(RubricRMError, match="Start it with --cohort-size 4"):
            train("policy_grpo", model=tiny_model, data=prompts, out=tmp_path / "run", flags=flags, dry_run=True)
        flags += ["--rollout.n_samples_per_prompt", "8", "--eval.dataset", str(prompts), "--eval.steps", "1"]
        with pytest.raises(RubricRMError, match=r"--eval\.n_samples_per_prompt 8"):
            train("policy_grpo", model=tiny_model, data=prompts, out=tmp_path / "run", flags=flags, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_judge_rewards_from_its_own_pool_and_is_restarted(
    fault, coin_judge, tiny_model, prompts, tmp_path, rubric_rm
):
    out = tmp_path / "run"
    variables = {"MODEL": tiny_model, "JUDGE": coin_judge, "DATA": prompts, "OUT": out}
    command = [SCRIPTS / "policy_grpo.sh", *SHORT, "--judge.max_new_tokens", "4", "--judge.temperature", "0.7"]
    command += ["--algo.dynamic_filtering_enable", "false", "--judge.judge_request_timeout_s", "10"]

    def replicas():
        return [p for p in run.descendants if p.is_running() and " ".join(p.cmdline()).startswith("ray::JudgeReplica")]

    with Watched(command, tmp_path / "log", env={**os.environ, **{k: str(v) for k, v in variables.items()}}) as run:
        run.until(lambda: read_metrics(out))
        (replica,) = replicas()
        getattr(replica, fault)()
        assert run.finish() == 0, run.output
    assert run.survivors() == [] and run.listening <= LOOPBACK and not psutil.pid_exists(replica.pid)
    steps = read_metrics(out)
    assert len(steps) == 3 and all(step["judge_tokens"] > 0 and step["failure_rate"] < 1 for step in steps)
    assert {"tie_rate", "failure_rate", "judge_tokens"} <= steps[0]["trainer"].keys()
    rewards = [[sample["reward"] for sample in cohort] for cohort in cohorts_of(out)]
    assert any(len(set(cohort)) > 1 for cohort in rewards)
    assert weights_differ(tiny_model, out / "model")
    assert "Warning" not in run.output and read_format(out / "model") is None
    rubric_rm("report", out)
    rubric_rm("export", out, "--out", tmp_path / "policy")
    assert "It is a policy, not a judge" in (tmp_path / "policy/README.md").read_text()


@pytest.mark.slow
def test_rewards_come_over_http_and_no_log_shows_the_token(tiny_model, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("RUBRIC_RM_SERVE_TOKEN", TOKEN)
    out = tmp_path / "run"
    # A queue of one cohort refuses some requests, and OpenRLHF logs each refusal before it tries again.
    options = ["--cohort-size", "4", "--max-queue", "4"]
    with ScriptedServer(prefers_longer) as judge, Served(judge.url, tmp_path, *options, format="rubric") as served:
        command = [*TRAIN, "policy_grpo", "--model", tiny_model, "--data", prompts, "--out", out, *SHORT]
        with Watched([*command, "--remote_rm_url", f"{served.url}/get_reward"], tmp_path / "log") as run:
            assert run.finish() == 0, run.output
    assert "[User]\nSay hello" in judge.calls[0].shown and len(judge.calls) == 48
    assert {sample["reward"] for cohort in cohorts_of(out) for sample in cohort} == {1, 3, 5}
    assert weights_differ(tiny_model, out / "model")
    assert "429" in (out / "train.log").read_text()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"a-secret" not in written and "a-secret" not in str(run.command_lines)


@pytest.mark.slow
def test_a_run_that_filtering_cuts_short_says_so(tiny_model, prompts, tmp_path, rubric_rm):
    def ties_on_one_prompt(call):
        return judgment("A") if "Say hello 0" in call.shown else prefers_longer(call)

    out = tmp_path / "run"
    with ScriptedServer(ties_on_one_prompt) as judge:
        options = ["--model", tiny_model, "--data", prompts, "--out", out, "--judge", judge.url, *SHORT]
        done = rubric_rm("train", "policy_grpo", *options)
    assert len(cohorts_of(out)) <= 6
    assert f"so the run took {len(read_metrics(out))} of its 3 steps" in done.stdout + done.stderr


@pytest.mark.slow
def test_dapo_with_the_verifier_trains_until_an_outage_stops_it(tiny_model, prompts, tmp_path, rubric_rm):
    out = tmp_path / "run"
    # verl's layout, with references that a typed column would hold as timestamps.
    truth = {"ground_truth": ["2021-03-11", "2021-03-12"]}
    rows = [{"prompt": [{"role": "user", "content": f"Say hello {n % 2}"}], "reward_model": truth} for n in range(12)]
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def script(call):
        if read_metrics(out):
            return error(503, "the judge is gone", Retry_After=1000)
        return f"Think: so.\nJudgment: {'Incorrect' if zlib.crc32(str(call.body).encode()) % 2 else 'Correct'}"

    with ScriptedServer(script) as judge:
        flags = ["--judge", judge.url, "--judge.outage_timeout_s", "0", "--ckpt.save_steps", "1", "--ckpt.save_hf"]
        options = ["--model", tiny_model, "--data", prompts, "--out", out, *SHORT, "--train.num_episodes", "3"]
        message = rubric_rm("train", "policy_dapo_verifier", *options, *flags, ok=False).stderr
    assert "has given nothing usable" in message and "the judge is gone" in message
    assert weights_differ(tiny_model, out / "checkpoints/global_step1_hf")
    assert all({sample["reward"] for sample in cohort} == {0, 1} for cohort in cohorts_of(out))
    records = [json.loads(line) for file in (out / "verifier").iterdir() for line in file.read_text().splitlines()]
    assert {record["GRM_score"] for record in records} == {0, 1, None}, "the outage must leave no score"
    assert records[0]["references"] == truth["ground_truth"]


@pytest.mark.slow
def test_a_scalar_model_in_the_pool_pays_what_transformers_gives(tiny_reward_model, tiny_model, prompts, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    out, flags = tmp_path / "run", ["--judge", str(tiny_reward_model), *SHORT, "--data.max_samples", "4"]
    train("policy_grpo", model=tiny_model, data=prompts, out=out, flags=flags)
    assert weights_differ(tiny_model, out / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tiny_reward_model)
    tokenizer, checked = AutoTokenizer.from_pretrained(tiny_reward_model), 0
    for cohort in read_rollouts(out, 1):
        asked = [turn._asdict() for turn in conversation_of(cohort["prompt"]) if turn.role == "user"]
        for sample in (sample for sample in cohort["samples"] if re.fullmatch(r"\s*[^\s<][^<]*", sample["completion"])):
            chat = [*asked, {"role": "assistant", "content": sample["completion"].strip()}]
            tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
            assert sample["reward"] == pytest.approx(model(**tokens).logits.item(), abs=1e-4)
            checked += 1
    assert checked >= 4
