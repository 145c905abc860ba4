"""Serves one of transformers' models, with Baton's linear layers, experts and paged attention inside it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, PackedWeight
from baton_engine.kernels.routing import Routing
from baton_engine.models.adapters import Adapters, AdapterSource, AdapterWeights
from baton_engine.models.buffers import Columns
from baton_engine.models.builder import WeightSource
from baton_engine.models.decoder import TEXT_ONLY
from baton_engine.models.fallback import modules
from baton_engine.models.fallback.spec import FallbackSpec
from baton_engine.models.interface import Batch
from baton_engine.models.kv_pool import KVPool, LayerCache
from baton_engine.models.linear import Linear
from baton_engine.models.pooler import Pooler
from baton_engine.models.sharding import Communicator
from baton_engine.models.sublayer_spec import AttentionSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.errors import RequestError


@dataclass
class RunningStep:
    batch: Batch
    on_progress: Callable[[], None]
    attention_calls: Iterator[tuple[AttentionSpec, LayerCache]]  # those that are still to come


class ReachedHead(Exception):
    """Ends the model's `forward` at the head's input, since only some rows need their logits."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop_at_head(hidden: Tensor) -> Tensor:
    raise ReachedHead(hidden)


class FallbackModel:
    """Implements `Model`, on one rank. torch computes norms, rotary positions, activations and routing."""

    cross_keys = media_width = 0
    tower: Tower | None = None
    pools = False
    pooler: Pooler | None = None
    _step: RunningStep

    def __init__(
        self, spec: FallbackSpec, kernels: Kernels, source: WeightSource, adapters: AdapterSource, context: int
    ) -> None:
        self.vocab_size, self.hidden_size, self.max_positions = spec.vocab_size, spec.hidden_size, spec.max_positions
        self._spec, self._kernels = spec, kernels
        self._model = modules.build_without_weights(modules.read_config(spec.config), kernels.activation_dtype)
        linears = self._load(source)
        self._adapters = Adapters(adapters, linears)
        self.adapter_bytes = self._adapters.bytes

        self._kv_pool = KVPool(kernels, spec.cache_groups(context), context, range(len(spec.layers)), tp_size=1)
        self.page_bytes = 0
        self.cache_groups, self.block_bytes = self._kv_pool.groups, self._kv_pool.block_bytes
        self._attention_calls = [
            (attention, self._kv_pool.layer_cache(index, attention.cache))
            for index, (attention,) in enumerate(spec.layers)
            if isinstance(attention, AttentionSpec)
        ]
        modules.set_attention(self._model, self._attend)
        if kernels.name == "cpu":
            torch.set_num_threads(1)  # torch's threads would spin on the cores that the kernels' threads need.

    def _load(self, source: WeightSource) -> list[Linear]:
        """Returns the linear layers that an adapter may change."""
        spec, kernels, model = self._spec, self._kernels, self._model
        replace = partial(modules.replace_forward, device=kernels.device)
        tables = {weight: kernels.pack(source.matrix(weight)) for weight in spec.weight_specs() if weight.is_table}
        self._head = tables[spec.embedding if spec.tied and spec.embedding else spec.head]
        replace(model.get_submodule(spec.head.role), _stop_at_head)
        if spec.embedding:
            embed = partial(self._embed, tables[spec.embedding], spec.embedding.shape[1])
            replace(model.get_submodule(spec.embedding.role), embed)

        weights, linears = {weight.role: weight for weight in spec.weights}, []
        for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            modules.set_tensor(model, name, buffer.to(kernels.device))
        for weight in spec.weights:
            if weight.in_tower:
                self._load_for_torch(weight, source)
            elif weight.is_projection:
                linears.append(Linear(kernels, {weight: source.matrix(weight)}, Communicator()))
                replace(model.get_submodule(weight.role), partial(self._project, linears[-1]))
        for path, module in model.named_modules():
            if modules.is_experts(module):
                stacks = (weights[f"{path}.{name}"] for name in modules.matrix_names(module))
                up, down = ([*map(kernels.pack, source.experts(stack, module.is_transposed))] for stack in stacks)
                replace(module, Experts(kernels, module, up, down))
        return linears

    def _load_for_torch(self, weight: WeightSpec, source: WeightSource) -> None:
        empty = self._model.get_parameter_or_buffer(weight.role)
        exact = any(re.search(pattern, weight.role) for pattern in self._model._keep_in_fp32_modules_strict)
        loaded = source.plain(weight, torch.float32 if exact else empty.dtype)
        assert loaded is not None, "the tensors were accounted for"
        modules.set_tensor(self._model, weight.role, loaded[0].view(empty.shape).to(self._kernels.device))

    def allocate_buffers(self, max_rows: int) -> None:
        """torch allocates the activations as the model runs."""

    def allocate_cache(self, num_blocks: int, num_state_pages: int = 0) -> None:
        self._kv_pool.allocate(num_blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        self._step = RunningStep(batch, on_progress, iter(self._attention_calls))
        try:
            modules.run_rows(self._model, batch.token_ids, batch.positions[0])
        except ReachedHead as reached:
            return _as_rows(reached.hidden, self._kernels)
        raise AssertionError("the trace saw the model call its head")

    def _embed(self, table: PackedWeight, width: int, ids: Tensor) -> Tensor:
        out = torch.empty(*ids.shape, width, dtype=self._kernels.activation_dtype, device=ids.device)
        self._kernels.embed(out.view(-1, width), table, ids.flatten().int())
        return out

    def _project(self, linear: Linear, x: Tensor) -> Tensor:
        inputs, adapter_indices = _as_rows(x, self._kernels), self._step.batch.adapter_indices
        if adapter_indices is not None and len(inputs) > len(x):  # It is applied to each head, say.
            adapter_indices = adapter_indices.repeat_interleave(len(inputs) // len(x))
        out = inputs.new_empty(inputs.shape[0], linear.widths[0])
        linear.run(Columns(out, (out,)), inputs, adapter_indices)
        return out.view(*x.shape[:-1], -1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """The mask and the options are those that the trace saw."""
        batch, (spec, cache) = self._step.batch, next(self._step.attention_calls)
        self._step.on_progress()
        indices, metadata = batch.cache_indices[cache.group], batch.attn_metadata[cache.group]
        return modules.paged_attention(self._kernels, spec, (query, key, value), cache.pool, indices, metadata)

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        self._kernels.linear(out, hidden, self._head)
        if self._spec.logit_scale != 1:
            self._kernels.scale(out, self._spec.logit_scale)
        if self._spec.logit_soft_cap:
            self._kernels.soft_cap(out, self._spec.logit_soft_cap)

    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        raise RequestError(TEXT_ONLY)

    def store_cross(
        self, states: Tensor, cache_indices: Tensor, adapter_index: int, on_progress: Callable[[], None]
    ) -> None:
        raise RequestError(TEXT_ONLY)

    def load_random_adapter(self) -> None:
        self._adapters.load_random()

    def check_adapter(self, path: str) -> None:
        self._adapters.check(path)

    def read_adapter(self, path: str) -> AdapterWeights:
        return self._adapters.read(path)

    def load_adapter(self, index: int, weights: AdapterWeights) -> bool:
        return self._adapters.load(index, weights)


def _as_rows(x: Tensor, kernels: Kernels) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(kernels.activation_dtype).contiguous()


class Experts:
    """A mixture of experts, as transformers' `use_experts_implementation` defines one, on packed weights."""

    def __init__(self, kernels: Kernels, module: Any, up: list[PackedWeight], down: list[PackedWeight]) -> None:
        self._kernels, self._module, self._count = kernels, module, len(up)
        # `top_k` is not known before the first call. It only sizes captured steps, which the fallback has none of.
        grouped = (kernels.group_experts(each, top_k=self._count) for each in (up, down))
        self._grouped = dict(zip(modules.matrix_names(module), grouped, strict=True))

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """x is [rows, hidden], and the other two are [rows, the experts that each row uses]."""
        kernels, module, (up, down) = self._kernels, self._module, self._grouped
        routing = Routing.empty(len(x), expert_ids.shape[1], self._count, x.device)
        routing.expert_ids.copy_(expert_ids)
        routing.weights.copy_(expert_weights)
        kernels.sort_by_expert(routing, 0, None)
        sorted_ids = expert_ids.flatten().sort().values

        def multiply(name: str, inputs: Tensor, gather: bool) -> Tensor:
            inputs = _as_rows(inputs, kernels)
            out = inputs.new_empty(len(sorted_ids), getattr(module, name).shape[2 if module.is_transposed else 1])
            kernels.grouped_linear(out, inputs, self._grouped[name], routing, gather)
            return out + getattr(module, f"{name}_bias")[sorted_ids] if module.has_bias else out

        hidden = multiply(up, x, gather=True)
        hidden = multiply(down, module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), gather=False)
        if module.has_post_expert_norm:
            hidden = module._apply_post_expert_norm(hidden, sorted_ids)
        hidden = _as_rows(hidden, kernels)
        out = hidden.new_empty(len(x), hidden.shape[1])
        kernels.combine(out, hidden, routing, add=False)
        return out.to(x.dtype)
