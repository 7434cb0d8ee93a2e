"""Each policy recipe on one cluster that was started beforehand, whose node lacks the packages that read files."""

import json
import os
import re
from statistics import fmean
from unittest import mock

import pytest

from rubric_rm.core.episode import is_silent
from rubric_rm.core.transcripts import conversation_of
from rubric_rm.data import prepare
from rubric_rm.policy_rewards.base import with_rubric
from rubric_rm.readers.rollouts import episode_of
from rubric_rm.runs import export
from rubric_rm.runs.folder import read_run, saved_step
from rubric_rm.runs.history import read_metrics, read_rollouts
from rubric_rm.training.launch.job import failure_reason
from rubric_rm.training.launch.ray_head import local_head
from rubric_rm.training.patches.sharing import NOTICE
from tests.scripted_server import ScriptedServer, prefers_longer
from tests.store.files import write_rows
from tests.test_grader import has_the_word
from tests.training.launch.test_real_runs import weights_differ

pytestmark = pytest.mark.slow

SHORT = "--rollout.max_new_tokens 16 --actor.adam.lr 1e-3 --algo.dynamic_filtering_enable false"
NO_REFERENCE = "--algo.kl.init_coef 0 --algo.kl.use_loss false"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    hidden = tmp_path_factory.mktemp("hidden")
    for name in ("ijson", "python_calamine", "openpyxl"):
        (hidden / f"{name}.py").write_text(f"raise ImportError('a node of a cluster has no {name}')")
    with mock.patch.dict(os.environ, PYTHONPATH=str(hidden)):
        head = (started := local_head("cpu", workers=2)).__enter__()
    yield head
    started.__exit__(None, None, None)


@pytest.fixture
def run(cluster, rubric_rm, tiny_model, tmp_path):
    """Returns the first rollout's groups, in the order of the rows, and what the judge was shown."""

    def take_a_step(recipe, rows, script, flags, ok=True):
        if isinstance(data := rows, list):
            (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = ["--model", tiny_model, "--data", data, "--out", tmp_path / "run", "--address", cluster.dashboard_url]
        with ScriptedServer(script) as judge:
            flags = ["--judge", judge.url, "--keep_order", *f"{SHORT} {flags}".split()]
            rubric_rm("train", recipe, *options, *flags, env=cluster.client_environment, ok=ok)
        assert read_metrics(tmp_path / "run")[0]["optimizer_steps"] > 0
        assert not ok or weights_differ(tiny_model, tmp_path / "run/model")
        return list(read_rollouts(tmp_path / "run", 1)), [str(call.body) for call in judge.calls[1:]]

    return take_a_step


def asked(groups):
    return [conversation_of(group["prompt"])[-1].content for group in groups]


def test_a_groups_judge_gets_each_rows_rubric_and_principle_and_its_prompts_are_shared(run, tmp_path):
    rows = [{"prompt": f"Say {n}", "rubric": f"Names guest {n}.", "principle": f"Value {n} most."} for n in range(4)]
    dynamic = "--train.dynamic_batch_enable --train.max_tokens_per_gpu 70 --train.batch_size 8"
    groups, shown = run("policy_grpo", rows, prefers_longer, f"--judge.use_principle {dynamic}")
    assert asked(groups) == [row["prompt"] for row in rows]
    assert [group["label"] for group in groups] == [with_rubric("", row["rubric"], row["principle"]) for row in rows]
    assert shown and all(any(all(text in call for text in row.values()) for row in rows) for call in shown)
    assert read_metrics(tmp_path / "run")[0]["optimizer_steps"] == 2
    assert NOTICE not in (tmp_path / "run/train.log").read_text()


def test_each_prompt_is_graded_on_its_own_criteria_until_an_audit_stops_the_run(run, tmp_path):
    rubrics = [[{"criterion": letter, "points": 2}, {"criterion": "o", "points": -1}] for letter in "eats"]
    rows = [{"prompt": f"Say {n}", "rubrics": rubric} for n, rubric in enumerate(rubrics)]
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": f"Unseen {n}", "rubrics": ["e"]} for n in range(12)])
    folder, flags = tmp_path / "run", f"{NO_REFERENCE} --rollout.max_new_tokens 6 --train.num_episodes 3"
    flags += f" --eval.dataset {held_out} --eval.steps 1 --eval.n_samples_per_prompt 1 --ckpt.max_num 1 --audit.stop"
    with ScriptedServer(lambda _: f"<answer>[[{'NO' if read_metrics(folder, 'eval') else 'YES'}]]</answer>") as second:
        groups, _ = run("policy_criteria", rows, has_the_word, f"{flags} --audit.judge {second.url}", ok=False)
    assert {"Unseen" in call.shown for call in second.calls if "two plus two" not in call.shown} == {True}
    # A random model may answer with nothing, which scores 0 whatever the judge says.
    spoke = fmean(not is_silent(episode_of(g, g["samples"][0])) for g in read_rollouts(folder / "held_out", 1))
    assert [step["audit_score"] for step in read_metrics(folder, "eval")] == pytest.approx([spoke, 0])
    assert len(read_metrics(folder)) == 2
    assert re.match(r"At step 2: .* score fell from [\d.]+ to 0", failure_reason(folder / "train.log", 0))
    assert saved_step(read_run(folder)) == "global_step2", "the same command must resume where the run stopped"
    assert not any("audit" in warning for warning in export(folder, tmp_path / "best", step=1).warnings)
    assert asked(groups) == [row["prompt"] for row in rows] and [group["label"] for group in groups] == rubrics
    for letter, group in zip("eats", groups, strict=True):
        for sample in (sample for sample in group["samples"] if sample["completion"].strip().isalnum()):
            assert sample["reward"] == (letter in sample["completion"]) - ("o" in sample["completion"]) / 2
            assert len(sample["judged"]["criteria"]) == 2


def test_the_verifier_gets_the_references_as_they_were_written(run, tmp_path):
    references = ["007", "2021-03-11", "1.50", "NA"]
    table = "prompt;reference\n" + "".join(f"Say {n};{text}\n" for n, text in enumerate(references))
    (tmp_path / "rows.csv").write_text(table, encoding="utf-16")

    def script(call):
        return f"Judgment: {'Incorrect' if len(str(call.body)) % 2 else 'Correct'}"

    groups, _ = run("policy_dapo_verifier", tmp_path / "rows.csv", script, "--judge.math_verify false")
    assert asked(groups) == [f"Say {n}" for n in range(4)] and [group["label"] for group in groups] == references


def test_the_writer_is_asked_for_a_rubric_and_its_label_is_the_pair(run, tmp_path):
    rows = [{"prompt": f"Greet guest {n}", "chosen": "Welcome in.", "rejected": "Go away."} for n in range(4)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    data = prepare(tmp_path / "pairs.json", tmp_path / "data", format="shared-rubric-compact", validation=0).out
    # A random model writes no rubric, so the run ends by saying that no sample had an advantage.
    groups, _ = run("rubric_writer", data, prefers_longer, NO_REFERENCE, ok=False)
    assert len(groups) == 4
    for group in groups:
        assert "<rubric>" in group["prompt"] and "Welcome" not in group["prompt"]
        assert group["label"]["prompt"][0]["content"] in group["prompt"]
        assert group["label"]["chosen"][0]["content"] == "Welcome in."
