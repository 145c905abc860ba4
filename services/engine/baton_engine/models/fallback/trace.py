"""Finds out, without any weights, whether the fallback serves a model rightly, and what it must know to do so.

The model runs a few tokens twice: as Baton would run it, and as transformers does with its own eager attention. Its
linear layers are stand-ins that return seeded noise and record their input. The two runs must record the same. So
rounding errors do not grow from layer to layer, and no gate that training left near zero can hide a difference.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers import __version__ as transformers_version
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from baton_engine.kernels.interface import MAX_HEAD_SIZE, AttentionMetadata, Target
from baton_engine.kernels.reference import ReferenceKernels
from baton_engine.models.config import ConfigError
from baton_engine.models.fallback import modules
from baton_engine.models.fallback.spec import FallbackSpec, NameRules
from baton_engine.models.sublayer_spec import AttentionSpec
from baton_engine.models.weight_spec import NormSpec, WeightSpec

TOKENS = 8
TOLERANCE = 1e-3  # as a share of the largest value that a layer gets
CPU = torch.device("cpu")

# What a few tokens would not show is refused by its name in the config.
UNSERVED_LAYERS = {
    "linear_attention|mamba|conv|hybrid|recurrent": "it has layers with a recurrent state",
    "index|sparse|compressed": "it has layers that attend only to the keys that an indexer picks",
    "chunked": "it has layers that attend within chunks",
}
UNSERVED_KEYS: dict[str, tuple[list[Any], str]] = {  # key: (its harmless values, the cause)
    "attn_temperature_tuning": ([False], "it scales queries by their place in the cache"),
    "recurrent_kv_cache_mode": (["per_loop"], "its loops read one another's cache"),
    "index_topk": ([], "it attends only to the keys that an indexer picks"),
    "is_encoder_decoder": ([False], "it needs an encoder"),
}
# The attention function is handed these too, and they do not change what it computes.
HARMLESS_OPTIONS = {
    "dropout",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "position_ids",
    "return_dict",
    "use_cache",
}
STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # older saves hold them


class Unservable(Exception):
    """Why the fallback cannot serve a model, as a clause."""


def trace_model(config: Mapping[str, Any], skipped: str | None) -> FallbackSpec:
    """`skipped` is a pattern for the weights that are not to be loaded. Raises `ConfigError` with the cause."""
    kind = config.get("model_type")
    if (
        not isinstance(kind, str)
        or kind not in CONFIG_MAPPING
        or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise ConfigError(
            f"model_type is {kind!r}, which is neither one of Baton's families nor a causal language model of "
            f"transformers {transformers_version}. Baton never runs the code that comes with a checkpoint"
        )
    try:
        with torch.inference_mode():
            return _trace(config, skipped)
    except Unservable as error:
        cause = str(error)
    except Exception as error:  # transformers' code may fail in any way
        cause = f"it fails when run as Baton runs it ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        if f"'{modules.Mask.__name__}'" in cause:
            cause = "it applies the mask in code of its own, and not in an attention function that can be replaced"
    raise ConfigError(f"model_type is {kind!r}, which the transformers fallback cannot serve: {cause}")


def _trace(config: Mapping[str, Any], skipped: str | None) -> FallbackSpec:
    parsed = modules.read_config(config)
    _refuse_by_config(parsed)
    max_positions = _max_positions(parsed.get_text_config())
    model = modules.build_without_weights(parsed, torch.float32)
    paths = {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or not modules.is_linear(paths[head], head):
        raise Unservable("its logits do not come from one linear layer")
    weights = {weight.role: weight for weight in _weight_specs(model, embedding, head)}
    rules = _name_rules(model)

    stand_ins = StandIns(model, embedding, head)
    attention = AttentionRecorder(max_positions)
    token_ids, positions = torch.arange(TOKENS) + 3, torch.arange(TOKENS)
    positions[-1] = max_positions - 1  # The other rows must not depend on this one, as they do under dynamic rotary.
    modules.set_attention(model, attention)
    logits = modules.run_rows(model, token_ids, positions).logits
    if not attention.specs:
        raise Unservable("it has no attention function that can be replaced")
    served = stand_ins.take_inputs()
    if [path for path, _ in served].count(paths[head]) != 1:
        raise Unservable("it does not call its head exactly once")
    modules.set_attention(model, None)
    model(input_ids=token_ids[None], use_cache=False)
    _compare(served, stand_ins.take_inputs())

    logit_scale, logit_soft_cap = _fit_logits(head, logits)
    embedding_spec, head_spec = weights.get(paths[embedding]), weights[paths[head]]
    is_tied = rules.ties.get(f"{paths[head]}.weight") == f"{paths[embedding]}.weight"
    return FallbackSpec(
        vocab_size=head.out_features,
        hidden_size=head.in_features,
        max_positions=max_positions,
        norm=NormSpec(eps=0),
        layers=tuple((spec,) for spec in attention.specs),
        tied=is_tied and embedding_spec is not None and not head_spec.bias,
        logit_scale=logit_scale,
        logit_soft_cap=logit_soft_cap,
        config=config,
        weights=tuple(weight for role, weight in weights.items() if not (skipped and re.search(skipped, role))),
        embedding=embedding_spec,
        head=head_spec,
        name_rules=rules,
    )


def _refuse_by_config(config: Any) -> None:
    text_config = config.get_text_config()
    layer_types = " ".join(getattr(text_config, "layer_types", None) or ())
    for pattern, cause in UNSERVED_LAYERS.items():
        if re.search(pattern, layer_types):
            raise Unservable(cause)
    for key, (harmless, cause) in UNSERVED_KEYS.items():
        if (value := getattr(text_config, key, None)) is not None and value not in harmless:
            raise Unservable(f"{cause} ({key})")


def _max_positions(config: Any) -> int:
    """LongRoPE turns to other frequencies past its original length, which would make the cached keys wrong."""
    if not (limit := getattr(config, "max_position_embeddings", None)) or limit < TOKENS:
        raise Unservable("its config gives no context length (max_position_embeddings)")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # It may have a section for each type of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limit = min(limit, each["original_max_position_embeddings"])
    return int(limit)


def _weight_specs(model: nn.Module, embedding: nn.Module, head: nn.Module) -> Iterator[WeightSpec]:
    in_torch = {name: tuple(tensor.shape) or (1,) for name, tensor in model.state_dict().items()}
    for path, module in model.named_modules():
        if modules.is_experts(module):
            for name in modules.matrix_names(module):
                yield WeightSpec(f"{path}.{name}", in_torch.pop(f"{path}.{name}"), layer=0, is_parameter=True)
        elif modules.is_linear(path, module) or (module is embedding and modules.is_plain_embedding(module)):
            shape, has_bias = in_torch.pop(f"{path}.weight"), in_torch.pop(f"{path}.bias", None) is not None
            shape = shape[::-1] if isinstance(module, Conv1D) else shape
            yield WeightSpec(path, shape, has_bias, layer=0, is_table=module in (embedding, head))
    for name, shape in in_torch.items():
        yield WeightSpec(name, shape, is_parameter=True, in_tower=True)


def _name_rules(model: Any) -> NameRules:
    return NameRules(
        model=model,
        conversions=get_model_conversion_mapping(model),
        prefix=model.base_model_prefix,
        ties=dict(model.all_tied_weights_keys),
        transposed=frozenset(f"{path}.weight" for path, module in model.named_modules() if isinstance(module, Conv1D)),
        ignored=(*(model._keys_to_ignore_on_load_unexpected or ()), *STALE_BUFFERS),
    )


class StandIns:
    """Fills a model with noise in place of weights, and records what the layers that Baton replaces are given."""

    def __init__(self, model: Any, embedding: Any, head: nn.Linear) -> None:
        self._inputs: list[tuple[str, Tensor]] = []
        self._generator = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():
            # Each row is the one before it shifted by one, so that even the largest tensor takes no memory.
            noise = (self._noise(1 + sum(tensor.shape)) / 2).to(tensor.dtype)
            modules.set_tensor(model, name, noise.as_strided(tensor.shape, [1] * tensor.dim()))
        for path, module in model.named_modules():
            if module is head:
                modules.replace_forward(module, partial(self._head, path, head.out_features), CPU)
            elif modules.is_experts(module):
                modules.replace_forward(module, partial(self._experts, path), CPU)
            elif modules.is_linear(path, module):
                outputs = module.nf if isinstance(module, Conv1D) else module.out_features
                modules.replace_forward(module, partial(self._linear, path, outputs), CPU)
            elif module is embedding and modules.is_plain_embedding(module):
                modules.replace_forward(module, partial(functional.embedding, weight=module.weight), CPU)
        self.take_inputs()

    def take_inputs(self) -> list[tuple[str, Tensor]]:
        """What the last run recorded. The next run gets the same noise."""
        inputs, self._inputs = self._inputs, []
        self._generator.manual_seed(1)
        return inputs

    def _noise(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator) * 4 - 2

    def _linear(self, path: str, outputs: int, x: Tensor) -> Tensor:
        self._inputs.append((path, x.clone()))
        return self._noise(*x.shape[:-1], outputs)

    def _experts(self, path: str, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        self._inputs += [(path, expert_ids.float()), (path, expert_weights.clone())]
        return self._linear(path, x.shape[-1], x)

    def _head(self, path: str, vocab_size: int, x: Tensor) -> Tensor:
        self._inputs.append((path, x.clone()))
        return _probe_logits(vocab_size).repeat(*x.shape[:-1], 1)


def _compare(served: list[tuple[str, Tensor]], own: list[tuple[str, Tensor]]) -> None:
    if [(path, x.numel()) for path, x in served] != [(path, x.numel()) for path, x in own]:
        raise Unservable("it runs other layers on one token than on several")
    for (path, found), (_, expected) in zip(served, own, strict=True):
        if len(found) != TOKENS:
            raise Unservable(f"{path} is not applied to each token")
        found, expected = found.reshape(TOKENS, -1)[:-1], expected.reshape(TOKENS, -1)[:-1]
        if not expected.isfinite().all():
            raise Unservable(f"the input of {path} is computed from weights that Baton's kernels would hold")
        if not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
            raise Unservable(
                f"the input of {path} differs from the one under the model's own attention, so tokens meet or find "
                "their positions in a way that Baton cannot see"
            )


def _probe_logits(vocab_size: int) -> Tensor:
    """The first is so small that only a scale changes it, and the second so large that it shows a cap."""
    return torch.cat([torch.tensor([2.0**-12, 2.0**30]), torch.linspace(-100, 100, vocab_size - 2)])


def _fit_logits(head: nn.Linear, logits: Tensor) -> tuple[float, float]:
    """The scale and the soft cap that the model has applied to the probe logits."""
    given = _probe_logits(head.out_features)
    scale, largest = float(logits[0, 0, 0] / given[0]), float(logits[0, 0, 1])
    cap = largest if largest < scale * given[1] / 2 else 0.0
    fitted = cap * torch.tanh(given * scale / cap) if cap else given * scale
    if logits.shape != (TOKENS, 1, len(given)) or not torch.allclose(logits, fitted, rtol=1e-5, atol=1e-5):
        raise Unservable("it changes its logits by more than a scale and a soft cap")
    return scale, cap


class AttentionRecorder:
    """The attention function of the trace. It notes what each call asks for, and computes that as a server would."""

    def __init__(self, max_positions: int) -> None:
        self.specs: list[AttentionSpec] = []
        self._max_positions = max_positions
        self._window_of = cache(partial(_window_of, max_positions=max_positions))
        self._kernels = ReferenceKernels(Target(CPU, torch.float32))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if any(x.shape[0] != TOKENS or x.shape[2] != 1 for x in (query, key, value)) or key.shape[1] != value.shape[1]:
            raise Unservable("its attention does not have one key and one value for each token and head")
        if not isinstance(attention_mask, modules.Mask):
            raise Unservable("its attention is not causal, or has a mask of its own making")
        window, head_size = self._window_of(attention_mask), max(query.shape[3], value.shape[3])
        if (stated := options.pop("sliding_window", None)) and stated < self._max_positions and stated != window:
            raise Unservable(f"its attention is told of a window of {stated} tokens that its mask does not have")
        if head_size > MAX_HEAD_SIZE:
            raise Unservable(f"its heads have a size of {head_size}, above {MAX_HEAD_SIZE}")
        scale, soft_cap = options.pop("scaling", None) or query.shape[3] ** -0.5, options.pop("softcap", None) or 0.0
        if unknown := sorted(name for name in options.keys() - HARMLESS_OPTIONS if options[name] is not None):
            raise Unservable(f"its attention takes {', '.join(unknown)}, which Baton's does not")
        spec = AttentionSpec(query.shape[1], key.shape[1], head_size, float(scale), window=window, soft_cap=soft_cap)
        self.specs.append(spec)

        rows = torch.arange(TOKENS, dtype=torch.int32)
        metadata = AttentionMetadata(
            query_starts=rows.new_tensor([0, TOKENS]),
            table_rows=rows.new_zeros(1),
            block_table=rows.new_zeros(1, 1),
            key_starts=(rows + 1 - (window or TOKENS)).clamp(min=0),
            key_ends=rows + 1,
            max_rows=TOKENS,
            max_keys=TOKENS,
        )
        kv_cache = self._kernels.new_cache(1, spec.kv_heads, head_size)
        return modules.paged_attention(self._kernels, spec, (query, key, value), kv_cache, rows, metadata)


def _window_of(mask: modules.Mask, max_positions: int) -> int:
    """How many of the last keys a query sees, or 0 for all. The mask is asked over the whole context."""
    keys, first = torch.arange(max_positions), torch.tensor(0)
    window = int(mask.is_visible(first, first, keys[-1], keys).sum())
    for query in (0, 1, TOKENS, window - 1, window, window + 1, max_positions // 2 + 1, max_positions - 1):
        if query < max_positions:
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(mask.is_visible(first, first, keys[query], keys).expand_as(keys), expected):
                raise Unservable("its mask is neither causal nor a sliding window")
    return window if window < max_positions else 0
