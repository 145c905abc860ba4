"""An FP8 checkpoint gives the logits that transformers gives on the same weights, dequantized."""

import pytest
import torch

from baton_engine.loading import LoadOptions, load_model
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import CPU_BACKENDS, kernels_for, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import compressed_tensors, edit_json, edit_tensors, make_fp8, make_native

IDS = random_ids()
QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [24, 40]}
NATIVE = {"qformat_weight": "fp8_e4m3"}

# How the tensors are written, what the config says, and whether the layout is native.
SCHEMES = {
    "per channel": ({}, compressed_tensors(), False),
    "per tensor, static": ({"block": (None, None), "static": True}, compressed_tensors(strategy="tensor"), False),
    "per block": ({"block": (16, 32)}, compressed_tensors(strategy="block", block_structure=[16, 32]), False),
    "per group": ({"block": (1, 16)}, compressed_tensors(strategy="group", group_size=16), False),
    "partly left out": ({"keep": ["k_proj", "layers.0.mlp.up_proj"]}, compressed_tensors(), False),
    "as Qwen ships it, with ragged blocks": ({"block": (24, 40), "scale_name": "weight_scale_inv"}, QWEN, False),
    "native per row": ({}, NATIVE | {"qscheme_act": "NO_SCALES"}, True),
    "native per tensor": ({"block": (None, None), "static": True}, NATIVE, True),
    "native compressed-tensors": ({}, compressed_tensors() | {"quant_method": "compressed_tensors"}, True),
}


def quantize(path, scheme):
    """Returns transformers' model of the dequantized weights."""
    options, section, native = SCHEMES[scheme]
    reference = transformers_model(path)
    reference.load_state_dict(make_fp8(path, **options), assign=True)
    if native:
        make_native(path, quantization=section)
    else:
        edit_json(path / "config.json", quantization_config=section)
    return reference


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme_matches_its_dequantized_weights(path, scheme):
    expected = logits_of(quantize(path, scheme), IDS)
    for backend in CPU_BACKENDS:
        model = load(path, backend)
        model.assert_close(model.logits(IDS), expected)


def test_biases_and_scales_move_with_reordered_rows(tmp_path):
    path = tiny_checkpoint(tmp_path, attention_bias=True)
    expected = logits_of(quantize(path, "native per row"), IDS)
    model = load(path, hf_overrides={"attention_bias": True})
    model.assert_close(model.logits(IDS), expected)


@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_weights_reach_the_back_end_as_fp8(path, monkeypatch, quantization):
    quantize(path, "per channel")
    kernels, packed = kernels_for("reference"), []
    monkeypatch.setattr(kernels, "pack", lambda weight: packed.append(weight.values.dtype))
    load_model(open_model(ModelSettings(str(path))), kernels, LoadOptions(quantization=quantization))
    assert packed.count(torch.float8_e4m3fn) == 2 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, r"layers\.1\.mlp\.up_proj\.weight is FP8 but has no scale"),
        ({"weight_scale": torch.ones(3, 2)}, r"up_proj\.weight_scale is F32 \[3, 2\]"),
        ({"weight_scale": torch.full((96, 1), torch.inf)}, r"up_proj\.weight_scale .* NaN or infinity"),
        ({"weight": torch.ones(96, 64)}, r"up_proj\.weight_scale belongs to a weight that is F32"),
        ({"weight": torch.ones(96, 64).to(torch.float8_e5m2)}, r"up_proj\.weight has the type F8_E5M2"),
        ({"weight": torch.ones(96, 64, dtype=torch.int8)}, r"up_proj\.weight has the type I8"),
    ],
)
def test_weight_and_scale_that_do_not_fit_each_other_are_refused(path, changes, message):
    make_fp8(path)
    edit_tensors(path, {f"model.layers.1.mlp.up_proj.{name}": tensor for name, tensor in changes.items()})
    with pytest.raises(StartupError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("section", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        (QWEN | {"fmt": "e5m2"}, "e5m2"),
        ({"group_size": 64, "bits": 4}, "does not name"),
    ],
)
def test_other_quantization_is_refused_with_what_to_fetch(path, section, name):
    edit_json(path / "config.json", quantization_config=section)
    with pytest.raises(StartupError, match=f"{name}.*Fetch the unquantized model"):
        load(path)
