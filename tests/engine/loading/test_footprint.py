"""Loading takes little more memory than the weights, leaves no file mapped, and does without transformers."""

import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.rewrites import shard

PROGRAM = """
import json, re, sys, torch
from pathlib import Path
from baton_engine.kernels import create_kernels
from baton_engine.loading import LoadOptions, load_model
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings

def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def load(path):
    return load_model(open_model(ModelSettings(path)), kernels, LoadOptions())

kernels = create_kernels("cpu")
load(sys.argv[1])  # so that the kernels are compiled before anything is measured
before = status("VmRSS")
model = load(sys.argv[2])
mapped = sys.argv[2] in Path("/proc/self/maps").read_text()
print(json.dumps([status("VmHWM") - before, mapped, "transformers" in sys.modules]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("torch_files", [False, pytest.param(True, marks=pytest.mark.full)])
def test_peak_memory_is_close_to_the_weights(tiny_model, tmp_path, torch_files):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 24, "vocab_size": 50000}
    shard(tiny_checkpoint(tmp_path, tie_word_embeddings=True, **sizes), 1, torch_files)
    weights = max(file.stat().st_size for file in tmp_path.iterdir())
    output = subprocess.run([sys.executable, "-c", PROGRAM, tiny_model, tmp_path], stdout=subprocess.PIPE, check=True)
    peak, mapped, imported_transformers = json.loads(output.stdout)
    assert peak < 1.15 * weights
    assert not mapped
    assert not imported_transformers
