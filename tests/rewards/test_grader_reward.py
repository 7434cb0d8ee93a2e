import runpy

import pytest

from rubric_rm.rewards.openrlhf import shipped_reward_files

reward_func = runpy.run_path(str(shipped_reward_files()["grader"]))["reward_func"]
PROMPT = "End with <answer>[[YES]]</answer> or <answer>[[NO]]</answer>.<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("output", "label", "reward"),
    [
        ("It names a dose. <answer>[[YES]]</answer><|im_end|>", True, 1),
        ("It names a dose. <answer>[[YES]]</answer>", 0.0, -1),
        ("It names no dose. <answer>[[NO]]</answer>", 0.25, 0.5),
        ("<answer>[[YES]]</answer>", 1.0, -1),
        ("Either. <answer>[[NO]]</answer><answer>[[YES]]</answer>", 1.0, -1),
        ("<think>It does. <answer>[[YES]]</answer>", 1.0, -1),
        ("", 0.0, -1),
    ],
)
def test_a_whole_reply_earns_its_agreement_with_the_labellers(output, label, reward):
    assert reward_func([PROMPT + output], [PROMPT], [label])["rewards"] == reward


@pytest.mark.parametrize("label", ["model_a", 2, None, float("nan"), "yes", "true", "1.0"])
@pytest.mark.parametrize("verdict", ["YES", "NO"])
def test_a_label_that_cannot_be_read_earns_the_lowest_reward(label, verdict):
    result = reward_func([f"{PROMPT}It has a dose. <answer>[[{verdict}]]</answer>"], [PROMPT], [label])
    assert (result["rewards"], result["scores"], result["extra_logs"]["bad_label"]) == (-1, 0, 1)
