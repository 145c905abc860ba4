"""The cpu back end's product with encoded weights, in each in-memory layout."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Encoding, Weight
from baton_shared.errors import StartupError
from tests.support.encoded_weights import FORMS, encoded_weight
from tests.support.families import case_params

# Each layout is compiled by itself. These have every part that a layout can have between them.
each_form = pytest.mark.parametrize("form", case_params(FORMS, quick=["q4_k", "q6_k", "nvfp4", "gptq-8-odd-groups"]))


def cpu_kernels(threads=2):
    return create_kernels("cpu", Target(torch.device("cpu"), torch.bfloat16, threads))


def seeded():
    return torch.Generator().manual_seed(0)


def multiply(kernels, x, packed):
    out = torch.empty(len(x), packed.outputs)
    kernels.linear(out, x, packed)
    return out


@each_form
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (45, 600), (64, 1024)])
def test_product_is_exact_for_inputs_that_8_bits_hold_and_close_for_others(form, outputs, inputs):
    kernels, generator = cpu_kernels(), seeded()
    bias = torch.randn(outputs, generator=generator)
    weight, real = encoded_weight(form, outputs, inputs, generator, bias)
    packed = kernels.pack(weight)
    signs, wider = torch.randint(-1, 2, (13, inputs), generator=generator) * 0.3, torch.zeros(14, outputs + 5)
    kernels.linear(wider[:13, 2:-3], signs, packed)
    torch.testing.assert_close(wider, torch.nn.functional.pad(signs @ real.T + bias, (2, 3, 0, 1)), atol=3e-6, rtol=0)
    x = torch.randn(13, inputs, generator=generator)
    assert (multiply(kernels, x, packed) - bias - x @ real.T).norm() < 0.007 * (x @ real.T).norm()


@each_form
def test_rows_of_a_packed_table_are_looked_up_exactly(form):
    kernels, (weight, real) = cpu_kernels(), encoded_weight(form, 45, 600, seeded())
    table, out, ids = kernels.pack(weight), torch.ones(5, 600), torch.tensor([10, 54, 27, 9, 55], dtype=torch.int32)
    expected = torch.cat([real[[0, 44, 17]], torch.zeros(2, 600)])
    kernels.embed(out, table, ids, first_id=10)
    torch.testing.assert_close(out, expected, atol=1e-8, rtol=1e-6)
    kernels.embed(out, table, ids, first_id=10, add=True)
    torch.testing.assert_close(out, 2 * expected, atol=1e-8, rtol=1e-6)


@each_form
def test_packed_weight_is_no_larger_than_the_encoded_one(form):
    weight, _ = encoded_weight(form, 64, 1536, seeded())
    assert cpu_kernels().pack(weight).values.nbytes <= weight.nbytes


@each_form
def test_product_is_the_same_in_any_batch_and_on_any_number_of_threads(form):
    generator, one, many = seeded(), cpu_kernels(1), cpu_kernels(5)
    weight, x = encoded_weight(form, 77, 4100, generator)[0], torch.randn(200, 4100, generator=generator)
    whole, packed = multiply(many, x, many.pack(weight)), one.pack(weight)
    for count in [*range(1, 19), 199]:
        rows = slice(min(count, 200 - count), min(2 * count, 200))
        assert torch.equal(multiply(one, x[rows], packed), whole[rows]), count


@each_form
@pytest.mark.parametrize("gather", [True, False])
def test_each_expert_gives_the_bits_of_its_plain_product(form, gather):
    """The rank holds experts 1 to 4 of 6. One of them gets no rows, and another more than one product takes."""
    kernels, generator, rows = cpu_kernels(), seeded(), 300
    experts = [kernels.pack(encoded_weight(form, 40, 2048, generator)[0]) for _ in range(4)]
    routing = Routing.empty(rows, 2, 4, kernels.device)
    logits = torch.randn(rows, 6, generator=generator) + torch.tensor([0, 0, -99, 3, 0, 0])
    kernels.route(routing, logits, RouterOptions())
    kernels.sort_by_expert(routing, 1, None)
    x, out = torch.randn(rows if gather else 2 * rows, 2048, generator=generator), torch.zeros(2 * rows, 40)
    kernels.grouped_linear(out, x, kernels.group_experts(experts, 2), routing, gather)
    sorted_x, starts = x[routing.source_rows] if gather else x, routing.starts.tolist()
    assert starts[1] == starts[2]
    for index in (0, 2, 3):
        own = slice(starts[index], starts[index + 1])
        assert torch.equal(out[own], multiply(kernels, sorted_x[own], experts[index]))
    assert not out[starts[4] :].any()


def test_experts_whose_inputs_are_rounded_differently_are_refused():
    kernels = cpu_kernels()
    with pytest.raises(StartupError, match="quantized in different ways"):
        kernels.group_experts([kernels.pack(encoded_weight(form, 8, 256, seeded())[0]) for form in ("q4_k", "q6_k")], 1)


@each_form
@pytest.mark.parametrize("is_highest", [True, False])
def test_extreme_codes_and_equal_inputs_do_not_overflow(form, is_highest):
    kernels, (weight, _) = cpu_kernels(), encoded_weight(form, 3, 768, seeded())
    lowest, highest = (-128, 127) if weight.encoding.bits == 8 else (0, 255)
    weight = weight.map(lambda plane: plane.fill_(highest if is_highest else lowest), ("values", "high_bits"))
    x = torch.tensor([[3.0], [-3.0]]).repeat(1, 768)
    exact = x.double() @ weight.dequantize(torch.float64).T
    torch.testing.assert_close(multiply(kernels, x, kernels.pack(weight)).double(), exact, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_outlier_costs_no_precision_outside_its_32_inputs(size):
    kernels, generator = cpu_kernels(), seeded()
    codes = torch.randint(-128, 128, (45, 256), generator=generator).to(torch.int8)
    x = torch.randn(9, 256, generator=generator) * size
    x[:, 0], x[:, 32:64], codes[:, :32] = 1e5 * size, 0, 0
    found = multiply(kernels, x, kernels.pack(Weight.from_codes(codes, Encoding(8), torch.ones(45, 1), 256)))
    exact = x.double() @ codes.double().T
    assert (found - exact).norm() < 0.007 * exact.norm()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_input_that_is_not_finite_spoils_only_its_own_row(fault):
    kernels, x = cpu_kernels(), torch.ones(3, 300)
    x[1, 299] = fault
    found = multiply(kernels, x, kernels.pack(encoded_weight("q4_k", 20, 300, seeded())[0]))
    assert found.isfinite().all(1).tolist() == [True, False, True]
    assert not found[1].isfinite().any()
