"""Bodies that are large, damaged or never finished."""

import gzip
import http.client
import json
import signal
import sys
import zlib
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.scripted_server import ScriptedServer, grades_by_digit
from tests.serving.running import Served
from tests.serving.test_routes import HISTORY, cohort

GOOD = json.dumps(cohort("15")).encode()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path_factory.mktemp("s")) as running:
        yield running


def peak_megabytes(served):
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    return int(Path(f"/proc/{served.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def stall(served, sent):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=30)
    with suppress(ConnectionError):  # it may be refused before it has sent all
        connection.request("POST", "/compare", b" " * sent, {"Content-Length": str(16 << 20)})
    return closing(connection)


def repeated(opening, item, count, closing):
    return opening + b",".join([item] * count) + closing


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(GOOD)),
        ("gzip", gzip.compress(GOOD[:9]) + gzip.compress(GOOD[9:])),
        ("deflate", zlib.compress(GOOD)),
        ("deflate", zlib.compress(GOOD)[2:-4]),
    ],
    ids=["gzip", "two members", "zlib", "raw"],
)
def test_a_compressed_body_is_read(served, encoding, body):
    assert served.call("/compare", body, **{"Content-Encoding": encoding})[1]["rewards"] == [1, 5]


@pytest.mark.parametrize(
    ("encoding", "body", "status", "message"),
    [
        ("gzip", lambda: GOOD, 400, "compression is damaged"),
        ("gzip", lambda: gzip.compress(GOOD)[:-30], 400, "not JSON"),
        ("gzip", lambda: gzip.compress(GOOD)[:-8] + bytes(8), 400, "compression is damaged"),
        ("gzip", lambda: gzip.compress(bytes(40 << 20)), 413, "over 16 MiB"),
    ],
)
def test_bad_compression_is_the_callers_mistake(served, encoding, body, status, message):
    got, reply = served.call("/compare", body(), **{"Content-Encoding": encoding})
    assert got == status and message in reply["error"]


@pytest.mark.parametrize(
    ("path", "parts", "status", "message"),
    [
        ("/compare", (b'{"response_objs": [], "conversation_history": [', b"{}", 10**6, b"]}"), 413, "objects"),
        ("/compare", (b'{"response_objs": [], "conversation_history": [', b"0", 10**6, b"]}"), 422, "history"),
        ("/compare", (b'{"response_objs": [], "conversation_history": [', b"{}", 10**5, b"]}"), 422, "at most 10000"),
        ("/compare", (b'{"ignored": [', b"[]", 5 * 10**6, b"]}"), 413, "objects and lists"),
        ("/compare", (b'{"ignored": [', b'","', 4 * 10**6, b"]}"), 413, "values"),
        ("/verify", (b"{", b'"a":0', 10**6, b"}"), 413, "fields"),
        ("/get_reward", (b'{"prompts": [], "query": [', b"0", 2 * 10**6, b"]}"), 422, "`query.0`"),
        ("/get_reward", (b'{"query": [""], "prompts": ["', b"<|user|>", 10**6, b'"]}'), 413, "chat template"),
        ("/aggregate_metrics", (b'{"verify_responses": [', b"{}", 900_000, b"]}"), 413, "rollouts"),
    ],
)
def test_a_body_of_a_million_items_is_refused_in_little_memory(served, path, parts, status, message):
    got, reply = served.call(path, repeated(*parts))
    assert got == status and message in reply["error"]
    assert peak_megabytes(served) < 400


def test_brackets_in_text_and_token_ids_are_no_items_too_many(served):
    body = cohort(["1" + '{[,\\"' * 120_000, "5\\"])
    body["response_objs"][0]["output"][0]["generation_token_ids"] = [7] * 10**6
    assert served.call("/compare", body)[1]["rewards"] == [1, 5]


def test_a_long_prompt_is_not_copied_for_hundreds_of_calls(served):
    status, reply = served.call("/compare", cohort("12" * 128, [HISTORY[0] | {"content": "x" * (8 << 20)}]))
    assert status == 413 and "too long for so many responses" in reply["error"]


def test_stalled_uploads_are_bounded_and_refused_while_others_are_served(tmp_path):
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path) as served, ExitStack() as stack:
        before = peak_megabytes(served)
        stalled = [stack.enter_context(stall(served, sent)) for sent in (0, 10, *[15 << 20] * 8)]
        assert served.call("/compare", GOOD)[0] == 200
        statuses = [connection.getresponse().status for connection in stalled]
        assert set(statuses) == {408}
        assert peak_megabytes(served) - before < 200
        assert served.call("/compare", GOOD + b" " * (15 << 20))[0] == 200, "their room is free again"


def test_a_stalled_upload_is_sent_away_when_the_server_stops(tmp_path):
    with ScriptedServer() as judge, Served(judge.url, tmp_path) as served, stall(served, 10) as connection:
        served.call("/health")
        served.process.send_signal(signal.SIGTERM)
        assert connection.getresponse().status == 408
        assert served.process.wait(30) == 0
