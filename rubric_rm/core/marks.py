"""The marks that chat templates and models write around text: control tokens, and the start and end of thinking."""

from __future__ import annotations

import re
import unicodedata

# The role, end and padding tokens of the common model families, less their first character. A pattern that starts with
# one fixed character is searched for many times faster, and so is an alternative that does: hence "s>|/s>".
ANGLE_TOKEN = (
    r"\|(?:[^\s<>|]{1,48}\||[a-z_]{1,24})>|｜[^\s<>｜]{1,48}｜>|[a-z_][a-z_]{0,23}\|>|s>|/s>|<(?:SYS|/SYS)>>"
    r"|bos>|eo[spah]>|pad>|unk>|sop>|PAD>|[BE]OS_TOKEN>|seed:[a-z_]{1,24}>"
    r"|start_of_(?:turn|image)>|end_of_(?:turn|image|sentence|utterance)>|beginning_of_sentence>"
    r"|fake_token_around_image>|global-img>|row_\d_col_\d>|image_soft_token>|video>|extra_id_\d{1,3}>|SPECIAL_\d{1,3}>|reserved_\d{1,3}>"
)
_MISTRAL = r"INST\]|SYSTEM_PROMPT\]|TOOL_(?:CALLS|RESULTS)\]|AVAILABLE_TOOLS\]"
SQUARE_TOKEN = rf"\|[a-z_]{{1,24}}\|\]|{_MISTRAL}|/(?:{_MISTRAL})|PAD\]|[BE]OS\]|UNK\]|gMASK\]|e~\["
CONTROL_TOKEN = rf"(?:<(?:{ANGLE_TOKEN})|\[(?:{SQUARE_TOKEN}))"
CONTROL_RUN = re.compile(rf"{CONTROL_TOKEN}(?:\s*{CONTROL_TOKEN})*")
_LONGEST_TOKEN = 52
# The words of which the families' end and padding tokens are made.
_END_WORDS = re.compile(
    r"(?i)assistant|observation|placeholder|utterance|sentence|response|reserved|finetune|padding|special|channel|message"
    r"|holder|return|vision|begin|place|right|start|token|extra|close|call|role|seed|stop|text|tool|turn|user|eo[ahmpst]"
    r"|bos|end|fim|pad|unk|hy|id|im|no|of|/s|e~|[\W\d_]"
)

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Cn", "Co", "Cs", "Me", "Mn", "Zl", "Zp", "Zs"})
# Letters and symbols by category, which draw nothing: Hangul fillers, the blank Braille cell, and their like.
_BLANK_GLYPHS = frozenset("\u115f\u1160\u3164\uffa0\u2800\ufffc\U0001d159")

THINK = "<think>"
_GEMMA_CLOSING = "<channel|>"
# gpt-oss heads each message with a channel, and all but the final one are private.
_ANALYSIS, FINAL_CHANNEL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
CLOSINGS = {
    THINK: "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": _GEMMA_CLOSING,
    "<|channel>": _GEMMA_CLOSING,
    _ANALYSIS: FINAL_CHANNEL,
}
_OPENINGS = {closing: opening for opening, closing in CLOSINGS.items()}
_PROMPT_ENDINGS = (*CLOSINGS, "<|channel|>")
# A capitalised word that is no name in code, as the one in "analysisResult = f(x)" is.
_SENTENCE = re.compile(r"[A-Z]\w*\b(?! ?[=(\[]|\.\w)")
_QUOTES = ("`", '"', "'")
_CHANNEL = (
    r"(?:(?:end|call|return)\|><\|)?(?:start\|>[^<]{0,200}<\|)?channel\|>"
    r"(?:[^<]{0,200}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>|\w{0,16})"
)
CHANNEL_HEADER = re.compile(rf"<\|{_CHANNEL}")
_ANGLE_MARK = rf"<(?:/?(?:seed:)?think>|channel\|>|\|(?:channel>(?:thought)?|{_CHANNEL}))"
_ANGLE_MARKS, _ALL_MARKS = re.compile(f"({_ANGLE_MARK})"), re.compile(rf"({_ANGLE_MARK}|\[/?THINK\])")


def strip_end_tokens(text: str) -> tuple[str, bool]:
    """`text` without the end tokens, padding and whitespace that close it, and whether it had an end token."""
    text = text.rstrip()
    width = 2 * _LONGEST_TOKEN
    while text.endswith((">", "]", "[")):
        window = max(len(text) - width, 0)
        runs = CONTROL_RUN.findall(text, window)
        if not runs or not text.endswith(runs[-1]):
            break
        kept = text[: -len(runs[-1])].rstrip()
        if window == 0 or len(kept) - window >= _LONGEST_TOKEN:
            if _GEMMA_CLOSING not in runs[-1]:
                return kept, True
            # It looks like an end token, and is all that shows what stands before it to be thinking.
            return text[: text.rfind(_GEMMA_CLOSING)] + _GEMMA_CLOSING, not text.endswith(_GEMMA_CLOSING)
        # The run may begin before the window. Widening by a factor keeps the total linear.
        width *= 16
    return text, False


def without_end_tokens(text: str) -> str:
    """A policy's text, less what really ends it. Words that it only dressed as a token, as in "<|so_there|>", stay."""
    kept = strip_end_tokens(text)[0]
    tokens = set(re.findall(CONTROL_TOKEN, text[len(kept) :]))
    invented = [text.rfind(token) + len(token) for token in tokens if _END_WORDS.sub("", token)]
    return text[: max(invented, default=len(kept))].lstrip()


def has_end_token(text: str) -> bool:
    return strip_end_tokens(text.rstrip()[-_LONGEST_TOKEN:])[1]


def has_control_token(text: str) -> bool:
    return ("<" in text or "[" in text) and CONTROL_RUN.search(text) is not None


def is_blank(text: str) -> bool:
    """Whether `text` shows a reader nothing."""
    text = text.strip()
    if text and is_visible(text[0]) and not CONTROL_RUN.match(text):
        return False
    return not any(map(is_visible, set(CONTROL_RUN.sub("", text))))


def is_visible(character: str) -> bool:
    return character not in _BLANK_GLYPHS and unicodedata.category(character) not in _INVISIBLE_CATEGORIES


def encodable(text: str) -> str:
    """Tokenizers and Parquet refuse lone surrogates, which a program's strings and a server's JSON can hold."""
    return _SURROGATE.sub("\ufffd", text)


def opening_in(prompt: str) -> str:
    """The mark with which a chat template has opened thinking at the end of `prompt`, or an empty string."""
    ending = prompt[-48:].rstrip()
    return next(filter(ending.endswith, _PROMPT_ENDINGS)) if ending.endswith(_PROMPT_ENDINGS) else ""


def opening_of(text: str) -> str:
    """The mark that a chat template must have written, given that `text` begins inside thinking."""
    marks = (_usual_spelling(mark[0]) for mark in _ALL_MARKS.finditer(text))
    return next((_OPENINGS[mark] for mark in marks if mark in _OPENINGS), THINK)


def lone_closing_end(text: str) -> int:
    """Where the first mark of `text` ends if it closes thinking that nothing opened, or else 0."""
    marks = _marks_for(text)
    for mark in marks.finditer(text) if marks else ():
        after = text[mark.end() : mark.end() + 1]
        if not (after in _QUOTES and text.endswith(after, 0, mark.start())):
            return mark.end() if _usual_spelling(mark[0]) in _OPENINGS else 0
    return 0


def without_marks(thinking: str) -> str:
    return _ALL_MARKS.sub("", thinking).strip()


def with_channels(text: str) -> str:
    """Restore gpt-oss's marks. Decoded without special tokens, its output reads "analysisSo 7.assistantfinal7"."""
    if not text.startswith("analysis"):
        return text
    thought, final, reply = text.removeprefix("analysis").partition("assistantfinal")
    if final:
        return f"{_ANALYSIS}{thought}{FINAL_CHANNEL}{reply}"
    return _ANALYSIS + thought if _SENTENCE.match(thought) else text


def split_thinking(text: str, prompt: str = "") -> tuple[str, str]:
    """A judge's private reasoning, and the rest of its reply. Judged text is split by `episode.written_steps`.

    No verdict may come from a draft, so here every block counts, wherever it stands, and ends only at its own family's
    mark. A server's chat template may open the block unseen, so a close without an opening ends reasoning too.
    """
    if text.startswith("analysis"):  # the last mark ends the thinking, which may quote an earlier one from judged text
        text = text.replace("assistantfinal", "assistant final", max(text.count("assistantfinal") - 1, 0))
    text = opening + text if (opening := opening_in(prompt)) else with_channels(text)
    if (marks := _marks_for(text)) is None:
        return "", text
    first, *rest = marks.split(text)
    thoughts: list[str] = []
    reply, awaited, has_final = [first], None, False
    for written, piece in zip(rest[::2], rest[1::2], strict=True):
        mark = _usual_spelling(written)
        if awaited and mark != awaited:
            thoughts += ("\n" if mark == _ANALYSIS else written, piece)
        elif not awaited and piece.startswith(_QUOTES) and reply[-1].endswith(piece[0]):
            reply[-1] += written + piece  # a reply that speaks of the mark
        elif mark in CLOSINGS:
            awaited = CLOSINGS[mark]
            thoughts.append(piece)
        else:
            if not (awaited or (has_final and mark == FINAL_CHANNEL)):
                thoughts += reply
                reply.clear()
            awaited, has_final = None, mark == FINAL_CHANNEL
            reply.append(piece)
    # The space keeps the two halves of a tag that a think block splits from growing together.
    return "".join(thoughts).strip(), " ".join(reply)


def without_thinking(text: str, prompt: str) -> str:
    """The part of a judge's reply that counts: no private reasoning, and no end tokens."""
    return split_thinking(strip_end_tokens(text)[0], prompt)[1]


def _marks_for(text: str) -> re.Pattern[str] | None:
    """The quickest pattern that finds all marks of thinking in `text`, or None where there can be none."""
    if "K" in text and "THINK]" in text:
        return _ALL_MARKS
    return _ANGLE_MARKS if "think>" in text or ("|" in text and "channel" in text) else None


def _usual_spelling(mark: str) -> str:
    if mark in CLOSINGS or mark in _OPENINGS:
        return mark
    return FINAL_CHANNEL if "<|channel|>final" in mark else _ANALYSIS
