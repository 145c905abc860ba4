"""The cpu back end's Arm code runs under qemu, passes the kernels' tests, and gives the bits that x86 gives."""

import shutil
from pathlib import Path

import pytest

from baton_engine.kernels.cpu.language.processor import PROCESSOR
from tests.engine.kernels.test_cpu_compiler import digest_of_integer_products
from tests.support.arm_emulator import COMPILER, QEMU
from tests.support.encoded_weights import FORMS
from tests.support.other_processors import run_python

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not (shutil.which(QEMU) and shutil.which(COMPILER)), reason=f"needs {QEMU} and {COMPILER}"),
    pytest.mark.skipif(not (PROCESSOR.is_x86 and PROCESSOR.has_fma), reason="needs an x86 processor with FMA"),
]

# By qemu's names. The first has SVE2 in 128 bits, and the second only NEON and its dot product, as Apple's do.
CPUS = {"neoverse-v2": "max,sve-max-vq=1", "neoverse-n1": "neoverse-n1"}
FILES = [str(Path(__file__).with_name(f"test_cpu{name}.py")) for name in ("", "_invariance", "_integers")]
TOO_SLOW = ["threads", "plain_product", "chunked"]  # words in the names of tests that take minutes under qemu


@pytest.mark.parametrize("processor", CPUS)
def test_kernels_match_the_reference_on_arm(processor, tmp_path):
    chosen = " and ".join(f"not {word}" for word in TOO_SLOW)
    run_python(f"""
from tests.support.arm_emulator import emulate
emulate({processor!r}, {CPUS[processor]!r}, {str(tmp_path)!r})
from tests.engine.kernels.test_cpu_compiler import digest_of_integer_products, pytest
assert digest_of_integer_products({list(FORMS)}) == {digest_of_integer_products(FORMS)!r}
raise SystemExit(pytest.main(["-qx", "-p", "no:cacheprovider", "-m", "", "-k", {chosen!r}, *{FILES}]))
""")
