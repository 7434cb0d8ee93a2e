"""The tiny model decoded one prompt at a time, behind a server's protocol and behind vLLM's engine interface.

The vLLM stand-in has only the names and behaviour that were read in vLLM 0.29.0's source. It exercises our side of
the calls, and is no test of vLLM.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from tests.scripted_server import completion, error

CONTEXT = 2048


class Reference:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder)

    def encode(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def generate(self, prompt, limit, temperature=0, seed=None):
        import torch

        generator, new = torch.Generator().manual_seed(seed or 0), []
        while len(new) < limit and new[-1:] != [self.tokenizer.eos_token_id]:
            with torch.inference_mode():
                logits = self.model(torch.tensor([prompt + new])).logits[0, -1]
            chances = (logits / (temperature or 1)).softmax(-1)
            new.append(int(torch.multinomial(chances, 1, generator=generator) if temperature else logits.argmax()))
        return new, "stop" if new[-1] == self.tokenizer.eos_token_id else "length"

    def logprobs(self, prompt):
        import torch

        with torch.inference_mode():
            return self.model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).tolist()

    def serve(self, call):
        prompt, limit = self.encode(call.body["messages"]), call.body.get("max_tokens")
        if len(prompt) + (limit or 1) > CONTEXT:
            return error(400, f"This model's maximum context length is {CONTEXT} tokens. You requested {limit}.")
        new, reason = self.generate(
            prompt, limit or CONTEXT - len(prompt), call.body["temperature"], call.body.get("seed")
        )
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(new)}
        return completion(self.tokenizer.decode(new[:-1] if reason == "stop" else new), reason, usage=usage)


class Engine:
    model_config = SimpleNamespace(max_model_len=CONTEXT)

    def __init__(self, reference):
        self.reference, self.requests = reference, {}

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str) and prompt["type"] == "token"
        assert len(prompt["prompt_token_ids"]) < CONTEXT
        self.requests[request_id] = prompt["prompt_token_ids"], params
        return f"{request_id}-internal"

    def abort_request(self, request_ids):
        for request_id in request_ids:
            del self.requests[request_id]

    def step(self):
        request_id, (prompt, params) = self.requests.popitem()  # out of order, as real requests finish
        new, reason = self.reference.generate(prompt, params.max_tokens, params.temperature, params.seed)
        choice = SimpleNamespace(token_ids=new, finish_reason=reason)
        if params.allowed_token_ids:
            logprobs = self.reference.logprobs(prompt)
            choice.token_ids = [max(params.allowed_token_ids, key=logprobs.__getitem__)]
            choice.logprobs = [{token: SimpleNamespace(logprob=logprobs[token]) for token in params.logprob_token_ids}]
        return [SimpleNamespace(request_id=request_id, finished=True, outputs=[choice])]


def install_vllm(monkeypatch, reference):
    modules = {
        "vllm": {
            "LLM": lambda model, *, revision, tokenizer_revision, max_model_len: SimpleNamespace(
                llm_engine=Engine(reference)
            )
        },
        "vllm.inputs": {"tokens_input": lambda ids: {"type": "token", "prompt_token_ids": ids}},
        "vllm.sampling_params": {"SamplingParams": SimpleNamespace, "RequestOutputKind": SimpleNamespace(FINAL_ONLY=2)},
    }
    for name, members in modules.items():
        module = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
