"""A box needs no call only if it is exactly the reference. The answers are synthetic and model-labelled."""

import pytest

from rubric_rm import Judge
from rubric_rm.policy_rewards import PolicyRewardConfig, Verifier
from tests.scripted_server import ScriptedServer


@pytest.fixture(scope="module")
def matches():
    with ScriptedServer(lambda call: "Judgment: Incorrect") as server, Judge.load(server.url) as judge:
        verifier = Verifier(judge, PolicyRewardConfig(math_verify=True))
        yield lambda answer, reference: verifier.verify("Q", answer, reference).correct


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("56", "56"),
        (r"7 times 8 is 56. So the answer is $\boxed{56}$.", "56"),
        ("It is not 54. The product is\n\\[\n\\boxed{56}\n\\]", r"We multiply, and get $\boxed{56}$."),
        (r"\boxed{0.5}", r"\dfrac{1}{2}"),
        (r"\boxed{-\frac{3}{4}}", "-0.75"),
        (r"\boxed{2.50}", "2.5"),
        (r"\boxed{1,024}", "2^{10}"),
        (r"\boxed{0.001}", "10^{-3}"),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"$\dfrac{\sqrt{2}}{2}$"),
        (r"\boxed{x^2 + 1}", "x^2+1"),
        (r"If it were not odd, it could be 54. Rather, it is \boxed{56}", "56"),
        (r"No es 54, la respuesta es \boxed{56}.", "56"),
        (r"答案是\boxed{56}。", "56"),
        (r"\boxed{2\pi}", r"2 \pi"),
        (r"\boxed{\left(0.5, \infty\right)}", r"(0.5,\infty)"),
        (r"\boxed{B}", "B"),
    ],
)
def test_right_answers_need_no_judge(matches, answer, reference):
    assert matches(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *((rf"\boxed{{{answer}}}", reference) for answer, reference in [
            ("1/2^99", "1/2^98"),
            (r"\frac{1}{2^{99}}", r"\frac{1}{99^{2}}"),
            ("0", "10^{-40}"),
            ("0.00000000000000000001", "0.00000000000000000002"),
            ("0.3333333333333333", "1/3"),
            ("12345678901234567890.1", "12345678901234567890.2"),
            ("2^12", "2^21"),
            ("1:20", "2:40"),
            ("0.5", "1:2"),
            ("101_2", "101_3"),
            ("101", "101_{2}"),
            ("0", "0x10"),
            ("101", "0101"),
            ("x^2 + 3x = 10", "10"),
            ("2x = 10", "x = 5"),
            ("y = 5", "5"),
            ("x > 5", "5"),
            (r"7 \times 8", "56"),
            ("112/2", "56"),
            ("x^2-1", "(x-1)(x+1)"),
            ("2, 1", "1, 2"),
            ("(2, 1)", "(1, 2)"),
            ("[1, 2)", "(1, 2)"),
            ("-2", "3-5"),
            ("1/4040", "1/2/2020"),
            ("3", "3m"),
            (r"30^\circ", "30"),
            (r"50\%", "50"),
            (r"\pm 5", "5"),
            ("b", "B"),
            ("5", "(2)(3)"),
            ("3.5", "(3)(0.5)"),
            ("30", r"10\binom{6}{3}"),
            ("1/2x", r"\frac{1}{2x}"),
            ("64", "2^3^2"),
            ("6", r"\sqrt16"),
        ]),
        (r"\boxed{56} is tempting. The final answer is 54.", "56"),
        (r"\boxed{56} million", "56"),
        (r"\boxed{56}0", "56"),
        (r"-\boxed{56}", "56"),
        *((rf"x = {sign}\boxed{{56}}", "56") for sign in ("−", "±", "≥ ", "2", r"2 \times ", r"\sqrt")),
        (r"\boxed{1 2}", "12"),
        (r"\boxed{3, 125}", "3125"),
        (r"\boxed{7}", "9^{9^{9^{9}}}"),
        (r"\boxed{}", r"\boxed{}"),
        (r"\fbox{54} \boxed{56}", "56"),
        (r"\boxed{56", "56"),
    ],
)  # fmt: skip
def test_all_else_is_left_to_the_judge(matches, answer, reference):
    assert not matches(answer, reference)
