"""Pairs with images, from a user's file to the judge."""

import base64
import io
import json
import struct
import zlib

import datasets
import pytest
from PIL import Image

from rubric_rm import Judge, Pair, RubricRMError
from rubric_rm.core.images import open_image, read_images
from rubric_rm.data import prepare
from rubric_rm.data.distillation import distill
from rubric_rm.evaluation import evaluate, rescore
from rubric_rm.readers import Row, read_pairs
from rubric_rm.vision import load_tokenizer, process, render_chat
from tests.formats.examples import EVERY_FORMAT, chatml
from tests.scripted_server import ScriptedServer, judgment
from tests.serving.running import Served
from tests.tiny_vision_models import colour_pairs, data_uri, picture

RED, BLUE = picture("red"), picture("blue")
TEXTS = {"prompt": "Which colour?", "chosen": "red", "rejected": "blue"}


def read(tmp_path, *rows, options=""):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(read_pairs(f"{tmp_path / 'rows.jsonl'}{options}"))


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which colour?"}]}]


def sees_colour(call):
    image, text = call.body["messages"][-1]["content"]
    colour = "red" if open_image(image["image_url"]["url"]).getpixel((0, 0))[0] else "blue"
    return judgment("A" if f"[Response A]\n{colour}" in text["text"] else "B")


SPELLINGS = {
    "path": {**TEXTS, "image": "pictures/red.png"},
    "windows path": {**TEXTS, "Image Path": "pictures\\red.png"},
    "base64": {**TEXTS, "image": base64.encodebytes(RED).decode()},
    "list with a marker": {**TEXTS, "prompt": "<image>\nWhich colour?", "images": [data_uri(RED)]},
    "openai part": {**TEXTS, "prompt": asking({"type": "image_url", "image_url": {"url": data_uri(RED)}})},
    "qwen part": {**TEXTS, "prompt": asking({"type": "image", "image": "pictures/red.png"})},
    "trl placeholder": {**TEXTS, "prompt": asking({"type": "image", "text": None}), "images": ["pictures/red.png"]},
    "whole conversations": {
        side: [*asking({"type": "image", "image": data_uri(RED)}), {"role": "assistant", "content": TEXTS[side]}]
        for side in ("chosen", "rejected")
    },
}


@pytest.mark.parametrize("row", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_pair(row, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/red.png").write_bytes(RED)
    assert read(tmp_path, row)[0].pair == Pair.of("<image>\nWhich colour?", "red", "blue", "A", images=[RED])


def huge_header():
    chunk = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    return RED[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + RED[33:]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"image": "gone.png"}, "missing_image"),
        ({"image": None}, "missing_image"),
        ({"image": "https://example.com/red.png"}, "missing_image"),
        ({"image": data_uri(RED[:60])}, "corrupt_image"),
        ({"image": data_uri(b"%!PS-Adobe-3.0 EPSF-3.0")}, "corrupt_image"),
        ({"image": data_uri(huge_header())}, "image_too_large"),
        ({"images": [data_uri(RED)] * 17}, "too_many_images"),
        ({"prompt": asking({"type": "image"})}, "missing_image"),
        ({"prompt": "<image> or <image>?", "images": [data_uri(RED)]}, "missing_image"),
        ({"chosen": [{"role": "assistant", "content": [{"type": "image", "image": data_uri(RED)}]}]}, "not_text"),
    ],
)
def test_a_bad_image_rejects_its_row_alone(fields, reason, tmp_path):
    good, bad = read(tmp_path, {**TEXTS, "image": data_uri(RED)}, {**TEXTS, **fields})
    assert isinstance(good, Row) and (bad.reason, bad.place[-6:]) == (reason, "line 2")


def test_text_rows_may_stand_beside_them_and_may_mention_the_marker(tmp_path):
    rows = read(tmp_path, {**TEXTS, "images": [data_uri(RED)]}, {**TEXTS, "prompt": "What is <image>?", "images": []})
    assert [len(row.pair.images) for row in rows] == [1, 0]


def test_images_are_turned_flattened_and_scaled(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(turned := io.BytesIO(), "JPEG", exif=exif)
    sideways, clear = map(open_image, read_images([turned.getvalue(), Image.new("RGBA", (4, 4))]))
    assert sideways.size == (20, 40) and clear.getpixel((0, 0)) == (255, 255, 255)
    (row,) = read(tmp_path, {**TEXTS, "image": data_uri(picture("red", (400, 100)))}, options="::max_pixels=10000")
    assert open_image(row.pair.images[0]).size == (200, 50)


@pytest.mark.parametrize("saved_as", ["parquet", "folder"])
def test_rlaif_v_and_vl_rewardbench_layouts(saved_as, tmp_path):
    cells = [{"bytes": content, "path": None} for content in (RED, BLUE, RED[:50])]
    layouts = {
        "rlaif": {
            "question": ["Which colour?"] * 3,
            "chosen": ["red", "blue", "red"],
            "rejected": ["blue", "red", "x"],
        },
        "bench": {
            "query": ["Which colour?"] * 3,
            "response": [["red", "blue"]] * 3,
            "human_ranking": [[0, 1], [1, 0], [0, 1]],
        },
    }
    for name, columns in layouts.items():
        rows = datasets.Dataset.from_dict({**columns, "image": cells, "image_path": ["coco/gone.jpg"] * 3})
        rows, path = rows.cast_column("image", datasets.Image()), tmp_path / name
        rows.to_parquet(path) if saved_as == "parquet" else rows.save_to_disk(path)
        summary = prepare(path, tmp_path / f"{name}-out", validation=0)
        assert (summary.pairs, summary.dropped, summary.audit["near_duplicates"]) == (2, {"corrupt_image": 1}, 0)
        written = datasets.load_dataset(str(summary.out))["train"]
        winners = {row["images"][0]: row["chosen"][0]["content"] for row in written}
        assert winners == {data_uri(RED): "red", data_uri(BLUE): "blue"}
        assert prepare(summary.out, tmp_path / f"{name}-again", validation=0).fingerprint == summary.fingerprint


@pytest.mark.parametrize("format", EVERY_FORMAT.values(), ids=EVERY_FORMAT)
def test_each_image_has_one_marker_whatever_the_responses_say(format):
    prompt = chatml(format, Pair.of("Is <image> like <image>?", "<image>", "<|image_pad|>", images=[RED, BLUE]))
    assert prompt.count("<image>") == 2 and "<|image_pad|>" not in prompt and "Is (image 1) like (image 2)?" in prompt


def test_prepare_counts_the_tokens_that_images_take(vision_model, tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(list(colour_pairs(3))))
    summary = prepare(tmp_path / "pairs.json", tmp_path / "out", tokenizer=vision_model, validation=0)
    processor, lengths = load_tokenizer(str(vision_model)), []
    for row in datasets.load_dataset(str(summary.out))["train"]:
        prompt = render_chat(processor, row["context_messages"], 1, open_turn=True)
        lengths.append(len(process(processor, prompt, [open_image(row["images"][0])])[0]))
    assert summary.audit["tokens"]["max"] == max(lengths) > min(lengths)


def test_eval_and_distill_show_a_server_each_rows_image(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(list(colour_pairs(6))))
    with ScriptedServer(sees_colour) as server, Judge.load(server.url, cache=tmp_path / "cache") as judge:
        summary = evaluate(tmp_path / "pairs.json", judge, tmp_path / "eval")
        assert distill(tmp_path / "pairs.json", judge, tmp_path / "traces").kept["blind"] == 6
    assert (summary.score, summary.items, summary.prompts, len(server.calls)) == (100, 6, 6, 12)
    assert rescore(tmp_path / "eval") == summary
    assert all(row.pair.images for row in read_pairs(str(tmp_path / "traces")))


def test_a_local_judge_sees_the_image_in_any_batch(vision_model, tiny_model):
    import asyncio

    import torch

    pairs = [Pair.of("?", "a", "b", images=images) for images in ([RED], [BLUE], [picture("red", (32, 16)), BLUE], [])]

    async def logits(judge, pairs):
        rows = []
        hook = judge.client._engine.lm_head.register_forward_hook(lambda _, __, output: rows.extend(output[:, -1]))
        await asyncio.gather(*map(judge.ask, pairs))
        hook.remove()
        return torch.stack(rows)

    with Judge.load(vision_model, format="rubric-compact", max_new_tokens=1) as judge:
        judge.client.load()
        together = asyncio.run(logits(judge, pairs))
        alone = torch.cat([asyncio.run(logits(judge, [pair])) for pair in pairs])
    # The red and the blue pair have the same tokens, so only their pixels can set them apart.
    assert (alone[0] - alone[1]).abs().max() > 1e-4
    assert ((alone[:, None] - together).abs().amax(-1) < 1e-5).sum(1).tolist() == [1] * len(pairs)
    with Judge.load(tiny_model) as judge, pytest.raises(RubricRMError, match="cannot see images"):
        judge.compare("?", "a", "b", images=[RED])


def test_the_server_takes_inline_images_only(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)

    def body(url):
        responses = [{"output": [{"type": "message", "content": text}]} for text in ("red", "blue")]
        return {"conversation_history": asking({"type": "input_image", "image_url": url}), "response_objs": responses}

    with ScriptedServer(sees_colour) as judge, Served(judge.url, tmp_path, format="rubric") as served:
        assert [served.call("/compare", body(data_uri(image)))[1]["rewards"] for image in (RED, BLUE)] == [
            [5, 1],
            [1, 5],
        ]
        for url in (str(tmp_path / "red.png"), f"file://{tmp_path}/red.png", f"{judge.url}/models", data_uri(b"no")):
            status, reply = served.call("/compare", body(url))
            assert status == 422 and "image" in reply["error"]
        assert len(judge.calls) == 4
