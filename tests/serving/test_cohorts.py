"""Cohorts that arrive one request at a time."""

import asyncio
import signal
import threading

import pytest

from tests.policy_rewards.test_blame import breaking
from tests.scripted_server import ScriptedServer, grades_by_digit, prefers_longer
from tests.serving.running import Served, until


def answer(text, reasoning=None):
    thought = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]}] if reasoning else []
    return {"output": [*thought, {"type": "message", "content": [{"type": "output_text", "text": text}]}]}


def rollout(text, prompt="Hi", **more):
    return {"responses_create_params": {"input": prompt}, "response": answer(text), **more}


def sample(text, prompt="Hi", label=""):
    return {"query": [prompt + text], "prompts": [prompt], "labels": [label]}


def rewards(calls):
    return [reply["reward"] if status == 200 else status for status, reply in (call.result() for call in calls)]


class Held:
    """A script that keeps some calls waiting until it is released."""

    def __init__(self, holds=lambda call: True):
        self.holds, self.released = holds, threading.Event()

    async def __call__(self, call):
        while self.holds(call) and not self.released.is_set():
            await asyncio.sleep(0.01)
        return grades_by_digit(call)


def test_an_unfilled_cohort_is_judged_at_its_deadline_and_leaves_nothing_to_the_next(tmp_path):
    config = {"num_rollouts_per_prompt": 4, "cohort_timeout_s": 2}
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path, **config) as served:
        calls = [served.start("/verify", rollout(text)) for text in ("5 old", "1 old", "2 old")]
        alone = served.start("/verify", rollout("5", "Another"))
        assert rewards([*calls, alone]) == [5, 1, 2, 409] and "--cohort-size" in alone.result()[1]["error"]
        judge.calls.clear()
        assert rewards([served.start("/verify", rollout(text)) for text in "1245"]) == [1, 2, 4, 5]
        assert len(judge.calls) == 4 and "old" not in str(judge.calls)
        assert [served.metric(name) for name in ("short_cohorts_total", "queued", "open_cohorts")] == [1, 0, 0]


def test_a_straggler_gets_its_cohorts_mean(tmp_path):
    config = {"num_rollouts_per_prompt": 3, "cohort_timeout_s": 1}
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path, **config) as served:
        assert rewards([served.start("/verify", rollout(text)) for text in "12"]) == [1, 2]
        assert rewards([served.start("/verify", rollout("5"))]) == [1.5]


def test_nobody_is_released_while_an_early_comparison_still_runs(tmp_path):
    script = Held(lambda call: set(call.responses) in ({"5", "1"}, {"1", "4"}))
    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=4) as served:
        bodies = [rollout(text, _ng_task_index=0, _ng_rollout_index=n) for n, text in enumerate("5142")]
        calls = [served.start("/verify", body) for body in bodies[:3]]
        until(lambda: len(judge.calls) == 2)  # judging overlaps the wait for the last member
        calls.append(served.start("/verify", bodies[3]))
        until(lambda: len(judge.calls) == 4 and judge.in_flight == 2)
        assert not any(call.done() for call in calls)
        script.released.set()
        assert rewards(calls) == [5, 1, 4, 2]
        assert calls[0].result()[1] == {**rollout("5"), "reward": 5}


def test_arrivals_during_judging_start_the_next_cohort(tmp_path):
    script = Held()
    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=2) as served:
        calls = []
        for cohort in ("15", "24"):
            calls += [served.start("/verify", rollout(text)) for text in cohort]
            until(lambda: len(judge.calls) == len(calls))  # noqa: B023
        script.released.set()
        assert rewards(calls) == [1, 5, 2, 4]
        assert {frozenset(call.responses) for call in judge.calls} == {frozenset("15"), frozenset("24")}


def test_tasks_and_labels_keep_equal_prompts_apart_and_equal_siblings_both_count(tmp_path):
    with (
        ScriptedServer(prefers_longer) as judge,
        Served(judge.url, tmp_path, format="rubric", num_rollouts_per_prompt=2) as served,
    ):
        calls = [served.start("/verify", rollout("a" * n, _ng_task_index=n // 3)) for n in (1, 3, 2, 4)]
        assert rewards(calls) == [1, 1, 5, 5]
        calls = [served.start("/get_reward", sample("a" * n, label=n // 3)) for n in (1, 3, 2, 3)]
        replies = [call.result()[1] for call in calls]
        assert [reply["rewards"] + reply["scores"] for reply in replies] == [[1, 0], [3, 0], [5, 1], [3, 0]]
        assert [reply["extra_logs"]["all_tied"] for reply in replies] == [[0], [1], [0], [1]]


@pytest.mark.parametrize("hangs_up", ["while it fills", "while it is judged"])
def test_a_retry_takes_the_place_of_its_first_try(hangs_up, tmp_path):
    script = Held()
    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=3) as served:
        early = "24" if hangs_up == "while it is judged" else "2"
        calls = [served.start("/verify", rollout(text)) for text in early]
        with pytest.raises(TimeoutError):
            served.call("/verify", rollout("5"), timeout=1)
        served.call("/health")
        calls += [served.start("/verify", rollout(text)) for text in ("5", *"24"[len(early) :])]
        until(lambda: len(judge.calls) == 3)
        script.released.set()
        assert sorted(rewards(calls)) == [2, 4, 5]
        assert (len(judge.calls), served.metric("open_cohorts"), served.metric("cohorts_total")) == (3, 0, 1)


def test_a_numbered_rollout_that_is_sent_twice_counts_once(tmp_path):
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=2) as served:
        first, second = (rollout(text, _ng_task_index=7, _ng_rollout_index=n) for n, text in enumerate("15"))
        calls = [served.start("/verify", first) for _ in range(2)]
        with pytest.raises(TimeoutError):
            calls[0].result(timeout=1)
        assert rewards([*calls, served.start("/verify", second)]) == [1, 1, 5]


def test_samples_left_by_a_dead_trainer_give_way(tmp_path):
    with ScriptedServer(grades_by_digit) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=3) as served:
        for call in [served.start("/verify", rollout(text), timeout=0.5) for text in ("3 old", "3 older")]:
            assert isinstance(call.exception(), TimeoutError)
        served.call("/health")
        assert rewards([served.start("/verify", rollout(text)) for text in "125"]) == [1, 2, 5]
        assert (served.metric("cohorts_total"), served.metric("open_cohorts")) == (1, 0)


def test_a_full_queue_refuses_new_cohorts_but_not_members_of_one_under_way(tmp_path):
    with (
        ScriptedServer(grades_by_digit) as judge,
        Served(judge.url, tmp_path, "--max-queue", "3", num_rollouts_per_prompt=2) as served,
    ):
        first = served.start("/verify", rollout("1"))
        until(lambda: served.metric("queued") == 2)
        assert rewards([served.start("/verify", rollout("4", "Another"))]) == [429]
        assert rewards([first, served.start("/verify", rollout("5"))]) == [1, 5]


def test_sigterm_answers_all_who_wait_and_then_exits(tmp_path):
    script = Held()
    with ScriptedServer(script) as judge, Served(judge.url, tmp_path, num_rollouts_per_prompt=3) as served:
        calls = [served.start("/verify", rollout(text)) for text in "15"]
        until(lambda: judge.calls)
        served.process.send_signal(signal.SIGTERM)
        until(lambda: len(judge.calls) == 2)
        assert served.process.poll() is None
        script.released.set()
        assert rewards(calls) == [1, 5]
        assert served.process.wait(30) == 0


def test_a_response_that_overflows_the_judge_is_last_and_counted(tmp_path):
    judge = ScriptedServer(breaking("context_overflow"))
    with judge, Served(judge.url, tmp_path, format="rubric") as served:
        texts = ["5 bad!", "1", "2"]
        paid = served.call("/get_reward", {"query": [f"Hi {text}" for text in texts], "prompts": ["Hi "] * 3})[1]
        assert paid["rewards"][0] < paid["rewards"][1] < paid["rewards"][2]
        assert served.metric("responses_at_fault_total") == 1
