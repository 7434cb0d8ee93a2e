"""The script that trains a judge and a rubric writer in turns, and what one round's runs are given."""

import pytest

from rubric_rm import Judge
from rubric_rm.data import prepare
from rubric_rm.rubric_writing import write_rubrics
from rubric_rm.training import train
from rubric_rm.training.plan.dataset import open_data
from rubric_rm.training.plan.flags import read_flags
from rubric_rm.training.plan.prompts import open_prompts
from rubric_rm.training.plan.settings import resolve_settings
from tests.scripted_server import ScriptedServer
from tests.store.files import write_rows
from tests.test_grader import has_the_word
from tests.training.plan.test_recipes import script_arguments


def test_each_run_starts_from_its_own_last_model_and_uses_the_others_latest(tmp_path):
    variables = {"MODEL": "my model", "DATA": "part {round}", "OUT": "o", "SEED": "7", "JUDGE": "x", "REWARD": "x"}
    words = script_arguments("alternate", tmp_path, **variables)[:-1]
    starts = [n for n, word in enumerate(words) if word in ("rubric_rm", "rubric_rm.with_ray")]
    commands = [words[start + 1 : end - 1] for start, end in zip(starts, [*starts[1:], len(words) + 1], strict=True)]
    judge = writer = "my model"
    for number, (rubrics, pairs, *runs) in enumerate((commands[:4], commands[4:]), 1):
        here = f"o/round_{number}"
        assert rubrics[:6] == ["rubrics", f"part {number}", "--judge", writer, "--format", "my model"]
        assert pairs == ["prepare", f"{here}/rubrics", "--format", "my model", "--out", f"{here}/pairs"]
        both = {"data.prompt_dataset": [f"{here}/pairs"], "verbose_training": [], "train.seed": ["7"]}
        assert [read_flags("ppo", run[7:]) for run in runs] == [
            both | {"recipe": [recipe], "actor.model_name_or_path": [model], "verbose_directory": [out]} | more
            for recipe, model, out, more in (
                ("grpo_kl_1e-3", judge, f"{here}/judge", {}),
                ("rubric_writer", writer, f"{here}/writer", {"judge": [f"{here}/judge/model"]}),
            )
        ]
        judge, writer = f"{here}/judge/model", f"{here}/writer/model"


@pytest.fixture
def write(tmp_path):
    rows = [{"prompt": f"Greet guest {n}", "chosen": "Welcome in.", "rejected": "Go away."} for n in range(16)]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    script = lambda call: f"<rubric>Is warm towards visitor {call.shown.split()[-1]}.</rubric>"  # noqa: E731
    with ScriptedServer(script) as server, Judge.load(server.url, format="shared-rubric") as writer:
        yield lambda: write_rubrics(data, writer, tmp_path / "rubrics")


@pytest.fixture
def planned(tiny_model, tmp_path):
    def plan(recipe, data, *flags):
        options = {"model": tiny_model, "data": data, "out": tmp_path / "run", "device": "cpu", "dry_run": True}
        command = train(recipe, flags=list(map(str, flags)), **options).command
        return resolve_settings("ppo", read_flags("ppo", command[command.index("rubric_rm.train_ppo_ray") + 1 :]))

    return plan


def test_the_judge_sees_each_written_rubric_and_the_writer_only_the_prompt(write, planned, tiny_model, tmp_path):
    for calls in (16, 0):  # a second start repeats these two steps
        assert write().calls == calls
        data = prepare(tmp_path / "rubrics", tmp_path / "data", format="shared-rubric").out
    judge, writer = planned("grpo_kl_1e-3", data), planned("rubric_writer", data, "--judge", tiny_model)
    assert judge.reward.remote_url[0].endswith("reward_function_shared_rubric.py")
    assert writer.reward.remote_url[0].endswith("reward_function_writer.py")
    ((_, samples),) = open_prompts({"reward.remote_url": ["writer"]}, str(data), "train").parts
    for row, (_, asked, pair, *_) in zip(open_data(str(data), "train").parts[0][1], samples, strict=True):
        shown = row[judge.data.input_key]
        guest = row["prompt"][0]["content"].split()[-1]
        assert shown[2]["content"] == f"<rubric>Is warm towards visitor {guest}.</rubric>"
        assert asked == shown[:2] and "Welcome" not in str(asked) and pair["chosen"][0]["content"] == "Welcome in."


def test_a_policy_trains_on_the_folder_of_written_rubrics(write, planned, tmp_path):
    write()
    with ScriptedServer(has_the_word) as grader:
        settings = planned("policy_criteria", tmp_path / "rubrics", "--judge", grader.url)
    assert settings.data.label_key == "rubric"
