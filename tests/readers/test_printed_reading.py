"""Every command that reads labels says how it read them."""

import pytest

from tests.evaluation.conftest import write_lines
from tests.scripted_server import ScriptedServer, judgment


@pytest.mark.parametrize("command", ["eval", "probe", "distill"])
def test_an_inferred_reading_is_printed(command, rubric_rm, tmp_path):
    rows = [{"prompt": f"q{n}", "response_1": "a", "response_2": "bb", "winner": 1 + n % 2} for n in range(4)]
    data = write_lines(tmp_path / "pairs.jsonl", rows)
    with ScriptedServer(lambda _: judgment("A")) as server:
        done = rubric_rm(command, data, "--judge", server.url, "--out", tmp_path / "out")
    assert "'winner'" in done.stdout + done.stderr
