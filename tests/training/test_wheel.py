"""The built wheel, installed in another environment and used from another folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from urllib.request import urlopen
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from rubric_rm.rewards.openrlhf import shipped_reward_files
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedServer, prefers_good
from tests.store.files import read_rows, write_rows
from tests.training.launch.test_real_runs import weights_differ

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def copy_source(folder):
    for name in ("rubric_rm", "reward_functions"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy_source(folder / "source")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source", cwd=folder)
    shutil.rmtree(folder / "source")
    (built,) = (folder / "dist").glob("*.whl")
    return built


def install(wheel, folder):
    """Make `folder`/env with the wheel alone, and return its site-packages."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", wheel, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    return packages


def required_by(distribution):
    """All that pip would install for `distribution` without extras, as it is installed here."""
    found, waiting = {}, [(distribution, "")]
    while waiting:
        parent, extra = waiting.pop()
        for needed in map(Requirement, parent.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                for key in {(needed.name, name) for name in ("", *needed.extras)} - found.keys():
                    found[key] = metadata.distribution(needed.name)
                    waiting.append((found[key], key[1]))
    return found.values()


@pytest.fixture(scope="module")
def base_install(wheel, tmp_path_factory):
    """The `bin` of an environment with links to the dependencies that the wheel declares, and to nothing else."""
    folder = tmp_path_factory.mktemp("base")
    packages = install(wheel, folder)
    for distribution in required_by(metadata.Distribution.at(next(packages.glob("rubric_rm-*.dist-info")))):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return folder / "env/bin"


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The environment's `bin`. It borrows the dependencies, by a path entry that leaves out the editable install."""
    folder = tmp_path_factory.mktemp("full")
    packages = install(wheel, folder)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    launcher = Path(sys.executable).with_name("deepspeed").read_text().partition("\n")[2]
    (folder / "env/bin/deepspeed").write_text(f"#!{folder}/env/bin/python\n{launcher}")
    (folder / "env/bin/deepspeed").chmod(0o755)
    return folder / "env/bin"


@pytest.fixture(scope="module", autouse=True)
def away_from_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture
def only_the_wheel(installed, monkeypatch):
    monkeypatch.setenv("PATH", f"{installed}{os.pathsep}{os.defpath}")


def test_a_git_url_installs_the_same_files_as_the_wheel(wheel, tmp_path):
    copy_source(source := tmp_path / "source")
    run("git", "init", cwd=source)
    run("git", "add", "--all", cwd=source)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "--message", "Source", cwd=source)
    options = ["--no-deps", "--no-build-isolation", "--no-compile", "--target", "target"]
    run(sys.executable, "-m", "pip", "install", *options, f"git+{source.as_uri()}", cwd=tmp_path)
    target = tmp_path / "target"
    found = {
        str(path.relative_to(target)): path.read_bytes() for path in target.glob("rubric_rm/**/*") if path.is_file()
    }
    with ZipFile(wheel) as archive:
        assert found == {name: archive.read(name) for name in archive.namelist() if name.startswith("rubric_rm/")}


def test_the_base_install_works_with_a_judge_behind_a_url(base_install, tmp_path):
    def script(call):
        return prefers_good(call) if "[Response A]" in call.shown else "It is. <answer>[[YES]]</answer>"

    def command(*arguments):
        return json.loads(run(base_install / "rubric-rm", *arguments, "--json", cwd=tmp_path).stdout)

    program = "from importlib.util import find_spec; print(*filter(find_spec, ['torch', 'ray', 'openrlhf', 'typer']))"
    assert run(base_install / "python", "-c", program, cwd=tmp_path).stdout == "typer\n"
    rows = "".join(f"Topic {n}?,good {n},bad {n}\n" for n in range(20))
    (tmp_path / "preferences.csv").write_text(f"prompt,chosen,rejected\n{rows}")
    write_rows(tmp_path / "fresh.jsonl", [{"prompt": "Topic?", "response_a": "bad", "response_b": "good"}])
    write_rows(tmp_path / "answers.jsonl", [{"prompt": "Topic?", "response": "good", "rubric": "1. Is good."}])
    with ScriptedServer(script) as server:
        judge = ["--judge", server.url]
        assert command("prepare", "preferences.csv", "--out", "data", "--validation", "0.25")["pairs"] == 20
        assert command("eval", "data", *judge, "--out", "scores")["score"] == 100
        command("label", "fresh.jsonl", *judge, "--out", "labels")
        assert [row["verdict"] for row in read_rows(tmp_path / "labels/labels.jsonl")] == ["B"]
        assert command("grade", "answers.jsonl", *judge, "--out", "grades")["score"] == 100
        serve = [base_install / "rubric-rm", "serve", *judge, "--port", "0"]
        with subprocess.Popen(serve, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            try:
                step = next(line for line in process.stderr if line.startswith("Next: "))
                _, _, url, _, body = shlex.split(step)
                with urlopen(url, json.dumps(json.loads(body) | {"b": "good"}).encode(), timeout=60) as reply:
                    assert json.load(reply)["verdict"] == "B"
            finally:
                process.terminate()
        assert process.returncode == 0


@pytest.mark.usefixtures("only_the_wheel")
def test_it_carries_the_recipes_and_the_reward_files(installed, tmp_path, rubric_rm):
    program = "import rubric_rm.rewards.openrlhf as r\nfor path in r.shipped_reward_files().values(): print(path)"
    files = list(map(Path, run("python", "-c", program, cwd=tmp_path).stdout.splitlines()))
    assert len(files) == len(shipped_reward_files()) and all(path.is_relative_to(installed.parent) for path in files)
    assert run("rubric-rm", "recipes", cwd=tmp_path).stdout == rubric_rm("recipes").stdout


@pytest.mark.usefixtures("only_the_wheel")
def test_the_default_demo_runs_and_says_that_a_random_model_learned_nothing(tiny_model, tmp_path):
    done = run("rubric-rm", "demo", "--out", "demo", "--model", tiny_model, "--limit", "4", "--seed", "3", cwd=tmp_path)
    assert "Before GRPO" in done.stdout and "After GRPO" in done.stdout
    assert "within noise" in done.stdout and "No step had a gradient" in done.stdout
    assert "without a preference label" in done.stderr
    assert done.stdout.endswith("\nNext: rubric-rm report demo\n")


@pytest.mark.usefixtures("only_the_wheel")
def test_the_demo_chains_every_stage_and_its_report_is_drawn(cold_start, greetings, tmp_path):
    options = ["--model", cold_start / "model", "--data", greetings.parent / "pairs.json", "--limit", "4"]
    done, out = run("rubric-rm", "demo", "--out", "my demo", *options, "--json", cwd=tmp_path), tmp_path / "my demo"
    result = json.loads(done.stdout)
    assert {"score", "sections", "failures"} <= result["before"].keys() & result["after"].keys()
    assert result["after"]["format_rate"] > 50
    assert weights_differ(out / "sft/model", out / "grpo/model")
    assert (tmp_path / result["checkpoint"]).samefile(out / "grpo/model")
    assert "templated" in done.stderr and "<rubric>" in done.stderr
    assert ("still at chance" in done.stderr) == (result["after"]["interval"][0] <= 50)
    assert "site-packages/rubric_rm/reward_functions" in (out / "grpo/run.json").read_text()
    run("rubric-rm", "report", "my demo", cwd=tmp_path)
    assert "<svg" in (out / "report.html").read_text() and (out / "eval_after/report.html").is_file()
