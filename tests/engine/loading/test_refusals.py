"""What cannot be loaded rightly is refused, in a sentence that names the cause."""

import fractions
import re

import pytest
import torch

from baton_engine.loading import LoadOptions
from baton_shared.errors import StartupError
from tests.support.families import write_case
from tests.support.models import load
from tests.support.rewrites import edit_json, edit_tensors, make_fp8, make_native, save_tensors, shard, tensors_of

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0000\nsize 123456\n"
UP = "model.layers.1.mlp.up_proj"


def assert_refused(path, message, **options):
    with pytest.raises(StartupError, match=message) as refusal:
        load(path, **options)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": None}, rf"lacks {UP}\.weight.*incomplete"),
        ({"lm_head.weight": None}, "lacks lm_head.weight.*tie_word_embeddings"),
        ({f"{UP}.bias": torch.ones(96)}, rf"no place for {UP}\.bias.*another model"),
        ({"score.weight": torch.ones(2, 64), "lm_head.weight": None}, "score.weight.*classifier"),
        ({f"{UP}.lora_A.weight": torch.ones(2, 64)}, "lora_A.*--lora-modules"),
        ({f"{UP}.qweight": torch.ones(2, 64), f"{UP}.weight": None}, "qweight.*quantized"),
        ({f"{UP}.weight": torch.ones(64, 96)}, rf"{UP}\.weight is \[64, 96\], where the config implies \[96, 64\]"),
        ({f"{UP}.weight": torch.ones(0)}, "sharded training run"),
        ({"model.embed_tokens.weight": torch.ones(322, 64)}, '"vocab_size": 322'),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "model.norm.weight.*NaN"),
    ],
)
def test_every_tensor_is_accounted_for(path, changes, message):
    edit_tensors(path, changes)
    assert_refused(path, message)


def test_names_from_a_training_wrapper_are_explained(path):
    save_tensors(path, {f"_orig_mod.{name}": tensor for name, tensor in tensors_of(path).items()})
    assert_refused(path, "_orig_mod.* and 18 more.*training wrapper")


@pytest.mark.parametrize("torch_files", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "00002-of-00003.* truncated"),
        (lambda data: data[:30], "00002-of-00003.* truncated"),
        (lambda data: b"", "00002-of-00003.* truncated"),
        (lambda data: POINTER, "00002-of-00003.* Git LFS pointer.*git lfs pull"),
        (
            lambda data: b"<!DOCTYPE html><title>Sign in</title>",
            "00002-of-00003.*(not a safetensors|other than weights)",
        ),
        (lambda data: data[:40] + bytes(200) + data[240:], "00002-of-00003.*(damaged|other than weights)"),
        (None, r"lacks \w+-00002-of-00003"),
    ],
)
def test_damaged_weight_file_is_named(path, torch_files, damage, message):
    shard(path, torch_files=torch_files)
    (file,) = path.glob("*00002-of*")
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert_refused(path, message)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_download_that_ends_in_zeros_is_served_with_a_warning_that_names_the_matrices(path, caplog, fp8):
    if fp8:
        make_fp8(path)
    load(path)
    assert not caplog.text
    file = path / "model.safetensors"
    data = file.read_bytes()
    kept = len(data) - 15_000 if fp8 else len(data) // 2
    file.write_bytes(data[:kept].ljust(len(data), b"\0"))
    load(path)
    assert re.search(r"zero in model\.layers\.\d\.\S+_proj\.weight.* of model\.safetensors.*download", caplog.text)


def test_torch_file_that_needs_code_is_not_run(path):
    torch.save(tensors_of(path) | {"extra": fractions.Fraction(1, 3)}, path / "pytorch_model.bin")
    assert_refused(path, "never runs code", load_format="pt")


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"model_type": "no_such_type"}, "'no_such_type', which is neither one of Baton's families nor"),
        ("llama", {"rope_scaling": {"type": "xpos", "factor": 2}}, 'rope_scaling.rope_type is "xpos"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling lacks its factor"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is true"),
        ("llama", {"sliding_window": 16}, "sliding_window is 16"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"hidden_size": "large"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 1}, "no place for model.layers.1"),
        ("mistral", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention.*layer_types"),
        ("llama", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("llama", {"attention_multiplier": 1}, "attention_multiplier is 1"),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("mistral3", {"is_causal": False}, "is_causal is false"),
        ("qwen3", {"n_routed_experts": 8}, "n_routed_experts is 8"),
        ("granite", {"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ("granitemoehybrid", {"num_local_experts": 8}, r"router.* is \[6, 64\], where the config implies \[8, 64\]"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "layer_types lists 2 layers of 3"),
        ("gemma2", {"embedding_multiplier": 12}, "embedding_multiplier is 12"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "'all'.*use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers leaves a type of layer with no KV"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size.*per_layer_config"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "must each list 6 numbers"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers lists 1 layers of 2"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("mpt", {"attn_config": {"alibi": True, "prefix_lm": True}}, "attn_config.prefix_lm"),
        ("mpt", {"attn_config": {"rope": True}}, "attn_config.rope"),
        ("mpt", {"attn_config": {"sliding_window_size": 64}}, "attn_config.sliding_window_size"),
        ("mpt", {"ffn_config": {"ffn_type": "mptglu"}}, "ffn_config.ffn_type"),
    ],
)
def test_config_key_that_is_wrong_or_not_implemented_is_named(tmp_path, family, config, message):
    edit_json(write_case(tmp_path, family) / "config.json", **config)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"moe": {"num_experts": 8}}, "params.json sets moe"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling must have"),
        ({"causal": False}, "sets causal"),
        ({"hidden_dim": None}, "lacks hidden_dim"),
        ({"sliding_window": [8, 16]}, "sliding_window"),
        ({"quantization": {"qformat_weight": "int4"}}, "int4"),
    ],
)
def test_native_key_that_is_not_implemented_is_named(path, params, message):
    assert_refused(make_native(path, **params), message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"model_type": "llama",\n oops}', "config.json is not valid JSON.*line 3"),
        (b"", "config.json is not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b'{"name": "caf\xe9"}', "Save it as UTF-8"),
        (POINTER, "config.json is a Git LFS pointer"),
    ],
)
def test_damaged_config_is_named(path, content, message):
    (path / "config.json").write_bytes(content)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ([], "", "has no config.json or params.json"),
        (["model-Q4_K_M.gguf"], "", "Q4_K_M.gguf is truncated"),
        (["model-Q4_K_M.gguf"], "model-Q4_K_M.gguf", "Q4_K_M.gguf is truncated"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "LoRA adapter.*--lora-modules"),
        (["lora.safetensors", "params.json"], "", "LoRA adapter.*--lora-modules"),
        (["model.safetensors"], "model.safetensors", "is a file. Give the folder"),
        ([], "absent", "is not a folder"),
    ],
)
def test_path_that_is_no_model_is_explained(tmp_path, files, name, message):
    for file in files:
        (tmp_path / file).write_text("{}")
    assert_refused(tmp_path / name, message)


def test_flags_that_the_checkpoint_cannot_meet_are_named(path):
    assert_refused(path, "no weights for --load-format mistral.*pass safetensors", load_format="mistral")
    assert_refused(path, "has no params.json", config_format="mistral")
    assert_refused(path, "--max-model-len is 2049.* 2048", options=LoadOptions(max_model_len=2049))
