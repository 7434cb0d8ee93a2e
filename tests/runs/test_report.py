"""`rubric-rm report`, on run folders written by the recorder's own functions."""

import json
import shutil

import pytest

from rubric_rm import Pair, RubricRMError
from rubric_rm.formats.render import render_pair
from rubric_rm.runs import history, write_report
from rubric_rm.runs.findings import closing_lines
from rubric_rm.runs.folder import RunRecord
from tests.conftest import REPOSITORY

MARKUP = "</div><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>{{ 7 * 7 }} &amp;"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def record_run(folder, trainer="ppo", model="org/base", data="org/pairs", steps=12, finished=True, flags=None):
    folder.mkdir(parents=True, exist_ok=True)
    layout = {"verbose_directory": folder, "ckpt.output_dir": folder / "model", "ckpt.path": folder / "checkpoints"}
    RunRecord(
        recipe=f"my_{trainer}",
        trainer=trainer,
        device="cpu",
        model=str(model),
        data=[str(data)],
        data_fingerprint="0123456789abcdef",
        flags={name: [str(value)] for name, value in {**layout, **(flags or {})}.items()},
        command=["python", str(folder)],
        versions={"openrlhf": "0.11.2"},
        steps=steps,
        finished=finished,
    ).save(folder)
    return folder


def take_step(folder, step, verdicts="AB" * 8, rubric=None, labels="AAAA"):
    """Four groups of four samples, which should say what `labels` does."""
    rubric = f"Rubric of step {step}" if rubric is None else rubric
    samples = [
        {
            "completion": f"<rubric>{rubric}</rubric>",
            "tokens": 10 * step,
            "truncated": False,
            "verdict": verdict,
            "flaw": None,
            "rubric": rubric,
            "reward": 1.0 if verdict == labels[n // 4] else -1.0,
            "logs": {"accuracy": float(verdict == labels[n // 4])},
        }
        for n, verdict in enumerate(verdicts)
    ]
    prompts = [render_pair(Pair.of(f"Question {step}.{n}", "Yes.", "No.")) for n in range(4)]
    groups = [{"prompt": p, "label": labels[n], "samples": samples[4 * n :][:4]} for n, p in enumerate(prompts)]
    history.save_rollouts(folder, step, groups)
    history.append_metrics(folder, "train", step, history.summarise(groups))


@pytest.fixture
def run(tmp_path):
    folder = record_run(tmp_path / "run")
    for step in range(1, 13):
        take_step(folder, step, "A" * 16 if step > 8 else "AB" * 8)
        if step % 6 == 0:
            history.append_metrics(folder, "eval", step, {"accuracy": 0.5 + step / 48, "format": 1.0})
    return folder


def test_the_command_reports_a_moved_run(rubric_rm, run, tmp_path):
    moved = run.rename(tmp_path / "moved")
    result = json.loads(rubric_rm("report", moved, "--json").stdout)
    (stage,) = result["runs"]
    assert result["report"] == str(moved / "report.html")
    assert (stage["first"]["reward"], stage["last"]["reward"], stage["last"]["length"]) == (0, 1, 120)
    assert (stage["first"]["zero_variance"], stage["last"]["zero_variance"]) == (0, 1)
    assert stage["held_out"] == {"accuracy": 0.75, "format": 1.0}
    assert stage["signs"] == [], "one letter is no collapse where the labels ask for it"
    for step in range(13, 17):
        take_step(moved, step, "A" * 16, labels="ABAB")
    (stage,) = json.loads(rubric_rm("report", moved, "--json").stdout)["runs"]
    assert [(s["name"], s["first_step"], s["current"]) for s in stage["signs"]] == [("one_letter", 14, True)]


def test_a_demo_folder_reports_both_stages(rubric_rm, tmp_path):
    take_step(record_run(tmp_path / "grpo", finished=False), 1)
    record_run(tmp_path / "sft", "sft")
    for step, loss in enumerate([2.0, float("nan"), 0.5], 1):
        history.append_metrics(tmp_path / "sft", "train", step, {"loss": loss})
    shown = " ".join(rubric_rm("report", tmp_path).stdout.split())
    assert shown.startswith(
        "my_sft: finished after 3 steps Loss from 2.000 to 0.500 Warning: the loss was nan at step 2."
    )
    assert "my_ppo: at step 1 of 12, still running or stopped" in shown
    assert "Rubric of step 1" in (tmp_path / "report.html").read_text()


def test_a_sign_that_has_passed_is_kept_apart_from_a_current_one(tmp_path):
    record_run(tmp_path)
    for step in range(1, 41):
        take_step(tmp_path, step, "B" * 16 if 3 <= step <= 6 else "AB" * 8, rubric="" if step > 10 else None)
    earlier, current = write_report(tmp_path).sections[0].warnings
    assert earlier.startswith("Earlier, but no longer: the judge has collapsed") and earlier.endswith("step 5.")
    assert current.startswith("Warning: the judge had stopped writing rubrics in steps 38 to 40")


def test_a_killed_run_with_half_written_files(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "step": 13, "rew')
    last = run / "rollouts" / "step_000012.jsonl.gz"
    last.write_bytes(last.read_bytes()[:40])
    (run / "rollouts" / "step_000001.jsonl.gz").unlink()
    report = write_report(run)
    page = report.path.read_text()
    assert report.sections[0].stage.step == 12
    assert page.count("rollout file is damaged") == 1 and "Rubric of step 10" in page


def test_a_run_with_no_step_and_a_dpo_run_with_no_record(tmp_path):
    assert "No step has been recorded" in write_report(record_run(tmp_path / "new", finished=False)).path.read_text()
    history.append_metrics(tmp_path, "train", 1, {"loss": 0.69, "trainer": {"acc_mean": 0.25}})
    curves = write_report(tmp_path).sections[0].curves
    assert {curve.key: curve.last for curve in curves} == {"loss": 0.69, "preference_accuracy": 0.25}


def test_a_long_run_gives_a_small_page(tmp_path):
    lines = (json.dumps({"kind": "train", "step": n, "loss": n % 97 / 7}) + "\n" for n in range(1, 20_001))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    assert write_report(tmp_path).path.stat().st_size < 50_000


def test_other_runs_are_drawn_in_the_same_charts(rubric_rm, run, tmp_path):
    take_step(record_run(tmp_path / "$lower_rate$"), 1)
    rubric_rm("report", run, "--overlay", "$lower_rate$", cwd=tmp_path)
    reward = (run / "report.html").read_text().split('data-figure="reward"')[1].split("</figure>")[0]
    assert ">$lower_rate$</text>" in reward and ">training</text>" in reward


def test_only_a_report_is_replaced(run, tmp_path):
    assert write_report(run, tmp_path / "a" / "b.html").path == write_report(run, tmp_path / "a" / "b.html").path
    with pytest.raises(RubricRMError, match="is not a training report"):
        write_report(run, run / "run.json")
    with pytest.raises(RubricRMError, match="Cannot write"):
        write_report(run, run / "run.json" / "page.html")


def test_other_folders_point_to_the_run(run, tmp_path):
    for folder in (tmp_path, run / "rollouts"):
        with pytest.raises(RubricRMError, match=f"Did you mean {run}"):
            write_report(folder)
    with pytest.raises(RubricRMError, match="does not exist"):
        write_report(tmp_path / "absent")


@pytest.mark.slow
def test_in_a_browser_the_curves_show_and_model_text_stays_text(run):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    take_step(run, 13, rubric=MARKUP)
    address, requests = write_report(run).path.as_uri(), []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        for key in ("reward", "accuracy", "format", "verdict_a", "length", "zero_variance"):
            assert page.locator(f"[data-figure={key}] svg").bounding_box()["height"] > 100
        assert "held-out" in page.locator("[data-figure=accuracy] svg").text_content()
        titles = page.locator(".sample > h3").all_text_contents()
        assert [title.split(":")[0] for title in titles] == ["Best", "Worst", "Sample 2", "Sample 3"]
        assert page.locator(".sample > .text").first.text_content() == f"<rubric>{MARKUP}</rubric>"
        assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None
        page.fill("#search", "rubric of step 10")
        assert page.locator("#count").text_content() == "1 to 4 of 4"
        page.select_option("#step", "1")
        assert page.locator("#count").text_content() == "No matches"
    assert requests == [address]


@pytest.mark.parametrize(
    ("figures", "said"),
    [
        ({"samples": 8, "reward": None}, "no sample had a finite reward at step 1"),
        ({"grad_norm": float("nan")}, "the gradient was nan at step 1"),
        ({"trainer": {"policy_loss": float("nan")}}, "the loss was nan at step 1"),
    ],
)
def test_a_figure_that_is_no_number_is_named(figures, said, tmp_path):
    history.append_metrics(record_run(tmp_path), "train", 1, figures)
    assert said in write_report(tmp_path).sections[0].warnings[0] and said in closing_lines(tmp_path)[-1]


def test_a_damaged_rollout_does_not_fail_a_finished_run(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/stored/v1/run", tmp_path / "run")
    assert "from 37.5% to 40.6%" in closing_lines(run)[0]
    (last := run / "rollouts/step_000003.jsonl.gz").write_bytes(last.read_bytes()[:200])
    assert closing_lines(run) == ["A rollout file is damaged, so the gain is unknown."]


def test_an_evaluation_is_reported_as_json(rubric_rm, tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/stored/v1/evaluation", tmp_path / "evaluation")
    fields = json.loads(rubric_rm("report", folder, "--json").stdout)
    assert fields["report"] == str(folder / "report.html") and fields["items"] > 0
