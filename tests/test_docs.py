"""The manual stays short, its links and flags exist, and its Python examples run."""

import re
import shlex

import pytest
import typer

from rubric_rm.cli.main import app
from rubric_rm.training.plan.flags import fit_to_cpu, merge, read_flags
from rubric_rm.training.plan.recipe import load_recipe
from rubric_rm.training.plan.settings import resolve_settings
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedServer

PAGES = {
    str(path.relative_to(REPOSITORY)): path
    for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md")))
    if path.parent.name != "reference"
}
JUDGES = re.compile(r"http://localhost:8000/v1|judges/mine")
MOST_WORDS = 19_000


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def shell_lines(text):
    return "".join(blocks(text, "bash")).replace("\\\n", " ").splitlines()


def commands(text):
    return [shlex.split(line)[1:] for line in shell_lines(text) if line.startswith("rubric-rm ")]


def test_the_written_pages_stay_short():
    assert sum(len(path.read_text().split()) for path in PAGES.values()) <= MOST_WORDS


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if re.search(r"(?m)^rubric-rm ", PAGES[page].read_text())])
def test_commands_parse(page):
    text = PAGES[page].read_text()
    assert len(commands(text)) == len(re.findall(r"(?m)^rubric-rm ", text))
    for name, *arguments in commands(text):
        context = typer.main.get_command(app).commands[name].make_context(name, arguments)
        if name == "train":
            # `train` takes any flag. It is OpenRLHF's own parser that knows which exist.
            recipe = load_recipe(context.params["recipe"])
            reward = {"reward.remote_url": ["reward.py"]} if recipe.trainer == "ppo" else {}
            flags = merge(reward, recipe.flags_for("cpu"), read_flags(recipe.trainer, context.args))
            resolve_settings(recipe.trainer, fit_to_cpu(recipe.trainer, flags))


@pytest.mark.parametrize(
    ("page", "printed"), [("docs/judging.md", "B Is correct.\n"), ("docs/policy-rewards.md", "[1.0, 5.0, 3.0]\n")]
)
def test_the_python_examples_run(page, printed, capsys):
    with ScriptedServer() as server:
        exec(JUDGES.sub(server.url, "".join(blocks(PAGES[page].read_text(), "python"))), {})
    assert capsys.readouterr().out == printed
