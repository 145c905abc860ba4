"""Model folders that hold only a tokenizer, one for each kind of file, and texts that try them."""

import json
import random
import shutil
from functools import cache
from importlib.resources import files
from pathlib import Path

from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer
from tests.support.checkpoints import SMOL

# The real tokenizers that mistral-common ships, and the name that each has in a checkpoint.
MISTRAL = {
    "v1": ("tokenizer.model.v1", "tokenizer.model.v1"),
    "v2": ("mistral_instruct_tokenizer_240216.model.v2", "tokenizer.model.v2"),
    "v3": ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "v7": ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
    "v7m1": ("mistral_instruct_tokenizer_241114.model.v7m1", "tokenizer.model.v7m1"),
    "tekken": ("tekken_240718.json", "tekken.json"),
    "tekken_images": ("tekken_240911.json", "tekken.json"),
}
FRAGMENTS = [
    "the",
    " quick",
    "  ",
    " ",
    "\n",
    "\n\n",
    "\t",
    "1",
    " 2024",
    "'s",
    "é",
    "e\u0301",
    "🦊",
    "日本語",
    "𒀱",
    ".",
    "<",
]


def random_text(rng: random.Random, extra=()):
    return "".join(rng.choices([*FRAGMENTS, *extra], k=rng.randint(1, 14)))


def new_folder(path, model_type="llama", **tokenizer_config):
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps({"model_type": model_type}))
    if tokenizer_config:
        (path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return path


@cache
def smollm_path():
    return open_model(ModelSettings(SMOL)).path


def smollm_folder(path, model_type="llama", **changes):
    """SmolLM2's byte-level tokenizer, with changes to its tokenizer_config.json."""
    config = json.loads((smollm_path() / "tokenizer_config.json").read_text())
    path = new_folder(path, model_type, **config | changes)
    shutil.copyfile(smollm_path() / "tokenizer.json", path / "tokenizer.json")
    return path


def sentencepiece_folder(path, **changes):
    """A Llama 2 style folder that has only a tokenizer.model."""
    path = new_folder(path, **{"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | changes)
    shutil.copyfile(mistral_file("v1"), path / "tokenizer.model")
    return path


def mistral_file(version):
    return Path(str(files("mistral_common") / "data" / MISTRAL[version][0]))


def mistral_folder(path, version):
    path = new_folder(path, "mistral")
    shutil.copyfile(mistral_file(version), path / MISTRAL[version][1])
    return path


def open_folder(path, **settings):
    return open_model(ModelSettings(str(path), **settings))


def tokenizer_of(path, **settings):
    return load_tokenizer(open_folder(path, **settings))
