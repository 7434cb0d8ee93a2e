"""A vision-language model's processor: loading it, and giving it a chat with images."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from inspect import signature
from typing import Any

from rubric_rm.core.images import open_image
from rubric_rm.core.pair import IMAGE_MARKER

_NOT_ABOUT_IMAGES = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def sees_images(model: str, **options: Any) -> bool:
    """The test that OpenRLHF makes. A folder with a tokenizer alone, or an adapter, does not pass it."""
    from transformers import AutoConfig

    try:
        return hasattr(AutoConfig.from_pretrained(model, **options), "vision_config")
    except (OSError, ValueError):
        return False


def load_tokenizer(model: str, **options: Any) -> Any:
    """The model's tokenizer, or its processor if it sees images."""
    import transformers

    if not sees_images(model, **options):
        return transformers.AutoTokenizer.from_pretrained(model, **options)
    do_without_torchvision()
    processor = transformers.AutoProcessor.from_pretrained(model, **options)
    if hasattr(processor, "tokenizer"):
        processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def is_processor(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "image_processor")


def text_side(tokenizer: Any) -> Any:
    return tokenizer.tokenizer if is_processor(tokenizer) else tokenizer


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def with_image_parts(messages: Sequence[Mapping[str, Any]], parts: Sequence[Any]) -> list[Mapping[str, Any]]:
    """The chat with its users' markers replaced by `parts`, in turn. Text is stripped around them, as OpenRLHF does."""
    waiting, chat = list(parts), []
    for message in messages:
        if waiting and message["role"] == "user" and IMAGE_MARKER in message["content"]:
            content = []
            for index, text in enumerate(message["content"].split(IMAGE_MARKER, len(waiting))):
                content += [waiting.pop(0)] if index else []
                content += [{"type": "text", "text": text.strip()}] if text.strip() else []
            message = {**message, "content": content}
        chat.append(message)
    return chat


def render_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]], images: int = 0, *, open_turn: bool) -> str:
    chat = with_image_parts(messages, [{"type": "image"}] * images)
    return str(tokenizer.apply_chat_template(list(map(dict, chat)), tokenize=False, add_generation_prompt=open_turn))


def process(processor: Any, prompt: str, images: Sequence[Any], kind: str = "pt") -> tuple[list[int], dict[str, Any]]:
    """The prompt's tokens with each placeholder expanded, and the model's inputs for the PIL `images`."""
    inputs = processor(text=[prompt], images=list(images), add_special_tokens=False, return_tensors=kind)
    return inputs["input_ids"][0].tolist(), {k: v for k, v in inputs.items() if k not in _NOT_ABOUT_IMAGES}


class ImageTokens:
    """How many tokens images add to a rendered prompt. That depends on their sizes alone, which are remembered."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._known: dict[tuple[int, int], int] = {}

    def count(self, uris: Sequence[str]) -> int:
        return sum(self._added_by(open_image(uri)) for uri in uris)

    def _added_by(self, image: Any) -> int:
        if image.size not in self._known:
            prompt = render_chat(self._processor, [{"role": "user", "content": IMAGE_MARKER}], 1, open_turn=False)
            plain = self._processor.tokenizer(prompt, add_special_tokens=False)["input_ids"]
            self._known[image.size] = len(process(self._processor, prompt, [image], "np")[0]) - len(plain)
        return self._known[image.size]


def merge_image_inputs(samples: Sequence[Any], device: Any) -> dict[str, Any]:
    """One batch from each sample's inputs, which are None for a sample without images, or lists of such.

    Models that cut an image into tiles get a different number for each shape, and take tiles of zeros as padding.
    """
    import torch

    columns: dict[str, list[Any]] = {}
    for sample in samples:
        for inputs in filter(None, sample if isinstance(sample, list) else [sample]):
            for name, value in inputs.items():
                columns.setdefault(name, []).append(torch.as_tensor(value))
    merged = {}
    for name, tensors in columns.items():
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        for index, tensor in enumerate(tensors):
            if list(tensor.shape[1:]) != shape:
                tensors[index] = tensor.new_zeros(len(tensor), *shape)
                tensors[index][tuple(map(slice, tensor.shape))] = tensor
        merged[name] = torch.cat(tensors).to(device)
    return merged


def with_token_types(model: Any, tokens: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs`, and which tokens are an image's. M-RoPE places them by that, and Gemma lets them see one another."""
    name = "mm_token_type_ids" if "image_grid_thw" in inputs else "token_type_ids"
    if not inputs or name not in signature(model.forward).parameters:
        return dict(inputs)
    return {**inputs, name: (tokens == model.config.image_token_id).int()}


@cache
def do_without_torchvision() -> None:
    """Let `AutoProcessor` load where there is no torchvision, which does not import beside a CPU build of torch.

    It then takes the Pillow version of an image processor, and leaves out the one for video.
    """
    if find_spec("torchvision"):
        return
    from transformers import ProcessorMixin

    auto: Any = importlib.import_module("transformers.models.auto.image_processing_auto")
    find_class, attributes = auto.get_image_processor_class_from_name, ProcessorMixin.get_attributes.__func__

    def find_pillow_class(name: str) -> Any:
        # The package hides some of these behind torchvision, although their own modules do not need it.
        found = find_class(name)
        if getattr(found, "is_dummy", False) and name.endswith("Pil"):
            for kind, classes in auto.IMAGE_PROCESSOR_MAPPING_NAMES.items():
                module = f"transformers.models.{kind}.image_processing_pil_{kind}"
                if classes.get("pil") == name and find_spec(module.rpartition(".")[0]) and find_spec(module):
                    return getattr(importlib.import_module(module), name)
        return found

    auto.get_image_processor_class_from_name = find_pillow_class
    ProcessorMixin.get_attributes = classmethod(lambda cls: [a for a in attributes(cls) if a != "video_processor"])
