import json
import re
import shutil

import pytest

from rubric_rm.data import prepare
from rubric_rm.training import train


def warnings_of(recipe, model, data, tmp_path, *flags):
    said = []
    train(recipe, model=model, data=data, out=tmp_path / "run", flags=flags, dry_run=True, notify=said.append)
    return [
        line for line in said if line.startswith("Warning") and not re.search("rollout|No checkpoint|No eval", line)
    ]


@pytest.mark.parametrize(("column", "warned"), [({}, True), ({"rubric": "Is friendly."}, False)])
def test_rl_on_templated_rubrics(column, warned, tiny_model, tmp_path):
    rows = [{"prompt": f"Greet guest {n}", "chosen": "Hello.", "rejected": "Go.", **column} for n in range(16)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    data = prepare(tmp_path / "pairs.json", tmp_path / "data", format="shared-rubric-compact", validation=0).out
    assert ["are templated" in line for line in warnings_of("demo_grpo", tiny_model, data, tmp_path)] == [True] * warned


def test_a_template_that_removes_the_targets_reasoning(tiny_model, tmp_path):
    target = [{"role": "assistant", "content": "<think>\nIt is kinder.\n</think>\n\nA"}]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps([{"context_messages": [{"role": "user", "content": "Hi"}], "target": target}] * 16))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    assert warnings_of("sft_traces", model, data, tmp_path) == []
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    (warning,) = warnings_of("sft_traces", model, data, tmp_path)
    assert "removes the targets' <think> blocks" in warning
    keeps_them = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert warnings_of("sft_traces", model, data, tmp_path, "--data.tokenizer_chat_template", keeps_them) == []
