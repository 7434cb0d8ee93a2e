"""The guides' commands run as they are written, and print what the guides show."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rubric_rm.cli.main import app
from tests.conftest import REPOSITORY
from tests.data import look_alikes
from tests.data.look_alikes import jsonl, parquet_bytes
from tests.evaluation.conftest import pairs
from tests.hub_stand_in import HubStandIn
from tests.runs.simulation import simulate
from tests.runs.test_report import record_run
from tests.scripted_server import ScriptedServer, judgment
from tests.test_docs import shell_lines
from tests.training.plan.test_recipes import script_arguments

# In the order in which a reader's folders come to exist.
GUIDES = """train-a-judge evaluate-a-judge tune-a-judge label-data grade-by-rubric train-a-policy judge-an-agent
reward-hacking train-a-writer-or-grader learn-from-criteria""".split()  # noqa: SIM905
# A real run takes up to a minute, so the other recipes get a dry run. A random model needs more training to learn.
TRAINED = {
    "demo_direct_sft": "--adam.lr 5e-3 --data.max_samples 384",
    "demo_direct_grpo": "--data.max_samples 32",
}
SIGNS = {"Makes an apology.": "sorry|apolog", "Gives thanks.": "thank|grateful", "Asks a question.": r"\?"}
SHARD = "data/train-00000-of-00001.parquet"


def judge_of_all_trades(call):
    """Writes a rubric, grades by a word, and prefers the longer response."""
    asked = call.body["messages"][1]["content"].splitlines()[1]
    rubric = f"Fits the request: {asked}"
    if found := re.search(r"\[Response\]\n(.*)\n\[Criterion\]\n(.*)\n", call.shown, re.DOTALL):
        is_met = re.search(SIGNS.get(found[2], "go away"), found[1], re.IGNORECASE)
        return f"I looked for it.\n<answer>[[{'YES' if is_met else 'NO'}]]</answer>"
    if not (found := re.search(r"\[Response A\]\n(.*)\n\[Response B\]\n(.*)\n\[End\]", call.shown, re.DOTALL)):
        return f"<rubric>{rubric}</rubric>"
    whole = judgment("A" if len(found[1]) >= len(found[2]) else "B", rubric, "It offers more detail.")
    return whole.partition("\n")[2] if len(call.body["messages"]) > 2 else whole


def guide(name):
    return (REPOSITORY / f"docs/guides/{name}.md").read_text()


def steps(text):
    """Each block of commands outside a part for GPUs, with the output that directly follows it."""
    text = re.sub(r"(?ms)^## On GPUs.*?(?=^## |\Z)", "", text)
    return re.findall(r"(?ms)^(```bash\n.*?^```\n)(?:\n```text\n(.*?)^```)?", text)


def parts(line):
    """The variables that a line sets, and its command."""
    words = shlex.split(line)
    variables = dict(word.split("=", 1) for word in takewhile(re.compile(r"[A-Z_]+=").match, words))
    return variables, words[len(variables) :]


def value_of(words, flag):
    return words[words.index(flag) + 1] if flag in words else ""


def with_flags(words, flags):
    for flag, value in zip(*[iter(shlex.split(flags))] * 2, strict=True):
        place = words.index(flag) if flag in words else len(words)
        words = [*words[:place], flag, value, *words[place + 2 :]]
    return words


def without_figures(text):
    """A guide's figures may come from a real model."""
    return " ".join(re.sub(r"[+-]?\d+(?:[.,]\d+)*", "0", text).split())


def invoke(words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def run_python(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words)
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Work in a folder that has what the guides use of a clone, on the CPU and with no cluster."""
    (tmp_path / "docs").mkdir()
    for name in ("docs/examples", "data_prep", "run_scripts", "reward_functions"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUBRIC_RM_DEVICE", "cpu")
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_every_guide_with_commands_is_run_here():
    names = {path.stem for path in REPOSITORY.glob("docs/guides/*.md")}
    assert {name for name in names if steps(guide(name))} == {*GUIDES, "reproduce-rm-r1"}


def write_the_readers_files(folder):
    """Those that the guides name and the reader would bring."""
    look_alikes.truthfulqa(folder / "TruthfulQA/data")
    battles = "".join(f"Question {n}?,Yes.,Yes it is.,old,new,{n % 3}\n" for n in range(24))
    (folder / "battles.csv").write_text(f"prompt,response_a,response_b,model_a,model_b,human\n{battles}")
    jsonl(folder / "answers.jsonl", [{"prompt": "It broke.", "response": text} for text in ("So sorry.", "Good.")])
    jsonl(folder / "held_out.jsonl", [{"prompt": "It broke."}, {"prompt": "It works."}])
    (folder / "rubric.yaml").write_text("- criterion: Makes an apology.\n  points: 1\n")
    (folder / "audit.txt").write_text("1. Makes an apology.")


@pytest.mark.slow
def test_the_cpu_commands_run_and_print_what_is_shown(rubric_rm, tiny_model, clone):
    def command(words):
        if value_of(words, "--judge") not in ("", "judges/tuned"):
            words = with_flags(words, f"--judge {server.url}")
        if words[0] == "answer":
            model = "judges/mine" if value_of(words, "--policy").startswith("runs/") else tiny_model
            words = with_flags(words, f"--policy {model} --max-new-tokens 8")
        if words[0] == "export" and not Path(words[1]).is_dir():  # it had only a dry run
            words[1] = "runs/judge"
        if words[0] != "train":
            return invoke(words)
        if not (model := value_of(words, "--model")) or not Path(model).is_dir():
            words = with_flags(words, f"--model {tiny_model}")
        if words[1] not in TRAINED:
            return invoke([*words, "--dry-run"])
        done = rubric_rm(*with_flags(words, TRAINED[words[1]]))
        return done.stdout + done.stderr

    def run(line):
        match parts(line):
            case _, ["rubric-rm", *words]:
                return command(words)
            case _, ["python", "data_prep/truthfulqa.py" as script, *words]:
                run_python([script, "TruthfulQA", *words])
            case variables, [script] if script.startswith("run_scripts/"):
                calls = "\n".join(script_arguments(Path(script).stem, clone, **variables)).split("-m\nrubric_rm\n")
                return "\n".join(command(call.splitlines()) for call in calls[1:])
            case _, words:
                assert words[0] == "export", f"Nothing here runs {line}"
        return ""

    write_the_readers_files(clone)
    with ScriptedServer(judge_of_all_trades, models=("o3",)) as server:
        for name in GUIDES:
            for seed, policy in enumerate(("runs/policy", "runs/earlier") if name == "reward-hacking" else ()):
                simulate(record_run(clone / policy, flags={"policy": "true"}), seed, "phrase")
            for block, shown in steps(guide(name)):
                printed = "\n".join(map(run, shell_lines(block)))
                for line in shown.splitlines():
                    assert line == "..." or without_figures(line) in without_figures(printed), printed

    results = """judges/mine/model.safetensors runs/judge/report.html evals/mine/report.html labels/tuned/pairs.jsonl
    grades/mine/grades.jsonl datasets/mended/dataset.json datasets/shop/dataset.json evals/writer/summary.json
    labels/battles/summary.json runs/policy/audit/report.html runs/criteria/pairs/dataset.json
    evals/judge/summary.json labels/after/summary.json"""
    assert [name for name in results.split() if not Path(name).is_file()] == []


@pytest.fixture
def hub(clone, monkeypatch):
    """A Hub with look-alikes of the training data and the benchmarks."""
    styled = [row | {"chosen": ["good"] * 3, "rejected": ["bad"] * 3, "domain": "chat"} for row in pairs(2)]
    card = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: filtered, path: rows.parquet}\n---\n"
    subset = parquet_bytes([row | {"subset": "alpacaeval-easy"} for row in pairs(4)])
    with HubStandIn() as hub:
        hub.connect(monkeypatch, clone)
        hub.add("Skywork/Skywork-Reward-Preference-80K-v0.2", {SHARD: parquet_bytes(look_alikes.skywork(120))})
        hub.add("Vezora/Code-Preference-Pairs", {SHARD: parquet_bytes(look_alikes.code_pairs(20))})
        hub.add("xinlai/Math-Step-DPO-10K", {SHARD: parquet_bytes(look_alikes.math_steps(10))})
        hub.add("allenai/reward-bench", {"README.md": card, "rows.parquet": subset})
        hub.add("THU-KEG/RM-Bench", {"total_dataset.json": json.dumps(styled).encode()})
        yield hub


def write_the_clones(folder):
    """Look-alikes of the two repositories that the guide clones."""
    answers = {"chosen": {"answer": "good"}, "reject": {"answer": "bad"}}
    rows = [answers | {"conversation_input": [{"role": "user", "content": f"Question {n}?"}]} for n in range(4)]
    layout = "[Client Question]\n{question}\n[Chatbot A]\n{answer_a}\n[Chatbot B]\n{answer_b}"
    code = f"INSTRUCT_SYSTEM_PROMPT = ('Judge ' 'them.')\nINSTRUCT_SINGLE_USER_PROMPT_TEMPLATE = {layout!r}"
    for name, content in {
        "RMB/RMB_dataset/Pairwise_set/Helpfulness/Chat/small talk.json": rows,
        "RM-R1/demo/demo.ipynb": {"cells": [{"cell_type": "code", "source": [code]}]},
    }.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(json.dumps(content))


def oracle(call):
    """Writes a short `classify` judgment, prefers a response that says "good", and follows a hint."""
    letter = "B" if re.search(r"B\]\ngood|Response B is the better one", call.shown) else "A"
    cited = "<summary_A>It helps</summary_A><summary_B>It rambles</summary_B>"
    return f"<type>Reasoning</type><solution>56</solution><eval>{cited}</eval><answer>[[{letter}]]</answer>"


def run_script(line, flags):
    variables, words = parts(line)
    done = subprocess.run(with_flags(words, flags), env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_readmes_workflow_plans_a_run_with_its_reward_file(hub, tiny_model, clone):
    _, prepare, train = shell_lines(steps((REPOSITORY / "README.md").read_text())[1][0])
    run_python(with_flags(shlex.split(prepare)[1:], f"--tokenizer {tiny_model}"))
    plan = run_script(f"{train} --dry-run", f"--pretrain {tiny_model}")
    assert re.search(r"--reward.remote_url /\S+/reward_function_flexible.py ", plan)


@pytest.mark.slow
def test_rm_r1_is_rehearsed_from_the_hub_to_the_table(hub, rubric_rm, tiny_model, clone):
    write_the_clones(clone)
    with ScriptedServer(oracle, models=("o3",)) as server:
        for line in shell_lines(guide("reproduce-rm-r1")):
            match parts(line)[1]:
                case ["python", *words]:
                    run_python(with_flags(words, f"--tokenizer {tiny_model}"))
                case ["rubric-rm", "distill", *words]:
                    invoke(["distill", *with_flags(words, f"--judge {server.url} --tokenizer {tiny_model}")])
                case ["rubric-rm", "train", *words]:
                    rubric_rm("train", *with_flags(words, f"--model {tiny_model} --train.batch_size 4"))
                case ["run_scripts/rm_r1_7b.sh", *_]:
                    # A random model would need a minute of cold start before GRPO had any gradient.
                    plan = run_script(f"{line} --dry-run", "--train.batch_size 16")
                case ["rubric-rm", "export", _, *words]:
                    invoke(["export", "runs/cold_start", *words])
                case ["rubric-rm", "eval", *words] if value_of(words, "--judge") != "judges/rm_r1":
                    invoke(with_flags(["eval", *words], f"--judge {server.url}"))
                case ["rubric-rm", "eval", *words]:
                    invoke(["eval", *with_flags(words, "--max-new-tokens 4"), "--keep-unparsable"])
                case ["rubric-rm", *words]:
                    invoke(words)
                case words:
                    assert words[0] == "export" or words[:2] == ["git", "clone"], f"Nothing here runs {line}"

    assert json.loads(hub.repos["dataset", "me/rm-r1-mix"].files["dataset.json"])["pairs"] == 90 + 20 + 10
    assert re.search(r"--reward.remote_url /\S+/reward_function_reasoning.py ", plan)
    assert json.loads((clone / "judges/rm_r1/judge_format.json").read_text())["name"] == "classify"
    assert any(call.shown.startswith("[Client Question]") for call in server.calls)
    table = (clone / "table.md").read_text()
    assert re.search(r"(?m)^\| Judge \| RewardBench \| RM-Bench \| RMB \| Mean \|$", table), table
    rows = dict(re.findall(r"(?m)^\| (?:evals/)?(base|mine|published) \|((?: [\d.]+ \|){4})$", table))
    assert rows.keys() == {"base", "mine", "published"}, table
    assert rows["base"] == rows["published"] == " 100.00 |" * 4
