"""One group through OpenRLHF's own executors and ours, with an engine whose samples a test writes."""

import asyncio
from types import SimpleNamespace

PROMPT = "<|im_start|>user\nWhat is 7 x 8?<|im_end|>\n<|im_start|>assistant\n"


class Letters:
    """A tokenizer with one token for each character."""

    def __call__(self, text, **_):
        return {"input_ids": [SimpleNamespace(tolist=lambda: list(map(ord, text)))]}

    def decode(self, tokens, **_):
        return "".join(map(chr, tokens))


def engine(actions):
    turns = iter(actions)

    async def generate(*_, **__):
        text = next(turns)
        output = SimpleNamespace(text=text, token_ids=list(map(ord, text)), finish_reason="stop", logprobs=None)
        return SimpleNamespace(outputs=[output])

    return SimpleNamespace(generate=generate)


def roll_out(reward, actions, label="", agent=None, prompt=PROMPT):
    """`actions` has the texts of each sample's turns."""
    from rubric_rm.training.cohort_executor import CohortExecutor

    executor, sampling = CohortExecutor(reward, agent), SimpleNamespace(max_tokens=100, logprobs=None)

    async def all_samples():
        calls = (executor.execute(prompt, label, sampling, 10_000, Letters(), engine(own)) for own in actions)
        return await asyncio.gather(*calls)

    return asyncio.run(all_samples())
