"""The runner's rules, through the smallest job that uses it."""

import asyncio
import json
from collections import Counter

import pytest

from rubric_rm import Judge, Pair, RubricRMError
from rubric_rm.store import CallLimitError, FolderKind, Rows, open_run
from tests.scripted_server import ScriptedServer, error, prefers_longer
from tests.store.files import read_rows, write_rows

KIND = FolderKind("toy", "toy.json", 1)


def questions(count, topic="Question"):
    return [f"{topic} {n}" for n in range(count)]


@pytest.fixture
def job(tmp_path):
    with ScriptedServer(prefers_longer) as server:

        def run_job(prompts, name="data.jsonl", *, limit=None, votes=1, earlier=None, load=None, **options):
            path = write_rows(tmp_path / name, prompts)
            rows = Rows(path, lambda: read_rows(path), str, limit)
            with (
                Judge.load(server.url, retries=0, **load or {}) as given,
                open_run(tmp_path / "out", KIND, rows, given.settings, **options) as run,
            ):
                judge = run.logged(given, earlier)

                async def work(prompt):
                    pair = Pair.of(prompt, "Long answer.", "No.")
                    return await asyncio.gather(*(judge.ask(pair, vote=vote) for vote in range(votes)))

                def take(prompt, answers):
                    run.see(answers[0][0].failure, answers[0][0].text)
                    write({"prompt": prompt, "verdict": answers[0][0].verdict})

                with run.writing("results.jsonl") as write:
                    run.each(rows, work, take, stage="Asking", calls=lambda _: votes)
                if run.is_dry:
                    return run.estimate()
                run.finish(summary := run.usage | {"notes": run.notes})
                return summary

        run_job.server, run_job.out = server, tmp_path / "out"
        yield run_job


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_more_rows_a_larger_sample_and_moved_data_cost_only_the_new_calls(job):
    made = [job(questions(10), limit=4), job(questions(10), limit=7), job(questions(12))]
    assert [(each["calls"], each["reused"]) for each in made] == [(4, 0), (3, 4), (5, 7)]
    assert "The data has changed" in made[2]["notes"][0]
    assert job(questions(12), "moved.jsonl")["calls"] == 0


def test_moved_data_may_grow_and_is_not_replaced_in_a_second_step(job):
    job(questions(3))
    assert [job(questions(count), "moved.jsonl")["calls"] for count in (3, 5)] == [0, 2]
    for other in (questions(5, "Other"), questions(4)):
        with pytest.raises(RubricRMError, match=r"the data was .*data\.jsonl"):
            job(other, "moved.jsonl")
    assert job(questions(5, "Other"))["calls"] == 5, "where it was first read, it may be edited"


@pytest.mark.parametrize("status", [503, 401, None])
def test_a_folder_without_a_readable_reply_takes_another_model_at_the_same_url(job, status):
    job.server.script = lambda call: error(status) if status else "I like the first."
    job.server.weights = "first-weights"
    with pytest.raises(RubricRMError):
        job(questions(2))
    job.server.script, job.server.weights = prefers_longer, "other-weights"
    assert job(questions(2), dry_run=True).calls == 2
    made = [job(questions(2) * 300) for _ in range(2)]
    assert [(each["calls"], each["reused"]) for each in made] == [(2, 0), (0, 2)]
    assert {row["verdict"] for row in read_rows(job.out / "results.jsonl")} == {"A"}
    job.server.weights = "first-weights"
    with pytest.raises(RubricRMError, match="has changed to 'first-weights'"):
        job(questions(2))


def test_a_smaller_limit_does_not_replace_a_finished_result(job):
    job(questions(20))
    with pytest.raises(RubricRMError, match="finished result for 20 rows, which --limit 3 would replace"):
        job(questions(20), limit=3)
    assert len(read_rows(job.out / "results.jsonl")) == 20 and job(questions(20), limit=50)["calls"] == 0


def test_equal_requests_share_one_call_so_a_repeat_changes_nothing(job):
    job.server.script = lambda call: f"<answer>[[{'AB'[len(job.server.calls) % 2]}]]</answer>"
    assert job(questions(150) * 3)["calls"] == len(job.server.calls) == 150
    first = read_rows(job.out / "results.jsonl")
    again = job(questions(150) * 3)
    assert (again["calls"], again["reused"]) == (0, 150)
    assert read_rows(job.out / "results.jsonl") == first == first[:150] * 3


def test_a_folder_refuses_other_data_other_settings_and_another_model(job):
    job(questions(2))
    before = files_in(job.out)
    with pytest.raises(RubricRMError, match=r"the data was .*data\.jsonl"):
        job(questions(2, "Other"), "other.jsonl")
    with pytest.raises(RubricRMError, match=r"temperature was 0\.0 and is 0\.5"):
        job(questions(2), load={"temperature": 0.5})
    job.server.weights = "other-weights"
    with pytest.raises(RubricRMError, match="has changed to 'other-weights'"):
        job(questions(2))
    assert files_in(job.out) == before
    with pytest.raises(RubricRMError, match="inside"):
        job(questions(2), "out/data.jsonl")


def test_a_folder_with_other_files_or_a_newer_version_is_left_alone(job):
    job.out.mkdir()
    (job.out / "results.jsonl").write_text("mine")
    with pytest.raises(RubricRMError, match="holds other files"):
        job(questions(1))
    assert files_in(job.out) == {job.out / "results.jsonl": b"mine"}
    for header, cause in (('{"version": 2}', "newer rubric-rm"), ('{"version": 1}', "damaged"), ("[", "damaged")):
        (job.out / "toy.json").write_text(header)
        with pytest.raises(RubricRMError, match=cause):
            job(questions(1))


@pytest.mark.parametrize("rewritten", [questions(10), questions(300, "Another")])
def test_a_file_that_changes_during_the_run_stops_it(job, tmp_path, rewritten):
    def script(call):
        if len(job.server.calls) == 5:
            write_rows(tmp_path / "data.jsonl", rewritten)
        return prefers_longer(call)

    job.server.script = script
    with pytest.raises(RubricRMError, match=r"data\.jsonl changed during the run"):
        job(questions(300))
    assert not (job.out / "results.jsonl").exists()


def test_an_outage_stops_the_run_and_lost_calls_are_made_again(job):
    job.server.script = lambda call: prefers_longer(call) if len(job.server.calls) <= 20 else error(503)
    with pytest.raises(RubricRMError, match="unreachable"):
        job(questions(500))
    assert len(job.server.calls) < 250
    job.server.script = prefers_longer
    summary = job(questions(500))
    assert (summary["reused"], summary["calls"], summary["notes"]) == (20, 480, [])


def test_a_judge_that_never_answers_is_an_outage_however_few_the_calls(job):
    job.server.script = lambda call: error(503)
    for _ in range(2):
        with pytest.raises(RubricRMError, match="unreachable"):
            job(questions(2))


@pytest.mark.parametrize(("failing", "rows", "votes", "lost"), [("1\n", 400, 1, 40), ("Question 2\n", 3, 50, 50)])
def test_calls_that_always_fail_are_no_outage_though_they_end_last_or_are_all_one_rows(job, failing, rows, votes, lost):
    async def script(call):
        if failing in call.shown:
            await asyncio.sleep(0.05)
            return error(500)
        return prefers_longer(call)

    job.server.script = script
    for _ in range(2):
        assert job(questions(rows), votes=votes)["notes"][0].startswith(f"{lost} calls never reached the judge")


def test_unreadable_replies_stop_the_run_early_and_the_settings_can_then_be_corrected(job):
    job.server.script = lambda call: "I like the first."
    with pytest.raises(RubricRMError, match=r"(?s)could be read.*I like the first.*--keep-unparsable"):
        job(questions(1000))
    assert len(job.server.calls) < 250
    job.server.script = prefers_longer
    assert job(questions(1000), limit=3, load={"format": "rubric-compact"})["calls"] == 3


def test_a_dry_run_counts_the_calls_that_are_left_and_writes_nothing(job, tmp_path):
    cached = {"cache": tmp_path / "cache.sqlite"}
    estimate = job(questions(10) * 2, dry_run=True, load=cached)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"] and not job.server.calls
    job(questions(10) * 2)
    characters = sum(len(message["content"]) for call in job.server.calls for message in call.body["messages"])
    assert estimate.calls == len(job.server.calls) == 10 and estimate.prompt_tokens == pytest.approx(
        characters / 4, 0.01
    )
    before, estimate = files_in(job.out), job(questions(14), dry_run=True)
    assert (estimate.calls, estimate.reused, estimate.rows) == (4, 10, 14) and files_in(job.out) == before


def test_max_calls_is_a_stop_that_loses_no_call_and_can_be_resumed(job):
    for made in (40, 80):
        with pytest.raises(CallLimitError, match="--max-calls 40") as stop:
            job(questions(120), max_calls=40)
        assert (
            stop.value.usage["calls"] == 40 and len(job.server.calls) == len(read_rows(job.out / "calls.jsonl")) == made
        )
    assert not (job.out / "results.jsonl").exists()
    assert job(questions(120), max_calls=40)["reused"] == 80
    assert set(Counter(json.dumps(call.body) for call in job.server.calls).values()) == {1}


def test_calls_that_always_fail_do_not_use_up_the_limit_of_every_run(job):
    job.server.script = lambda call: error(500) if "Bad" in call.shown else prefers_longer(call)
    data = questions(3, "Bad") + questions(3)
    with pytest.raises(CallLimitError):
        job(data, max_calls=3)
    assert job(data, max_calls=3)["calls"] == 6


def test_calls_that_were_saved_elsewhere_are_taken_over(job, tmp_path):
    with Judge.load(job.server.url, cache=tmp_path / "calls.sqlite") as judge:
        judge.compare("Question 0", "Long answer.", "No.")
    assert job(questions(2), earlier=tmp_path / "calls.sqlite")["reused"] == 1
    assert job(questions(2), earlier=tmp_path / "none.sqlite")["calls"] == 0 and len(job.server.calls) == 2
    assert not (tmp_path / "none.sqlite").exists()


def test_no_folder_keeps_the_extra_body_as_typed(job):
    secret = {"extra_body": {"api_key": "dummy-token"}}
    job(questions(1), load=secret)
    assert b"dummy-token" not in b"".join(files_in(job.out).values())
    with pytest.raises(RubricRMError, match="other settings") as refusal:
        job(questions(1), load={"extra_body": {"api_key": "dummy-other"}})
    assert "dummy" not in str(refusal.value)
    # As an earlier release wrote it.
    header = json.loads((job.out / "toy.json").read_text())
    header["settings"]["judge"] = (
        header["settings"]["judge"].partition(" with ")[0] + ' with {"api_key": "dummy-token"}'
    )
    (job.out / "toy.json").write_text(json.dumps(header))
    assert job(questions(1), load=secret)["calls"] == 0 and "dummy-token" not in (job.out / "toy.json").read_text()
