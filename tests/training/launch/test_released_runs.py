"""A run that the last release started is carried on. Its checkpoints are OpenRLHF's, which is pinned."""

import json
from pathlib import Path
from string import Template

import pytest

from rubric_rm import RubricRMError
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedServer
from tests.training.launch.released_runs import CASES, Started, start

RECORDS = json.loads(Path(__file__).with_name("released_runs.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_with_its_own_rows_and_not_with_others(case, tiny_model, tmp_path):
    state = tmp_path / "run/checkpoints" / ("_actor" if RECORDS[case]["trainer"] == "ppo" else "")
    state.mkdir(parents=True)
    (state / "latest").write_text("global_step1")
    with ScriptedServer(lambda _: "Hm.") as judge:
        places = {"FOLDER": tmp_path, "MODEL": tiny_model, "JUDGE": judge.url, "PACKAGE": REPOSITORY}
        (tmp_path / "run/run.json").write_text(Template(json.dumps(RECORDS[case])).substitute(places))
        for _ in range(2):
            with pytest.raises(Started):
                start(case, tiny_model, judge.url, tmp_path)
        assert (state / "latest").exists()
        if case != "gym":  # whose old fingerprint cannot be made again
            changed = json.loads(json.dumps(CASES[case][1]).replace("Hi", "Ho"))
            with pytest.raises(RubricRMError, match="the data's fingerprint"):
                start(case, tiny_model, judge.url, tmp_path, changed)
