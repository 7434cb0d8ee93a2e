"""/judge and /grade, and a request's rubric on every route."""

import base64
import io
import json
import re
import shutil
import subprocess

import pytest
from PIL import Image

from rubric_rm.policy_rewards.base import with_rubric
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedServer, error, grades_by_digit, judgment, rewards_length, with_logprobs
from tests.serving.running import Served
from tests.serving.test_cohorts import rollout
from tests.serving.test_routes import cohort

PAIR = {"prompt": "What is 7 x 8?", "a": "54", "b": "56"}
CRITERIA = [{"criterion": "Says 56", "points": 3}, {"criterion": "Says please", "points": 1}]


def judges_and_grades(call):
    """It leans to the first response, and a criterion is met if the response has its last word."""
    if "[Criterion]" in call.shown:
        said, _, criterion = call.shown.partition("[Criterion]")
        return f"I looked. <answer>[[{'YES' if criterion.split()[-2] in said else 'NO'}]]</answer>"
    return with_logprobs(0.95 if "56" in call.responses[0] else 0.55)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    settings = {"format": "rubric", "genrm_parse_retries": 0, "judge_timeout_s": 3, "max_new_tokens": 77}
    settings["debug_logging"] = True
    with ScriptedServer() as judge, Served(judge.url, tmp_path_factory.mktemp("s"), **settings) as served:
        yield judge, served


@pytest.fixture
def running(both):
    both[0].script = judges_and_grades
    both[0].calls.clear()
    return both


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_documented_curl_commands(running):
    commands = re.findall(r"^curl [^']*'[^']*'", (REPOSITORY / "docs/serving.md").read_text(), re.MULTILINE)
    local = [command.replace("http://127.0.0.1:5000", running[1].url) for command in commands]
    compared, graded = (json.loads(subprocess.check_output(command, shell=True)) for command in local)
    assert (compared["verdict"], compared["probability"], compared["rubric"]) == ("B", 0.3, "Is correct.")
    assert graded["score"] == 0.75 and [each["met"] for each in graded["criteria"]] == [True, False]
    assert {call.body["max_tokens"] for call in running[0].calls} == {77}


def test_a_rubric_and_a_reference_reach_the_judge_and_thinking_does_not(running):
    judge, served = running
    body = {"prompt": [{"role": "user", "content": "Hi"}], "response_a": "<think>secret</think>54", "response_b": "56"}
    status, reply = served.call("/judge", body | {"rubrics": CRITERIA, "reference": "Fifty-six", "both_orders": False})
    [call] = judge.calls
    assert (status, reply["verdict"], reply["probability"], call.responses) == (200, "A", 0.55, ("54", "56"))
    assert re.search(r"1\. Says 56 \(3 points\)(.|\n)*Fifty-six", call.body["messages"][0]["content"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/compare", cohort(["54", "56"]) | {"rubric": CRITERIA}),
        ("/compare", cohort(["54", "56"]) | {"rubrics": ["Says 56"]}),
        ("/get_reward", {"query": ["P54", "P56"], "prompts": ["P"] * 2, "rubrics": [CRITERIA] * 2}),
        ("/get_reward", {"query": ["P54", "P56"], "prompts": ["P"] * 2, "labels": [with_rubric("", CRITERIA)] * 2}),
    ],
)
def test_a_cohorts_rubric_reaches_the_judge(running, path, body):
    judge, served = running
    assert served.call(path, body)[0] == 200
    assert judge.calls and all("Says 56" in call.body["messages"][0]["content"] for call in judge.calls)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/judge", {"prompt": "q", "a": "1"}, "`b`"),
        ("/judge", PAIR | {"votes": 1000}, "`votes`"),
        ("/judge", PAIR | {"rubric": "One", "rubrics": ["Two"]}, "different rubrics"),
        ("/grade", {"prompt": "q", "response": "r"}, "`rubric` is missing"),
        ("/grade", {"prompt": "q", "response": "r", "rubric": [{"criterion": "x", "points": 0}]}, "all zero"),
        ("/judge", PAIR | {"criteria": CRITERIA}, "`criteria` would not be used"),
        ("/grade", {"prompt": "q", "response": "r", "rubric": CRITERIA, "context": "c"}, "`context` would not be used"),
        ("/grade", {"prompt": "q", "response": "r", "rubric": CRITERIA, "mode": "best"}, "`mode`"),
        ("/verify", rollout("5") | {"rubric": 7}, "list of criteria"),
    ],
)
def test_a_bad_request_is_refused_before_any_call(running, path, body, message):
    status, reply = running[1].call(path, body)
    assert status == 422 and message in reply["error"] and not running[0].calls


@pytest.mark.parametrize(
    ("path", "body"),
    [("/judge", PAIR), ("/grade", {"prompt": "q", "response": "56", "rubric": CRITERIA}), ("/compare", cohort("12"))],
)
def test_images_and_a_reference_beside_the_prompt_are_shown_and_each_call_is_logged(running, path, body):
    judge, served = running
    judge.script = lambda call: judgment("A")
    Image.new("RGB", (8, 8), "red").save(png := io.BytesIO(), "PNG")
    image, reference = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", f"Known at {path}"
    assert served.call(path, body | {"images": [image], "reference": reference})[0] == 200
    assert judge.calls and all("data:image/" in str(call.body) and reference in str(call.body) for call in judge.calls)
    assert reference in served.output


def test_an_unreadable_reply_is_a_named_failure_and_no_reply_is_a_503(running):
    judge, served = running
    judge.script = lambda call: "Hm."
    reply = served.call("/judge", PAIR)[1]
    assert (reply["verdict"], reply["probability"], reply["failure"]) == (None, None, "unparsable")
    reply = served.call("/grade", {"prompt": "q", "response": "56", "rubric": CRITERIA})[1]
    assert (reply["score"], reply["failures"], reply["bounds"]) == (None, 2, [0, 1])
    judge.script = lambda call: error(503)
    assert served.call("/judge", PAIR)[0] == 503


def test_one_order_alone_is_no_verdict(running):
    judge, served = running
    judge.script = lambda call: "Hm." if call.responses[0] == "56" else judges_and_grades(call)
    reply = served.call("/judge", PAIR)[1]
    assert (reply["verdict"], reply["probability"], reply["failure"]) == (None, None, "unparsable")


def test_a_judge_that_takes_no_rubric_says_so_and_criteria_can_be_the_reward(tmp_path):
    def script(call):
        return judges_and_grades(call) if "[Criterion]" in call.shown else grades_by_digit(call)

    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, "--reward", "criteria") as served:
        for path, body in (("/judge", PAIR | {"rubrics": CRITERIA}), ("/compare", cohort("12") | {"rubric": "Mine"})):
            status, reply = served.call(path, body)
            assert status == 422 and "takes no rubric" in reply["error"]
        assert "will not be used" in served.call("/compare", cohort("12") | {"rubrics": CRITERIA})[1]["warning"]
        batch = {"query": ["P56", "P54"], "prompts": ["P"] * 2}
        assert served.call("/get_reward", batch | {"labels": [json.dumps(CRITERIA)] * 2})[1]["rewards"] == [0.75, 0]
        assert served.call("/get_reward", batch)[0] == 422


def test_a_scalar_model_is_served(tmp_path):
    with ScriptedServer(rewards_length, scalar=True) as judge, Served(judge.url, tmp_path, format=None) as served:
        assert served.call("/judge", PAIR | {"b": "fifty-six"})[1]["probability"] == pytest.approx(0.3318, abs=1e-4)
        judge.calls.clear()
        rewards = served.call("/compare", cohort(["ccc", "a", "dddd", "bb"]))[1]["rewards"]
        assert rewards[2] > rewards[0] > rewards[3] > rewards[1] and len(judge.calls) == 4
        assert served.call("/grade", {"prompt": "q", "response": "r", "rubric": CRITERIA})[0] == 422
        lone = served.call("/get_reward", {"query": ["P eeeee"], "prompts": ["P "]})[1]
        assert (lone["rewards"], lone["scores"]) == ([0.5], [0.5])
