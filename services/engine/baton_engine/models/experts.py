"""The sublayers with a mixture of experts.

Under tensor parallelism a rank holds a slice of every expert's width, and under expert parallelism some of the experts
whole. Either way every rank routes every row, and one sum over the ranks completes the update.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.models.buffers import Activations, Columns
from baton_engine.models.builder import LayerBuilder
from baton_engine.models.experts_spec import ExpertsSpec, MlpAndExpertsSpec
from baton_engine.models.interface import Batch
from baton_engine.models.sublayers import Mlp, Sublayer, Weights


class Router:
    def __init__(self, spec: ExpertsSpec, weights: Weights, builder: LayerBuilder, logit_scale: float) -> None:
        self._kernels, self._linear = builder.kernels, builder.linear(weights["router"])
        self._held = builder.comm.shard.experts(spec.count)
        self._count, self._top_k = spec.count, spec.top_k
        rule = spec.router
        self._logit_scale, self._soft_cap = logit_scale, rule.logit_soft_cap
        self._options = RouterOptions(
            sigmoid=rule.sigmoid,
            bias=builder.vector(weights["router_choice_bias"]) if rule.choice_bias else None,
            groups=rule.groups,
            top_groups=rule.top_groups,
            renormalize=rule.renormalize,
            eps=rule.eps,
            scale=rule.scale,
            expert_scales=builder.vector(weights["router_expert_scales"]) if rule.expert_scales else None,
        )

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> Routing:
        logits, routing = buffers.floats(self._count), buffers.routing(self._top_k, len(self._held))
        self._linear.run(logits, x, batch.adapter_indices)
        if self._logit_scale != 1:
            self._kernels.scale(logits.whole, self._logit_scale)
        if self._soft_cap:
            self._kernels.soft_cap(logits.whole, self._soft_cap)
        self._kernels.route(routing, logits.whole, self._options)
        self._kernels.sort_by_expert(routing, self._held.start, batch.adapter_indices)
        return routing


class RoutedExperts:
    """The experts that this rank holds. They use the scratch buffers with `top_k` rows for each of the step's."""

    def __init__(self, spec: ExpertsSpec, weights: Weights, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        inward = ("experts_gate", "experts_up") if spec.expert.gated else ("experts_up",)
        self._up = builder.expert_linear(spec.top_k, *(weights[role] for role in inward))
        self._down = builder.expert_linear(spec.top_k, weights["experts_down"])
        self.projected_width = spec.top_k * (sum(self._up.widths) + self._up.inputs)
        self.intermediate_width = spec.top_k * self._up.widths[0]

    def run(
        self, out: Tensor, x: Tensor, routing: Routing, batch: Batch, buffers: Activations, add: bool = False
    ) -> None:
        """Write this rank's share of the result, or add it. x and `out` may be the same, or lie in `intermediate`."""
        top_k, expert, has_adapters = self._spec.top_k, self._spec.expert, batch.adapter_indices is not None
        projected, activated = buffers.projected.repeated(top_k), buffers.intermediate.repeated(top_k)
        widened = self._up.run(projected, x, routing, gather=True, has_adapters=has_adapters)
        activations, multiplier = activated[self._up.widths[:1]].whole, widened.parts[1] if expert.gated else None
        self._kernels.activate(activations, widened.parts[0], expert.activation, multiplier)
        results = self._down.run(projected, activations, routing, gather=False, has_adapters=has_adapters)
        self._kernels.combine(out, results.whole, routing, add)


class MixtureOfExperts(Sublayer):
    def __init__(self, spec: ExpertsSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._kernels, self._comm = builder.kernels, builder.comm
        self._router = Router(spec, weights, builder, logit_scale=1.0)
        self._experts = RoutedExperts(spec, weights, builder)
        self.projected_width, self.intermediate_width = self._experts.projected_width, self._experts.intermediate_width
        self._shared = self._shared_gate = self._latent = None
        if spec.shared:
            own = {role.removeprefix("shared_"): each for role, each in weights.items() if role.startswith("shared_")}
            self._shared = Mlp(spec.shared, layer, own, builder, reduce=False)
            self.projected_width = max(self.projected_width, self._shared.projected_width)
            self.intermediate_width = max(self.intermediate_width, self._shared.intermediate_width)
        if spec.shared_sigmoid_gate:
            self._shared_gate = builder.linear(weights["shared_sigmoid_gate"])
        if spec.latent_size:
            self._latent = builder.linear(weights["latent_in"]), builder.linear(weights["latent_out"])
            self.projected_width = max(self.projected_width, *self._latent[1].widths)
            self.intermediate_width = max(self.intermediate_width, spec.latent_size)

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        routing, update = self._router.run(x, batch, buffers), buffers.update.whole
        if self._shared:
            self._shared.run(x, batch, buffers)
        if self._shared_gate:
            self._shared_gate.run(Columns.undivided(buffers.row_factors), x, batch.adapter_indices)
            self._kernels.activate(buffers.row_factors, buffers.row_factors, "sigmoid")
            self._kernels.scale(update, 1.0, buffers.row_factors[:, 0])
        if self._latent is None:
            self._experts.run(update, x, routing, batch, buffers, add=self._shared is not None)
            self._comm.all_reduce(update)
            return
        inward, outward = self._latent
        latent = buffers.intermediate[inward.widths]
        inward.run(latent, x, batch.adapter_indices)
        self._experts.run(latent.whole, latent.whole, routing, batch, buffers)
        self._comm.all_reduce(latent.whole)
        routed = buffers.projected[outward.widths] if self._shared else buffers.update
        outward.run(routed, latent.whole, batch.adapter_indices)
        if self._shared:
            self._comm.all_reduce(update)
            self._kernels.add(update, update, routed.whole)


class MlpAndExperts(Sublayer):
    """The router and the experts read the residual stream itself, which the norm before this sublayer has updated."""

    def __init__(self, spec: MlpAndExpertsSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._kernels, self._comm = builder.kernels, builder.comm
        self._mlp = Mlp(spec.mlp, layer, weights, builder)
        self._router = Router(spec.experts, weights, builder, logit_scale=weights["router"].shape[1] ** -0.5)
        self._experts = RoutedExperts(spec.experts, weights, builder)
        roles = "dense_post_norm", "router_norm", "routed_norm", "routed_post_norm"
        self._norms = {role: builder.norm(weights[role]) for role in roles}
        self.projected_width = max(self._mlp.projected_width, self._experts.projected_width)
        self.intermediate_width = max(self._mlp.intermediate_width, self._experts.intermediate_width)

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        dense, routed, norms = buffers.update.whole, buffers.normed, self._norms
        self._mlp.run(x, batch, buffers)
        norms["dense_post_norm"].run(dense, dense)
        norms["router_norm"].run(routed, buffers.residual)
        routing = self._router.run(routed, batch, buffers)
        norms["routed_norm"].run(routed, buffers.residual)
        self._experts.run(routed, routed, routing, batch, buffers)
        self._comm.all_reduce(routed)
        norms["routed_post_norm"].run(routed, routed)
        self._kernels.add(dense, dense, routed)


EXPERT_SUBLAYERS: dict[type, Callable[[Any, int, Weights, LayerBuilder], Sublayer]] = {
    ExpertsSpec: MixtureOfExperts,
    MlpAndExpertsSpec: MlpAndExperts,
}
