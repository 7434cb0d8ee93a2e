"""Swiss rounds, knockouts and ranked lists, and where a verdict's probability is read."""

import asyncio
import math
from itertools import combinations

import pytest
from aiohttp import web

from rubric_rm import Judge, Message, RubricRMError
from rubric_rm.clients import Completion, Request, Sampling, load_client
from rubric_rm.clients.base import run_sync
from rubric_rm.clients.replies import probability_of_a
from rubric_rm.core.pair import Prompt
from rubric_rm.judging.ranking import rank
from rubric_rm.policy_rewards import CohortJudge, PolicyRewardConfig
from tests.scripted_server import ScriptedClient, ScriptedServer, error, judgment, quality


def by_digit(call):
    a, b = map(quality, call.responses)
    return judgment("A" if a >= b else "B")


def leans_to_a(call):
    """It always says A, and only its probabilities show which response is better."""
    if not call.body.get("logprobs"):
        return judgment("A")
    a, b = map(quality, call.responses)
    chance = 0.75 + (a - b) / 40
    top = [{"token": "A", "logprob": math.log(chance)}, {"token": "B", "logprob": math.log(1 - chance)}]
    steps = [{"token": token, "top_logprobs": top * (token == "A")} for token in ("<answer>", "[[", "A", "]]")]
    choice = {"message": {"content": judgment("A")}, "finish_reason": "stop", "logprobs": {"content": steps}}
    return web.json_response({"choices": [choice]})


def score(script, responses, **config):
    with ScriptedServer(script) as server, Judge.load(server.url) as judge:
        return CohortJudge(judge, PolicyRewardConfig(**config)).score("?", responses)


def test_swiss_ranks_by_probabilities_where_verdicts_say_nothing():
    result = score(leans_to_a, list("1739"), comparison_strategy="swiss")
    assert sorted(range(4), key=result.rewards.__getitem__) == [0, 2, 1, 3]
    assert (result.calls, result.rounds) == (12, 6) and result.seconds > 0
    assert score(leans_to_a, list("1739"), comparison_strategy="swiss", verdict_probabilities=False).rewards == [3] * 4
    assert score(leans_to_a, list("1739")).rewards == [3] * 4
    assert score(lambda _: judgment("A"), list("11739"), comparison_strategy="swiss").rewards == [3] * 5


def test_a_server_without_probabilities_still_gives_verdicts():
    def script(call):
        return error(400, "logprobs are not supported") if "logprobs" in call.body else by_digit(call)

    result = score(script, list("19"), comparison_strategy="swiss")
    assert result.rewards[0] < result.rewards[1] and not result.failures


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<eval>", "x", "y", " A", " is", "[[", "B", "]]", " A", " note"], 6),
        (["x", "y", "z", "w", ">[", "[A", "]]"], 5),
        ([" B"], 0),
        (["Response", " A"], 1),
        (["It", " is", " A", " tie"], None),
        (["A", " close", " one"], None),
        (["A", "\n", "[[", "B", "]]", " errs"], 0),
        (["<think>", "[[", "B", "]]", "</think>", "\n", "A", "<|im_end|>"], 6),
        (["[[", "B", "]]", "</think>", "Unsure"], None),
        (["<answer>", "[[", "A", "]]", "</answer>", " So", " [[", "A", "]]"], 2),
        (["A", "]]", "</answer>"], 0),
    ],
)
def test_the_chance_is_read_at_the_verdict_and_nowhere_else(tokens, expected):
    found = probability_of_a(
        tokens, lambda at: [("A", math.log((at + 1) / 200)), (" B", math.log(0.1 - (at + 1) / 200))]
    )
    assert found == (None if expected is None else pytest.approx((expected + 1) / 20))


def test_a_local_model_gives_its_own_probabilities_and_continues_a_prefill(tiny_model, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    chat, letters = [{"role": "user", "content": "Which?"}], tokenizer.convert_tokens_to_ids(["A", "B"])
    prompt = torch.tensor(
        [tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + "So:")]
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(30):
        (-model(prompt).logits[0, -1].log_softmax(-1)[letters] @ torch.tensor([0.3, 0.7])).backward()
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    request = Request(chat, Sampling(max_new_tokens=1), prefill="So:", wants_chance=True)
    completion = asyncio.run(load_client(tmp_path).complete(request))
    assert completion.chance_of_a == pytest.approx(model(prompt).logits[0, -1, letters].softmax(-1)[0].item(), abs=1e-4)


@pytest.mark.parametrize("responses", ["5", "19", "3141592", "2718281828"])
def test_best_of_finds_the_best_in_one_match_fewer_than_there_are_responses(responses):
    with ScriptedServer(by_digit) as server, Judge.load(server.url) as judge:
        best = judge.best_of("?", list(responses))
    distinct = len(set(responses))
    assert (best.response, best.index) == (max(responses), responses.index(max(responses)))
    assert (best.matches, best.undecided, best.rounds) == (distinct - 1, 0, math.ceil(math.log2(distinct)))
    assert len(server.calls) == 2 * best.matches


def test_best_of_says_when_the_judge_decided_nothing():
    with ScriptedServer(lambda _: judgment("B")) as server, Judge.load(server.url) as judge:
        assert (judge.best_of("?", list("123")).index, judge.best_of("?", list("123")).undecided) == (0, 2)
        server.script = lambda _: "No idea."
        with pytest.raises(RubricRMError, match="no verdict in any match"):
            judge.best_of("?", list("123"))


def ranked(judge, responses, **options):
    return asyncio.run(rank(judge, Prompt.of("?"), [(Message("assistant", text),) for text in responses], **options))


def by_number(call):
    a, b = map(float, call.responses)
    return judgment("A" if a >= b else "B")


@pytest.mark.parametrize(
    ("options", "most"), [({"budget": 100}, 100), ({"budget": 100, "votes": 3}, 300), ({}, 8 * 24)]
)
def test_a_budget_bounds_the_checks_of_labelled_pairs_too(options, most):
    judge, preferred = Judge(ScriptedClient(by_number)), [(j, i) for i, j in combinations(range(24), 2)]
    result = ranked(judge, map(str, range(24)), preferred=preferred, **options)
    assert most - 6 <= len(judge.client.calls) <= most
    assert result.unchecked == sum(pair not in result.beats for pair in preferred) > 0


@pytest.mark.parametrize("votes", [1, 2])
def test_a_budget_is_the_matches_of_the_tournament_and_the_best_then_meets_the_worst(votes):
    judge = Judge(ScriptedClient(by_number))
    result = ranked(judge, map(str, range(24)), budget=40, votes=votes)
    assert 40 * votes < len(judge.client.calls) <= 42 * votes
    assert (result.ranking[0], result.ranking[-1]) in result.beats


def test_a_smaller_budget_for_a_labelled_list_makes_no_call_that_a_larger_one_did_not():
    def calls(budget):
        judge = Judge(ScriptedClient(by_number))
        ranked(judge, map(str, range(12)), preferred=[(5, 4), (7, 6)], budget=budget)
        return {call.responses[0] + ">" + call.responses[1] for call in judge.client.calls}

    assert calls(20) < calls(36) < calls(60)


def test_a_bare_verdict_in_one_order_does_not_lift_a_response_in_a_list():
    def script(call):
        a, b = map(float, call.responses)
        return Completion(text=judgment("A"), chance_of_a=None if (a, b) == (1, 3) else 0.6 + (a - b) / 20)

    assert ranked(Judge(ScriptedClient(script)), "123").ranking == [2, 1, 0]


def test_an_error_in_one_match_ends_the_others_of_a_knockout():
    ended = []

    class Stuck:
        name = "stuck"

        async def ask(self, pair, vote=0):
            if pair.a[0].content == "1":
                raise RubricRMError("The key is wrong.")
            try:
                await asyncio.sleep(60)
            finally:
                ended.append(pair.a[0].content)

    with pytest.raises(RubricRMError, match="key is wrong"):
        Judge.of(Stuck()).best_of("?", list("1234"))
    run_sync(asyncio.sleep(0.05))
    assert sorted(ended) == ["2", "3", "4"]


def test_bare_verdicts_rank_a_list_and_give_no_confidence():
    result = ranked(Judge(ScriptedClient(by_number)), "2312")
    assert (result.ranking, result.scores[0], result.beats[1, 2]) == ([1, 0, 3, 2], result.scores[3], 1)
    assert (result.confidence, result.probability_from) == ({}, None)
    pair = ranked(Judge(ScriptedClient(by_number)), "21")
    assert (pair.scores, pair.probability, pair.confidence) == ([1, 0], None, {})


def test_a_scalar_model_ranks_a_list_with_one_call_for_each_response(monkeypatch):
    monkeypatch.setattr("rubric_rm.judging.kinds.ScalarJudge.decide", None)  # no pair is played
    with ScriptedServer(lambda call: 0, scalar=True) as server, Judge.load(server.url) as judge:
        server.script, numbers = lambda call: float(call.shown), [(7 * n) % 64 / 8 for n in range(64)]
        result = ranked(judge, map(str, numbers))
    assert [numbers[place] for place in result.ranking] == sorted(numbers, reverse=True)
    assert result.confidence[1, 0] == pytest.approx(1 / (1 + math.exp(-7 / 8))) and len(server.calls) == 64 + 1


@pytest.mark.parametrize(("rewards", "said"), [((0.9, 0.2), "between 0 and 1"), ((1.0, 1.0), "is 1,"), ((8, 0.5), "")])
def test_rewards_that_look_squashed_are_noted(rewards, said):
    with (
        ScriptedServer(lambda call: rewards[call.shown == "b"], scalar=True) as server,
        Judge.load(server.url) as judge,
    ):
        judge.using(reask=0).compare("?", "a", "b")
        assert [said in note and "activation" in note for note in judge.notes] == [True] * bool(said)
