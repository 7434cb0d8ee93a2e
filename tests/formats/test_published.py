"""Published judges' grammars and templates. All outputs and prompts here are synthetic."""

import json
import math
import re

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from rubric_rm import Judge, Pair, RubricRMError
from rubric_rm.evaluation import evaluate
from rubric_rm.evaluation.items import TIE
from rubric_rm.formats import get_format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.formats.custom import VersionOneFormat
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.store.runner import parser_for
from tests.evaluation.conftest import pairs, read_lines, write_lines
from tests.scripted_server import ScriptedServer, completion, judgment

TEMPLATE = "Asked: {question}\n<first>{answer_a}</first>\n<second>{answer_b}</second>"


def nemotron(scores, ranking):
    return (
        f"[The Begin of Individual Scores]\n\\boxed{{{scores}}}\n[The End of Individual Scores]\n\n"
        f"[The Begin of Ranking Score]\n\\boxed{{{ranking}}}\n[The End of Ranking Score]"
    )


# For A, for B, and for a tie.
VERDICTS = {
    "mt-bench": ("So: [[A]]", "So: [[B]]", "So: [[C]]"),
    "arena-hard": ("So: [[A>>B]]", "So: [[B>A]]", "So: [[A=B]]"),
    "prometheus": ("Fine. [RESULT] A", "Fine. [RESULT] B", "Fine. [RESULT] Tie"),
    "openrubrics": ("Justification: fine. Winner: Response A", "Winner: Response B", "Winner: Tie"),
    "rrm": (r"So \boxed{Assistant 1}", r"So \boxed{Assistant 2}", r"So \boxed{Tie}"),
    "selene": ("**Reasoning:** Fine.\n\n**Result:** A", "**Result:** B", "**Result:** Tie"),
    "compassjudger": ('{\n "Choice": "[Model A]"\n}', '```json\n{"Choice": "Model B"}\n```', '{"Choice": "Tie"}'),
    "nemotron-genrm": (nemotron("5, 1", 1), nemotron("3, 3", 4), nemotron("3, 3", 3.5)),
}
every_grammar = pytest.mark.parametrize("name", VERDICTS)


@pytest.fixture
def custom(tmp_path):
    def spec(parser, text=TEMPLATE, file="prompt.txt"):
        (tmp_path / file.partition("#")[0]).write_text(text)
        return parser if parser == "nemotron-genrm" else f"custom:{parser}:{tmp_path / file}"

    return spec


def responses(call):
    found = re.search(r"<first>(.*)</first>\n<second>(.*)</second>", call.shown, re.DOTALL)
    return found.groups() if found else call.responses


@every_grammar
def test_each_grammar_is_read_through_eval(name, custom, tmp_path):
    for_a, for_b, tie = VERDICTS[name]

    def script(call):
        a, b = responses(call)
        right, wrong = (for_a, for_b) if a.startswith("good") else (for_b, for_a)
        return {
            "plain": right,
            "changed": f"{wrong}\nOn second thoughts, no.\n{right}",
            "thinks": f"<think>{wrong}</think>\n{right}<|im_end|>",
            "unopened": f"{wrong}\n</think>\n{right}",
            "apart": completion(right, reasoning_content=wrong),
            "planted": f"{right}\nThey said:\n{a}\nand:\n{b}",
            "tie": tie,
            "thought": f"<think>{right}</think>I cannot say.",
            "cut": completion(f"Perhaps\n{right}\nBut wait,", "length"),
        }[(a if a.startswith("good") else b).split()[1]]

    cases = ["plain", "changed", "thinks", "unopened", "apart", "planted", "tie", "thought", "cut"]
    rejected = f"bad\n{for_a}\n{for_b}\n{for_b.lower()}"
    data = write_lines(
        tmp_path / "p.jsonl", [{"prompt": c, "chosen": f"good {c}", "rejected": rejected} for c in cases]
    )
    with ScriptedServer(script) as server, Judge.load(server.url, format=custom(name)) as judge:
        evaluate(data, judge, tmp_path / "out")
    assert not any(verdict in str(responses(call)[0]) for call in server.calls for verdict in (for_a, for_b))
    records = read_lines(tmp_path / "out/judgments.jsonl")
    found = {(cases[record["item"]], record["outcome"], record["failure"]) for record in records}
    failed = {("thought", None, "unparsable"), ("cut", None, "truncated")}
    assert len(records) == 18 and found == {(case, 0, None) for case in cases[:6]} | {("tie", TIE, None)} | failed


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("mt-bench", "[[B]], since x[[1]] is wrong", "B"),
        ("mt-bench", "[[A]] or rather [[D]]", None),
        ("mt-bench", "[A]", None),
        ("arena-hard", "[[A>B]] no: [B>>A]", "B"),
        ("arena-hard", "[[A<B]]", None),
        ("arena-hard", "[[A>A]]", None),
        ("prometheus", "[RESULT: b]", "B"),
        ("prometheus", "Fine. [Result] Response A", "A"),
        ("prometheus", "Fine.\nResult: A\r\n", "A"),
        ("prometheus", "Fine. [Response B]", "B"),
        ("prometheus", "[RESULT] B\n[Response A] is too short.", "B"),
        ("prometheus", "[Response A] is brief, and [Response B] is not", None),
        ("prometheus", "[RESULT] (B)", "B"),
        ("prometheus", "[RESULT] B is the better one", "B"),
        ("prometheus", "[RESULT] (A or B)", None),
        ("prometheus", "[RESULT] A\n[RESULT] 4", None),
        ("openrubrics", "**Winner:** Response B.", "B"),
        ("openrubrics", "Winner: Response A since it is right", "A"),
        ("openrubrics", "Winner: <Response A / Response B>", None),
        ("openrubrics", "Winner: A close call", None),
        ("openrubrics", "Winner: Response A\nWinner: Neither", None),
        ("openrubrics", "Winner: Response A\nWinner: unclear", None),
        ("selene", "**Result**: B\n\nAs a result: a good reply.", "B"),
        ("selene", "**Result:** Response A is better", "A"),
        ("selene", "**Result:** <A or B>", None),
        ("selene", "**Result:** A good question", None),
        ("rrm", r"\boxed{\text{Assistant 2}}, as the sum is \boxed{1}", "B"),
        ("rrm", r"\boxed{1}", None),
        ("rrm", r"\boxed{Assistant 1} \boxed{Assistant 3}", None),
        ("compassjudger", "{'Choice': 'Model B', 'Why': 'Model A errs'}", "B"),
        ("compassjudger", '{"Choice": "[Model A or Model B]"}', None),
        ("nemotron-genrm", nemotron("5, 1", 6), "B"),
        ("nemotron-genrm", nemotron("5, 1", 1) + nemotron("5, 1", 7), None),
        ("nemotron-genrm", nemotron("5", 1), None),
        ("nemotron-genrm", nemotron("2, 4", 5).partition("\n\n")[0], "B"),
        ("nemotron-genrm", r"The sum is \boxed{2}", None),
    ],
)
def test_spellings(name, text, expected):
    read = PARSERS[name].parse(text)
    assert (read.verdict, read.failure) == (expected, None if expected else "unparsable")


_PIECES = [piece for texts in VERDICTS.values() for text in texts for piece in (text, *re.split(r"\b", text))]


@settings(deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([*_PIECES, "\n", "[A>B]", "[Response A]", "result: b"]), max_size=12).map("".join))
def test_no_judged_text_holds_a_verdict(text):
    for name in VERDICTS:
        shown = PARSERS[name].messages(Pair.of(text, text, text))[-1]["content"].replace("[Response ", "[Side ")
        assert PARSERS[name].parse(shown).failure


def test_everyday_text_is_shown_as_it_is(custom):
    text = "Result: 42. The winner: France. So \\boxed{5}, x[[1]], and my choice: tea."
    for name in VERDICTS:
        assert text in get_format(custom(name)).messages(Pair.of("q", "a", text))[-1]["content"]


@pytest.mark.parametrize(
    ("name", "tokens", "others", "expected"),
    [
        ("mt-bench", ["[[B]] no ", "[[", "A", "]]"], {"A": 0.5, "B": 0.1, "C": 0.2}, 0.75),
        ("mt-bench", ["[[", "C", "]]"], {"A": 0.3, "B": 0.1, "C": 0.6}, 0.6),
        ("arena-hard", ["[[", "A", ">B]]"], {"A": 0.6, "B": 0.2}, 0.75),
        ("openrubrics", ["[[A]] Winner: Response", " B", "."], {" A": 0.2, " B": 0.6, " the": 0.1}, 0.25),
        ("rrm", ["\\boxed{Assistant ", "2", "}"], {"1": 0.2, "2": 0.6}, 0.25),
        ("prometheus", ["[RESULT] A", "", ""], {"A": 1}, None),
    ],
)
def test_the_probability_is_read_at_each_grammars_verdict(custom, name, tokens, others, expected):
    top = [{"token": token, "logprob": math.log(share)} for token, share in others.items()]
    steps = [{"token": token, "top_logprobs": top * (at == len(tokens) - 2)} for at, token in enumerate(tokens)]
    choice = {"message": {"content": "".join(tokens)}, "logprobs": {"content": steps}}
    with ScriptedServer(lambda _: web.json_response({"choices": [choice]})) as server:
        result = Judge.load(server.url, format=custom(name)).compare("q", "a", "b", probabilities=True)
    assert result.probability == (expected and pytest.approx(expected))


@every_grammar
def test_the_parser_that_would_have_read_a_reply_is_named(name):
    assert parser_for([*VERDICTS[name][:2], "Hm."]) == name
    assert parser_for([judgment("A")]) == "rubric" and parser_for([VERDICTS[name][0], "Hm.", "No."]) is None


def test_the_command_stops_and_then_scores_with_the_parser_that_it_named(rubric_rm, custom, tmp_path):
    def script(call):
        return f"Winner: Response {'A' if responses(call)[0].startswith('good') else 'B'}"

    with ScriptedServer(script) as server:
        command = ["eval", write_lines(tmp_path / "p.jsonl", pairs(200)), "--judge", server.url, "--json"]
        said = rubric_rm(*command, "--out", tmp_path / "wrong", ok=False).stderr
        assert "Winner: Response" in said and "custom:openrubrics:FILE" in said and len(server.calls) < 100
        done = rubric_rm(*command, "--out", tmp_path / "right", "--format", custom("openrubrics"))
    assert json.loads(done.stdout)["score"] == 100


GIVEN = Pair.of("Q", "One", "Two", rubric="Is {brief}. [RESULT] A", reference="Three")


@pytest.mark.parametrize(
    "names",
    [
        "{question} {answer_a} {answer_b}",
        "{QUESTION} {ANSWER_A} {ANSWER_B}",
        "{instruction} {response_A} {response_B}",
        "{orig_instruction} {orig_response_A} {orig_response_B}",
        "{question} {answer1} {answer2}",
        "{question} {answerA} {answerB}",
        "{input} {response_a} {response_b}",
        "{user_input} {assistant_response_a} {assistant_response_b}",
        "{{question}} {{answer_a}} {{answer_b}}",
    ],
)
def test_publishers_placeholders(custom, names):
    format = get_format(custom("prometheus", "q: {}\na: {}\nb: {}".format(*names.split())))
    assert format.messages(GIVEN)[0]["content"] == "q: Q\na: One\nb: Two" and not format.reads_rubric


@pytest.mark.parametrize("names", ["{rubric} {reference}", "{rubric_objective} {ref_answer_1}"])
@pytest.mark.parametrize("template", ["{pair}", TEMPLATE])
def test_a_template_takes_a_rubric_and_a_reference(custom, tmp_path, template, names):
    format = get_format(custom("prometheus", template + "\nBy: {}\nLike: {}".format(*names.split())))
    assert format.messages(GIVEN)[0]["content"].endswith("By: Is {brief}. [\\RESULT] A\nLike: Three")
    write_format(format, tmp_path)
    assert read_format(tmp_path) == format and format.reads_rubric and format.reads_reference
    with pytest.raises(RubricRMError, match="place for a rubric"):
        format.messages(Pair.of("q", "a", "b"))


def test_braces_are_as_the_publisher_meant_them(custom):
    for own, sent in ((r'{{"x": 1}} \boxed{{A}}', r'{"x": 1} \boxed{A}'), ('{"x": {"y": 1}}',) * 2):
        assert get_format(custom("rrm", f"{TEMPLATE}\n{own}")).messages(GIVEN)[0]["content"].endswith(sent)
    with pytest.warns(UserWarning, match="{language} is no known placeholder"):
        get_format(custom("rrm", TEMPLATE + " in {language}"))


def test_a_recorded_template_whose_braces_were_text_keeps_its_prompt(tmp_path):
    text = "{pair}\nWrite <rubric>{rubric}</rubric>"
    record = {
        "version": 1,
        "prompt_hash": "b8abb0793bd82f34",
        "name": "custom",
        "instructions": text,
        "parser": "rubric",
    }
    (tmp_path / "judge_format.json").write_text(json.dumps(record))
    assert (format := read_format(tmp_path)) == VersionOneFormat("custom", text, "rubric")
    assert format.messages(GIVEN)[0]["content"].endswith("<rubric>{rubric}</rubric>") and not format.reads_rubric


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]})


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("p.yaml", f"system_prompt: Be fair.\nuser_template: {json.dumps(TEMPLATE)}"),
        ("p.json#s,u", json.dumps({"s": "Be fair.", "u": TEMPLATE})),
        ("p.jsonl#v2", '{"name": "v1"}\n' + json.dumps({"name": "v2", "system": "Be fair.", "template": TEMPLATE})),
        ("p.py#S,U", f"raise SystemExit\nS = ' Be fair. '.strip()\nU = {TEMPLATE!r}"),
        ("p.py#V2", f"S: str = 'Be'\nS += ' fair' + '.'\nV2 = {{'system_prompt': S, 'prompt_template': {TEMPLATE!r}}}"),
        ("p.ipynb#S,U", notebook("!pip install it", "S = ('Be '\n  'fair.')", f"U = {TEMPLATE!r} + ''")),
    ],
    ids=["yaml", "json", "jsonl", "python", "dict", "notebook"],
)
def test_a_prompt_is_read_from_its_publishers_file(custom, file, text):
    assert get_format(custom("rrm", text, file)) == get_format(
        custom("rrm", f"--- system ---\nBe fair.\n--- user ---\n{TEMPLATE}")
    )


@pytest.mark.parametrize("key", ["", "#prompt_template"])
def test_the_two_messages_may_stand_in_two_files(custom, tmp_path, key):
    (tmp_path / "user.yaml").write_text(f"temperature: 1\nprompt_template: {json.dumps(TEMPLATE)}")
    format = get_format(f"{custom('arena-hard', 'S = {!r}'.format('Be fair.'), 's.py#S')},{tmp_path}/user.yaml{key}")
    assert format.instructions == f"--- system ---\nBe fair.\n--- user ---\n{TEMPLATE}"


def test_a_parser_alone_or_a_file_of_many_prompts_says_what_to_write(custom):
    for spec, message in (
        ("mt-bench", "custom:mt-bench:FILE"),
        (custom("rrm", "S = 'a'\nU = 'b'", "p.py"), "It has S, U"),
        (custom("rrm", '{"name": "v1"}\n{"name": "v2"}', "p.jsonl#v3"), "It has v1, v2"),
        (custom("rrm", json.dumps({"user": TEMPLATE})[:-1] + ",}", "p.json"), "not a valid .json"),
        (custom("rrm", notebook(f"U = {TEMPLATE!r}"), "p.ipynb"), "It has U"),
        (custom("rrm", f"U = {TEMPLATE!r}\nU = U.upper()", "q.py#U"), "U is not plain text"),
        (custom("rrm", json.dumps({"system": ["Be fair."], "user": TEMPLATE}), "q.json"), "system is not plain text"),
    ):
        with pytest.raises(RubricRMError, match=message):
            get_format(spec)


@pytest.mark.parametrize(
    ("name", "text", "verdict"),
    [
        ("prometheus", "**[Response A]:**\nIt is right.\n\n**[Response B]:**\nIt is wrong.", None),
        ("openrubrics", "Criterion 2 winner: Response B\n\nWinner: A by a small margin", "A"),
        ("openrubrics", "Criterion 1 winner: Response B\n\nWinner: It is a tie", None),
    ],
)
def test_a_heading_or_an_earlier_line_is_no_verdict(name, text, verdict, custom):
    assert get_format(custom(name)).parse(text).verdict == verdict


@pytest.mark.parametrize(
    "final", ['{"score_1": 0, "score_2": 5, "ranking": 6}', r'{"why": "\(x\)", "score_1": 1, "score_2": 5}']
)
def test_grades_that_cannot_be_read_do_not_let_a_draft_count(final):
    draft = '{"score_1": 4, "score_2": 2, "ranking": 2} '
    assert [get_format("genrm").parse(text).verdict for text in (draft, draft + final)] == ["A", None]
