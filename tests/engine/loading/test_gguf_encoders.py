"""A GGUF file that embeds or classifies gives the numbers of the checkpoint that it was made from."""

import gguf
import pytest
import torch

from baton_shared.errors import StartupError
from baton_shared.messages.pooling import EncodedInput
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support import llama_cpp
from tests.support.encoder_checkpoints import CONTEXT, add_steps, dense, tiny_encoder
from tests.support.engines import Engine
from tests.support.gguf_files import GgufModel
from tests.support.models import random_ids
from tests.support.rewrites import edit_json, tensors_of

INPUTS = [EncodedInput(random_ids(length)) for length in (5, 40)]
BERT_KEYS = {"block_count": 3, "context_length": CONTEXT, "embedding_length": 48, "feed_forward_length": 80}
BERT_KEYS |= {"attention.head_count": 4, "attention.layer_norm_epsilon": 1e-12, "attention.causal": False}
NOMIC_KEYS = {
    "n_positions": 8192,
    "max_trained_positions": 2048,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
}
NOMIC_KEYS |= {"n_embd": 48, "n_inner": 80, "n_head": 4, "n_layer": 3, "rotary_emb_fraction": 1.0}
NOMIC_KEYS |= dict.fromkeys(
    ["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"], False
)


def assert_same_outputs(file, folder):
    torch.testing.assert_close(Engine(file).embed(INPUTS), Engine(folder).embed(INPUTS), atol=1e-4, rtol=1e-4)


def test_a_bert_file_pools_as_its_key_says(tmp_path):
    tiny_encoder(tmp_path, type_vocab_size=1)
    add_steps(tmp_path, {"pooling_mode": "cls"})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 3)
    kept = {name: tensor.squeeze().numpy() for name, tensor in tensors_of(tmp_path).items() if "pooler" not in name}
    tensors = {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in kept.items()}
    model = GgufModel(
        "bert", {f"bert.{key}": value for key, value in (BERT_KEYS | {"pooling_type": 2}).items()}, tensors
    )
    file = model.write(tmp_path / "files" / "cls.gguf")
    assert_same_outputs(file, tmp_path)
    assert open_model(ModelSettings(str(file))).pooling.activation == "normalize"

    without_pooler = model.changed(tensors={"cls.output.weight": tensors["token_types.weight"]})
    with pytest.raises(StartupError, match="lacks a layer of its classifier"):
        Engine(without_pooler.write(tmp_path / "files" / "reranker.gguf"))


@pytest.mark.full
@pytest.mark.skipif(not llama_cpp.SOURCE, reason="needs LLAMA_CPP_SOURCE")
def test_what_llama_cpps_converter_writes_gives_the_same_outputs(tmp_path):
    embedders = {name: tmp_path / name for name in ("bert", "xlm-roberta", "modernbert", "nomic_bert", "qwen3")}
    classifiers = {name: tmp_path / f"{name}-classifier" for name in ("distilbert", "xlm-roberta", "modernbert")}
    for model_type, path in embedders.items():
        tiny_encoder(path, model_type, "ForCausalLM" if model_type == "qwen3" else "")
        add_steps(path, {"pooling_mode": "lasttoken" if model_type == "qwen3" else "mean"})
    edit_json(embedders["nomic_bert"] / "config.json", **NOMIC_KEYS)
    for model_type, path in classifiers.items():
        tiny_encoder(path, model_type, "ForSequenceClassification", num_labels=1)
    gemma = tmp_path / "gemma"
    tiny_encoder(gemma, "gemma3_text", num_hidden_layers=7, sliding_window_pattern=6)
    add_steps(gemma, {"pooling_mode": "mean"}, dense(48, 64), dense(64, 48))
    folders = [*embedders.values(), *classifiers.values(), gemma]
    llama_cpp.convert_tiny(folders)
    for folder in folders:
        assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
        assert_same_outputs(folder / "model.gguf", folder)
