"""A checkpoint in a packed format gives the logits that transformers gives on the same weights, dequantized."""

import re
from functools import partial

import pytest
import torch

from baton_engine.inspection import EngineConfig, inspect
from baton_engine.loading import LoadOptions, load_model
from baton_engine.loading.estimate import weight_bytes
from baton_engine.models.sharding import Shard
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.families import FAMILY_CASES, case_params, write_case
from tests.support.models import kernels_for, load, logits_of, random_ids, transformers_model
from tests.support.packed_checkpoints import PACKED, gptq, pack_checkpoint
from tests.support.rewrites import compressed_tensors, edit_json, edit_tensors, save_tensors, tensors_of

IDS = random_ids()
UP = "model.layers.1.mlp.up_proj"


def assert_matches(path, twin, **settings):
    model = load(path, **settings)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(twin), IDS))


def inspected(path):
    """The inspection, and what `baton check` prints by topic."""
    findings = {}
    return inspect(open_model(ModelSettings(str(path))), EngineConfig(), findings.__setitem__), findings


def packed_weights(path, monkeypatch):
    """What the back end is given."""
    kernels, weights = kernels_for("reference"), []
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "pack", weights.append)
        load_model(open_model(ModelSettings(str(path))), kernels, LoadOptions())
    return weights


@pytest.mark.parametrize("kind", PACKED)
def test_format_matches_its_dequantized_weights(path, kind):
    assert_matches(path, pack_checkpoint(path, kind))


@pytest.mark.parametrize("kind", case_params(PACKED, quick=["awq", "gptq-act-order", "w8a8", "nvfp4", "mxfp4"]))
def test_the_cpu_back_end_holds_the_same_weights(path, monkeypatch, kind):
    """Its logits are a weak test here, since a tiny model magnifies the rounding of activations to 8 bits."""
    pack_checkpoint(path, kind)
    kernels = kernels_for("cpu")
    for weight in packed_weights(path, monkeypatch):
        if weight.encoding:
            rows, ids = torch.empty(weight.outputs, weight.inputs), torch.arange(weight.outputs, dtype=torch.int32)
            kernels.embed(rows, kernels.pack(weight), ids, first_id=0, add=False)
            torch.testing.assert_close(rows, weight.dequantize())


@pytest.mark.parametrize("kind", ["awq", "gptq", "gptq-act-order", "w4a16", "w8a8", "nvfp4", "mxfp4"])
def test_weights_stay_as_small_as_the_file_and_as_the_estimate_says(path, monkeypatch, kind):
    pack_checkpoint(path, kind)
    weights, (inspection, _) = packed_weights(path, monkeypatch), inspected(path)
    held = sum(weight.nbytes for weight in weights if weight.encoding)
    assert held < 1.15 * sum(tensor.nbytes for name, tensor in tensors_of(path).items() if "_proj." in name)
    found = inspection.architecture, inspection.contents, inspection.tensors
    estimate = weight_bytes(*found, torch.float32, None, torch.device("cpu"), Shard())
    floats = sum(tensor.nbytes for name, tensor in tensors_of(path).items() if "_proj." not in name)
    assert estimate - floats == pytest.approx(held, rel=0.001)


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "gptq-3", "w4a16-asymmetric-act-order", "nvfp4", "mxfp4"])
def test_sizes_that_fill_no_group_and_biases(tmp_path, kind):
    sizes = {"hidden_size": 72, "head_dim": 12, "intermediate_size": 104}
    path = tiny_checkpoint(tmp_path / "model", attention_bias=True, mlp_bias=True, **sizes)
    assert_matches(path, pack_checkpoint(path, kind))


@pytest.mark.parametrize("case", case_params(FAMILY_CASES, quick=["gpt2", "phi3"]))
def test_every_family_loads_packed(tmp_path, case):
    path = write_case(tmp_path / "model", case)
    twin = pack_checkpoint(path, "gptq-asymmetric", r"\.weight$(?<!head\.weight)", transposed=case == "gpt2")
    model = load(path)
    model.assert_close(model.logits(IDS), load(twin).logits(IDS))


def test_modules_may_differ_in_format_or_be_left_out(path):
    groups = {}
    for kind, modules in {"w4a16": "q_proj", "w8a16": "k_proj", "w8a8": "o_proj", "nvfp4": "gate_proj"}.items():
        twin, section = pack_checkpoint(path, kind, modules), PACKED[kind][1]
        groups[kind] = section["config_groups"]["group_0"] | {"format": section["format"]}
    edit_json(
        path / "config.json", quantization_config=section | {"format": "mixed-precision", "config_groups": groups}
    )
    assert_matches(path, twin)
    assert inspected(path)[1]["Quantization"] == (
        "compressed-tensors int4 (groups of 32) in 2 matrices; compressed-tensors int8 (whole rows) in 4 matrices; "
        "NVFP4 in 2 matrices"
    )


def test_gptq_may_override_its_bits_and_groups_for_some_modules(path):
    pack_checkpoint(path, "gptq", "self_attn")
    override = {"bits": 8, "group_size": 16}
    section = PACKED["gptq"][1] | {"dynamic": {r"+:.*\.down_proj": override, "-:.*up_proj": {}, "-:.*gate": False}}
    assert_matches(path, pack_checkpoint(path, (partial(gptq, **override), section), "down_proj"))


def test_a_quantized_head_is_used_even_if_the_config_ties_it(path):
    twin = pack_checkpoint(path, "gptq", ".")
    assert_matches(path, twin, hf_overrides={"tie_word_embeddings": True})


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("gptq-act-order", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    ],
)
def test_settings_may_be_in_the_writers_own_file(path, kind, file, settings):
    twin = pack_checkpoint(path, kind)
    edit_json(path / "config.json", quantization_config=None)
    with pytest.raises(StartupError, match="quantized in a way that the config does not describe"):
        load(path)
    write_json(path / file, settings)
    assert_matches(path, twin)


def test_biases_of_zeros_from_old_gptq_writers_are_passed_over(path):
    twin = pack_checkpoint(path, "gptq")
    edit_tensors(path, {f"{UP}.bias": torch.zeros(96), f"{UP}.g_idx": None})
    assert_matches(path, twin)


def test_an_adapter_applies_to_packed_weights(path, tmp_path):
    reference = peft_adapter(pack_checkpoint(path, "gptq-act-order"), tmp_path / "adapter")
    model = load(path)
    model.model.load_adapter(0, model.model.read_adapter(str(tmp_path / "adapter")))
    model.assert_close(model.logits(IDS, adapter_index=0), logits_of(reference, IDS))


@pytest.mark.parametrize("kind", case_params(["gptq-act-order", "modelopt-nvfp4", "w8a8"], quick=["gptq-act-order"]))
def test_the_fallback_renames_packed_weights(path, kind):
    twin = pack_checkpoint(path, kind)
    save_tensors(path, {name.removeprefix("model."): tensor for name, tensor in tensors_of(path).items()})
    assert_matches(path, twin, model_impl="transformers")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("awq", {"qzeros": None}, "lacks .*up_proj.qzeros"),
        ("awq", {"scales": torch.ones(1, 96)}, r"scales is \[1, 96\], where the config implies \[2, 96\]"),
        ("awq", {"scales": torch.full((2, 96), torch.nan)}, "scales .* NaN or infinity"),
        ("awq", {"qweight": torch.ones(64, 12)}, "qweight has the type F32, where AWQ int4 .* has I32"),
        ("awq", {"act.scales": torch.ones(96)}, "scales its activations"),
        ("gptq", {"bias": torch.ones(96)}, "bias .* is not zero"),
        ("gptq-act-order", {"g_idx": None}, "lacks .*up_proj.g_idx"),
        ("gptq-act-order", {"g_idx": torch.full((64,), 2**30)}, "g_idx .* names a group outside 0 to 1"),
        ("w4a16-asymmetric-act-order", {"weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("w4a16-asymmetric-act-order", {"weight_g_idx": None}, "lacks .*weight_g_idx"),
        ("w8a8", {"weight_scale": None}, "lacks .*up_proj.weight_scale"),
        ("nvfp4", {"weight_global_scale": torch.zeros(1)}, "weight_global_scale .* is zero"),
        ("nvfp4", {"weight_global_scale": torch.ones(2)}, r"is \[2\], where NVFP4 has one number"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "lacks .*weight_scale_2"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(64)}, "scales its activations"),
        ("mxfp4", {"weight_scale": torch.full((96, 2), 255, dtype=torch.uint8)}, "weight_scale .* holds NaN"),
    ],
)
def test_tensors_that_do_not_fit_their_format_are_refused(path, kind, changes, message):
    pack_checkpoint(path, kind, re.escape(UP))
    edit_tensors(path, {f"{UP}.{suffix}": tensor for suffix, tensor in changes.items()})
    with pytest.raises(StartupError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the version gemv"),
        ({"quant_method": "awq", "bits": 3}, "AWQ in 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ in the format marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format is true"),
        ({"quant_method": "gptq", "bits": 0}, "a key is wrong: .*bits"),
        ({"quant_method": "gptq", "rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "AutoRound's mx_fp"),
        (compressed_tensors(num_bits=6), "compressed-tensors float6"),
        (compressed_tensors(type="int", num_bits=4) | {"format": "marlin-24"}, "int4 in the format marlin-24"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_variants_that_are_not_implemented_are_refused_by_name(path, section, message):
    edit_json(path / "config.json", quantization_config=section)
    with pytest.raises(StartupError, match=message):
        inspected(path)
