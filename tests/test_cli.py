"""The commands feel like one tool: in their help, in their flags and in how they end."""

import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from rubric_rm import RubricRMError
from rubric_rm.cli import ending
from rubric_rm.cli.help import EXAMPLE, paragraphs
from rubric_rm.cli.main import TASKS, app
from rubric_rm.data import prepare
from tests.runs.test_report import record_run, take_step
from tests.scripted_server import ScriptedServer, judgment, prefers_good
from tests.store.files import write_rows

COMMANDS = typer.main.get_command(app).commands
# Both meanings of --config are released, and these two commands write single files.
OTHER_IDEAS = {("serve", "--config"), ("compare", "--out"), ("report", "--out")}


def run(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def parse(line):
    program, name, *arguments = shlex.split(line)
    assert program == "rubric-rm"
    return name, COMMANDS[name].make_context(name, arguments).params


def test_help_groups_the_commands_by_task():
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?: .*\n)+)", run("--help").stdout, re.MULTILINE))
    listed = {task: tuple(re.findall(r"^  ([\w-]+)", sections[task], re.MULTILINE)) for task in TASKS}
    assert listed == TASKS and sorted(name for names in listed.values() for name in names) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_can_be_pasted(name):
    shown = [line.strip() for line in run(name, "--help").stdout.splitlines() if EXAMPLE in line]
    assert shown and shown == [part for part in paragraphs(COMMANDS[name].help) if part.startswith(EXAMPLE)]
    assert {parse(line.removeprefix(EXAMPLE))[0] for line in shown} == {name}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_explained_and_names_its_value(name):
    for flag in COMMANDS[name].params:
        assert re.fullmatch(r"[A-Z].+\.", flag.help), flag.opts
        assert getattr(flag, "is_flag", False) or flag.metavar.isupper(), flag.opts
    assert any("--json" in flag.opts for flag in COMMANDS[name].params)


def test_a_flag_means_the_same_in_every_command():
    meanings, spellings = defaultdict(set), defaultdict(set)
    for name, command in COMMANDS.items():
        for flag in command.params:
            if flag.param_type_name == "option" and (name, flag.opts[0]) not in OTHER_IDEAS:
                sentence = flag.help.partition(". ")[0].rstrip(".")
                meanings[flag.opts[0]].add((flag.metavar, sentence))
                spellings[sentence].add(flag.opts[0])
    assert {key: found for key, found in (meanings | spellings).items() if len(found) > 1} == {}


def test_a_path_is_spelled_so_that_a_shell_finds_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/a b")
    assert ending.shell(Path("~/x"), Path("-x"), Path("$(x)")) == "'/home/a b/x' ./-x '$(x)'"
    Path("runs/mine").mkdir(parents=True)
    assert ending.unused("runs", Path("datasets/mine")) == Path("runs/mine_2")


def script(call):
    if "[[YES]]" in json.dumps(call.body["messages"]):
        return "It does. <answer>[[YES]]</answer>"
    if "[Response A]" not in call.shown:
        return "<rubric>1. Stays on the topic.</rubric>"
    return judgment("A") if "Topic 1" in call.shown else prefers_good(call)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder with inputs for the commands, and a judge's URL."""
    folder = tmp_path_factory.mktemp("commands")
    pairs = [{"prompt": f"Topic {n}?", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(6)]
    write_rows(folder / "pairs.jsonl", pairs)
    rubric = [{"criterion": "Is good", "points": 1, "human": True}]
    write_rows(
        folder / "answers.jsonl", [{"prompt": f"Topic {n}?", "response": "good", "rubrics": rubric} for n in range(8)]
    )
    take_step(record_run(folder / "my run", steps=1), 1)
    with ScriptedServer(script) as server:
        run("prepare", folder / "pairs.jsonl", "--out", folder / "both", "--both-orders")
        run("eval", folder / "pairs.jsonl", "--judge", server.url, "--out", folder / "scored")
        yield folder, server.url


@pytest.mark.parametrize(
    ("line", "then"),
    [
        ("prepare pairs.jsonl --out OUT", "train"),
        ("prepare-grader answers.jsonl --out OUT --validation 0.5", "train"),
        ("distill pairs.jsonl --judge URL --out OUT", "train"),
        ("filter both --judge URL --out OUT", "train"),
        ("report 'my run'", "export"),
        ("eval pairs.jsonl --judge URL --out OUT", None),
        ("compare scored scored/ --out OUT", None),
        ("probe pairs.jsonl --judge URL --out OUT --only empty", None),
        ("label pairs.jsonl --judge URL --out OUT", "prepare"),
        ("grade answers.jsonl --judge URL --out OUT", None),
        ("rubrics pairs.jsonl --judge URL --out OUT", None),
        ("answer answers.jsonl --policy URL --out OUT", "label"),
    ],
)
def test_a_command_ends_with_its_real_output_and_the_next_step(line, then, workplace, monkeypatch):
    folder, url = workplace
    monkeypatch.chdir(folder)
    words = [{"URL": url, "OUT": f"it's {line.split()[0]}"}.get(word, word) for word in shlex.split(line)]
    *outputs, step = run(*words).stdout.rpartition("\n\n")[2].splitlines()
    assert outputs and step.startswith("Next: ")
    for output in outputs:
        (path,) = shlex.split(output.partition(": ")[2])
        assert Path(path).exists()
    if then:
        name, given = parse(step.removeprefix("Next: "))
        (source,) = given.get("sources") or [given.get("data") or given["run"]]
        assert name == then and not Path(given.get("folder") or given["out"]).exists()
        assert Path(source).is_file() if then == "label" else Path(source).is_dir()
    as_json = run(*(word.replace("it's", "as JSON") for word in words), "--json")
    assert isinstance(json.loads(as_json.stdout), dict) and "Next:" not in as_json.stderr


@pytest.mark.parametrize(
    "line",
    [
        "recipes",
        "judge --judge URL --prompt Topic? --a good --b bad",
        "distill pairs.jsonl --judge URL --out planned --dry-run",
        "compare scored scored/ --markdown --out table.md",
    ],
)
def test_the_ending_stays_out_of_a_result_that_may_be_piped(line, workplace, monkeypatch):
    folder, url = workplace
    monkeypatch.chdir(folder)
    done = run(*line.replace("URL", url).split())
    assert done.stdout and "Next:" not in done.stdout and done.stderr.splitlines()[-1].startswith("Next: ")


def test_under_json_the_notes_and_the_tables_go_to_standard_error(tmp_path):
    row = {"prompt": "Topic?", "response": "good", "rubrics": [{"criterion": "Is good", "human": True}], "aside": "Hm."}
    command = ["prepare-grader", write_rows(tmp_path / "rows.jsonl", [row]), "--out", tmp_path / "out"]
    as_json, for_people = run(*command, "--json"), run(*command)
    (note,) = json.loads(as_json.stdout)["notes"]
    assert as_json.stderr.startswith(note) and "to train on" in as_json.stderr
    assert for_people.stdout.startswith(as_json.stderr)


def test_one_text_for_a_repeatable_option_is_one_value(tmp_path):
    rows = [{"prompt": f"Topic {name}?", "chosen": "good", "rejected": "bad", "source": name} for name in ("ab", "a")]
    data, benchmark = write_rows(tmp_path / "pairs.jsonl", rows), write_rows(tmp_path / "benchmark.jsonl", rows[1:])
    made = prepare(data, tmp_path / "out", drop_sources="ab", check_overlap=str(benchmark))
    assert list(made.audit["sources"]) == ["a"] and made.audit["overlap"] == {"benchmark.jsonl": 1}


def test_distill_takes_the_flags_that_a_readers_errors_advise(workplace, tmp_path):
    rows = [{"prompt": "Topic 0?", "response_a": "good", "response_b": "bad", "pick": 1}]
    flags = ["--column", "label=pick", "--labels", "1/0", "--blind-only", "--json"]
    done = run(
        "distill",
        write_rows(tmp_path / "votes.jsonl", rows),
        "--judge",
        workplace[1],
        "--out",
        tmp_path / "out",
        *flags,
    )
    assert json.loads(done.stdout)["kept"]["blind"] == 1


def test_prepare_grader_replaces_its_own_dataset_if_asked_and_no_other_file(workplace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["prepare-grader", workplace[0] / "answers.jsonl", "--out", "~/data"]
    run(*command, "--validation", "0.5")
    with pytest.raises(RubricRMError, match="Pass --overwrite"):
        run(*command)
    run(*command, "--validation", "0", "--overwrite")
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == [
        "grader_data.json",
        "judge_format.json",
        "train.jsonl",
    ]
    (tmp_path / "data/notes.txt").write_text("Mine")
    with pytest.raises(RubricRMError, match=r"holds notes\.txt"):
        run(*command, "--overwrite")
    assert (tmp_path / "data/notes.txt").read_text() == "Mine"
