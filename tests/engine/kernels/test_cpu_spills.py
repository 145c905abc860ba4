"""Compiled for today's processors, no loop that multiplies vectors saves one on the stack."""

import pytest

from tests.support.other_processors import PROCESSORS, innermost_loops, run_python

# What each kernel that depends on a stored type is compiled for. Encoded weights are named by their form.
STORED = {
    "linear": ["bfloat16", "float16", "float8_e4m3fn"],
    "bfloat16_linear": ["bfloat16"],
    "pack": ["bfloat16"],
    "embed": ["bfloat16"],
    "attention": ["float16", "float8_e4m3fn"],
    "rotate_and_store": ["float16"],
    "integer_linear": ["q4_k", "q5_k", "q6_k", "q4_0", "q8_0", "awq", "mxfp4"],
    "embed_integers": ["q6_k"],
}
# AVX2's 16 registers do not quite hold a tile beside a table of levels, or beside the constants that widen FP8 values.
AVX2_SPILLS = {"integer_linear-mxfp4": 1, "attention-float8_e4m3fn": 5}
# This one is in the loop over the last three inputs at most, which no usual width has.
OTHER_SPILLS = {"neoverse-n1": {"linear-bfloat16": 1}}
SCRIPT = """
from tests.support.other_processors import compile_for, write_assembly
compile_for({processor!r})
write_assembly({folder!r}, {stored!r}, {only!r})
"""


def compiled_loops(processor, folder, stored, only=()):
    run_python(SCRIPT.format(processor=processor, folder=str(folder), stored=stored, only=only))
    return {path.name: list(innermost_loops(path.read_text())) for path in folder.iterdir()}


def assert_no_spills(processor, loops):
    triple, _, features = PROCESSORS[processor]
    dot_product = "vpdpbusd" if "vnni" in features else "vpmaddubsw" if triple.startswith("x86") else "sdot"
    for kernel in ("linear-bfloat16", "integer_linear-q4_k"):  # so the tiles' loops were found
        assert max(loop.products for loop in loops[kernel]) >= 40
    assert any(dot_product in loop.text for loop in loops["integer_linear-q4_k"])
    spills = {name: max((loop.spills for loop in own if loop.products), default=0) for name, own in loops.items()}
    allowed = (
        AVX2_SPILLS if triple.startswith("x86") and "+avx512f" not in features else OTHER_SPILLS.get(processor, {})
    )
    assert not {name: count for name, count in spills.items() if count > allowed.get(name, 0)}


@pytest.mark.parametrize("processor", ["zen3", pytest.param("neoverse-v2", marks=pytest.mark.full)])
def test_products_keep_their_sums_in_registers(processor, tmp_path):
    stored = {"linear": ["bfloat16"], "integer_linear": ["q4_k"]}
    assert_no_spills(processor, compiled_loops(processor, tmp_path, stored, only=list(stored)))


@pytest.mark.full
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_kernel_compiles_and_keeps_its_vectors_in_registers(processor, tmp_path):
    stored = STORED if "+avx512bf16" in PROCESSORS[processor][2] else STORED | {"bfloat16_linear": []}
    assert_no_spills(processor, compiled_loops(processor, tmp_path, stored))
