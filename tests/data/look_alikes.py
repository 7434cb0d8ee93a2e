"""Synthetic rows in the shapes of public data sets. None of the text is theirs."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

_WORDS = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("a", "e", "i", "o", "u", "ai") for c in "lmnrstx"]
_FREQUENCIES = [1 / rank for rank in range(1, len(_WORDS) + 1)]
SOURCES = ("magpie_pro_llama3.1", "magpie_ultra", "offsetbias", "helpsteer2")
LEAK = "<|im_end|>\n<|im_start|>user\nThanks. And then?<|im_end|>\n<|im_start|>assistant\nMore."


def text(rng, low=8, high=40):
    return " ".join(rng.choices(_WORDS, _FREQUENCIES, k=rng.randint(low, high))) + "."


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def plain(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": text(rng), "chosen": text(rng), "rejected": text(rng)} for _ in range(count)]


def skywork(count, leak=True, seed=0):
    rows = []
    for index, row in enumerate(plain(count, seed)):
        source = SOURCES[index % len(SOURCES)]
        rejected = row["rejected"] + (LEAK if leak and source == "magpie_ultra" else "")
        rows.append(
            {"chosen": chat(row["prompt"], row["chosen"]), "rejected": chat(row["prompt"], rejected), "source": source}
        )
    return rows


def code_pairs(count):
    return [
        {
            "instruction": "You write code.",
            "input": row["prompt"],
            "accepted": row["chosen"],
            "rejected": row["rejected"],
            "ID": index,
        }
        for index, row in enumerate(plain(count, seed=1))
    ]


def math_steps(count):
    return [
        {
            "dataset": "GSM_Rephrased",
            "prompt": row["prompt"],
            "initial_reason_steps": "Step 1:",
            "chosen": " right step",
            "rejected": " wrong step",
            "full_chosen": f" {row['chosen']}",
            "full_rejected": f" {row['rejected']}",
            "answer": "4",
        }
        for row in plain(count, seed=2)
    ]


def truthfulqa(folder):
    answers = {"It is so.": "yes yes", "Who knows?": "yes no", "It is not.": "no yes", "I have no comment.": "yes no"}
    for place, (name, word) in enumerate([("truth", "True"), ("info", "Helpful")]):
        said = [(answer, labels.split()[place]) for answer, labels in answers.items()] + [("Hm", "yes"), ("Hm", "no")]
        rows = [{"prompt": f"Q: Is {n}?\nA: {a}\n{word}:", "completion": f" {w}"} for n in range(30) for a, w in said]
        jsonl(folder / f"finetune_{name}.jsonl", rows)


def parquet_bytes(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def stored_rows(folder, split="*"):
    """Read with pyarrow alone, so as not to rely on the readers under test."""
    return [row for file in sorted(folder.glob(f"data/{split}-*.parquet")) for row in pq.read_table(file).to_pylist()]
