"""gpt-oss and the families with latent attention load in the quantized forms that their makers publish."""

import json
from math import prod

import pytest
import torch

from baton_cli import check
from baton_engine.kernels.reference import ReferenceKernels
from baton_shared.errors import StartupError
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.families import write_case
from tests.support.family_checkpoints import family_checkpoint
from tests.support.models import CPU_BACKENDS, load, logits_of, random_ids, transformers_model
from tests.support.packed_checkpoints import pack_checkpoint
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_fp8, save_tensors, tensors_of

IDS = random_ids(34)
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def assert_loads_as(path, twin, backends=("reference",)):
    expected = logits_of(transformers_model(twin), IDS)
    for backend in backends:
        model = load(path, backend)
        model.assert_close(model.logits(IDS, 7), expected)


def test_gpt_oss_keeps_its_square_experts_in_mxfp4(tmp_path, monkeypatch):
    path = write_case(tmp_path / "model", "gpt-oss-square")
    twin = pack_checkpoint(path, "mxfp4-blocks", matching="experts", transposed=True)
    tensors = tensors_of(path)
    # Unlike its 16-bit stacks, the published blocks and scales have the outputs first.
    edit_tensors(path, {name: tensor.mT for name, tensor in tensors.items() if name.endswith("_scales")})
    assert tensors_of(path)["model.layers.0.mlp.experts.gate_up_proj_scales"].shape == (5, 128, 2)
    assert tensors["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (5, 128, 2, 16)
    bits, group = [], ReferenceKernels.group_experts
    monkeypatch.setattr(ReferenceKernels, "group_experts", lambda *x: bits.append(x[1][0].encoding.bits) or group(*x))
    assert_loads_as(path, twin)
    assert bits == [4] * 4


def test_gpt_oss_with_another_limit_on_its_activation_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"swiglu_limit is 10\.0"):
        load(family_checkpoint(tmp_path, "gpt_oss", swiglu_limit=10.0))


def test_deepseek_in_fp8_blocks_that_cut_across_heads_and_with_a_prediction_head(tmp_path):
    path = family_checkpoint(tmp_path / "model", "deepseek_v3")
    twin = copy_of(path, tmp_path / "twin")
    save_tensors(twin, make_fp8(path, (16, 24), "weight_scale_inv"))
    edit_json(path / "config.json", quantization_config=FP8_BLOCKS | {"weight_block_size": [16, 24]})
    edit_tensors(path, {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert tensors_of(path)["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].dtype == torch.float8_e4m3fn
    assert_loads_as(path, twin, CPU_BACKENDS)


@pytest.mark.parametrize("kind", ["w4a16", "awq", "gptq-act-order", "nvfp4"])
def test_latent_attention_in_4_bits(tmp_path, kind):
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "moe_intermediate_size": 32}
    path = family_checkpoint(tmp_path / "model", "glm4_moe_lite", **sizes)
    assert_loads_as(path, pack_checkpoint(path, kind))


def test_mistral_small_4_with_stacked_fp8_experts_beside_its_tower(tmp_path):
    path = write_case(tmp_path / "model", "mistral-small-4")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors_of(path))
    assert_loads_as(path, pack_checkpoint(path, "modelopt-fp8", matching="language_model"))


def test_kimi_k2_5_under_its_published_names(tmp_path):
    twin = family_checkpoint(tmp_path / "twin", "kimi_k25")
    path, old, new = copy_of(twin, tmp_path / "model"), "language_model.model.blocks", "language_model.model.layers"
    save_tensors(path, {name.replace(old, new): tensor for name, tensor in tensors_of(twin).items()})
    assert_loads_as(path, twin)


def deepseek_v3_tensors():
    """The name, type and shape of every tensor, with the layer that predicts a further token."""

    def linear(name, outputs, inputs):
        yield f"{name}.weight", "F8_E4M3", (outputs, inputs)
        yield f"{name}.weight_scale_inv", "F32", (-(-outputs // 128), -(-inputs // 128))

    def mlp(name, width):
        for projection, *shape in [("gate", width, 7168), ("up", width, 7168), ("down", 7168, width)]:
            yield from linear(f"{name}.{projection}_proj", *shape)

    def plain(prefix, **shapes):
        yield from ((f"{prefix}{name}.weight", "BF16", shape) for name, shape in shapes.items())

    table, hidden = (129280, 7168), (7168,)
    for index in range(62):
        layer = f"model.layers.{index}."
        yield from plain(layer, input_layernorm=hidden, post_attention_layernorm=hidden)
        yield from plain(f"{layer}self_attn.", q_a_layernorm=(1536,), kv_a_layernorm=(512,))
        for name, *shape in [
            ("q_a_proj", 1536, 7168),
            ("q_b_proj", 24576, 1536),
            ("kv_a_proj_with_mqa", 576, 7168),
            ("kv_b_proj", 32768, 512),
            ("o_proj", 7168, 16384),
        ]:
            yield from linear(f"{layer}self_attn.{name}", *shape)
        if index < 3:
            yield from mlp(f"{layer}mlp", 18432)
            continue
        yield from plain(f"{layer}mlp.", gate=(256, 7168))
        yield f"{layer}mlp.gate.e_score_correction_bias", "F32", (256,)
        for expert in ["shared_experts", *(f"experts.{each}" for each in range(256))]:
            yield from mlp(f"{layer}mlp.{expert}", 2048)
    yield from plain("model.layers.61.", embed_tokens=table, enorm=hidden, hnorm=hidden, eh_proj=(7168, 14336))
    yield from plain("model.layers.61.shared_head.", norm=hidden, head=table)
    yield from plain("model.", embed_tokens=table, norm=hidden)
    yield from plain("", lm_head=table)


def write_without_data(path, tensors, count):
    """Shards whose data is a hole in the file, which takes no room on the disk."""
    for index in range(count):
        header, end = {}, 0
        for name, dtype, shape in tensors[index::count]:
            start, end = end, end + prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (path / f"model-{index + 1:05}-of-{count:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)


def write_deepseek_v3(path):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
    config = {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "rope_scaling": yarn}
    config |= {"num_nextn_predict_layers": 1, "quantization_config": FP8_BLOCKS | {"weight_block_size": [128, 128]}}
    write_json(path / "config.json", config)
    write_tokenizer(path)
    write_without_data(path, list(deepseek_v3_tensors()), 163)


@pytest.mark.full
def test_check_accounts_for_all_of_deepseek_v3_and_for_69_kib_of_cache_a_token(tmp_path, monkeypatch, capsys):
    write_deepseek_v3(tmp_path)
    for name, value in {"MODEL": str(tmp_path), "DEVICE": "cpu", "MAX_MODEL_LEN": "10000"}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    monkeypatch.setattr("baton_engine.inspection.free_memory", lambda: 10**12)
    check.run()
    output = capsys.readouterr().out
    assert "671,026.4 million parameters in 61 layers" in output
    assert "all 91991 accounted for" in output
    assert f"{10000 * 61 * 576 * 2 / 1e6:.1f} MB of KV" in output
