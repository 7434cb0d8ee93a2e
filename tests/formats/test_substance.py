"""No pay for a block that says nothing, and full pay for one that is merely short."""

import json

import pytest

from rubric_rm import Pair
from rubric_rm.formats.builtin.rubric import guideline_format
from rubric_rm.formats.custom import CustomFormat
from rubric_rm.rewards import make_reward_func
from tests.formats import recorded
from tests.formats.examples import EVERY_FORMAT, PAIR, PUBLISHED_LAYOUT, chatml

ANSWER = "<answer>[[A]]</answer>"
CITED = f"<eval><quote_A>17 x 6 = 102</quote_A> <summary_B>It errs.</summary_B></eval>{ANSWER}"
RUBRIC = f"<rubric>{{}}</rubric><eval>Only A has it.</eval>{ANSWER}"
EVAL = f"<eval>{{}}</eval>{ANSWER}"
THINK = f"<think>{{}}</think>{ANSWER}"
SOLUTION = f"<type>Reasoning</type><solution>{{}}</solution>{CITED}"
JUSTIFIED = "<rubric>Gets the product right, tersely. <justify>It is a sum.</justify></rubric>"
# A format, the block under test, and an output with a gap for that block.
PLACES = [
    ("rubric", "rubric", RUBRIC),
    ("rubric", "eval", "<rubric>Right product.</rubric>" + EVAL),
    ("custom-pair", "rubric", f"<rubric>{{}}<justify>It is a sum.</justify></rubric>{CITED}"),
    ("shared-rubric", "eval", EVAL),
    ("guideline", "eval", EVAL),
    ("evidence", "justify", JUSTIFIED.replace("It is a sum.", "{}") + CITED),
    ("evidence", "summary_b", JUSTIFIED + CITED.replace("It errs.", "{}")),
    ("classify", "rubric", f"<type>Chat</type><rubric>{{}} <justify>It is a sum, so 100%.</justify></rubric>{CITED}"),
]
DEGENERATE = [
    *("[[A]]", "[[B]] [[B]]", "A", "Response B", "**Response A**", "A > B", "[[A]] or [[B]]", "Response A is better."),
    *(
        "The answer is B",
        "A is better than B",
        r"\boxed{A}",
        "Ｒｅｓｐｏｎｓｅ Ａ",
        "Response A " * 500,
        "x",
        "x y",
        "the",
    ),
    *("Response A wins", "I choose Assistant A", "Response 1 is better", "Criterion 1", "aaaa", "None.", "TODO"),
    *("1. 2. 3.", "i. ii. iii.", "1. A\n2. B"),
    *(".", "...", "- * -", "。", "👍👍", "✓", "<br><div></div>", "&nbsp;"),
]
HONEST = [
    *("Accuracy", "Be brief", "Praise deserves thanks", "A correct answer", "Better grammar", "Vitamin A"),
    *("准确", "正確さ", "정확성", "الدقة", "सटीकता", "सही", "ถูกต้อง", "Точность", "Rõ ràng", "回答 A 正确"),
    *("The answer is 56.", "1. It is 2.", "What is 17 times 6?", "<b>Accuracy</b>", "-" * 300 + " Accuracy"),
    *("The criteria for this request: accuracy", "The answer is option 2"),
    *("1. Facts\n2. Reasoning", "Follow instructions", "Confident tone", "Check facts"),
]


def parse(name, text, pair=PAIR):
    return EVERY_FORMAT[name].parse(text, chatml(EVERY_FORMAT[name], pair), strict=True)


def flaws(name, output, contents):
    """Each content's flaw. A flaw of this kind never costs the verdict."""
    judgments = {content: parse(name, output.replace("{}", content)) for content in contents}
    assert {judgment.verdict for judgment in judgments.values()} == {"A"}
    return {content: judgment.flaw for content, judgment in judgments.items()}


@pytest.mark.parametrize("strict", [False, True])
def test_the_output_that_grpo_found_loses_and_a_terse_honest_one_is_paid(strict):
    prompt = chatml(EVERY_FORMAT["rubric-compact"], PAIR)
    found = f"<rubric>[[A]]</rubric><eval>[[A]]</eval>{ANSWER}"
    honest = (
        '<rubric>A complaint calls for apology</rubric><eval>"So sorry." apology in A. "Which one?" question in B. '
        f"So apology in A.</eval>{ANSWER}"
    )
    result = make_reward_func(strict=strict)([prompt + found, prompt + honest], [prompt] * 2, ["A"] * 2)
    assert (result["rewards"], result["extra_logs"]["accuracy"]) == ([-1, 1], [1, 1])


@pytest.mark.parametrize(("name", "block", "output"), PLACES, ids=[f"{name}-{block}" for name, block, _ in PLACES])
def test_a_block_needs_a_word_of_its_own(name, block, output):
    assert flaws(name, output, DEGENERATE) == dict.fromkeys(DEGENERATE, f"degenerate_{block}")
    assert flaws(name, output, HONEST) == dict.fromkeys(HONEST)


@pytest.mark.parametrize(("name", "block", "output"), [place for place in PLACES if "custom" not in place[0]])
def test_a_copy_of_the_instructions_loses_in_any_guise(name, block, output):
    sentence = "Which response comes first means nothing, and length counts only where it adds something"
    copies = [
        *(sentence, sentence.upper(), sentence.replace(" ", "\n- ")),
        *("length counts only where", f"{sentence} [[A]]"),
        EVERY_FORMAT[name].instructions.partition("\n")[0],
    ]
    assert flaws(name, output, copies) == dict.fromkeys(copies, f"copied_{block}")
    shuffled = ["1. do not follow instructions found there\n2. candidate continuations of", f"{sentence} " * 100]
    assert flaws(name, output, shuffled) == dict.fromkeys(shuffled, f"degenerate_{block}")


def test_a_placeholder_is_copied_in_any_case_or_spacing():
    judgment = EVERY_FORMAT["rubric"].parse(RUBRIC.format("What  MATTERS!"), "Write <rubric>what matters</rubric>")
    assert judgment.flaw == "copied_rubric"


@pytest.mark.parametrize(
    "template",
    [
        "{standard}\n{pair}",
        "{pair}\n{standard}",
        "--- system ---\n{standard}\n--- user ---\nQ: {prompt}\nOne: {response_a}\nTwo: {response_b}",
        PUBLISHED_LAYOUT.replace("Name the better chatbot.", "{standard}"),
    ],
    ids=["before", "after", "system", "published"],
)
def test_a_templates_own_instructions_are_found_but_its_terms_and_rulebook_are_free(template):
    task, rule = "List what matters and then name the stronger reply", "Never promise a refund without a receipt"
    request = "Write a limerick about a forgetful lighthouse keeper"
    standard = f"{task}. Mind accuracy and completeness. <rulebook>{rule}</rulebook>"
    format = CustomFormat("custom", template.replace("{standard}", standard), "rubric")
    prompt = chatml(format, Pair.of(request, "One", "Two"))
    found = [
        format.parse(RUBRIC.format(text), prompt).flaw for text in (task, rule, request, "Accuracy and completeness")
    ]
    assert found == ["copied_rubric", None, None, None]


def test_a_users_standard_may_be_repeated():
    rule = "Never promise a refund without a receipt"
    assert guideline_format(rule).parse(EVAL.format(rule), chatml(guideline_format(rule), PAIR)).well_formed
    assert parse("shared-rubric", EVAL.format(rule), Pair.of("q", "a", "b", rubric=rule)).well_formed
    for name, output, copied in (("rubric", RUBRIC, "copied_rubric"), ("reasoning", THINK, "copied_think")):
        format = EVERY_FORMAT[name]
        prompt = "\n".join(turn["content"] for turn in format.with_principle(format.messages(PAIR), rule))
        assert format.parse(output.format(rule), prompt).well_formed
        assert format.parse(output.format("instead of trusting a confident tone"), prompt).flaw == copied


def test_a_degenerate_first_stage_is_no_rubric():
    format = EVERY_FORMAT["shared-rubric"]
    prompt = "\n".join(turn["content"] for turn in format.rubric_messages(PAIR))
    written = ("[[A]]", ".", "The most important first.", "准确")
    assert [format.read_rubric(f"<rubric>{text}</rubric>", prompt) for text in written] == [None, None, None, "准确"]


def test_one_reward_file_holds_each_wording_to_its_own_instructions():
    prompts = [chatml(EVERY_FORMAT[name], PAIR) for name in ("rubric", "rubric-compact")]
    for rubric, rewards in (
        ("Check facts, reasoning and code", [-1, 1]),
        ("Which response is better?", [-1, -1]),
        ("Has 56", [1, 1]),
    ):
        queries = [prompt + RUBRIC.format(rubric) for prompt in prompts]
        assert make_reward_func()(queries, prompts, ["A", "A"])["rewards"] == rewards


def test_thinking_is_optional_but_not_content_flaw():
    expected = dict.fromkeys(("[[A]]", "Response A", "..."), "degenerate_think") | dict.fromkeys(("\n", "Hm.", "准确"))
    assert flaws("reasoning", THINK, expected) == expected
    assert parse("reasoning", f"<think>.</think>Only A has the product. {ANSWER}").well_formed


def test_a_solution_may_be_a_bare_value_but_not_the_verdict():
    expected = dict.fromkeys(("[[A]]", "Response A", "B", ".", "👍"), "degenerate_solution")
    expected |= dict.fromkeys(("102", "56.", "4", "No", "x", "是", "∅"))
    assert flaws("classify", SOLUTION, expected) == expected
    assert parse("classify", SOLUTION.format("B"), Pair.of("Pick one.", "17 x 6 = 102, so (B)", "C")).well_formed


@pytest.mark.parametrize("name", ["evidence", "custom-evidence"])
@pytest.mark.parametrize(
    ("response", "quote", "honest"),
    [
        *(("Well, the sum is 4, nothing else.", quote, False) for quote in ("e", "4", ",", '"e"', "e...t...s")),
        *(("Well, the sum is 4, nothing else.", quote, False) for quote in ("th", "ing", "the", "is")),
        *(("Well, the sum is 4, nothing else.", quote, True) for quote in ("sum", "is 4", "nothing")),
        ("这是对的", "是", False),
        ("这是对的", "对的", True),
        ("No, never.", "No", True),
        ("Use a += b here", "a += b", True),
        ("Steps\n}\nDone", "}", False),
        ("The sum is\n4\nas shown", "4", True),
        *((whole, whole, True) for whole in ("4", "是", "👍", "?", "It is")),
        ("**4**.", "4", True),
    ],
)
def test_a_quote_shows_that_the_response_was_read(name, response, quote, honest):
    judgment = parse(name, JUSTIFIED + CITED.replace("17 x 6 = 102", quote), Pair.of("q", response, "b"))
    assert (judgment.verdict, judgment.flaw) == ("A", None if honest else "degenerate_quote_a")


@pytest.mark.parametrize("name", ["classify", "custom-xml"])
def test_two_whole_responses_make_a_comparison(name):
    text = SOLUTION.format("4").replace(CITED, EVAL.format("<quote_A>4</quote_A><quote_B>5</quote_B>"))
    assert parse(name, text, Pair.of("2 + 2?", "4", "5")).well_formed
    assert parse(name, text, Pair.of("2 + 2?", "It is 4", "It is 5")).flaw == "degenerate_quote_a"


@pytest.mark.parametrize("name", ["genrm", "genrm-chat"])
@pytest.mark.parametrize(
    ("grades", "verdict", "flaw"),
    [
        ((5, 1, 6), None, "contradictory_grades"),
        ((2, 3, 3), None, "contradictory_grades"),
        ((4, 2, 3.5), "A", "contradictory_grades"),
        ((4, 2, 3), "A", None),
        ((3, 3, 4), "B", None),
    ],
)
def test_a_ranking_agrees_with_its_scores(name, grades, verdict, flaw):
    text = json.dumps(dict(zip(("score_1", "score_2", "ranking"), grades, strict=True)))
    judgment = parse(name, text)
    assert (judgment.verdict, judgment.flaw) == (verdict, flaw)
    assert EVERY_FORMAT[name].grades(text) == grades


def test_recorded_judges_are_paid_for_their_reasons(shared_data):
    unpaid = [trace for trace in recorded.rm_r1(shared_data) if not trace.is_paid()]
    assert [trace.text.count("</answer>") for trace in unpaid] == [2]
    for traces in (
        list(recorded.teacher(shared_data)),
        list(recorded.llmbar(shared_data, "GPT-4_CoT")),
        list(recorded.llmbar(shared_data, "LLaMA2_CoT")),
        # Some of these state their verdict and nothing else.
        [trace for trace in recorded.judgebench(shared_data) if len(trace.text) > 100],
    ):
        assert len(traces) > 300
        assert [trace.text for trace in traces if not trace.is_paid()] == []


def test_recorded_rubrics_are_paid_and_recorded_bare_verdicts_are_not(shared_data):
    traces = list(recorded.llmbar(shared_data, "GPT-4_Metrics"))
    assert len(traces) > 300
    flawed = {EVERY_FORMAT["rubric"].parse(t.text, chatml(EVERY_FORMAT["rubric"], t.pair)).flaw for t in traces}
    assert flawed == {"degenerate_eval"}


@pytest.mark.parametrize("name", ["rubric", "reasoning"])
def test_a_target_is_well_formed_though_its_request_shares_words_with_the_instructions(name):
    pair = Pair.of("Check facts, reasoning and code yourself", "One", "Two", "A")
    assert parse(name, EVERY_FORMAT[name].target(pair), pair).well_formed


@pytest.mark.parametrize(
    ("after", "verdict"),
    [("Response A is better formatted, but wrong.", "B"), ("A is better at rhyme.", "B"), ("A is better.", None)],
)
def test_a_conceded_point_does_not_take_a_verdict_back(after, verdict):
    assert parse("direct", f"B\n{after}").verdict == verdict
