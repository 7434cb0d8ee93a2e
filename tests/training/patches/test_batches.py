"""From a rollout to its advantages and its batches."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rubric_rm.training.patches.batches import Row, deal, micro_batches, tree_tokens
from tests.conftest import REPOSITORY


def printed(*command):
    done = subprocess.run([sys.executable, *command], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


@pytest.fixture(scope="module")
def both_ways():
    (found,) = printed("-m", "tests.training.patches.rollouts")
    return lambda check: (found["stock"][check], found["patched"][check])


@pytest.mark.slow
def test_equal_rewards_give_no_advantage(both_ways):
    stock, patched = both_ways("groups_with_an_advantage")
    assert min(stock["7 samples"], stock["8 samples"], stock["8 penalised"], stock["4 levelled by a penalty"]) > 50
    assert patched == dict.fromkeys(stock, 0)


@pytest.mark.slow
def test_real_differences_keep_their_advantages_however_small(both_ways):
    assert both_ways("real_advantages")[1] == pytest.approx([-0.5, -0.5, -0.5, 1.5] * 2, rel=2e-3)


@pytest.mark.slow
def test_groups_are_trained_on_in_the_order_of_their_prompts_and_not_as_they_finish(both_ways):
    assert both_ways("order_of_groups") == ("ddccaabbaae", "aabbaaccdde")


@pytest.mark.slow
def test_a_resumed_optimizer_has_no_host_buffers_on_the_gpu(both_ways):
    stock, patched = both_ways("moments_after_a_resume")
    assert stock["exp_avg_offload_buffer"] == "meta" and patched == {"exp_avg": "meta", "exp_avg_sq": "meta"}


@pytest.mark.slow
def test_the_readmes_recipe_reads_a_half_or_a_third_of_the_tokens():
    short, long = printed("benchmarks/shared_batches.py", "--prompts", "128")
    assert min(short["times_fewer"]["training"], short["times_fewer"]["reading"]) >= 2
    assert min(long["times_fewer"]["training"], long["times_fewer"]["reading"]) >= 3
    assert max(result["shared"]["largest_micro_batch"] for result in (short, long)) <= 16384


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_without_any_package_but_torch_and_transformers():
    hidden = "sys.modules.update(dict.fromkeys(['pydantic', 'wrapt', 'aiohttp', 'openrlhf', 'ray', 'datasets']))"
    program = f"import runpy, sys; {hidden}; runpy.run_path('benchmarks/gpu_shared_pass.py', run_name='__main__')"
    results = printed("-c", program, "--rehearse", "--repeats", "1")
    assert len(results) == 2 and all(0 < result["gradient_gap"] < 1e-4 for result in results)


@st.composite
def rows(draw, count):
    size, lengths = draw(st.integers(1, 9)), st.integers(1, 60)
    prompts = [draw(lengths) for _ in range(count)]
    return [Row(place, place // size, prompts[place // size], draw(lengths)) for place in range(count)]


@settings(deadline=None, max_examples=100)
@given(rows(24), st.sampled_from([1, 2, 3, 8, 24]))
def test_each_rank_gets_as_many_rows_and_none_is_lost(rows, ranks):
    hands = deal(rows, ranks)
    assert list(map(len, hands)) == [24 // ranks] * ranks and sorted(row for hand in hands for row in hand) == rows


@settings(deadline=None, max_examples=100)
@given(rows(24), st.integers(20, 600), st.sampled_from([1, 2, 8]), st.integers(0, 24))
def test_micro_batches_keep_to_the_budget_also_where_another_rank_needs_more(rows, budget, ranks, more):
    fewest = micro_batches(rows, budget, multiple=ranks)
    count = min(len(fewest) + more, 24)
    forced = micro_batches(rows, budget, count=count)
    assert len(fewest) % ranks == 0 and len(forced) == count
    for batches in (fewest, forced):
        assert sorted(row for batch in batches for row in batch) == rows
        assert all(len(batch) == 1 or 0 < tree_tokens(batch) <= budget for batch in batches)
