"""Rules, labels, batches and the shapes that each OpenRLHF version expects."""

import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from rubric_rm import RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.rewards import make_reward_func, openrlhf
from rubric_rm.rewards.openrlhf import judge_reward_files
from rubric_rm.rewards.scoring import LOG_KEYS, read_label, read_weighted_label
from tests.formats.examples import PAIR, chatml

REWARDS = {name: runpy.run_path(str(path))["reward_func"] for name, path in judge_reward_files().items()}
PROMPT = chatml(get_format("rubric"), PAIR)
GOOD = get_format("rubric").target(PAIR)
BARE = "<answer>[[A]]</answer>"
END_TOKENS = [
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "</s>", "<eos>"),
    *("<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"),
    *("<EOS_TOKEN>", "<|user|>", "[|endofturn|]", "<seed:eos>", "[EOS]", "[e~[", "<end_of_sentence>", "<eoa>"),
    *("<extra_id_1>", "<SPECIAL_12>", "<end_of_utterance>", "<｜hy_place▁holder▁no▁2｜>"),
]


def call(name, completion, label="model_a"):
    return REWARDS[name]([PROMPT + completion], [PROMPT], [label])


@pytest.mark.parametrize("token", END_TOKENS)
def test_end_tokens_and_padding_are_not_text(token):
    for ending in (token, f"\n{token}\n", token * 500, token + "<pad>[PAD] " * 300, token + " " * 300 + token):
        assert call("strict", GOOD + ending)["rewards"] == 1
        assert call("strict", "No." + ending)["extra_logs"]["truncation"] == 0
    assert call("flexible", f"{GOOD}{token}Next turn")["rewards"] == -1


@pytest.mark.parametrize("name", ["rubric", "evidence", "classify"])
def test_the_separate_rewards_add_format_and_correctness(name):
    file, target = f"separate_{name}".removesuffix("_rubric"), get_format(name).target(PAIR)
    samples = [(target, "model_a"), (target, "model_b"), (BARE, "model_a"), (BARE, "model_b"), (target, "tie")]
    results = [call(file, *sample) for sample in samples]
    assert [(result["rewards"], result["scores"]) for result in results] == [(2, 1), (1, 0), (1, 0), (0, 0), (0, 0)]


@pytest.mark.parametrize("encode", [json.dumps, lambda label: [label[0], str(label[1])], tuple])
def test_the_weighted_reward_pays_the_margin(encode):
    samples = [(GOOD, "model_a"), (GOOD, "model_b"), (BARE, "model_a")]
    results = [call("weighted", text, encode([winner, 0.8])) for text, winner in samples]
    assert [(result["rewards"], result["scores"]) for result in results] == [(0.8, 1), (-0.5, 0), (-1, 0)]
    assert call("flexible", GOOD, encode(["model_a", 0.8]))["rewards"] == 1


def test_the_weighted_reward_does_not_invent_a_missing_weight():
    result = call("weighted", GOOD, "model_a")
    assert (result["rewards"], result["extra_logs"]["bad_label"]) == (-1, 1)


@pytest.mark.parametrize(
    "label",
    [
        *(None, "", "tie", 0, 1, True, 1.5, b"model_a", {"winner": "model_a"}, [], ["model_a"], [["a"], 1], "[" * 99),
        *(["a", weight] for weight in ("nan", "inf", -1, 1e30, 10**400, "heavy", None, True, [1])),
    ],
    ids=lambda label: repr(label)[:20],
)
def test_an_odd_label_gets_the_lowest_reward(label):
    assert read_label(label) is read_weighted_label(label) is None
    results = [call(name, GOOD, label) for name in ("flexible", "weighted", "separate")]
    assert [(result["rewards"], result["extra_logs"]["bad_label"]) for result in results] == [(-1, 1), (-1, 1), (0, 1)]


@pytest.mark.filterwarnings("error")
def test_bad_labels_are_reported_once(caplog):
    openrlhf._warn_of_bad_labels.cache_clear()
    call("flexible", GOOD, "tie")
    call("flexible", GOOD, "")
    assert ["--data.label_key" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("queries", "prompts", "labels", "rewards"),
    [
        ([None, 3, b"x", GOOD], [""] * 4, ["A"] * 4, [-1, -1, -1, 1]),
        ([GOOD, GOOD], None, ["A", "A"], [-1, -1]),
        ([GOOD, GOOD], ["", ""], None, [-1, -1]),
        ((GOOD, GOOD), ("", ""), (" Model_A ",), [1, -1]),
        (PROMPT + GOOD, PROMPT, "model_a", 1),
        ([], [], [], []),
        (None, None, None, []),
    ],
)
def test_odd_input_never_raises(queries, prompts, labels, rewards):
    result = REWARDS["flexible"](queries, prompts, labels)
    assert result["rewards"] == rewards
    assert tuple(result["extra_logs"]) == LOG_KEYS


def test_an_unknown_rule_is_refused_when_the_file_loads():
    with pytest.raises(RubricRMError, match="joint, separate, weighted"):
        make_reward_func(rule="sum")


def test_threads_and_batches_agree_with_single_calls():
    samples = [(PROMPT[cut:] + text, PROMPT, label) for cut in (0, 99) for text in (GOOD, BARE, "") for label in "AB?"]
    expected = [REWARDS["flexible"](*([value] for value in sample)) for sample in samples]
    batch = REWARDS["flexible"](*zip(*samples, strict=True))
    assert batch["rewards"] == [result["rewards"] for result in expected]
    assert batch["extra_logs"] == {key: [result["extra_logs"][key] for result in expected] for key in LOG_KEYS}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(32) as pool:
            results = list(pool.map(lambda sample: REWARDS["flexible"](*([value] for value in sample)), samples * 50))
    finally:
        sys.setswitchinterval(interval)
    assert results == expected * 50


@pytest.mark.parametrize(
    ("version", "shape"),
    [
        *((version, "tensor") for version in ("0.6.1", "0.6.1.post1", "0.7.0", "0.8.2")),
        *((version, "tensors") for version in ("0.8.3", "0.8.9", "0.8.10", "0.9.0")),
        *((version, "lists") for version in ("0.9.1", "0.10.0", "0.10.0.post2")),
        *((version, "floats") for version in ("0.10.1", "0.11.2", "1.0", "unknown", None)),
    ],
)
def test_the_shape_suits_the_installed_version(version, shape, monkeypatch):
    torch = pytest.importorskip("torch")

    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    monkeypatch.setattr(openrlhf, "_installed_version", openrlhf._installed_version.__wrapped__)
    result = call("flexible", BARE)
    if shape == "tensor":
        columns, expected = [result], [-1.0]
    else:
        columns = [result["rewards"], result["scores"], *result["extra_logs"].values()]
        expected = [-1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0]
    if shape.startswith("tensor"):
        assert {(column.dtype, column.shape) for column in columns} == {(torch.float32, (1,))}
        assert [column.item() for column in columns] == expected
    else:
        assert columns == ([[value] for value in expected] if shape == "lists" else expected)


def run_python(program, *arguments, flags=()):
    return subprocess.run(
        [sys.executable, *flags, "-c", program, *map(str, arguments)],
        cwd=judge_reward_files()["flexible"].parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_formats_and_rewards_need_only_the_standard_library():
    program = """
import importlib, pkgutil, runpy, sys
import rubric_rm.formats, rubric_rm.rewards
for package in (rubric_rm.formats, rubric_rm.rewards):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
for path in sys.argv[1:]:
    runpy.run_path(path)["reward_func"](["x"], [""], ["A"])
print(sorted({name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names))
"""
    # -S hides site-packages, so any other import fails.
    done = run_python(program, *judge_reward_files().values(), flags=["-S"])
    assert done.stdout.strip() == "['__main__', 'rubric_rm']", done.stderr


def test_400_kb_of_hostile_text_does_not_hang():
    # Linear work takes seconds here and quadratic work takes many minutes, so the limit is no measure of the machine.
    program = r"""
from rubric_rm import Pair
from rubric_rm.formats.custom import CustomFormat
from rubric_rm.rewards import make_reward_func
format = CustomFormat("custom", "Q: {prompt}\n---\n{response_a}\n---\n{response_b}", "classify")
rewards = [make_reward_func(name) for name in ("classify", "reasoning", "direct")]
target = format.target(Pair.of("q", "a", "b", "A"))
for unit in ("<|", "[", " ", "-", "<answer> ", "<quote_A>", "</think>", "<s></s>", "\u0301\u0316"):
    flood = unit * (400_000 // len(unit))
    prompt = format.messages(Pair.of("User:", "User:" + flood, "b"))[0]["content"]
    for reward_func in rewards:
        reward_func([prompt + target.replace("</eval>", flood + "</eval>") + flood], [prompt], ["A"])
    rewards[0]([prompt[9:-9] + flood], [prompt], ["A"])
print("done")
"""
    done = run_python(program)
    assert done.stdout.strip() == "done", done.stderr
