"""The few places where OpenRLHF assumes CUDA, pointed at the CPU from outside. Its training logic is not touched.

Modules under the names `vllm` and `flash_attn` stand in with just what OpenRLHF imports from them.
"""

from __future__ import annotations

import ctypes
import os
import socket
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import wrapt

from rubric_rm.vision import do_without_torchvision

_Call = Callable[..., Any]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TIMEOUT = timedelta(minutes=30)


def install_stand_ins() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    install_vllm()
    install_flash_attn()
    wrapt.register_post_import_hook(_keep_freed_memory, "openrlhf")
    wrapt.register_post_import_hook(lambda _: do_without_torchvision(), "transformers.models.auto.processing_auto")


def _keep_freed_memory(_: ModuleType) -> None:
    """Have glibc reuse large blocks. By default each big tensor is mapped afresh, and pays for its page faults."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def do_nothing(*_: Any) -> None:
    pass


def keep_tokens(_: _Call, __: None, args: Any, kwargs: Any) -> Any:
    return args[0]


def cpu_mesh(build: _Call, _: None, args: Any, kwargs: Any) -> Any:
    return build("cpu", *args[1:], **kwargs)


def cpu_device(*_: Any) -> Any:
    import torch

    return torch.device("cpu")


def float32(*_: Any) -> Any:
    import torch

    return torch.float32


def cpu_ds_config(build: _Call, _: None, args: Any, kwargs: Any) -> Any:
    config = build(*args, **kwargs)
    config["bf16"]["enabled"] = config["fp16"]["enabled"] = False
    if config.get("optimizer", {}).get("type") == "AdamW":
        config["optimizer"]["params"].update(torch_adam=True, fused=True)
    return config


def linear_on_onednn(forward: _Call, layer: Any, args: Any, kwargs: Any) -> Any:
    import torch

    rows = args[0]
    is_plain = rows.dtype == torch.float32 and rows.ndim > 1 and rows.numel() and not torch.is_autocast_enabled("cpu")
    if not is_plain or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return forward(*args, **kwargs)
    return torch.ops.aten.mkldnn_linear(rows.to_mkldnn(), layer.weight, layer.bias).to_dense()


def without_packing(get_strategy: _Call, _: None, args: Any, kwargs: Any) -> Any:
    args[0].ds.packing_samples, args[0].ds.attn_implementation = False, "sdpa"
    return get_strategy(*args, **kwargs)


def note_gradient_norm(step: _Call, engine: Any, args: Any, kwargs: Any) -> Any:
    import torch

    if not engine.zero_optimization():
        gradients = [parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None]
        engine._global_grad_norm = float(torch.nn.utils.get_total_norm(gradients))
    return step(*args, **kwargs)


def average_on_cpu(average: _Call, _: Any, args: Any, kwargs: Any) -> Any:
    return average(*args[:3], device="cpu")


def gloo_group(_: _Call, __: None, args: Any, kwargs: Any) -> Any:
    return WeightGroup(*args[:4])


def store_on_own_address(create: _Call, _: None, args: Any, kwargs: Any) -> Any:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return create(*args, **kwargs)
    return open_store(*args[:4])


def buffer_on_cpu(init: _Call, buffer: Any, args: Any, kwargs: Any) -> None:
    import torch

    # It writes the device as f"cuda:{current_device()}", which needs a number.
    with mock.patch.object(torch.cuda, "current_device", lambda: 0):
        init(*args, **kwargs)
    buffer.target_device = torch.device("cpu")


@dataclass
class SamplingParams:
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    logprobs: int | None = None
    skip_special_tokens: bool = False


def install_vllm() -> None:
    _module(
        "vllm",
        # OpenRLHF checks this number. The suffix keeps anyone from taking the engine for vLLM.
        __version__="0.29.0+rubric.rm.cpu.stand.in",
        SamplingParams=SamplingParams,
        AsyncEngineArgs=SimpleNamespace,
        AsyncLLMEngine=SimpleNamespace(from_engine_args=_start_engine),
    )
    _module("vllm.inputs", TokensPrompt=dict)
    _module("vllm.utils", random_uuid=random_uuid)


def install_flash_attn() -> None:
    for package in ("flash_attn", "flash_attn.utils", "flash_attn.ops", "flash_attn.ops.triton"):
        _module(package)
    names = ("index_first_axis", "pad_input", "rearrange", "unpad_input")
    _module("flash_attn.bert_padding", **dict.fromkeys(names, _needs_gpu))
    _module("flash_attn.utils.distributed", all_gather=_needs_gpu)
    _module("flash_attn.ops.triton.cross_entropy", cross_entropy_loss=_cross_entropy_loss)


def random_uuid() -> str:
    return uuid.uuid4().hex


def _start_engine(arguments: SimpleNamespace) -> Any:
    from rubric_rm.training.patches.cpu_engine import CpuEngine

    return CpuEngine(arguments.model, seed=arguments.seed, max_length=arguments.max_model_len, weight_group=WeightGroup)


def _cross_entropy_loss(logits: Any, labels: Any) -> tuple[Any]:
    """The same numbers as OpenRLHF's fallback, whose backward pass allocates the whole logits once per chunk."""
    from torch.nn import functional

    return (functional.cross_entropy(logits, labels, reduction="none"),)


def _needs_gpu(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("Sample packing needs flash-attn and a GPU. Remove --ds.packing_samples.")


def _module(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, loader=None), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


class WeightGroup:
    """Carries the actor's weights to the rollout engine over gloo, in the place of vLLM's PyNcclCommunicator."""

    def __init__(self, address: str, port: int, rank: int, world_size: int) -> None:
        from torch import distributed

        self._group = distributed.ProcessGroupGloo(open_store(address, port, rank, world_size), rank, world_size)

    def broadcast(self, tensor: Any, src: int, stream: Any = None) -> None:
        self._group.broadcast(tensor, src).wait()


def open_store(address: str, port: int, rank: int, world_size: int) -> Any:
    """A rendezvous store that listens on `address` alone. Left to itself, torch listens on every interface."""
    from torch import distributed

    listener = socket.create_server((address, port)).detach() if rank == 0 else None
    return distributed.TCPStore(
        address, port, world_size, is_master=rank == 0, timeout=_TIMEOUT, master_listen_fd=listener
    )
