"""Runs as rubric-rm 0.1.0 records them. With that release on the path, this module writes `released_runs.json`."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
GYM = {"input": [{"type": "message", "role": "user", "content": "Hi"}], "instructions": "Be brief."}
TARGET = [{"role": "assistant", "content": "A"}]
# The recipe, and two rows that repeat.
CASES = {
    "judge": ("grpo_kl_1e-3", [{"context_messages": ASKED, "winner": f"model_{side}"} for side in "ab"]),
    "cold start": ("sft_traces", [{"context_messages": ASKED, "target": TARGET}] * 2),
    "groups": ("policy_grpo", [{"prompt": "Hi", "rubric": "Greets."}, {"prompt": " Bye\n"}]),
    "numbers": ("policy_dapo_verifier", [{"prompt": ASKED, "reference": number} for number in (1, 2.5)]),
    "verl": ("policy_dapo_verifier", [{"prompt": ASKED, "reward_model": {"ground_truth": "2021-03-11"}}] * 2),
    "gym": ("policy_grpo", [{"responses_create_params": GYM}] * 2),
    "criteria": (
        "policy_criteria",
        [{"prompt": "Hi", "rubrics": [{"criterion": "Greets", **more}]} for more in ({}, {"points": 2})],
    ),
}


class Started(Exception):
    pass


def start(case, model, judge, folder, rows=None):
    """Takes a run as far as its job."""
    from rubric_rm.training.launch import train

    recipe, own_rows = CASES[case]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in (rows or own_rows) * 8))
    options = {"model": model, "data": folder / "rows.jsonl", "out": folder / "run", "notify": str}
    with mock.patch.object(train, "start_job", side_effect=Started):
        train.train(recipe, flags=["--judge", judge] * recipe.startswith("policy"), device="cpu", **options)


if __name__ == "__main__":
    import rubric_rm
    from tests.scripted_server import ScriptedServer
    from tests.tiny_model import build_tiny_model

    records = {}
    with ScriptedServer(lambda _: "Hm.") as server, tempfile.TemporaryDirectory() as scratch:
        tiny = build_tiny_model(Path(scratch, "model"))
        for name in CASES:
            (place := Path(scratch, name)).mkdir()
            try:
                start(name, tiny, server.url, place)
            except Started:
                text = (place / "run/run.json").read_text()
            known = {
                place: "FOLDER",
                tiny: "MODEL",
                server.url: "JUDGE",
                Path(rubric_rm.__file__).parents[1]: "PACKAGE",
            }
            for value, word in known.items():
                text = text.replace(str(value), f"${word}")
            records[name] = json.loads(text) | {"command": []}
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in records.items()) + "\n}\n")
