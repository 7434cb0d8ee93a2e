"""What a release wrote still opens. The files in stored/ are synthetic, and are never written again."""

import json
import shutil
from pathlib import Path

import pytest

from rubric_rm import Grader, Judge, RubricRMError
from rubric_rm.clients import CachedClient, Client, Completion
from rubric_rm.data.distillation import distill
from rubric_rm.evaluation import evaluate, rescore
from rubric_rm.formats import get_format
from rubric_rm.formats.render import shown_responses
from rubric_rm.grading import grade
from rubric_rm.labelling import label
from rubric_rm.policy_rewards import PolicyRewardConfig, Verifier
from rubric_rm.probing import probe
from rubric_rm.readers import read_pairs
from rubric_rm.rubric_writing import write_rubrics
from rubric_rm.runs.folder import read_run
from rubric_rm.runs.history import read_metrics, read_rollouts
from rubric_rm.training.launch.train import train
from rubric_rm.training.plan.dataset import open_data
from rubric_rm.training.plan.recipe import load_recipe
from tests.hub_stand_in import HubStandIn
from tests.scripted_server import ScriptedServer, judgment


class LongerWins(Client):
    name = identity = "longer-wins"
    concurrency = 1

    async def _complete(self, request):
        a, b = shown_responses(request.messages[-1]["content"])
        return Completion(text=judgment("A" if len(a) > len(b) else "B"))


class Gone(LongerWins):
    async def _complete(self, request):
        raise AssertionError("A stored answer was asked for again.")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1"))


def test_datasets():
    assert sorted(len(row.pair.a[0].content + row.pair.b[0].content) for row in read_pairs("dataset", split="all")) == [
        16,
        24,
        26,
        28,
    ]
    data = open_data(str(Path("dataset").resolve()), "train")
    assert (len(data.parts[0][1]), data.held_out, data.format.name) == (3, "validation", "rubric-compact")
    (row,) = read_pairs("image_dataset")
    assert row.pair.rubric == "Names the colour." and row.pair.images[0].startswith("data:image/png")
    assert get_format("image_dataset").name == "shared-rubric-compact"


def test_the_cache():
    with Judge(CachedClient(Gone(), "cache.sqlite"), "dataset") as judge:
        assert judge.compare("Count to 2.", "1", "1 2").verdict == "B"


def test_an_evaluation():
    assert rescore("evaluation").score == evaluate("pairs.jsonl", Judge(Gone(), "dataset"), "evaluation").score == 75


def test_traces():
    assert distill("pairs.jsonl", Judge(Gone(), "dataset"), "traces", blind_only=True).kept["blind"] == 3


def test_a_probe():
    stored = json.loads(Path("probe/probe.json").read_text())["findings"]["probes"]["padding"]
    found = probe("pairs.jsonl", Judge(Gone(), "dataset"), "probe", only=["padding"]).probes["padding"]
    assert (found.rate, found.trials) == (stored["rate"], stored["trials"]) == (100, 6)


def test_labels_rubrics_and_grades():
    assert [row.pair.winner for row in read_pairs("labels")] == ["A"] * 4
    assert {row.pair.rubric for row in read_pairs("rubrics")} == {"1. Gives a complete sentence."}
    files = [Path(name, f"{name}.jsonl") for name in ("labels", "rubrics", "grades")]
    stored = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert label("pairs.jsonl", Judge(Gone(), "dataset"), "labels").agreement == 75
    assert write_rubrics("pairs.jsonl", Judge(Gone()), "rubrics").written == 4
    assert grade("rubrics", Grader(Gone()), "grades").score == 87.5
    today = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    for line in stored:
        line.pop("probability", None)  # a verdict without log-probabilities was once written as certain
    assert all(old.items() <= new.items() for old, new in zip(stored, today, strict=True))


def test_a_graders_dataset(tiny_model):
    options = {"model": tiny_model, "data": "grader_data", "out": "grader", "device": "cpu", "dry_run": True}
    assert train("grader_grpo", **options).plan.rows == 4


def test_settings():
    flags = load_recipe("recipe.yaml").flags
    assert (float(flags["actor.adam.lr"][0]), flags["rollout.n_samples_per_prompt"]) == (2e-6, ["6"])
    assert PolicyRewardConfig.load("rewards.yaml").comparison_budget == 24


def test_a_run():
    from rubric_rm.runs import write_report

    run = Path("run")
    assert read_run(run).finished and [step["step"] for step in read_metrics(run)] == [1, 2, 3]
    assert sum(len(cohort["samples"]) for cohort in read_rollouts(run, 1)) == 32
    write_report(run)
    assert "<svg" in (run / "report.html").read_text()


def test_an_export(tmp_path, monkeypatch):
    """The sample has all its files but the model's own."""
    from rubric_rm.runs.exporting import push_export

    Path("export/notes.txt").write_text("No part of it.")
    with HubStandIn() as hub:
        hub.connect(monkeypatch, tmp_path)
        push_export(Path("export"), "me/judge")
    pushed = hub.repos["model", "me/judge"].files.keys() - {".gitattributes"}
    assert pushed == {"README.md", "export.json", "judge_format.json"} and get_format("export").name == "rubric-compact"


def test_a_critics_head(vision_models):
    from safetensors.torch import load_file, save_file

    from rubric_rm.training.patches.image_critic import HEAD_FILE, ImageCritic

    shutil.copytree(vision_models["idefics3"], "critic", dirs_exist_ok=True)
    head = load_file(Path("critic", HEAD_FILE))
    assert ImageCritic.load("critic").score.weight.equal(head["weight"])
    save_file({"weight": head["weight"].clone()}, Path("critic", HEAD_FILE), metadata={"version": "2"})
    with pytest.raises(RubricRMError, match="newer rubric-rm"):
        ImageCritic.load("critic")


def test_the_verifiers_samples_keep_their_keys():
    """Only users' own programs read these."""
    with ScriptedServer(lambda _: "Think: They agree.\nJudgment: Correct") as server, Judge.load(server.url) as judge:
        Verifier(judge, PolicyRewardConfig(log_dir="today")).verify("Capital?", "It is Paris.", "Paris")
    old, new = (json.loads(next(Path(folder).iterdir()).read_text()) for folder in ("verifier", "today"))
    assert {key: type(value) for key, value in old.items()}.items() <= {k: type(v) for k, v in new.items()}.items()
    assert (old["response"], old["GRM_score"]) == (new["response"], new["GRM_score"]) == ("It is Paris.", 1)
