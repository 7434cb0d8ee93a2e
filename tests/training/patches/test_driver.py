"""The tokenizer that OpenRLHF's sample generator sends along with each prompt, and the rows that DPO reads."""

from types import SimpleNamespace

import pyarrow.parquet
import ray
from transformers import AutoTokenizer

from rubric_rm.data import prepare
from rubric_rm.training.patches.driver import send_tokenizer_once, with_calls_as_text
from tests.store.files import write_rows


def test_an_engine_unpickles_the_tokenizer_once(tiny_model, monkeypatch):
    """Pickled bytes stand for Ray's object store, from which each call loads its arguments anew."""
    monkeypatch.setattr(ray, "put", ray.cloudpickle.dumps)
    generator, tokenizer = SimpleNamespace(), AutoTokenizer.from_pretrained(tiny_model, padding_side="left")
    send_tokenizer_once(lambda given: setattr(generator, "tokenizer", given), generator, (tokenizer,), {})
    first, second = (ray.cloudpickle.loads(generator.tokenizer) for _ in range(2))
    assert first is second is not tokenizer
    assert first.padding_side == "left" and first("Hello, friend.") == tokenizer("Hello, friend.")


def test_dpo_trains_on_a_prepared_responses_tool_calls(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"n": 2}'}}
    chosen = [{"role": "assistant", "content": "I will add.", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    rows = [{"prompt": "2 + 2?", "chosen": [*chosen, {"role": "assistant", "content": "4."}], "rejected": "5."}]
    out = prepare(write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "data", validation=0).out
    (row,) = pyarrow.parquet.read_table(next(out.glob("data/*"))).to_pylist()
    turns = with_calls_as_text(lambda row: row["chosen"], None, (row,), {})
    assert [(turn["role"], turn["content"]) for turn in turns] == [
        ("assistant", 'I will add.\nTool call: add({"n": 2})'),
        ("tool", "4"),
        ("assistant", "4."),
    ]
