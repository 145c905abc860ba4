"""Reads the part of a LoRA adapter that changes experts.

PEFT saves it in one of two ways. Where each expert was a linear layer, each has an ordinary pair of matrices. Where the
experts were a stack, named in `target_parameters`, one pair holds them all: lora_A is [experts * rank, inputs] with an
expert's rows adjacent, and lora_B is [outputs, rank * experts] with the experts taking turns.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.formats.interface import TensorError
from baton_engine.models.layout import CheckpointTensor
from baton_engine.models.linear import LoraDelta
from baton_engine.models.weight_spec import WeightSpec

# Older releases of PEFT give lora_A a stack's outputs and lora_B its inputs, unless the stack is transposed.
FIRST_KNOWN_TO_BE_UNSWAPPED = (0, 22)


def is_targeted(parameter: str, target_parameters: Sequence[str]) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in target_parameters)


def by_module_name(
    tensors: Iterable[CheckpointTensor], target_parameters: Sequence[str]
) -> dict[str, CheckpointTensor]:
    """The tensors under the names that an adapter's file gives them.

    The file does not name a stack. PEFT wraps its module once for each targeted parameter, in order, and each wrapper
    calls what is inside it `base_layer`.
    """
    named, stacks = {}, defaultdict(list)
    for stored in tensors:
        if not stored.stacked:
            named[stored.name] = stored
        elif is_targeted(stored.weight_name, target_parameters):
            stacks[stored.weight_name.rpartition(".")[0]].append(stored)
    for module, own in stacks.items():
        named |= {module + ".base_layer" * depth: stored for depth, stored in enumerate(reversed(own))}
    return named


def are_swapped(a_shapes: Sequence[tuple[CheckpointTensor, tuple[int, ...]]], peft_version: str | None) -> bool:
    """Whether an adapter's lora_A matrices, given with their stacks, have the outputs."""
    for stack, shape in a_shapes:
        outputs, inputs = stack.shape
        if outputs != inputs:
            return shape[1:] == (outputs,)
    version = tuple(int(number) for number in re.findall(r"[0-9]{1,9}", peft_version or "")[:2])
    if a_shapes and version < FIRST_KNOWN_TO_BE_UNSWAPPED:
        raise TensorError(
            f"it changes only square matrices of the experts, such as {a_shapes[0][0].name}, and older releases of "
            "PEFT save those either way round. Merge it into the base model with the release that trained it"
        )
    return False


def stack_deltas(stored: CheckpointTensor, a: Tensor, b: Tensor, swapped: bool) -> dict[WeightSpec, LoraDelta]:
    by_expert = a.unflatten(0, (stored.stacked, -1)), b.unflatten(1, (-1, stored.stacked)).permute(2, 1, 0)
    inward, outward = by_expert[::-1] if swapped else by_expert  # each is [experts, rank, width]
    outputs = Weight(outward.flatten(0, 1).T)
    return {
        part: LoraDelta(inward, stored.extract(outputs, part).values.T.unflatten(0, (stored.stacked, -1)))
        for part in stored.parts
    }


def join_experts(weight_spec: WeightSpec, deltas: Mapping[int, LoraDelta]) -> LoraDelta:
    """An expert that the adapter leaves out, or gives a lower rank, gets zeros."""
    (outputs, inputs), rank = weight_spec.shape, max(len(delta.a) for delta in deltas.values())
    joined = LoraDelta(torch.zeros(weight_spec.experts, rank, inputs), torch.zeros(weight_spec.experts, rank, outputs))
    for expert, (a, b) in deltas.items():
        joined.a[expert, : len(a)], joined.b[expert, : len(b)] = a, b
    return joined
