"""What a mixture of experts computes, and so which weights it needs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from baton_engine.kernels.routing import MAX_EXPERTS
from baton_engine.models.config import ConfigError
from baton_engine.models.sublayer_spec import MlpSpec
from baton_engine.models.weight_spec import NormSpec, WeightSpec


@dataclass(frozen=True)
class RouterSpec:
    """`kernels.routing.RouterOptions` defines the rule."""

    sigmoid: bool = False  # in place of a softmax
    renormalize: bool = True
    eps: float = 0.0  # added to the sum that renormalizing divides by
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    logit_bias: bool = False
    logit_soft_cap: float = 0.0  # 0 is none
    choice_bias: bool = False  # a learned bias that affects which experts are chosen, but not their weights
    expert_scales: bool = False  # a learned factor on each expert's weight


@dataclass(frozen=True)
class ExpertsSpec:
    """It stands in the place of a layer's MLP, and so has the same norms around it."""

    name: ClassVar[str] = "mlp"

    count: int
    top_k: int
    expert: MlpSpec
    router: RouterSpec = RouterSpec()
    shared: MlpSpec | None = None  # an MLP that every row passes, and whose result is added to the experts'
    shared_sigmoid_gate: bool = False  # that result is first multiplied by the sigmoid of one more projection
    latent_size: int = 0  # unless this is 0, the routed experts work at this width, between two projections

    def __post_init__(self) -> None:
        groups, top_groups = self.router.groups, self.router.top_groups
        if self.count > MAX_EXPERTS:
            raise ConfigError(f"a layer has {self.count} experts, above the limit of {MAX_EXPERTS}")
        if self.count % groups or top_groups > groups:
            raise ConfigError(
                f"the best {top_groups} of {groups} equal groups cannot be taken from {self.count} experts"
            )
        if self.top_k > (allowed := self.count // groups * top_groups):
            raise ConfigError(f"each token is to use {self.top_k} experts, but has only {allowed} to choose from")

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        weight = partial(WeightSpec, layer=layer)
        weights = [weight("router", (self.count, hidden), self.router.logit_bias, is_router=True)]
        if self.router.choice_bias:
            weights.append(weight("router_choice_bias", (self.count,), is_parameter=True))
        if self.router.expert_scales:
            weights.append(weight("router_expert_scales", (self.count,), is_parameter=True))
        for each in self.expert.weight_specs(self.latent_size or hidden, norm, layer):
            weights.append(replace(each, role=f"experts_{each.role}", experts=self.count))
        if self.shared:
            for each in self.shared.weight_specs(hidden, norm, layer):
                weights.append(replace(each, role=f"shared_{each.role}"))
        if self.shared_sigmoid_gate:
            weights.append(weight("shared_sigmoid_gate", (1, hidden), is_router=True))
        if self.latent_size:
            weights.append(weight("latent_in", (self.latent_size, hidden), self.expert.bias))
            weights.append(weight("latent_out", (hidden, self.latent_size), self.expert.bias))
        return weights


@dataclass(frozen=True)
class MlpAndExpertsSpec:
    """Gemma 4's two branches. Each has a norm after it, and the router and the experts have their own before them."""

    name: ClassVar[str] = "mlp"

    mlp: MlpSpec
    experts: ExpertsSpec

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        return [
            *self.mlp.weight_specs(hidden, norm, layer),
            *self.experts.weight_specs(hidden, norm, layer),
            *(norm.weight_spec(role, hidden, layer) for role in ("dense_post_norm", "routed_norm", "routed_post_norm")),
            replace(norm.weight_spec("router_norm", hidden, layer), is_parameter=True),
        ]
