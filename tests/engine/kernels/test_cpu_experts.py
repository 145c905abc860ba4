"""The cpu back end routes and multiplies experts as the reference does, whatever the batch and the threads."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from baton_engine.kernels.routing import RouterOptions, Routing
from tests.support.encoded_weights import FORMS
from tests.support.expert_cases import EXPERT_CASES, any_weight
from tests.support.kernel_cases import Rig, check

CPU = torch.device("cpu")
# Encoded weights round their inputs, and test_cpu_integers.py allows for that.
FLOAT_CASES = [name for name in EXPERT_CASES if name.removeprefix("experts-") not in FORMS]


def cpu_kernels(threads=2):
    return create_kernels("cpu", Target(CPU, torch.bfloat16, threads))


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_operation_matches_the_reference(name):
    check(EXPERT_CASES[name], cpu_kernels())


@pytest.mark.parametrize("form", ["bfloat16", "q4_k"])
def test_a_rows_result_is_the_same_in_any_batch_and_on_any_threads(form):
    """Each expert gets so many rows that its product is split."""
    rig, rows, inputs = Rig(cpu_kernels()), 700, 2048
    weights = [any_weight(rig, form, 40, inputs, bias=True) for _ in range(3)]
    x, logits = rig.random(rows, inputs), rig.random(rows, 3)

    def run(kernels, own):
        count, grouped = len(x[own]), kernels.group_experts([*map(kernels.pack, weights)], 2)
        routing, results, out = Routing.empty(count, 2, 3, CPU), torch.empty(2 * count, 40), torch.empty(count, 40)
        kernels.route(routing, logits[own], RouterOptions())
        kernels.sort_by_expert(routing, 0, None)
        kernels.grouped_linear(results, x[own], grouped, routing, gather=True)
        kernels.combine(out, results, routing, add=False)
        return out

    whole, others = run(cpu_kernels(1), slice(None)), cpu_kernels(3)
    for own in (slice(None), slice(0, 1), slice(5, 7), slice(600, 613), slice(1, None)):
        assert torch.equal(run(others, own), whole[own]), own


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [RouterOptions(), RouterOptions(True, torch.zeros(20), groups=5, top_groups=2)])
def test_logits_that_are_not_finite_still_choose_distinct_experts_that_exist(backend, options):
    logits, routing = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]]).repeat(1, 20), Routing.empty(3, 6, 20, CPU)
    create_kernels(backend).route(routing, logits, options)
    assert all(len(set(ids) & set(range(20))) == 6 for ids in routing.expert_ids.tolist())


def test_softplus_is_exact_from_tiny_results_to_large_ones():
    x = torch.linspace(-60, 60, 4001)[None]
    cpu_kernels().activate(out := torch.empty_like(x), x, "softplus")
    torch.testing.assert_close(out, torch.nn.functional.softplus(x), rtol=1e-5, atol=0)
