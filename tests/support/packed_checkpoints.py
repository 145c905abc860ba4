"""Rewrites a checkpoint in each packed format, and beside it the weights that it then stands for.

Nothing here comes from the loader. A writer takes a matrix, and gives its tensors by suffix and the real weights.
"""

import re
from functools import partial

import numpy as np
import torch

from tests.support.rewrites import compressed_tensors, copy_of, edit_json, save_tensors, tensors_of

PROJECTION = re.compile(
    r"(.*(_proj|_mqa|in_proj_(?:qkvz?|z)|\.w[123]|\.c_attn|\.c_fc|_key_value|\.dense\w*|put_linear|lm_head))(\.weight)?"
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words_of(codes, bits):
    """Each row as a stream of bits, lowest first, in int32 words."""
    stream = (codes.long().numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4"))


def _grouped(matrix, group_size, shuffled=False):
    """Each input's group, and for each group a bound on its weights. Bounds differ widely, so a misplaced one shows."""
    (outputs, inputs), generator = matrix.shape, torch.Generator().manual_seed(matrix.numel())
    place = torch.randperm(inputs, generator=torch.Generator().manual_seed(int(matrix[0, 0].abs() * 1e6)))
    groups = (place if shuffled else torch.arange(inputs)) // (group_size if group_size > 0 else inputs)
    largest = torch.stack([matrix[:, groups == each].abs().amax(1) for each in groups.unique()], 1)
    return groups, largest * (1 + torch.rand(outputs, largest.shape[1], generator=generator))


def _round_to_integers(matrix, bits, group_size, symmetric, shuffled=False, dtype=torch.float16):
    """Unsigned codes and zero points, the scales, each input's group, and the real weights."""
    groups, largest = _grouped(matrix, group_size, shuffled)
    middle = 2 ** (bits - 1)
    scales, zeros = (largest / middle).to(dtype), torch.full(largest.shape, middle)
    if not symmetric:
        zeros = torch.randint(2**bits, largest.shape, generator=torch.Generator().manual_seed(0))
    codes = (matrix / scales.float()[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(matrix, group_size=32):
    def interleaved(rows):
        return words_of(rows.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, _, real = _round_to_integers(matrix, 4, group_size, symmetric=False)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, real


def gptq(matrix, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    codes, zeros, scales, groups, real = _round_to_integers(matrix, bits, group_size, sym, desc_act)
    qzeros = words_of(zeros.T, bits)
    if checkpoint_format == "gptq":
        ones = words_of(torch.ones_like(zeros.T), bits)
        qzeros = words_of((zeros.T - 1) % 2**bits, bits) if 32 % bits else qzeros - ones
    return {"qweight": words_of(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}, real


def pack_quantized(matrix, num_bits=4, group_size=32, symmetric=True, actorder=None):
    codes, zeros, scales, groups, real = _round_to_integers(
        matrix, num_bits, group_size or 0, symmetric, actorder == "group", torch.bfloat16
    )
    tensors = {"weight_packed": words_of(codes, num_bits), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": words_of(zeros.T, num_bits).T}
    tensors |= {"weight_g_idx": groups.int()} if actorder == "group" else {}
    return tensors | {"weight_shape": torch.tensor(matrix.shape)}, real


def int_quantized(matrix, symmetric=True, strategy="channel"):
    rows = matrix.view(1, -1) if strategy == "tensor" else matrix
    codes, zeros, scales, _, real = _round_to_integers(rows, 8, 0, symmetric, dtype=torch.float32)
    tensors = {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": (zeros - 128).to(torch.int8)})
    tensors = {name: each.view(1) if strategy == "tensor" else each for name, each in tensors.items()}
    unused = {"input_scale": torch.tensor([0.03]), "input_zero_point": torch.tensor([5], dtype=torch.int8)}
    return {"weight": (codes - 128).to(torch.int8).view(matrix.shape)} | tensors | unused, real.view(matrix.shape)


def _round_to_fp4(matrix, scales):
    codes = ((matrix / scales)[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes] * scales


def nvfp4(matrix, modelopt):
    groups, largest = _grouped(matrix, 16)
    factor = largest.max() / (6 * 448)
    scales = (largest / 6 / factor).to(torch.float8_e4m3fn)
    packed, real = _round_to_fp4(matrix, scales.float()[:, groups] * factor)
    if modelopt:
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor * 2}, real
    global_scales = {"weight_global_scale": 1 / factor.view(1), "input_global_scale": torch.tensor([7.0])}
    return {"weight_packed": packed, "weight_scale": scales} | global_scales, real


def mxfp4(matrix, codes="weight_packed"):
    groups, largest = _grouped(matrix, 32)
    exponents = (largest / 6).log2().ceil()
    packed, real = _round_to_fp4(matrix, 2 ** exponents[:, groups])
    exponents = (exponents + 127).to(torch.uint8)
    if codes == "weight_blocks":
        return {codes: packed.unflatten(1, (-1, 16)), "weight_scales": exponents}, real
    return {codes: packed, "weight_scale": exponents}, real


def fp8(matrix, block=None, scale="weight_scale"):
    rows, columns = block or matrix.shape
    scales = torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(matrix), : matrix.shape[1]]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": values, scale: scales if block else scales.view(()), "input_scale": torch.tensor(0.03)}
    return tensors, values.float() * spread


def _gptq(**keys):
    return partial(gptq, **keys), {"quant_method": "gptq", "bits": 4, "group_size": 32} | keys


def _compressed(write, stored, **weights):
    return write, compressed_tensors(**{"type": "int"} | weights) | {"format": stored}


def _pack_quantized(**keys):
    keys = {"num_bits": 4, "group_size": 32} | keys
    return _compressed(partial(pack_quantized, **keys), "pack-quantized", **keys)


FP4 = {"type": "float", "num_bits": 4}
# Each is a writer, and the config's section on quantization.
PACKED = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "awq-ragged-groups": (partial(awq, group_size=40), {"quant_method": "awq", "group_size": 40}),
    "gptq": _gptq(),
    "gptq-asymmetric": _gptq(sym=False),
    "gptq-v2": _gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq-act-order": _gptq(desc_act=True),
    "gptq-whole-rows": _gptq(group_size=-1, desc_act=True),
    "gptq-2": _gptq(bits=2, group_size=16, sym=False),
    "gptq-3": _gptq(bits=3, sym=False, desc_act=True),
    "gptq-8": _gptq(bits=8, sym=False),
    "auto-round": (
        partial(gptq, bits=3, sym=False, checkpoint_format="gptq_v2"),
        {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 3, "group_size": 32, "sym": False},
    ),
    "w4a16": _pack_quantized(),
    "w4a16-asymmetric-act-order": _pack_quantized(symmetric=False, actorder="group"),
    "w5a16": _pack_quantized(num_bits=5, symmetric=False),
    "w6a16": _pack_quantized(num_bits=6),
    "w7a16": _pack_quantized(num_bits=7, symmetric=False),
    "w8a16": _pack_quantized(num_bits=8, group_size=None),
    "w8a8": _compressed(int_quantized, "int-quantized"),
    "w8a8-asymmetric": _compressed(partial(int_quantized, symmetric=False), "int-quantized", symmetric=False),
    "w8a8-per-tensor": _compressed(partial(int_quantized, strategy="tensor"), "int-quantized", strategy="tensor"),
    "nvfp4": _compressed(partial(nvfp4, modelopt=False), "nvfp4-pack-quantized", group_size=16, **FP4),
    "mxfp4": _compressed(mxfp4, "mxfp4-pack-quantized", group_size=32, **FP4),
    "modelopt-nvfp4": (partial(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-mxfp4": (partial(mxfp4, codes="weight"), {"quant_method": "modelopt", "quant_algo": "MXFP4"}),
    "modelopt-fp8": (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "mxfp4-blocks": (partial(mxfp4, codes="weight_blocks"), {"quant_method": "mxfp4"}),
    "fp8-blocks": (
        partial(fp8, block=(16, 32), scale="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
}


def pack_checkpoint(path, kind, matching="^(?!lm_head)", transposed=False):
    """Quantize the projections whose names match, in place. Returns a new folder with the dequantized model.

    `kind` is a key of `PACKED` or such a pair. `transposed` says that the projections are stored with the inputs first.
    """
    write, section = PACKED[kind] if isinstance(kind, str) else kind
    twin = path.with_name(f"{path.name}-dequantized")
    twin = twin if twin.exists() else copy_of(path, twin)
    tensors, real = tensors_of(path), tensors_of(twin)
    for name in list(tensors):
        if not ((found := PROJECTION.fullmatch(name)) and re.search(matching, name)):
            continue
        matrix = tensors.pop(name).float()
        matrix = matrix.mT if transposed else matrix
        if matrix.dim() == 2:
            written, weights = write(matrix)
        else:
            experts, weights = zip(*map(write, matrix), strict=True)
            written = {suffix: torch.stack([each[suffix] for each in experts]) for suffix in experts[0]}
            written = {suffix: x.mT if transposed and x.dim() == 3 else x for suffix, x in written.items()}
            weights = torch.stack(weights)
        real[name] = weights.mT if transposed else weights
        is_bare = found[3] is None
        tensors |= {_name(found[1], suffix, is_bare): tensor for suffix, tensor in written.items()}
    save_tensors(path, tensors)
    save_tensors(twin, real)
    edit_json(path / "config.json", quantization_config=section)
    return twin


def _name(module, suffix, is_bare):
    """A stack of experts that is a bare parameter has its companions beside it, as in down_proj_scale_inv."""
    if not is_bare or not suffix.startswith(("weight", "input")):
        return f"{module}.{suffix}"
    if suffix in ("weight", "weight_blocks", "weight_scales", "weight_scale_inv"):
        return module + suffix.removeprefix("weight")
    return f"{module}_{suffix}"


def stack_experts(path, transposed=False):
    """Rewrite experts that have a matrix each as transformers holds them in memory."""
    tensors, stacks = tensors_of(path), {}
    for name in list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            stacks.setdefault(found[1], {}).setdefault(found[3], {})[int(found[2])] = tensors.pop(name)
    assert stacks
    for module, projections in stacks.items():
        gate, up, down = (
            torch.stack([matrix for _, matrix in sorted(projections[each].items())]) for each in ("gate", "up", "down")
        )
        for name, stack in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            tensors[f"{module}.{name}"] = stack.mT if transposed else stack
    save_tensors(path, tensors)
