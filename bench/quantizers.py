"""Quantizes a model with another project's writer, for `bench.packed`, in an environment that has those projects.

    python -m bench.quantizers MODEL FOLDER WRITER

FOLDER/packed gets the checkpoint, and FOLDER/real.safetensors the weights that the writer says it stands for.
"""

import importlib.machinery
import json
import sys
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64  # SmolLM2-135M's rows are not a multiple of 128
CALIBRATION = torch.arange(100, 132)[None]


def projections(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}


def import_part(package, module):
    """These packages' `__init__.py` needs an older transformers, and their layers do not."""
    stub = sys.modules[package] = types.ModuleType(package)
    stub.__path__ = importlib.machinery.PathFinder.find_spec(package).submodule_search_locations
    return importlib.import_module(f"{package}.{module}")


def ranges(weight, bits):
    """The scales and zero points, [outputs, groups], of rounding to the nearest. GPTQ cannot store a zero of 0."""
    low, high = weight.float().unflatten(1, (-1, GROUP_SIZE)).aminmax(dim=2)
    scales = ((high - low) / (2**bits - 2)).clamp(min=1e-4).half().float()
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def within_range(linear, scales, zeros, groups, bits):
    """Neither packer clamps its codes."""
    scales, zeros = scales[:, groups], zeros[:, groups]
    linear.weight.data = ((linear.weight.float() / scales + zeros).round().clamp(0, 2**bits - 1) - zeros) * scales


def autoawq(model, path):
    gemm, real = import_part("awq", "modules.linear.gemm"), {}
    for name, linear in projections(model).items():
        scales, zeros = ranges(linear.weight, 4)
        within_range(linear, scales, zeros, torch.arange(linear.in_features) // GROUP_SIZE, 4)
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP_SIZE, scales=scales.T.contiguous(), zeros=zeros.T)
        real[name] = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP_SIZE).T
        model.set_submodule(name, layer)
    model.save_pretrained(path)
    section = {"zero_point": True, "q_group_size": GROUP_SIZE, "w_bit": 4, "version": "GEMM"}
    (path / "quant_config.json").write_text(json.dumps(section))
    return real


def autogptq(model, path, bits):
    """With act-order: each group has inputs from all over the row."""
    cuda, real = import_part("auto_gptq", "nn_modules.qlinear.qlinear_cuda"), {}
    for name, linear in projections(model).items():
        inputs = linear.in_features
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        groups = order.argsort() // GROUP_SIZE
        scales, zeros = ranges(linear.weight[:, order], bits)
        within_range(linear, scales, zeros, groups, bits)
        layer = cuda.QuantLinear(bits, GROUP_SIZE, inputs, linear.out_features, bias=True)
        layer.pack(linear, scales, zeros, groups.int())
        real[name] = layer(torch.eye(inputs)).T
        layer.scales = layer.scales.half()
        model.set_submodule(name, layer)
    model.save_pretrained(path)
    (path / "quantize_config.json").write_text(
        json.dumps({"bits": bits, "group_size": GROUP_SIZE, "desc_act": True, "sym": False})
    )
    return real


def auto_round(model, path, stored, **scheme):
    """Until it is saved, the model holds the rounded weights as floats."""
    from auto_round import AutoRound

    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    options = {"iters": 0, "disable_opt_rtn": True, "group_size": GROUP_SIZE, "low_cpu_mem_usage": False, "amp": False}
    rounder = AutoRound(model, tokenizer, device_map="cpu", **options, **scheme)
    rounder.quantize()
    real = {name: linear.weight.detach().clone() for name, linear in projections(rounder.model).items()}
    rounder.save_quantized(str(path), format=stored)
    return real


def compressed_tensors(model, path, preset):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP_SIZE
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    real = {}
    for name, linear in projections(model).items():
        low, high = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1)).aminmax(dim=2)
        if (global_scale := getattr(linear, "weight_global_scale", None)) is not None:
            global_scale.copy_(generate_gparam(low.min(), high.max()))
        scales, zeros = calculate_qparams(low, high, scheme.weights, global_scale)
        linear.weight_scale.copy_(scales)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zeros)
        real[name] = fake_quantize(linear.weight, scales, zeros, scheme.weights, global_scale=global_scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    return real


def modelopt(model, path, recipe):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    shapes = {name: linear.weight.shape for name, linear in projections(model).items()}
    quantization.quantize(model, getattr(quantization, recipe), lambda each: each(CALIBRATION))
    export_hf_checkpoint(model, export_dir=path)
    tensors, real = load_file(path / "model.safetensors"), {}
    for name, shape in shapes.items():
        codes, scale, second = (tensors.get(f"{name}.{x}") for x in ("weight", "weight_scale", "weight_scale_2"))
        if second is None:
            real[name] = MXFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale.view(-1, 1), block_sizes={-1: 32}
            )
        else:
            real[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=second, block_sizes={-1: 16}
            )
    return real


WRITERS = {
    "autoawq": autoawq,
    "autogptq-4-act-order": partial(autogptq, bits=4),
    "autogptq-3-act-order": partial(autogptq, bits=3),
    "autogptq-8-act-order": partial(autogptq, bits=8),
    "auto-round-awq": partial(auto_round, stored="auto_awq", sym=False),
    "auto-round-gptq": partial(auto_round, stored="auto_gptq"),
    "auto-round-own": partial(auto_round, stored="auto_round", bits=3, sym=False),
    **{
        f"compressed-tensors-{preset}": partial(compressed_tensors, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A8", "NVFP4", "MXFP4")
    },
    "modelopt-NVFP4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-MXFP4": partial(modelopt, recipe="MXFP4_DEFAULT_CFG"),
}

if __name__ == "__main__":
    name, folder, writer = sys.argv[1], Path(sys.argv[2]), WRITERS[sys.argv[3]]
    with torch.no_grad():
        weights = writer(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), folder / "packed")
    AutoTokenizer.from_pretrained(name).save_pretrained(folder / "packed")
    save_file(
        {f"{module}.weight": x.float().contiguous() for module, x in weights.items()}, folder / "real.safetensors"
    )
