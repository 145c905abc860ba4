"""What the families with experts share: reading their keys, and the ways in which checkpoints store the experts."""

from collections.abc import Callable
from dataclasses import replace

from baton_engine.models.experts_spec import ExpertsSpec
from baton_engine.models.families.llama import LAYER
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def with_experts(spec: DecoderSpec, experts: ExpertsSpec, where: Callable[[int], bool] = lambda _: True) -> DecoderSpec:
    """The same decoder with the experts in place of the MLP, in the layers whose index `where` accepts."""
    layers = tuple(
        tuple(experts if type(sublayer) is MlpSpec and where(index) else sublayer for sublayer in layer)
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers)


def stacked(layout: Layout, experts: str = "mlp.experts", gated: bool = True) -> Layout:
    """As transformers holds the experts, and as some models publish them. Whether they are transposed is detected."""
    stack = f"{LAYER}{experts}."
    inward = stack + ("gate_up_proj" if gated else "up_proj")
    named = layout.with_names(experts_gate=inward, experts_up=inward, experts_down=stack + "down_proj")
    return replace(named, bare_stacks=True)


def by_expert(layout: Layout, experts: str = "mlp.experts", names: tuple[str, str, str] = PROJECTIONS) -> Layout:
    """With a linear layer for each projection of each expert, which is how most quantized checkpoints have them."""
    gate, up, down = (f"{LAYER}{experts}.{{expert}}.{name}" for name in names)
    return layout.with_names(experts_gate=gate, experts_up=up, experts_down=down)


def with_shared_expert(layout: Layout, module: str) -> Layout:
    gate, up, down = (f"{LAYER}{module}.{name}" for name in PROJECTIONS)
    return layout.with_names(shared_gate=gate, shared_up=up, shared_down=down)
