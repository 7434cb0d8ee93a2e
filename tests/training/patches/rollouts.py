"""OpenRLHF's own advantages, order of groups and sleeping optimizer, before and after our patches.

It is a process of `test_batches.py`, since OpenRLHF's trainer imports only with the stand-ins of CPU mode.
"""

import json
import random
from fractions import Fraction
from types import SimpleNamespace

import torch

from rubric_rm.training.patches.table import apply_group
from rubric_rm.training.plan.flags import read_flags
from rubric_rm.training.plan.settings import resolve_settings

FRACTIONS = sorted({Fraction(top, bottom) for bottom in range(2, 41) for top in range(1, bottom)})
PENALTIES = "--reward.overlong_buffer_len 10 --rollout.max_new_tokens 20 --reward.stop_properly_penalty_coef 0.7"


def advantages(groups, estimator="group_norm", flags=""):
    """Each group is its samples' rewards, lengths and whether they were cut off. They come in shuffled batches."""
    from openrlhf.trainer.ppo_utils import experience_maker, length_penalty
    from openrlhf.trainer.ppo_utils.experience import Experience

    # In a run the patch is there before this module imports the function by its name.
    experience_maker.apply_length_penalties = length_penalty.apply_length_penalties
    flags += f" --advantage_estimator {estimator} --n_samples_per_prompt {len(groups[0])} --remote_rm_url unused.py"
    strategy = SimpleNamespace(args=resolve_settings("ppo", read_flags("ppo", flags.split())))
    maker = experience_maker.RemoteExperienceMaker(*[None] * 4, SimpleNamespace(value=0), strategy, None)
    samples = [sample for group in groups for sample in group]
    order, batches = random.Random(0).sample(range(len(samples)), len(samples)), []
    for index in (order[:100], order[100:]):
        rewards, lengths, cut = map(torch.tensor, zip(*(samples[place] for place in index), strict=True))
        steps = {"action_mask": torch.ones(len(index), 1), "kl": torch.zeros(len(index), 1)}
        batches.append(Experience(index=index, rewards=rewards, response_length=lengths, truncated=cut, **steps))
    found = torch.cat([batch.advantages for batch in maker.compute_advantages_and_returns(batches)])
    return found[torch.tensor(order).argsort()].view(len(groups), -1)


def groups_with_an_advantage():
    cases = {}
    for size in (4, 7, 8, 16):

        def equal(scale=1, length=1, cut=False, size=size):
            return [[(float(reward * scale), length, cut)] * size for reward in FRACTIONS]

        # A tenth more reward, and a tenth less for the token that is too many.
        levelled = [[(float(r + Fraction(n % 2, 10)), 10 + n % 2, False) for n in range(size)] for r in FRACTIONS]
        cases |= {
            f"{size} samples": advantages(equal()),
            f"{size} large": advantages(equal(scale=-1000)),
            f"{size} penalised": advantages(equal(length=13, cut=True), flags=PENALTIES),
            f"{size} levelled by a penalty": advantages(levelled, flags=PENALTIES),
            **{f"{size} {name}": advantages(equal(), name) for name in ("rloo", "dr_grpo", "reinforce_baseline")},
        }
    return {name: int(found.any(1).sum()) for name, found in cases.items()}


def real_advantages():
    groups = [[(scale * reward, 1, False) for reward in (0.6, 0.6, 0.6, 0.8)] for scale in (1.0, 1e-5) * 20]
    return advantages(groups)[:2].flatten().tolist()


def order_of_groups():
    """The engines finish the prompts from the last to the first."""
    from openrlhf.trainer.ppo_utils import samples_generator

    generator = object.__new__(samples_generator.SamplesGenerator)
    generator.args = SimpleNamespace(rollout=SimpleNamespace(n_samples_per_prompt=2))
    generator._dispatch_prompts_to_vllm = lambda prompts, *_, **__: [[prompt] * 2 for prompt in prompts]
    generator._process_response_into_experience = lambda prompt: SimpleNamespace(prompts=[prompt])
    samples_generator.ray = SimpleNamespace(wait=lambda refs, **_: (refs[-1:], refs[:-1]), get=lambda ref: ref)
    loader = iter([([""], [prompt], [""], [None]) for prompt in "abacde"])
    samples, *_ = generator._generate_vllm(dataloader_iter=loader, num_prompts=5, dynamic_filtering=False)
    return "".join(sample.prompts[0] for sample in samples) + next(loader)[1][0]


def moments_after_a_resume():
    """Where Adam's moments are once a resumed run sleeps. The meta device stands for a GPU."""
    import deepspeed
    from deepspeed.runtime.zero.offload_states import offload_adam_states
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    def adam(device):
        (weight := torch.nn.Parameter(torch.ones(3, device=device))).grad = torch.ones(3, device=device)
        return torch.optim.Adam([weight])

    (saved := adam("cpu")).step()
    offload_adam_states(saved, "cpu")
    resumed, engine = adam("meta"), object.__new__(deepspeed.DeepSpeedEngine)
    vars(engine).update(optimizer=SimpleNamespace(optimizer=resumed), destroy=lambda: None)
    vars(engine)["load_checkpoint"] = lambda *_, **__: resumed.load_state_dict(saved.state_dict()) or ("path", {})
    DeepspeedStrategy.load_ckpt(object.__new__(DeepspeedStrategy), engine, "folder")
    (state,) = resumed.state.values()
    return {key: value.device.type for key, value in state.items() if key != "step"}


if __name__ == "__main__":
    apply_group("cpu")
    checks = (groups_with_an_advantage, real_advantages, order_of_groups, moments_after_a_resume)
    stock = {check.__name__: check() for check in checks}
    apply_group("under_ray")
    print(json.dumps({"stock": stock, "patched": {check.__name__: check() for check in checks}}))
