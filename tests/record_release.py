"""Run each command against a scripted judge, and keep its requests and its folder.

`python tests/record_release.py DIR`, with a release first on the path, records that release for `test_released.py`.
All inputs are synthetic.
"""

import json
import math
import os
import re
import shlex
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from filelock import FileLock
from typer.testing import CliRunner

# A folder knows its judge by the URL, so that cannot be left to chance.
ADDRESS = ("127.0.84.90", 18490)
URL = "http://{}:{}/v1".format(*ADDRESS)
COMMANDS = {
    "prepare": "prepare pairs.jsonl --both-orders --validation 0.25",
    "prepare_grader": "prepare-grader answers.jsonl --validation 0.25",
    "eval": "eval pairs.jsonl --judge URL",
    "eval_votes": """eval pairs.jsonl --judge URL --votes 3 --temperature 1 --limit 3 --extra-body '{"top_k": 5}'""",
    "eval_shared": "eval pairs.jsonl --judge URL --format shared-rubric --limit 3",
    "eval_scalar": "eval pairs.jsonl --judge URL --format scalar",
    "probe": "probe pairs.jsonl --judge URL --limit 3 --only padding --only empty",
    "label": "label pairs.jsonl --judge URL --min-confidence 0.7",
    "label_lists": """label lists.jsonl --judge URL --format direct --extra-body '{"top_k": 5}'""",
    "label_scalar": "label lists.jsonl --judge URL --format scalar",
    "grade": "grade answers.jsonl --judge URL",
    "grade_together": "grade answers.jsonl --judge URL --per-call 2 --reask 1",
    "grade_rating": "grade answers.jsonl --judge URL --mode rating",
    "rubrics": "rubrics pairs.jsonl --judge URL",
    "rubrics_ranking": "rubrics pairs.jsonl --judge URL --from ranking --limit 3",
    "distill": "distill pairs.jsonl --judge URL",
    "filter": "filter prepare --judge URL --samples 3",
}


def write_inputs():
    def answer(n, quality):
        return f"Quality {quality}: topic {n} takes {'a few ' * (n % 3 + quality % 2)}words, in café prose."

    pairs = [
        {"id": f"p{n}", "prompt": f"Topic {n}?", "chosen": answer(n, 7), "rejected": answer(n, 2)} for n in range(6)
    ]
    pairs[1] |= {"chosen": answer(1, 3), "rejected": answer(1, 4)}  # which the judge gets wrong
    pairs[2]["prompt"] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": "Topic 2?"},
    ]
    pairs[3] |= {"rubric": "Names the topic.", "reference": "Topic 3 is short."}
    lists = [
        {"prompt": f"Topic {n}?", "responses": [answer(n, q) for q in (3, 8, 1, 5, 6)[: 3 + 2 * n]]} for n in (0, 1)
    ]
    rubric = [{"criterion": "Is good", "points": 3, "tags": ["tone"]}, {"criterion": "Is poor", "points": -1}]
    answers = [
        {"prompt": f"Topic {n}?", "response": answer(n, 2 * n), "rubric": rubric, "human_labels": [n > 1, n < 3]}
        for n in range(5)
    ]
    for name, rows in {"pairs": pairs, "lists": lists, "answers": answers}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def reply(body):
    whole, shown = json.dumps(body["messages"]), body["messages"][-1]["content"]
    judged = next((m["content"] for m in reversed(body["messages"]) if "[Response" in m["content"]), shown)
    if "[Criterion" in shown:
        quality = int(re.search(r"Quality (\d)", shown)[1])
        words = ["YES" if (asked == "good") == (quality > 4) else "NO" for asked in re.findall(r"Is (\w+)", shown)]
        if "[[N]]" in whole:
            return {"message": {"content": f"It is fair.\n<answer>[[{quality + 1}]]</answer>"}}
        numbered = [f"{n}: " * (len(words) > 1) + f"[[{word}]]" for n, word in enumerate(words, 1)]
        return {"message": {"content": "\n".join(f"I checked it.\n<answer>{each}</answer>" for each in numbered)}}
    rubric = "<rubric>1. Names the topic plainly.\n2. Has a high quality.</rubric>"
    if "[Response A]" not in judged:
        return {"message": {"content": rubric}}
    a, b = (int((re.findall(r"Quality (\d)", side) or [0])[0]) for side in judged.split("[Response B]"))
    chance = 1 / (1 + math.exp((b - a) / 2 - 0.1))
    is_odd_sample = body.get("temperature") and "Topic 0" not in judged and body.get("seed", 0) % 2
    letter = "AB"[(chance < 0.5) != bool(is_odd_sample)]
    before = f"{rubric}\n" * (len(body["messages"]) < 3) + "<eval>One has the higher quality.</eval>\n"
    parts = (f"{before}<answer>[[", letter, "]]</answer>") if "<eval>" in whole else (letter,)
    top = [{"token": "A", "logprob": math.log(chance)}, {"token": "B", "logprob": math.log(1 - chance)}]
    steps = [{"token": part, "top_logprobs": top * (part == letter)} for part in parts]
    return {"message": {"content": "".join(parts)}} | ({"logprobs": {"content": steps}} if body.get("logprobs") else {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send({"data": [{"id": "scripted"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(json.dumps(body, sort_keys=True))
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        if self.path.endswith("/classify"):
            quality = int((re.findall(r"Quality (\d)", json.dumps(body)) or [0])[0])
            return self.send({"data": [{"probs": [quality - 2.5]}], "usage": usage})
        return self.send({"choices": [{"finish_reason": "stop", **reply(body)}], "usage": usage})

    def send(self, body):
        raw = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(raw)))
        self.end_headers()
        self.wfile.write(raw)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def judge():
    """Yield the list of the requests that the judge gets."""
    with FileLock(Path(tempfile.gettempdir(), "rubric-rm-recorded-judge.lock")), Server(ADDRESS, Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.requests
        finally:
            server.shutdown()


def run(name):
    """What the command prints under --json, and the distinct requests that it made. Its folder is `name`."""
    from rubric_rm.cli.main import app

    with judge() as requests:
        words = [*shlex.split(COMMANDS[name].replace("URL", f"{URL} --retries 0")), "--out", name, "--json"]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout), sorted(set(requests))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_inputs()
    for name in COMMANDS:
        printed, requests = run(name)
        Path(f"{name}.printed.json").write_text(json.dumps(printed) + "\n")
        Path(f"{name}.requests.jsonl").write_text("".join(f"{request}\n" for request in requests))
    for rebuilt in (*Path().rglob("*.html"), *Path().rglob(".lock")):
        rebuilt.unlink()
    for header in Path().glob("*/*.json"):
        header.write_text(header.read_text().replace(f"{Path.cwd()}/", ""))
