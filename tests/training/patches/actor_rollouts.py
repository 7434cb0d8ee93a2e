"""OpenRLHF's own actor and reference under DeepSpeed, without Ray, trained on rollouts that are handed to them.

Run as a module, it is one rank of `test_sharing.py`: every case goes through the plain passes and then the shared ones.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import torch
import wrapt

from rubric_rm.training.patches import batches, prefix_tree
from rubric_rm.training.patches.table import apply_group
from rubric_rm.training.plan.flags import fit_to_cpu, read_flags
from rubric_rm.training.plan.settings import resolve_settings

GRPO = """--algo.advantage.estimator group_norm --algo.kl.init_coef 0 --reward.remote_url unused.py
--actor.lr_scheduler constant --actor.lr_warmup_ratio 0 --rollout.n_samples_per_prompt 8"""


@wrapt.when_imported("deepspeed.comm")
def finish_gathers_in_order(comm):
    """As NCCL does. ZeRO-3 waits only for the last of a module's gathers, and gloo runs them on several threads, so a
    weight's gather can end after its bias's and write uninitialised memory over the weight that was just loaded."""

    @wrapt.patch_function_wrapper(comm, "all_gather_into_tensor")
    def wait(gather, _, args, kwargs):
        if (work := gather(*args, **kwargs)) is not None:
            work.wait()
        return work


class Actors:
    def __init__(self, model, flags, *, zero_stage=0, dynamic_batches=False):
        from openrlhf.trainer.ray.launcher import ReferenceModelActor
        from openrlhf.trainer.ray.ppo_actor import PolicyModelActor
        from openrlhf.utils import get_strategy

        given = read_flags("ppo", [*GRPO.split(), "--actor.model_name_or_path", str(model), *flags.split()])
        self.args = resolve_settings("ppo", fit_to_cpu("ppo", given) | {"ds.zero_stage": [str(zero_stage)]})
        self.args.train.dynamic_batch_enable = dynamic_batches

        def start(remote_class, *rest):
            # Its __init__ only asks Ray for a rank's variables, which this process has already.
            worker = object.__new__(remote_class.__ray_actor_class__)
            worker.init_model_from_pretrained(get_strategy(self.args), str(model), *rest)
            return worker

        self.policy = start(PolicyModelActor, 100)
        self.reference = start(ReferenceModelActor) if self.args.algo.kl.init_coef else None

    def train(self, groups):
        """Each group is a prompt, its outputs and their advantages. Returns OpenRLHF's logs."""
        from openrlhf.trainer.ppo_utils.experience import Experience

        for prompt, outputs, advantages in groups:
            sequences, attention, actions = padded(prompt, outputs)
            self.policy.append(
                Experience(
                    sequences=sequences,
                    attention_mask=attention,
                    action_mask=actions,
                    action_log_probs=self.policy.forward(sequences, actions, attention),
                    base_action_log_probs=self.reference and self.reference.forward(sequences, actions, attention),
                    advantages=torch.tensor(advantages)[:, None] * actions,
                    total_length=attention.sum(1),
                    info={},
                )
            )
        return self.policy.fit(self.args.algo.kl.init_coef)

    def train_in_dynamic_batches(self, groups):
        """Every rank is given the whole rollout, deals it out as the driver would, and takes its own part."""
        from openrlhf.trainer.ppo_utils import experience, experience_maker

        rank, ranks, samples = torch.distributed.get_rank(), torch.distributed.get_world_size(), []
        for prompt, outputs, advantages in groups:
            for output, advantage in zip(outputs, advantages, strict=True):
                sequences, attention, actions = padded(prompt, [output])
                masks = {"attention_mask": attention, "action_mask": actions, "total_length": attention.sum(1)}
                samples.append(experience.Experience(sequences=sequences, advantages=advantage * actions, **masks))
        self.args.actor.num_gpus_per_node, self.args.rollout.max_tokens_per_gpu = ranks, 150
        maker = experience_maker.RemoteExperienceMaker(*[None] * 5, self.policy.strategy, self.policy.tokenizer)
        read = maker.split_rollout_samples(samples)
        own = read[rank * len(read) // ranks : (rank + 1) * len(read) // ranks]
        for batch in own:
            tensors = batch.sequences, batch.action_mask, batch.attention_mask
            batch.action_log_probs = self.policy.forward(*tensors)
            batch.base_action_log_probs = self.reference.forward(*tensors)
        torch.distributed.all_gather_object(parts := [None] * ranks, own)
        read = [batch for part in parts for batch in part]
        self.policy.append(experience.balance_experiences(read, self.args)[rank])
        return self.policy.fit(self.args.algo.kl.init_coef)


def padded(prompt, outputs):
    ends = torch.tensor([len(prompt) + len(output) for output in outputs])[:, None]
    places = torch.arange(int(ends.max()))
    sequences = torch.tensor([prompt + output + [0] * (len(places) - len(prompt + output)) for output in outputs])
    return sequences, (places < ends).long(), ((places >= len(prompt)) & (places < ends))[:, 1:]


def rollout(rank):
    """Outputs that differ, that are equal, and that begin another; and on the last rank a group with no advantages."""
    random = torch.Generator().manual_seed(rank)

    def tokens(count):
        return torch.randint(3, 250, (count,), generator=random).tolist()

    groups, system = [], tokens(9)
    for length in (20, 31):
        outputs = [tokens(count) for count in (12, 1, 7, 12, 5)]
        outputs += [outputs[0], outputs[0][:6], outputs[2][:3] + tokens(4)]
        groups.append((system + tokens(length), outputs, torch.randn(8, generator=random).tolist()))
    if rank == torch.distributed.get_world_size() - 1:
        groups[1] = (*groups[1][:2], [0.0] * 8)
    return groups


def groups_of_seven(count):
    random = torch.Generator().manual_seed(0)

    def tokens(most):
        return torch.randint(3, 250, (int(torch.randint(1, most, (), generator=random)),), generator=random).tolist()

    return [
        ([9] * 20 + tokens(30), [tokens(16) for _ in range(7)], torch.randn(7, generator=random).tolist())
        for _ in range(count)
    ]


def two_rollouts(model, flags, zero_stage):
    """The second starts from weights that have left the reference's, so that a KL term has a gradient."""
    from deepspeed.utils import safe_get_full_grad

    is_dynamic = "max_tokens_per_gpu" in flags
    actors = Actors(model, flags, zero_stage=zero_stage, dynamic_batches=is_dynamic)
    engine, gradients, passes = actors.policy.actor.model, [], Counter()
    take_step, backward, losses = engine._take_model_step, engine.backward, Counter()

    def note_loss(loss):
        # OpenRLHF's own log of it depends on how rows fall into micro-batches.
        losses[engine.global_steps] += loss.item()
        backward(loss)

    def note_gradients(*args):
        gradients.append(torch.cat([safe_get_full_grad(parameter).flatten() for parameter in engine.parameters()]))
        take_step(*args)

    def count_tokens(_, inputs):
        passes["training" if torch.is_grad_enabled() else "old"] += inputs[0].numel()

    engine._take_model_step, engine.backward = note_gradients, note_loss
    train = actors.train_in_dynamic_batches if is_dynamic else actors.train
    groups = groups_of_seven(actors.args.rollout.batch_size) if is_dynamic else rollout(torch.distributed.get_rank())
    logs = [train(groups)]
    engine.module.get_input_embeddings().register_forward_pre_hook(count_tokens)
    logs.append(train(groups))
    return {"logs": logs, "losses": list(losses.values()), "gradients": gradients, "tokens": dict(passes)}


if __name__ == "__main__":
    apply_group("cpu")
    cases, results = json.loads(sys.argv[1]), {}
    for way in ("plain", "dealt", "shared", "declined"):
        # The driver learns this from the models, through Ray.
        batches._dealer.shares_prompts = way == "shared"
        if way == "dealt":
            apply_group("under_ray")
        elif way == "shared":
            apply_group("share_prompts")
            prefix_tree.LOGITS_AT_ONCE = 512 * 20
        elif way == "declined" and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
            prefix_tree._TOLERANCE[torch.float32] = -1
        results[way] = {name: two_rollouts(*case) for name, (ways, *case) in cases.items() if way in ways}
    torch.save(results, Path(sys.argv[2]) / f"{torch.distributed.get_rank()}.pt")
