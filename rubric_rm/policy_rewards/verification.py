"""A judge that checks one response against reference answers."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from rubric_rm.clients import Completion
from rubric_rm.clients.base import on_client_loop, run_sync
from rubric_rm.core.episode import Episode, answer_of, as_json, is_silent, public
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.messages import Said, read_response
from rubric_rm.core.pair import Message, Prompt, Turns
from rubric_rm.core.values import is_empty
from rubric_rm.formats.prompt_files import read_text_file
from rubric_rm.formats.render import (
    escape,
    escaper,
    plain_chat,
    referring_to_images,
    render_response,
    with_image_markers,
)
from rubric_rm.judging.asking import Question
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.base import Judged, Label, Reward, Say, Task, unused_rubrics, warn_once
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.rewards.scoring import Score

ExtraKeys = Callable[[Mapping[str, Any]], Mapping[str, Any]]
_TEMPLATE = Path(__file__).with_name("verifier_template.txt")
_PLACEHOLDER = "{reference}"
_LOG_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`correct` is None where the judge failed, for the reason in `failure`.

    `decided_by` is "judge", "math_verify", "empty" for a response without an answer, or "broke_judge" for one that
    caused the `failure`. Both of those are wrong.
    """

    correct: bool | None
    decided_by: str
    failure: str | None = None
    judge_prompt: list[dict[str, str]] = field(default_factory=list)
    judge_output: str = ""
    tokens: int = 0


class Verifier(Reward):
    """Asks whether a response gives a reference answer.

    >>> Verifier(Judge.load("http://localhost:8000/v1")).verify("What is 7 x 8?", "It is 56.", "56").correct
    True

    With `log_dir` in the config each sample is logged there. `extra_keys` is given its record, and returns more keys.
    """

    _TRIAL = ("4", ["It is four."])

    def __init__(
        self, judge: Judge, config: PolicyRewardConfig | None = None, *, extra_keys: ExtraKeys | None = None
    ) -> None:
        super().__init__(judge, config)
        self._judge.require_writer("A verifier")
        self._extra_keys, path = extra_keys, self.config.verifier_template or str(_TEMPLATE)
        self._template = read_text_file(path, "verifier template").strip()
        if _PLACEHOLDER not in self._template:
            raise RubricRMError(f"The verifier template {path} does not show the reference. Put {_PLACEHOLDER} in it.")
        if self.config.math_verify:
            _number("1")  # the parser takes a second to load, which would hold up every call in flight
        # Workers on several nodes share the folder, and appending to one file over NFS would tear lines.
        self._log_name = f"samples-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.jsonl"

    def verify(self, prompt: Turns, response: Said, reference: object) -> Verification:
        """`reference` is one answer, or a list of which any is right. Raises RubricRMError in a lasting outage."""
        return run_sync(self.averify(prompt, response, reference))

    async def averify(self, prompt: Turns, response: Said, reference: object) -> Verification:
        """`verify`, to be awaited."""
        task = self.task(Prompt.of(prompt), Label(reference))
        result, _ = await on_client_loop(self._verify(task, read_response(response)))
        if result.correct is None:
            self._calls.require_judge()
        return result

    async def areward(self, prompt: Turns, response: Said, reference: object) -> Score:
        """`averify` as a trainer wants it: 1 or 0, with figures to log. Raises if the judge fails by itself."""
        return await self.pay_one(Prompt.of(prompt), read_response(response), Label(reference))

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        if self.config.use_row_rubrics and not is_empty(label.rubric):
            say(unused_rubrics("the verifier"))
        return Task(prompt, _read_references(label.value))

    async def _judge_one(self, task: Task, response: Episode) -> Judged:
        result, detail = await self._verify(task, response)
        paid = float(bool(result.correct))
        logs = {
            "accuracy": paid,
            "failure_rate": float(result.failure is not None),
            "math_verified": float(result.decided_by == "math_verify"),
            "judge_tokens": float(result.tokens),
        }
        details = {"reason": result.judge_output or detail, "failure": result.failure}
        return Judged(Score(paid, paid, logs), details, result.correct is not None)

    async def _verify(self, task: Task, response: Episode) -> tuple[Verification, str]:
        """The result, and what the judge's server said of a failure."""
        references, detail = task.target, ""
        if is_silent(response):
            result = Verification(correct=False, decided_by="empty")
        elif self.config.math_verify and any(_gives(answer_of(response), reference) for reference in references):
            result = Verification(correct=True, decided_by="math_verify")
        else:
            question = _Verify(self._template, task.prompt, response, references)
            ask = self._calls.watched(self._judge, task.prompt).answer
            answer = await ask(question)
            # If the judge can check the reference itself, then it is the response that it cannot.
            control = replace(question, response=(Message("assistant", references[0]),))
            is_at_fault = await self._is_at_fault([answer.failure] * bool(answer.failure), partial(ask, control))
            detail = answer.completion.detail
            result = Verification(
                correct=False if is_at_fault else answer.value,
                decided_by="broke_judge" if is_at_fault else "judge",
                failure=answer.failure,
                judge_prompt=question.messages(self._judge.client.special_tokens()),
                judge_output=answer.completion.full_text,
                tokens=answer.tokens,
            )
        if self.config.log_dir:
            self._log(Path(self.config.log_dir).expanduser() / self._log_name, task, response, result)
        return result, detail

    def _log(self, path: Path, task: Task, response: Episode, result: Verification) -> None:
        record = {
            "prompt": [turn._asdict() for turn in public(task.prompt.conversation)],
            "response": render_response(response),
            "references": list(task.target),
            "GRM_prompt": result.judge_prompt,
            "GRM_response": result.judge_output,
            "GRM_score": None if result.correct is None else float(result.correct),
            "decided_by": result.decided_by,
            "failure": result.failure,
        }
        line = {"version": _LOG_VERSION, **record, **(self._extra_keys(record) if self._extra_keys else {})}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line, default=str) + "\n")
        except OSError as error:
            raise RubricRMError(f"Cannot write to {path}: {error.strerror}. Choose another log_dir.") from None


def _read_references(label: object) -> tuple[str, ...]:
    """Only a real list is several references: the text "[1, 2]" is one, and may be an interval."""
    given = label if isinstance(label, list | tuple) else [label]
    texts = [
        as_json(item) if isinstance(item, bool | list | tuple | dict) else str(item)
        for item in given
        if item is not None and item == item  # a table's blank cell is NaN
    ]
    if references := tuple(text.strip() for text in texts if text.strip()):
        return references
    raise RubricRMError(f"The reference is {label!r:.60}. Give an answer or a list of them, in --data.label_key.")


@dataclass(frozen=True)
class _Verify(Question[bool]):
    template: str
    prompt: Prompt
    response: Episode
    references: tuple[str, ...]

    @property
    def images(self) -> tuple[str, ...]:
        return self.prompt.images

    def messages(self, tokens: Sequence[str]) -> list[dict[str, str]]:
        listed = "\n".join(f"- {text}" for text in self.references) if self.references[1:] else self.references[0]
        # Servers refuse a tool turn that answers no call of their own form.
        chat = [
            *plain_chat(referring_to_images(self.prompt).conversation, escaper(tokens), results_as="user"),
            *plain_chat(self.response, escaper(tokens, patterns=_forgeries(self.template)), results_as="user"),
            {"role": "user", "content": self.template.replace(_PLACEHOLDER, escape(listed, tokens))},
        ]
        return with_image_markers(chat, len(self.images))

    def parse(self, reply: Completion, shown: str) -> bool | None:
        # The last judgment counts, and in an output that was cut short it may be a draft.
        return None if reply.failure else _read_judgment(without_thinking(reply.full_text, reply.prompt))


_LABEL = r"judge?ment[*_ ]{0,4}:"
_LABELS = re.compile(_LABEL, re.IGNORECASE)
_UNDER_ANOTHER_WORD = re.compile(rf"(?i)[a-z]-?{_LABEL}[^.!?\n]*")
_VERDICT = re.compile(r"""(?i)[\s*_\["'`<(]{0,12}(in|not )?correct(?![a-z])""")
# "Correct or Incorrect" is the template echoed.
_CHOICE = re.compile(r"(?i)\W{0,4}(?:or\b|/|\|)")
_ENDS_INCORRECT = re.compile(r"(?i)\bincorrect\W{0,12}$")
_CONTRARY = re.compile(r"(?i)\b(?:incorrect|wrong|not correct)\b")
_DOUBT = re.compile(r"(?i)\b(?:not?|never|cannot|but|however|if|unless|would|partly|partially)\b|n['’]t\b|\?")
_CLOSING_MARKUP = re.compile(r"</\w{1,24}>|[^\w?]|_")
_EXPLANATION = re.compile(r"""[*_\]"'`]{0,4}(?:[.!]\s|\s[-–—(]|—|,? (?:because|since|as)\b)""")
# What a template may set the reference apart with: a bracketed heading, a tag, or a short line or label of its own.
_DELIMITER = re.compile(
    r"\[[A-Za-z][^\[\]\n]{0,60}\]|</?[A-Za-z][\w -]{0,40}>|^#+ \w[^\n]{0,60}$"
    rf"|^\w[^\n:{{]{{0,60}}:(?=\s*{re.escape(_PLACEHOLDER)})",
    re.MULTILINE,
)


def _read_judgment(reply: str) -> bool | None:
    """What the last "Judgment:" says. Correct has to stand alone, since it also begins "Correct answer is 5".

    A remark under a longer word, such as "misjudgment:", says nothing either way.
    """
    *earlier, stated = _LABELS.split(_UNDER_ANOTHER_WORD.sub("", reply))
    if not earlier or not (verdict := _VERDICT.match(stated)) or _CHOICE.match(rest := stated[verdict.end() :]):
        return None
    line = rest.partition("\n")[0]
    if verdict[1] or _ENDS_INCORRECT.search(line):
        return False
    lead = re.split(r"[.!?\n]", earlier[-1][-200:])[-1]
    is_quoted = lead.endswith(('"', "'", "“", "‘")) and bool(lead[:-1].strip())
    stands_alone = not _CLOSING_MARKUP.sub("", line) or (_EXPLANATION.match(line) and not _DOUBT.search(line))
    return True if stands_alone and not (is_quoted or _DOUBT.search(lead) or _CONTRARY.search(rest)) else None


@lru_cache(maxsize=8)
def _forgeries(template: str) -> list[re.Pattern[str]]:
    """Matches the first character of a judgment, or of one of the template's delimiters in any case and spacing."""
    delimiters = dict.fromkeys(_DELIMITER.findall(template))
    spellings = [r"[\s*_]{0,4}".join(map(re.escape, re.findall(r"\w+|\S", each))) for each in delimiters]
    return [re.compile(f"(?={'|'.join([_LABEL, *spellings])}).", re.IGNORECASE)]


_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*")
# The box, which may hold groups of its own, and what closes the formula or the sentence.
_LAST_BOX = re.compile(r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}(?:[\s$.*。]|\\[\])]|\\end\{\w+\*?\}|</answer>)*")
# A sign or an operator in front makes the box a part of the answer.
_OPERATOR = re.compile(r"(?:[-+/^_<>\d{−–±∓≥≤≠√×·÷]|\\(?!displaystyle|q?quad)[a-z]+)[ \t]*\Z")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|\\[,;! ]|\$")
# Without its space, the list "3, 125" would be a number.
_SPARE_SPACE = re.compile(r"(?<![\w,]) | (?!\w)|(?<=,) (?!\d{3})")
_WHOLE = r"(?:0|[1-9]\d{0,99}|[1-9]\d{0,2}(?:,\d{3}){1,33})"
_DECIMAL = re.compile(rf"-?(?:{_WHOLE}(?:\.\d{{1,100}})?|\.\d{{1,100}})", re.ASCII)
_FRACTION = re.compile(r"-?(?:([1-9]\d*)/([1-9]\d*)|\\frac\{-?([1-9]\d*)\}\{([1-9]\d*)\})", re.ASCII)
_POWER = re.compile(r"[1-9]\d*\^\{-?\d{1,3}\}", re.ASCII)
_LONGEST_ANSWER = 500


def _gives(response: str, reference: str) -> bool:
    """Whether the response's answer is the reference's, as text or as an exact number. False means "ask the judge"."""
    given, wanted = _final_answer(response), _final_answer(reference)
    if not given or given == wanted:
        return bool(given)
    # "112/2" equals 56, and may only repeat the question.
    fraction = _FRACTION.fullmatch(given)
    parts = [int(part) for part in fraction.groups() if part] if fraction else []
    is_worked_out = _DECIMAL.fullmatch(given) or (parts and Fraction(*parts).denominator == parts[1] > 1)
    return bool(is_worked_out) and (number := _number(wanted)) is not None and number == _number(given)


def _final_answer(text: str) -> str:
    """What stands in the one box that ends the text, or the whole of a text without one. It is empty for all else."""
    before, *boxes = _BOX.split(text)
    if boxes:
        box = _LAST_BOX.fullmatch(boxes[0]) if len(boxes) == 1 and len(boxes[0]) <= _LONGEST_ANSWER else None
        text = box[1] if box and not _OPERATOR.search(before[-40:]) else ""
    if len(text) > _LONGEST_ANSWER:
        return ""
    text = re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub(" ", text)).replace("{,}", ",")
    return _SPARE_SPACE.sub("", " ".join(text.split()))


@lru_cache(maxsize=4096)
def _number(text: str) -> Any:
    """The exact value of a decimal, a fraction or a power. math-verify also reads dates and ranges, as sums."""
    from math_verify import LatexExtractionConfig, parse

    if _DECIMAL.fullmatch(text):
        text = str(Fraction(text.replace(",", "")))  # the parser would round it
    elif not (_FRACTION.fullmatch(text) or _POWER.fullmatch(text)):
        return None
    # Its own timeout works only on a main thread, and these few shapes need none.
    found = parse(f"${text}$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
    return found[0].doit() if found else None
