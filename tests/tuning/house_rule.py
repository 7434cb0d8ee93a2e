"""Synthetic pairs whose labels follow a hidden rule, and a scripted judge that follows its rulebook."""

import json
import math
import random
import re
from collections import Counter

from rubric_rm.clients import Client, Completion
from rubric_rm.formats.render import shown_responses

WORDS = ("sources", "apologies", "jokes", "tables", "warnings", "examples", "emoji", "numbers")
HOUSE_WORD = "sources"


def write_pairs(path, count=300, seed=0, *, random_labels=False):
    """The longer response wins, unless only the other has sources."""
    draw, rows = random.Random(seed), []
    for n in range(count):
        sides = [
            " ".join([f"Answer {n}", *draw.sample(WORDS, 4), "and" * size]) for size in draw.sample(range(1, 30), 2)
        ]
        sides.sort(key=lambda text: draw.random() if random_labels else (HOUSE_WORD in text, len(text)))
        rows.append({"prompt": f"Question {n}?", "chosen": sides[1], "rejected": sides[0]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rules(words):
    return "".join(f"<rule>A response with {word} wins.</rule>" for word in words)


def reply(messages):
    """Rules as text, or the probability that A is better."""
    instructions, shown = messages[0]["content"], messages[-1]["content"]
    if "[Preferred]" in shown:
        preferred, rejected = shown.partition("[Preferred]")[2].split("[Rejected]")
        return rules(word for word in WORDS if word in preferred and word not in rejected)
    if "[Rule 1]" in shown:
        return rules(word for word, _ in Counter(re.findall(r"with (\w+) wins", shown)).most_common(6))
    words = re.findall(r"with (\w+) wins", instructions)
    a, b = (([word in text for word in words], len(text)) for text in shown_responses(shown))
    return 0.999 if a > b else 0.001


def text_for(probability):
    return f"<rubric>Is thorough.</rubric><eval>One is.</eval><answer>[[{'AB'[probability < 0.5]}]]</answer>"


class Scripted(Client):
    concurrency = 32

    def __init__(self, name="house", script=reply, *, gives_probabilities=True):
        self.name = self.identity = name
        self.loaded_from = {"judge": name, "model": None, "extra_body": []}
        self.script, self.gives_probabilities, self.calls = script, gives_probabilities, 0

    async def _complete(self, request):
        self.calls += 1
        said = self.script(request.messages)
        if isinstance(said, str):
            return Completion(text=said)
        return Completion(text=text_for(said), chance_of_a=said if self.gives_probabilities else None, prompt_tokens=9)


def sigmoid(odds):
    return 1 / (1 + math.exp(-odds))
