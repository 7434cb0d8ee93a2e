"""The estimated peak of memory on each role's devices, from the models' dimensions, the flags and the lengths.

The counts follow the tensors that transformers, OpenRLHF and DeepSpeed keep. `benchmarks/memory_estimate.py` holds them
against real peaks in CPU mode, and a test holds the shared pass's against peaks from a GPU. Those for ZeRO, vLLM and
packed passes come from the sources alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rubric_rm.runs.flags import Device, Trainer
from rubric_rm.training.patches import LOGITS_AT_ONCE
from rubric_rm.training.plan.model import ModelShape
from rubric_rm.training.plan.settings import Settings, role_sizes

# DeepSpeed's defaults, in parameters: the gradient bucket, and what ZeRO-3 gathers or steps at a time.
_BUCKET, _WINDOW = 5e8, 1e9
_NF4_BYTES = 0.55
GIB = 2**30
# A process's CUDA context and NCCL buffers, and what vLLM takes for its activations and CUDA graphs.
_PROCESS, _ENGINE = 1.5 * GIB, 2.5 * GIB
_CPU_ENGINE_TOKENS = 32_768


@dataclass(frozen=True)
class MicroBatch:
    # The tokens that go through the layers, those that get logits, and those whose keys are attended to.
    tokens: float
    scored: float
    keys: float
    longest: int
    is_shared: bool = False


@dataclass(frozen=True)
class Footprint:
    model: ModelShape
    settings: Settings
    on_gpu: bool
    # The data-parallel and ring-attention ranks that ZeRO shards over.
    ranks: int = 1

    @property
    def width(self) -> int:
        """The bytes of one number: bf16 on a GPU, float32 in CPU mode."""
        return 2 if self.on_gpu else 4

    @property
    def optimizer_width(self) -> int:
        """Adam's two moments, and in bf16 a float32 copy of the weight."""
        return 12 if self.on_gpu else 8

    @property
    def trainable(self) -> int:
        if rank := self.settings.ds.lora.rank:
            return self.model.lora_parameters(rank)
        is_frozen = getattr(getattr(self.settings, "actor", None), "freeze_visual_encoder", False)
        return self.model.parameters - (self.model.vision_parameters if is_frozen else 0)

    def weights(self, *, offloaded: bool = False) -> float:
        ds, model = self.settings.ds, self.model
        whole: float = self.width * model.parameters
        if ds.load_in_4bit:
            whole -= (self.width - _NF4_BYTES) * (model.parameters - model.embedding_parameters)
        if ds.zero_stage == 3 and offloaded:
            return 0
        return float(whole / ds.tensor_parallel_size / (self.ranks if ds.zero_stage == 3 else 1))

    def optimizer(self) -> float:
        return 0 if self.settings.ds.adam_offload else self.optimizer_width * self._shard(1)

    def gradients(self) -> float:
        ds = self.settings.ds
        bucket = self.width * _BUCKET if self.on_gpu else 0
        if ds.adam_offload and ds.zero_stage >= 2:
            return bucket
        return bucket + (4 if ds.grad_accum_dtype == "fp32" else self.width) * self._shard(2)

    def on_host(self) -> float:
        """For all ranks: Adam's states and the gradients, while they are offloaded or asleep."""
        ds = self.settings.ds
        states = self.optimizer_width + (4 if ds.grad_accum_dtype == "fp32" else self.width)
        return self.trainable * (states + 4 if ds.adam_offload else states if getattr(ds, "enable_sleep", False) else 0)

    def step(self) -> float:
        """What an optimizer step adds for a moment: the gradients in float32."""
        ds = self.settings.ds
        if ds.adam_offload or not self.on_gpu:
            return 0
        return 4 * min(self._shard(1), _WINDOW) if ds.zero_stage == 3 else 6 * self._shard(1)

    def forward(self, batch: MicroBatch) -> float:
        """A pass without gradients. OpenRLHF copies the logits to float32, and only flash-attn's loss adds no more."""
        per_logit = self.width + (8 if self.on_gpu and batch.is_shared else 4)
        return self._gathered() + max(per_logit * self._logits(batch), self._layer(batch) / 2)

    def backward(self, batch: MicroBatch, *, checkpointing: bool, entropy: bool = False) -> float:
        """A training pass, whose peak is where the backward pass begins."""
        per_logit = (12 if batch.is_shared else 10 if self.on_gpu else 16) + (8 if entropy else 0)
        logits, layer = self._logits(batch), self._layer(batch)
        if not checkpointing:
            return self._gathered() + self.model.layers * layer + per_logit * logits
        inputs = self.model.layers * batch.tokens * self.model.hidden * self.width
        at_output, in_layer = per_logit * logits, 1.5 * layer
        if batch.is_shared and self.on_gpu:
            # The output layer's gradient is summed over the chunks, and flash attention's has keys for every head.
            at_output += self.width * self.model.vocabulary * self.model.hidden
            in_layer += self.width * batch.keys * 2 * self.model.heads * self.model.head_dim
        else:
            in_layer += 4 * logits
        return self._gathered() + inputs + max(at_output, in_layer)

    def _logits(self, batch: MicroBatch) -> float:
        """Those that exist at one time."""
        return min(batch.scored * self.model.vocabulary, LOGITS_AT_ONCE if batch.is_shared else math.inf)

    def _layer(self, batch: MicroBatch) -> float:
        """What one layer saves for the backward pass."""
        model, attention = self.model, self.settings.ds.attn_implementation
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
        mlp = (4 if model.gated else 5) * model.intermediate * model.active_experts
        numbers = batch.tokens * (4 * model.hidden + 2 * queries + mlp)
        if not self.on_gpu:  # each of oneDNN's layers keeps its own copy of its input
            numbers += batch.tokens * (3 * model.hidden + queries)
        if batch.is_shared:
            numbers += batch.tokens * queries + batch.keys * 2 * keys
        elif "flash" in attention:
            numbers += batch.keys * 2 * keys
        else:
            # Padding brings a mask, and keys repeated for each head. A CPU has no fused kernel with dropout.
            is_unfused = attention == "eager" or (model.attention_dropout and not self.on_gpu)
            numbers += batch.keys * 2 * queries + batch.tokens * batch.longest * (3 * model.heads if is_unfused else 1)
        # Each of the two norms keeps its input in float32.
        return self.width * numbers + 2 * 4 * batch.tokens * model.hidden

    def _gathered(self) -> float:
        return self.width * min(self.model.parameters, _WINDOW) if self.settings.ds.zero_stage == 3 else 0

    def _shard(self, from_stage: int) -> float:
        """This rank's trainable parameters, for a state that ZeRO shards from that stage on."""
        ds = self.settings.ds
        return float(self.trainable / ds.tensor_parallel_size / (self.ranks if ds.zero_stage >= from_stage else 1))


def engine_bytes(model: ModelShape, cached_tokens: int, width: int) -> float:
    """An inference engine's weights, and the keys and values of that many tokens."""
    return width * (model.parameters + cached_tokens * model.layers * 2 * model.kv_heads * model.head_dim)


@dataclass(frozen=True)
class Lengths:
    """In tokens: the longest sample with its output, and the longest output."""

    sample: int
    output: int


@dataclass(frozen=True)
class _Load:
    """The bytes that a role holds while others work, and at its own peak."""

    idle: float
    peak: float


@dataclass(frozen=True)
class Workload:
    """`gpus` are those of SFT or DPO; a run under Ray names its own. `others` are the critic's, the reference's and the
    reward's models, where they are not the actor's.
    """

    trainer: Trainer
    settings: Settings
    model: ModelShape
    # Default: every sample as long as the flags allow.
    lengths: Lengths | None = None
    device: Device = "gpu"
    gpus: int = 1
    share_prompts: bool = False
    others: Mapping[str, ModelShape] = field(default_factory=dict)

    @property
    def shares(self) -> bool:
        """Whether prompts will be shared, as far as the flags and the model's config say."""
        ds = self.settings.ds
        is_plain = ds.ring_attn_size * ds.tensor_parallel_size == 1 and not (ds.lora.rank and ds.lora.dropout)
        return self.share_prompts and self.model.shareable and is_plain and ds.attn_implementation != "eager"


def estimate_memory(work: Workload, card_gib: float) -> dict[str, float]:
    """Each role's peak on one of its GPUs, in GiB, with all that colocated roles hold meanwhile.

    vLLM fills whatever share of the card it is given, so with GPUs of its own its figure is the least that it needs.
    In CPU mode a figure is the tensors of that role's process.
    """
    if work.trainer != "ppo":
        return {"actor": _gib(_supervised(work))}
    settings, train = work.settings, work.settings.train
    loads = {role: _ray_role(work, role, size) for role, size in role_sizes(settings).items()}
    if work.device == "cpu":
        samples = settings.rollout.batch_size * settings.rollout.n_samples_per_prompt
        cached = min(samples * _lengths(work).sample, _CPU_ENGINE_TOKENS)
        # The engine keeps its weights twice, as they come and packed for oneDNN.
        engine = engine_bytes(work.model, cached, 4) + 4 * work.model.parameters
        return {**{role: _gib(load.peak) for role, load in loads.items()}, "engine": _gib(engine)}
    engine = engine_gib(work.model, settings.data.max_len, settings.vllm.tensor_parallel_size) * GIB
    together = [{"critic", "reward"}] if train.colocate_critic_reward else []
    if train.colocate_all:
        together.append({*loads, *(() if train.async_enable else ("vllm",))})
    elif train.colocate_actor_ref:
        together.append({"actor", "ref"})
    if train.colocate_all and not train.async_enable:
        engine = max(engine, settings.vllm.gpu_memory_utilization * card_gib * GIB)
    loads["vllm"] = _Load(_PROCESS if settings.vllm.enable_sleep else engine, engine)

    def held_beside(role: str, other: str) -> float:
        trains_too = {role, other} == {"actor", "critic"} and not settings.ds.enable_sleep
        is_beside = role != other and any({role, other} <= group for group in together)
        return 0 if not is_beside else loads[other].peak if trains_too else loads[other].idle

    return {role: _gib(load.peak + sum(held_beside(role, other) for other in loads)) for role, load in loads.items()}


def host_gib(work: Workload) -> float:
    """The main memory that a run on GPUs pins, on each of its nodes."""
    if work.trainer != "ppo":
        return _gib(_footprint(work, "actor", 1).on_host())
    settings, vllm = work.settings, work.settings.vllm
    roles = role_sizes(settings).keys() & {"actor", "critic"}
    states = sum(_footprint(work, role, 1).on_host() / getattr(settings, role).num_nodes for role in roles)
    # Each sleeping engine keeps its own copy of the weights.
    engines = vllm.num_engines / settings.actor.num_nodes if vllm.enable_sleep else 0
    return _gib(states + engines * engine_bytes(work.model, 0, 2))


def disk_gib(work: Workload, checkpoints: int, *, keeps_best: bool) -> float:
    """The most that checkpoints and models take at one time."""
    ckpt, total = work.settings.ckpt, 0.0
    kept = min(checkpoints, ckpt.max_num) + (keeps_best and ckpt.best_metric_key != "none")
    for role in {"actor", "critic"} & set(role_sizes(work.settings) if work.trainer == "ppo" else ["actor"]):
        own = _footprint(work, role, 1)
        # ZeRO-3 rebuilds the weights that it trains from their float32 copy.
        weights = own.model.parameters - (own.trainable if work.settings.ds.zero_stage == 3 else 0)
        total += 0 if ckpt.disable_ds else kept * (own.width * weights + own.optimizer_width * own.trainable)
        exported = own.trainable if work.settings.ds.lora.rank else own.model.parameters
        total += (1 + kept * ckpt.save_hf) * own.width * exported if role == "actor" else 0
    return round(total / GIB, 3)


def engine_gib(model: ModelShape, max_len: int, tensor_parallel_size: int) -> float:
    """vLLM refuses to start with less than its weights and the cache of one whole sequence."""
    return _gib(engine_bytes(model, max_len, 2) / tensor_parallel_size + _ENGINE)


def _supervised(work: Workload) -> float:
    settings, is_dpo = work.settings, work.trainer == "dpo"
    own = _footprint(work, "actor", work.gpus)
    batch = _micro_batch(work, settings.train.micro_batch_size * (2 if is_dpo else 1))
    passes = own.backward(batch, checkpointing=settings.model.gradient_checkpointing_enable)
    held = own.weights() + own.optimizer() + own.gradients() + (_PROCESS if own.on_gpu else 0)
    if is_dpo:
        # The reference reads the batch while the policy's logits wait for their backward pass.
        reference = _footprint(work, "ref", work.gpus)
        held += reference.weights(offloaded=settings.ref.offload)
    return held + max(passes, own.step(), _self_check(work, own))


def _ray_role(work: Workload, role: str, processes: int) -> _Load:
    settings, own = work.settings, _footprint(work, role, processes)
    train, rollout = settings.train, settings.rollout
    read, learned = (
        _dynamic_batch(work, sizes.max_tokens_per_gpu, samples)
        if train.dynamic_batch_enable
        else _micro_batch(work, sizes.micro_batch_size)
        for sizes, samples in (
            (rollout, rollout.batch_size * rollout.n_samples_per_prompt // processes),
            (train, train.batch_size // processes),
        )
    )
    if role in ("critic", "reward"):
        read, learned = (
            replace(b, tokens=b.tokens if train.dynamic_batch_enable else b.keys, scored=0, is_shared=False)
            for b in (read, learned)
        )
    forward = max(own.forward(read), _self_check(work, own) if role in ("actor", "ref") else 0)
    base = _PROCESS if own.on_gpu else 0
    if role in ("ref", "reward"):
        idle = base + own.weights(offloaded=getattr(settings, role).offload)
        return _Load(idle, idle + forward)
    base += own.weights() + (own.weights(offloaded=True) if role == "actor" and train.enable_ema else 0)
    awake = base + own.optimizer() + own.gradients()
    idle = base if settings.ds.enable_sleep and not settings.ds.adam_offload else awake
    checkpointing, entropy = settings.actor.gradient_checkpointing_enable, settings.actor.entropy_coef is not None
    training = max(own.backward(learned, checkpointing=checkpointing, entropy=entropy), own.step())
    return _Load(idle, max(idle + forward, awake + training))


def _footprint(work: Workload, role: str, processes: int) -> Footprint:
    ranks = max(processes // work.settings.ds.tensor_parallel_size, 1)
    return Footprint(work.others.get(role, work.model), work.settings, work.device == "gpu", ranks)


def _lengths(work: Workload) -> Lengths:
    most = work.settings.data.max_len
    return work.lengths or Lengths(
        most, work.settings.rollout.max_new_tokens or most if work.trainer == "ppo" else most
    )


def _micro_batch(work: Workload, rows: int) -> MicroBatch:
    """Every row is the longest, as a prompt's samples can be. Shared rows have their prompt in common, and no more."""
    lengths = _lengths(work)
    tokens = rows * lengths.sample / work.settings.ds.ring_attn_size
    if not work.shares:
        return MicroBatch(tokens, tokens, tokens, lengths.sample)
    group = work.settings.rollout.n_samples_per_prompt if work.trainer == "ppo" else 1
    # A micro-batch that does not line up with the groups reaches into one more.
    prompts = min(math.ceil(rows / group) + bool(rows % group and group % rows), rows)
    outputs = rows * lengths.output
    return MicroBatch(prompts * (lengths.sample - lengths.output) + outputs, outputs, tokens, lengths.sample, True)


def _dynamic_batch(work: Workload, limit: int, samples: int) -> MicroBatch:
    """A sample that is over the limit gets a batch of its own. Shared samples each attend to their whole prompt."""
    longest = _lengths(work).sample
    tokens = max(min(limit, samples * longest), longest / work.settings.ds.ring_attn_size)
    keys = min(tokens * work.settings.rollout.n_samples_per_prompt, samples * longest) if work.shares else tokens
    return MicroBatch(tokens, tokens, keys, longest, work.shares)


def _self_check(work: Workload, own: Footprint) -> float:
    """Before prompts are shared, two rows are read plainly."""
    return own.forward(_micro_batch(replace(work, share_prompts=False), 2)) if work.shares else 0


def _gib(size: float) -> float:
    return round(size / GIB, 3 if size < GIB else 2)
