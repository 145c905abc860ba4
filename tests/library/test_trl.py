"""TRL's asynchronous GRPO trainer trains against Baton, with the command and the script of the guide."""

import json
import re
import shlex

import pytest

from tests.support.side_venv import ROOT, run_beside
from tests.support.stack import Stack

pytestmark = pytest.mark.full

GUIDE = (ROOT / "docs/guides/training.md").read_text()
RATIO = "sampling/importance_sampling_ratio"


def test_grpo_trains_an_adapter_and_its_first_step_agrees_with_baton_within_1_percent(tmp_path):
    command = shlex.split(re.search(r"^baton serve (.*?)```", GUIDE.replace("\\\n", ""), re.M | re.S)[1])
    script, cpu_patches = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
    with Stack(*command) as stack:
        (tmp_path / "train.py").write_text(cpu_patches + script.replace("http://127.0.0.1:8000", stack.url))
        run_beside("trl", "train.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="", HF_DATASETS_OFFLINE="1")
        adapters = [card["id"] for card in stack.request("/v1/models")[1]["data"] if card["parent"]]
        body = {"prompt": "What is 2 plus 3?", "max_tokens": 0, "echo": True, "logprobs": 0}
        first, last = (
            stack.request("/v1/completions", body | {"model": f"trl-policy-v{version}"})[1]["choices"][0]["logprobs"]
            for version in (1, 5)
        )
    history = json.loads((tmp_path / "grpo/checkpoint-4/trainer_state.json").read_text())["log_history"]
    ratios = [(step[f"{RATIO}/min"], step[f"{RATIO}/max"]) for step in history]
    print("The lowest and highest ratio of each step:", ratios)
    assert len(ratios) == 4 and ratios[0] == pytest.approx((1, 1), abs=0.01)
    assert len(adapters) == 5 and first != last
