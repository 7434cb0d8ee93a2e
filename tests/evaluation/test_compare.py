import json

import pytest
from pytest import approx

from rubric_rm import Grader, RubricRMError
from rubric_rm.clients import Completion, Sampling
from rubric_rm.evaluation import compare_many, compare_runs, evaluate, evaluate_many
from rubric_rm.grading import grade
from rubric_rm.store import CallLimitError
from tests.evaluation.conftest import ScriptedClient, pairs, scripted, write_lines
from tests.evaluation.test_benchmarks import rewardbench
from tests.scripted_server import ScriptedServer, judgment, prefers_good, prefers_longer
from tests.test_grader import has_the_word


def fails_on(*numbers):
    return lambda call: "Hm." if int(call.shown.split()[2]) in numbers else prefers_good(call)


def test_the_interval_is_a_little_wider_than_a_paired_t_tests(score, tmp_path, rubric_rm):
    from scipy.stats import ttest_rel

    old, new = set(range(30)), set(range(12, 32))
    first = score(pairs(80), fails_on(*old), out=tmp_path / "a")
    second = score(pairs(80)[::-1], fails_on(*new), out=tmp_path / "b")
    found = json.loads(rubric_rm("compare", tmp_path / "a", tmp_path / "b", "--json").stdout)
    reference = ttest_rel(*([100.0 * (n not in wrong) for n in range(80)] for wrong in (new, old)))
    low, high = reference.confidence_interval()
    # By no more than one of the 80 prompts could move it.
    assert found["interval"] == approx([low - 0.625, high + 0.625], abs=0.625)
    assert (found["before"], found["after"], found["difference"]) == (first.score, second.score, 12.5)
    assert found["significant"] and first.interval[1] > second.interval[0]  # which two separate intervals would miss
    assert (len(found["fixed"]), [change["id"] for change in found["broken"]]) == (12, ["p30", "p31"])
    shown = rubric_rm("compare", tmp_path / "b", tmp_path / "a").stdout
    assert "The second run is worse" in shown and "Broken: 12" in shown


def test_only_shared_items_are_compared(score, tmp_path):
    score(pairs(40), prefers_longer, out=tmp_path / "a")
    score(pairs(40), prefers_longer, out=tmp_path / "b", limit=10)
    found = compare_runs(tmp_path / "a", tmp_path / "b")
    assert (found.items, found.difference, found.significant) == (10, 0, False)
    assert "has 40 items, of which the 10" in found.notes[0]


def test_one_fixed_pair_proves_nothing(score, tmp_path):
    score(pairs(1), lambda call: "Hm.", out=tmp_path / "a", keep_unparsable=True)
    score(pairs(1), prefers_good, out=tmp_path / "b")
    found = compare_runs(tmp_path / "a", tmp_path / "b")
    assert found.difference == 100 and not found.significant


def test_unlike_runs_are_refused(score, tmp_path):
    score(pairs(2), prefers_good, out=tmp_path / "a")
    score(pairs(4)[2:], prefers_good, out=tmp_path / "b")
    score([pairs(1)[0] | {"subset": "hep-go"}], lambda call: judgment("A"), benchmark="rewardbench", out=tmp_path / "c")
    for other, message in (("b", "no item in common"), ("c", "as RewardBench"), ("d", "not an evaluation")):
        with pytest.raises(RubricRMError, match=message):
            compare_runs(tmp_path / "a", tmp_path / other)


def test_any_number_of_runs_in_one_table(score, tmp_path, rubric_rm):
    def misses(count):
        return lambda call: judgment(
            "BA"[call.responses[0].startswith("good") != (int(call.shown.split()[2]) < count)], call.shown.split()[2]
        )

    names = {"base": 32, "a|<b>": 8, "next": 6}
    for name, count in names.items():
        score(pairs(100)[: 90 if name == "next" else 80], misses(count), out=tmp_path / name)
    folders = [tmp_path / name for name in names]
    found = compare_many(folders, tmp_path / "table")
    assert [(run["score"], run["difference"]) for run in found.runs] == [(60, None), (90, 30), (92.5, 32.5)]
    assert found.runs[1]["difference_interval"] == compare_runs(*folders[:2]).interval
    (noise,) = [finding for finding in found.findings if not finding.startswith("base: ")]
    assert noise.startswith("The difference is within the noise, on 80 items: next scores 92.5 and a|<b> 90.0")
    shown = rubric_rm("compare", *folders, "--markdown").stdout
    assert "\n| a\\|&lt;b> | 90.00 |" in shown and (tmp_path / "table" / "comparison.md").read_text().startswith(shown)
    (tmp_path / "mine.md").write_text("Notes")
    compare_many(folders, tmp_path / "table")
    with pytest.raises(RubricRMError, match="is not a comparison"):
        compare_many(folders, tmp_path / "mine.md")


def test_folders_of_one_name_are_told_apart(score, tmp_path):
    folders = [tmp_path / name / "eval" for name in "ab"]
    for folder in folders:
        score(pairs(2), prefers_good, out=folder)
    assert [run["name"] for run in compare_many(folders).runs] == ["a/eval", "b/eval"]


def test_a_fault_that_runs_share_is_said_once(score, tmp_path):
    for name in "abc":
        score(pairs(12), lambda call: judgment("A", call.shown.split()[2]), out=tmp_path / name)
    noise, collapse = compare_many([tmp_path / name for name in "abc"]).findings
    assert "b scores 50.0 and a 50.0" in noise and "c scores 50.0 and a 50.0" in noise
    assert collapse.startswith("a: The judge has collapsed") and collapse.endswith("Also seen in b, c.")


def test_a_part_of_a_benchmark_is_labelled_so(score, tmp_path):
    for name in "ab":
        score(rewardbench(4), prefers_good, benchmark="rewardbench", out=tmp_path / name)
    assert "Partial: 4 rows where RewardBench has 2,985" in compare_many([tmp_path / "a", tmp_path / "b"]).markdown()


def test_tokens_stand_beside_the_score(score, tmp_path):
    score(pairs(4), prefers_good, out=tmp_path / "a")
    score(pairs(4), lambda call: Completion(text=prefers_good(call), prompt_tokens=600), out=tmp_path / "b")
    headings, *rows = compare_many([tmp_path / "a", tmp_path / "b"]).table()
    assert [row[headings.index("Tokens per item")] for row in rows] == ["30", "1,200"]


def test_judges_against_benchmarks_with_the_spread_over_seeds(tmp_path, rubric_rm):
    bench, own = write_lines(tmp_path / "rb.jsonl", rewardbench(10)), write_lines(tmp_path / "own.jsonl", pairs(20))
    wrong = {"base": range(5), "grpo-seed1": range(2), "grpo-seed2": range(0)}
    for name, numbers in wrong.items():
        judge = scripted(fails_on(*numbers))
        judge.client.identity = name
        evaluate_many([f"rewardbench={bench}", own], judge, tmp_path / name)
    found = json.loads(rubric_rm("compare", *(tmp_path / name for name in wrong), "--json").stdout)
    base, grpo = found["judges"]
    assert (base["name"], base["mean"], grpo["name"], grpo["mean"]) == ("base", 75, "grpo", 95)
    assert grpo["scores"]["RewardBench"] == {"mean": 95, "spread": approx(50**0.5), "runs": 2}
    assert [run["difference"] for run in found["runs"] if run["benchmark"] == "own.jsonl"] == [None, 15, 25]
    assert (
        "| grpo | 95.00 ± 7.07 (2) | 95.00 ± 7.07 (2) | 95.00 |"
        in compare_many([tmp_path / n for n in wrong]).markdown()
    )


def test_a_judge_that_is_named_like_a_file_keeps_one_row(tmp_path):
    files = [write_lines(tmp_path / f"{name}.jsonl", pairs(4)) for name in ("mine", "public")]
    for name in ("mine-seed1", "mine-seed2"):
        judge = scripted(prefers_good)
        judge.client.identity = name
        evaluate_many(files, judge, tmp_path / name)
    judges = compare_many([tmp_path / "mine-seed1", tmp_path / "mine-seed2"]).judges
    assert [(judge["name"], judge["mean"]) for judge in judges] == [("mine", 100)]


def test_runs_of_one_judge_are_averaged_only_if_their_seeds_differ(score, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", pairs(4))
    for name, seed in (("a", 0), ("b", 1), ("c", 1)):
        evaluate(data, scripted(prefers_good, None, Sampling(temperature=1, seed=seed)), tmp_path / name)
    (judge,) = compare_many([tmp_path / "a", tmp_path / "b"]).judges
    assert judge["scores"]["Pairs"]["runs"] == 2 and not compare_many([tmp_path / "b", tmp_path / "c"]).judges


def test_eval_takes_several_benchmarks_under_one_cap(tmp_path, rubric_rm):
    bench, own = write_lines(tmp_path / "rb.jsonl", rewardbench(4)), write_lines(tmp_path / "own.jsonl", pairs(3))
    with ScriptedServer(prefers_good) as server:
        command = "eval", f"rewardbench={bench}", own, "--judge", server.url, "--out", tmp_path / "out"
        assert json.loads(rubric_rm(*command, "--dry-run", "--json").stdout)["calls"] == 10 and not server.calls
        assert "--max-calls" in rubric_rm(*command, "--max-calls", 7, ok=False).stderr and len(server.calls) == 7
        assert "RewardBench  own.jsonl    Mean" in rubric_rm(*command).stdout and len(server.calls) == 10


def test_files_that_share_rows_are_each_scored_whole(tmp_path):
    files = [write_lines(tmp_path / f"{name}.jsonl", pairs(count)) for name, count in (("hard", 2), ("all", 10))]
    for name in ("base", "next"):
        judge = scripted(fails_on(0, 1) if name == "base" else fails_on(0))
        judge.client.identity = name
        found = evaluate_many(files, judge, tmp_path / name, keep_unparsable=True)
    assert [(run["benchmark"], run["score"]) for run in found.runs] == [("hard.jsonl", 50), ("all.jsonl", 90)]
    runs = compare_many([tmp_path / "base", tmp_path / "next"]).runs
    assert [run["difference"] for run in runs] == [None, 10, None, 50]


def test_files_of_one_benchmark_keep_their_own_columns(tmp_path):
    files = [write_lines(tmp_path / f"part{n}.jsonl", rewardbench(4)[n::2]) for n in range(2)]
    found = evaluate_many(files, scripted(prefers_good), tmp_path / "out", benchmark="rewardbench")
    assert list(found.judges[0]["scores"]) == ["RewardBench (part0.jsonl)", "RewardBench (part1.jsonl)"]
    assert len([note for note in found.notes if note.startswith("Partial: 2 rows")]) == 1
    assert evaluate_many(files[:1], scripted(prefers_good), tmp_path / "one").runs[0]["score"] == 100


def test_a_bad_file_is_found_before_any_benchmark_is_paid_for(tmp_path):
    files, judge = [write_lines(tmp_path / "own.jsonl", pairs(3)), tmp_path / "more.jsonl"], scripted(prefers_good)
    write_lines(files[1], [{"prompt": "no responses"}])
    with pytest.raises(RubricRMError, match=r"more\.jsonl"):
        evaluate_many(files, judge, tmp_path / "out")
    assert not judge.client.calls
    write_lines(files[1], pairs(6)[3:])
    with pytest.raises(CallLimitError, match="--max-calls 8") as stop:
        evaluate_many(files, judge, tmp_path / "out", max_calls=8)
    assert stop.value.usage["calls"] == 8
    assert evaluate_many(files, judge, tmp_path / "out", max_calls=4).to_json()["calls"] == 4


def test_seeds_of_different_judges_are_not_averaged(score, tmp_path):
    names = {"seed1/base": 2, "seed1/grpo": 0, "seed2/grpo": 0, "seed2/base": 2}
    for name, wrong in names.items():
        score(pairs(4), fails_on(*range(wrong)), out=tmp_path / name)
    judges = compare_many([tmp_path / name for name in names]).judges
    assert [(judge["name"], judge["mean"]) for judge in judges] == [("base", 50), ("grpo", 100)]


def test_the_folder_above_a_seed_tells_two_judges_apart(score, tmp_path):
    names = {"base/seed1": 2, "grpo/seed2": 0}
    for name, wrong in names.items():
        score(pairs(4), fails_on(*range(wrong)), out=tmp_path / name)
    assert not compare_many([tmp_path / name for name in names]).judges


def test_two_modes_of_one_grader_keep_their_own_rows_in_any_order(tmp_path):
    for name in ("a", "b"):
        data = write_lines(
            tmp_path / f"{name}.jsonl", [row | {"rubric": ["good"], "prompt": name + row["id"]} for row in pairs(4)]
        )
        evaluate(data, scripted(has_the_word, "criteria"), tmp_path / f"text-{name}")
        evaluate(data, scripted(lambda _: "Yes", "criteria:token"), tmp_path / f"token-{name}")
    judges = compare_many([tmp_path / name for name in ("token-a", "text-a", "text-b", "token-b")]).judges
    assert [(judge["name"], judge["mean"]) for judge in judges] == [("token", 50), ("text", 100)]


def graded(folder, responses, script=has_the_word):
    rows = [{"prompt": f"q{n}", "response": text, "rubric": ["red", "green"]} for n, text in responses.items()]
    grade(write_lines(folder.with_suffix(".jsonl"), rows), Grader(ScriptedClient(script)), folder)
    return folder


def test_two_policies_grades_are_paired_by_prompt(tmp_path, rubric_rm):
    before = graded(tmp_path / "before", {n: "red" if n % 2 else "none" for n in range(40)})
    after = graded(tmp_path / "after", {n: "red green" if n % 2 else "red" for n in reversed(range(1, 41))} | {1: "no"})
    found = compare_runs(before, after)
    assert (found.items, len(found.fixed), len(found.broken), found.significant) == (39, 38, 1, True)
    assert found.difference == approx(100 * 18.5 / 39) == found.after - found.before
    assert "The second run is better" in rubric_rm("compare", before, after, "--out", tmp_path / "page.html").stdout


def test_failed_grades_leave_bounds_in_the_place_of_a_difference(tmp_path, score):
    before = graded(tmp_path / "before", dict.fromkeys(range(60), "red"))
    responses = {n: "red green" if n % 2 else "stuck" for n in range(60)}
    after = graded(tmp_path / "after", responses, lambda call: "Hm." if "stuck" in call.shown else has_the_word(call))
    found = compare_runs(before, after)
    assert (found.difference, found.significant, found.bounds) == (None, False, (0, 50))
    assert "between +0.0 and +50.0" in compare_many([before, after]).markdown()
    score(pairs(2), prefers_good, out=tmp_path / "eval")
    with pytest.raises(RubricRMError, match="but not both"):
        compare_runs(before, tmp_path / "eval")
