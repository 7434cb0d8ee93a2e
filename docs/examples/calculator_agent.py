"""An OpenRLHF agent of two turns. The policy may write a product, as in 7*8, and then answers with the result."""

import re

import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


class Calculator(AgentInstanceBase):
    def __init__(self) -> None:
        self.turns = 0

    async def step(self, states: dict, **_: object) -> dict:
        self.turns += 1
        if self.turns == 2:
            return {"rewards": torch.tensor(0.0), "environment_feedback": "", "done": True}
        product = re.search(r"(\d{1,9}) ?\* ?(\d{1,9})", states["action_text"])
        result = f"= {int(product[1]) * int(product[2])}" if product else "Error: write a product, as in 2*3."
        # The feedback is in the policy's chat template, which here is ChatML.
        feedback = f"\n<|im_start|>user\n<tool_response>{result}</tool_response><|im_end|>\n<|im_start|>assistant\n"
        return {"rewards": torch.tensor(0.0 if product else -0.25), "environment_feedback": feedback, "done": False}


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self) -> None:
        super().__init__(Calculator)
