import pytest

from rubric_rm.grading import grade
from rubric_rm.judging.grader import Grader
from tests.scripted_server import ScriptedServer
from tests.store.files import read_rows, write_rows
from tests.test_grader import has_the_word


@pytest.fixture
def server():
    with ScriptedServer(has_the_word) as running:
        yield running


@pytest.fixture
def graded(server, tmp_path):
    """Grade rows, or a file, into tmp_path/out. Gives the summary and the lines of grades.jsonl."""

    def run(data, grader=None, **options):
        path = write_rows(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        with Grader.load(server.url, retries=0, **grader or {}) as loaded:
            return grade(path, loaded, tmp_path / "out", **options), read_rows(tmp_path / "out/grades.jsonl")

    return run
