"""Refuse a run whose estimate does not fit its card, and find the least change of flags with which it would."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import psutil

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.training.checks.flags import check_batch_sizes, check_layout
from rubric_rm.training.machine import Hardware
from rubric_rm.training.plan.memory import GIB, Lengths, Workload, engine_gib, estimate_memory, host_gib
from rubric_rm.training.plan.settings import GPUS_PER_NODE, gpus_needed, scaled_layout, setting

# OpenRLHF's flags with their values, and our own `gpus`.
_Changes = dict[str, float]
_OVERRIDE = "These are estimates: --skip-memory-check starts the run anyway."
_USING_THE_HOST = ("ds.adam_offload", "ds.enable_sleep", "vllm.enable_sleep")
_TIGHT, _LORA_RANK = 0.9, 32


def check_memory(
    work: Workload, hardware: Hardware, *, refuse: bool, is_here: bool = False, roles: tuple[str, ...] = ()
) -> Iterator[Finding]:
    """Without `refuse`, what does not fit is a warning. `is_here` says that the GPUs are this machine's.

    `roles` are those that will start in CPU mode, by default all.
    """
    ram = psutil.virtual_memory().total / GIB
    if work.device == "cpu":
        yield from _check_cpu(work, ram, roles, refuse=refuse)
        return
    card, several = hardware.card_gib, work.gpus > 1 and work.trainer != "ppo"
    cards = f"{f'{work.gpus} cards' if several else 'a card'} of {card:g} GiB"
    cards += " (assumed: --gpu-memory plans for another)" if hardware.is_assumed else ""
    role, peak = max(estimate_memory(work, card).items(), key=lambda item: item[1])
    if problems := _shortfalls(work, card):
        evidence = f"The run does not fit {cards}: {'; '.join(problems)}."
        finding = Finding("does_not_fit", "warning", evidence, _remedy(work, card))
        if refuse:
            raise RubricRMError(f"{finding} {_OVERRIDE}")
        yield finding
    elif peak > _TIGHT * card:
        evidence = f"The {role} may peak at {peak:.0f} GiB on {cards}, which leaves little for the estimate's error."
        yield Finding("tight_fit", "warning", evidence)
    if is_here and (need := host_gib(work)) > _TIGHT * ram:
        flags = " or --".join(name for name in _USING_THE_HOST if setting(work.settings, name))
        evidence = (
            f"The states that wait off the GPUs take about {need:.0f} GiB of main memory, and there are {ram:.0f}."
        )
        yield Finding("host_memory", "warning", evidence, f"Use a smaller model, or if it fits turn off --{flags}.")


def _check_cpu(work: Workload, ram: float, roles: tuple[str, ...], *, refuse: bool) -> Iterator[Finding]:
    """Refuses only for the models' states, since equal samples share much more than the estimate counts on."""
    states, peak = (
        sum(size for role, size in estimate_memory(case, 0).items() if role in roles or not roles)
        for case in (replace(work, lengths=Lengths(1, 1)), work)
    )
    if states > ram and refuse:
        raise RubricRMError(
            f"In CPU mode this needs {states:.0f} GiB before the first token, and the machine has {ram:.0f}. Give "
            f"--model one of a few hundred million parameters, or plan for GPUs with --device gpu. {_OVERRIDE}"
        )
    if peak > ram:
        evidence = f"With every sample at its longest the run may need {peak:.0f} GiB, and this machine has {ram:.0f}."
        yield Finding("host_memory", "warning", evidence, "Lower --train.micro_batch_size.")


def _shortfalls(work: Workload, card: float, share_of_card: float = 1) -> list[str]:
    peaks = estimate_memory(work, card)
    problems = [f"{role} needs {peak:.1f} GiB" for role, peak in peaks.items() if peak > share_of_card * card]
    if work.trainer == "ppo" and peaks["vllm"] <= card:
        vllm = work.settings.vllm
        need = engine_gib(work.model, work.settings.data.max_len, vllm.tensor_parallel_size)
        if need > (share := vllm.gpu_memory_utilization * card):
            problems.append(f"vllm needs {need:.1f} GiB, and --vllm.gpu_memory_utilization gives it {share:.1f}")
    return problems


def _remedy(work: Workload, card: float) -> str:
    """On as few GPUs as will do, with room for the estimate's error."""
    for factor in (1, 2, 4, 8, 16, 32):
        if (changes := _least_changes(work, card, _more_gpus(work, factor))) is None:
            continue
        changed = _changed(work, changes)
        count = sum(gpus_needed(changed.settings).values()) if work.trainer == "ppo" else changed.gpus
        remedy = f"It would fit{f' {count} such GPUs' * (factor > 1)} with `{_as_flags(changes)}`."
        if "ds.adam_offload" in changes:
            remedy += f" Offloading takes about {host_gib(changed):.0f} GiB of a node's main memory."
        if factor > 1 and work.trainer != "ppo" and (lora := _least_changes(work, card, {"ds.lora.rank": _LORA_RANK})):
            remedy += f" An adapter would fit as it is, with `{_as_flags(lora)}`."
        return remedy
    return "No flags make it fit with room to spare. Use a smaller model, shorter rows or a larger card."


def _least_changes(work: Workload, card: float, fixed: _Changes) -> _Changes | None:
    """Starts from every saving at its strongest, and gives each back as far as the run still fits."""
    savings = _savings(_changed(work, fixed), card)
    chosen = [options[-1] for options in savings]

    def merged() -> _Changes:
        return functools.reduce(dict.__or__, chosen, fixed)

    def fits() -> bool:
        changed = _changed(work, merged())
        try:
            check_batch_sizes(changed.trainer, changed.settings, changed.gpus)
            if changed.trainer == "ppo":
                check_layout(changed.settings)
        except RubricRMError:
            return False
        return not _shortfalls(changed, card, _TIGHT) and changed.gpus <= max(work.gpus, GPUS_PER_NODE)

    if not fits():
        return None
    for place, options in enumerate(savings):
        for chosen[place] in ({}, *options):
            if fits():
                break
    changes = {name: value for name, value in merged().items() if value != _value(work, name)}
    # Alone, these would ask a colocated recipe for its other layout.
    places_roles = changes.keys() & {"vllm.num_engines", "ref.num_nodes", "ref.num_gpus_per_node"}
    return changes | ({"train.colocate_all": True} if places_roles and work.settings.train.colocate_all else {})


def _savings(work: Workload, card: float) -> list[list[_Changes]]:
    """Flags that save memory and leave what is learned alone: the slowest first, each from its mildest value on."""
    settings, is_ppo = work.settings, work.trainer == "ppo"
    savings: list[list[_Changes]] = [[{"ds.adam_offload": True}]]
    if work.trainer != "sft":
        savings.append([{"ref.offload": True}])
    savings += [[{"ds.zero_stage": 3}], [{f"{'actor' if is_ppo else 'model'}.gradient_checkpointing_enable": True}]]
    for section in ("train", "rollout") if is_ppo else ("train",):
        is_dynamic = is_ppo and settings.train.dynamic_batch_enable
        flag = f"{section}.{'max_tokens_per_gpu' if is_dynamic else 'micro_batch_size'}"
        least = (work.lengths.sample if work.lengths else settings.data.max_len) if is_dynamic else 1
        size = int(_value(work, flag))
        savings.append([{flag: max(size >> times, min(least, size))} for times in range(1, size.bit_length() + 1)])
    return savings + (_engine_savings(work, card) if is_ppo else [])


def _engine_savings(work: Workload, card: float) -> list[list[_Changes]]:
    settings, vllm = work.settings, work.settings.vllm
    gpus, split = vllm.num_engines * vllm.tensor_parallel_size, vllm.tensor_parallel_size
    splits = [split, *(size for size in (2, 4, 8) if size > split and not gpus % size and not work.model.heads % size)]
    # A tenth of the card beyond the least, or the engine would write one sample at a time.
    shares = {size: engine_gib(work.model, settings.data.max_len, size) / card + 0.1 for size in splits}
    split = next((size for size in splits if shares[size] <= 0.8), splits[-1])
    savings: list[list[_Changes]] = [[{"vllm.tensor_parallel_size": split, "vllm.num_engines": gpus // split}]]
    if not settings.train.colocate_all or settings.train.async_enable:
        return [*savings, [{"vllm.gpu_memory_utilization": 0.95}]]
    share = min(math.ceil(20 * shares[split]) / 20, 0.95)
    return [
        *savings,
        [{"vllm.gpu_memory_utilization": share}],
        [{"vllm.enable_sleep": True}],
        [{"ds.enable_sleep": True}],
    ]


def _more_gpus(work: Workload, factor: int) -> _Changes:
    if work.trainer != "ppo":
        return {"gpus": work.gpus * factor}
    return dict(scaled_layout(work.settings, Fraction(factor)) or {}) if factor > 1 else {}


def _changed(work: Workload, changes: _Changes) -> Workload:
    settings = copy.deepcopy(work.settings)
    for name in changes.keys() - {"gpus"}:
        section, _, key = name.rpartition(".")
        setattr(setting(settings, section), key, changes[name])
    return replace(work, settings=settings, gpus=int(changes.get("gpus", work.gpus)))


def _value(work: Workload, name: str) -> float:
    return work.gpus if name == "gpus" else float(setting(work.settings, name))


def _as_flags(changes: _Changes) -> str:
    return " ".join(f"--{name}" if value is True else f"--{name} {value:g}" for name, value in changes.items())
