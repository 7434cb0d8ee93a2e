import base64
import http.client
import socket

import pytest

from tests.policy_rewards.test_verifier import contains_reference
from tests.scripted_server import ScriptedServer, error, grades_by_digit, prefers_longer
from tests.serving.running import Served
from tests.serving.test_cohorts import answer, rollout, sample

HISTORY = [{"role": "user", "content": "Hi"}]
TOKEN = "sixteen-or-more-characters"


def cohort(texts, history=HISTORY):
    return {"conversation_history": history, "response_objs": [answer(text) for text in texts]}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    config = {"reasoning_bonus": 0.5, "top_percentile": 1}
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path_factory.mktemp("s"), **config) as served:
        yield judge, served


def test_compare_answers_as_gym_does(running):
    judge, served = running
    body = {"conversation_history": HISTORY, "response_objs": [answer("5", "a secret"), answer("2", "secret")]}
    status, reply = served.call("/compare", body)
    assert (status, reply["rewards"], reply["metrics"]["mean_individual_score"]) == (200, [5, 2.5], 3.5)
    assert reply["comparison_results"] == [
        {"response_i": 0, "response_j": 1, "judge_idx": 0, "score_1": 5, "score_2": 2, "ranking": 2},
        {"response_i": 1, "response_j": 0, "judge_idx": 0, "score_1": 2, "score_2": 5, "ranking": 5},
    ]
    assert "secret" not in str(judge.calls)
    assert "use_principle" in served.call("/compare", body | {"principle": "Rhyme."})[1]["warning"]


@pytest.mark.parametrize("count", [0, 1])
def test_compare_gives_as_many_rewards_as_responses(running, count):
    expected = {"rewards": [3] * count, "comparison_results": None, "metrics": None}
    assert running[1].call("/compare", cohort("5" * count)) == (200, expected)


def test_without_a_cohort_size_a_batch_is_grouped_by_prompt_and_a_lone_sample_is_refused(running):
    _, served = running
    batch = {"query": ["P1", "Q2", "P4", "Q5"], "prompts": list("PQPQ")}
    assert served.call("/get_reward", batch)[1]["rewards"] == [1, 2, 4, 5]
    lone_among_others = {"query": ["P1", "Q2", "P4"], "prompts": list("PQP")}
    for path, body in (("/verify", rollout("5")), ("/get_reward", sample("5")), ("/get_reward", lone_among_others)):
        status, reply = served.call(path, body)
        assert status == 422 and "--cohort-size" in reply["error"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "example.org:5000", "Origin": "http://example.org:5000"}, 403),
        ({"Host": "127.0.0.1.example.org"}, 403),
        ({"Content-Type": "text/plain;charset=UTF-8"}, 415),
        ({"Content-Type": "multipart/form-data; boundary=x"}, 415),
        ({"Content-Type": "application/json", "Host": "localhost:5000"}, 200),
        ({"Host": "[::1]:5000"}, 200),
    ],
)
def test_a_web_page_cannot_spend_the_judges_key(running, headers, status):
    judge, served = running
    judge.calls.clear()
    assert (served.call("/compare", cohort("12"), **headers)[0], bool(judge.calls)) == (status, status == 200)


@pytest.mark.parametrize(
    "prompt", ["Why?", [{"role": "user", "content": [{"type": "input_text", "text": text} for text in ("Wh", "y?")]}]]
)
def test_verify_shows_the_judge_the_prompt_in_every_spelling(prompt, tmp_path):
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path, "--cohort-size", "2") as served:
        calls = [served.start("/verify", rollout(text, prompt)) for text in "15"]
        assert [call.result()[1]["responses_create_params"] for call in calls] == [{"input": prompt}] * 2
        assert judge.calls[0].body["messages"][0] == {"role": "user", "content": "Why?"}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/compare", b"{", 400, "not JSON"),
        ("/compare", b"[" * 100_000, 400, "not JSON"),
        ("/compare", [], 422, "The body"),
        ("/compare", {"conversation_history": HISTORY}, 422, "`response_objs`: Field required"),
        ("/compare", cohort("1" * 257), 422, "at most 256"),
        ("/compare", cohort("12", []), 422, "holds no message"),
        ("/compare", cohort("12", [{"role": "response_1", "content": "x"}]), 422, "has the role 'response_1'"),
        ("/compare", cohort("12", [{"role": "user", "content": [{"type": "input_image"}]}]), 422, "without its image"),
        ("/compare", cohort("12") | {"criteria": "x"}, 422, "`criteria` would not be used"),
        ("/compare", cohort("12") | {"reference": "x"}, 422, "takes no reference"),
        ("/compare", cohort("12") | {"images": ["README.md"]}, 422, "is not inline"),
        ("/verify", rollout("1") | {"principles": "x"}, 422, "`principles` would not be used"),
        ("/get_reward", sample("1") | {"label": ["x"]}, 422, "`label` would not be used"),
        ("/get_reward", {"query": ["a"], "prompts": []}, 422, "one length"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused_with_the_place(running, path, body, status, message):
    got, reply = running[1].call(path, body)
    assert got == status and message in reply["error"]


def test_a_body_past_the_limit_is_refused_before_it_is_sent(running):
    connection = http.client.HTTPConnection(running[1].url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/compare", b"", {"Content-Length": str(2**30)})
    assert connection.getresponse().status == 413
    connection.close()


def test_the_token_is_taken_in_three_forms_and_never_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("RUBRIC_RM_SERVE_TOKEN", TOKEN)
    basic = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path) as served:
        for query, header, status in (
            (f"?token={TOKEN}", "", 200),
            ("", f"Bearer {TOKEN}", 200),
            ("", f"Basic {basic}", 200),
            ("", "", 401),
            ("?token=wrong", "Basic é", 401),
        ):
            assert served.call(f"/compare{query}", cohort("12"), Authorization=header)[0] == status
        named = {"Host": "rewards.internal:5000", "Authorization": f"Bearer {TOKEN}"}
        assert served.call("/compare", cohort("12"), **named)[0] == 200
        assert (served.call("/health")[0], served.call("/metrics")[0]) == (200, 401)
        assert TOKEN not in served.output


def test_it_does_not_start_on_an_open_address_without_a_token_nor_on_a_busy_port(rubric_rm):
    with ScriptedServer() as judge, socket.create_server(("127.0.0.1", 0)) as busy:
        flags = ["serve", "--judge", judge.url, "--port", busy.getsockname()[1]]
        assert "RUBRIC_RM_SERVE_TOKEN" in rubric_rm(*flags, "--host", "0.0.0.0", ok=False).stderr
        assert "Choose another --port" in rubric_rm(*flags, ok=False).stderr


def test_replicas_share_a_bounded_load_and_cover_for_one_that_is_gone(tmp_path):
    with ScriptedServer(grades_by_digit) as staying, ScriptedServer(grades_by_digit) as failing:
        flags = ["--judge", failing.url, "--concurrency", "2"]
        with Served(staying.url, tmp_path, *flags, comparison_strategy="all_pairs") as served:
            assert served.call("/compare", cohort("12345" * 2))[1]["rewards"] == [1, 2, 3, 4, 5] * 2
            assert len(staying.calls) > 5 < len(failing.calls)
            failing.script = lambda call: error(500)
            failing.calls.clear()
            reply = served.call("/compare", cohort("12345" * 2))[1]
            assert (reply["rewards"], reply["failures"]) == ([1, 2, 3, 4, 5] * 2, {})
            assert len(failing.calls) < 15 and staying.most_in_flight <= 4


def test_a_lasting_outage_is_a_503_with_the_reason_until_the_judge_is_back(tmp_path):
    gone = lambda call: error(503, "no GPU left", Retry_After=1000)  # noqa: E731
    with ScriptedServer(gone) as judge, Served(judge.url, tmp_path, outage_timeout_s=0) as served:
        assert served.call("/compare", cohort("1234"))[1]["failures"] == {"unreachable": 4}
        counted = ('comparisons_total{outcome="unreachable"}', "unscored_responses_total", "tied_cohorts_total")
        assert [served.metric(name) for name in counted] == [4, 4, 0]
        status, reply = served.call("/compare", cohort("1234"))
        assert status == served.call("/health")[0] == 503
        assert "no GPU left" in reply["error"] and reply["error"] in served.output
        judge.script = grades_by_digit
        assert served.call("/compare", cohort("1234"))[0] == served.call("/health")[0] == 200


@pytest.mark.parametrize(
    ("reward", "script", "low"), [("verifier", contains_reference, 0), ("baseline", prefers_longer, -1)]
)
def test_get_reward_can_pay_against_the_label(reward, script, low, tmp_path):
    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, "--reward", reward, format="rubric") as served:
        paid = [served.call("/get_reward", sample(text, label="56"))[1]["rewards"] for text in ("It is 56", "5")]
        assert paid == [[1], [low]]
        assert served.call("/get_reward", sample("5"))[0] == 422
