"""Reads LoRA adapters as PEFT and mistral-finetune save them, whichever layout the base model came in."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.accounting import abbreviate
from baton_engine.loading.base_checkpoint import BaseCheckpoint
from baton_engine.loading.expert_adapters import are_swapped, by_module_name, is_targeted, join_experts, stack_deltas
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.interface import TensorError
from baton_engine.models.config import ConfigError, Count, read_keys, refuse
from baton_engine.models.layout import CheckpointTensor, Layout
from baton_engine.models.linear import LoraDelta
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.errors import RequestError, StartupError
from baton_shared.model.adapter import AdapterFiles, adapter_files
from baton_shared.model.text import read_json

LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
WHOLE_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.(weight|bias)")
CLEARED_FILES = 1024  # whose other tensors are remembered to change nothing

NEUTRAL_PEFT: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "use_dora": [False],
    "use_qalora": [False],
    "lora_bias": [False],
    "alora_invocation_tokens": [[]],
    "arrow_config": [],
    "use_bdlora": [False],
    "kasa_config": [],
    "layer_replication": [[]],
    # The others, such as PiSSA and OLoRA, also change the base weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}

Finite = Annotated[float, Meta(ge=-1e9, le=1e9)]


class PeftKeys(Struct):
    r: Count = 8
    lora_alpha: Finite = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, Finite] | None = None
    target_parameters: list[str] | None = None  # such as stacks of experts, which are no linear layers
    peft_version: str | None = None

    def scaling(self, stored: CheckpointTensor, rank: int) -> float:
        module = stored.weight_name if is_targeted(stored.weight_name, self.target_parameters or ()) else stored.name
        if rank != (stated := _for_module(self.rank_pattern, module, self.r)):
            raise ConfigError(f"r is {stated:g}, but {module} has rank {rank}, so the config is another adapter's")
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


class NativeLoraKeys(Struct):
    scaling: Finite = 2.0


class NativeKeys(Struct):
    target_parameters: ClassVar[None] = None
    peft_version: ClassVar[None] = None

    lora: NativeLoraKeys | None = None

    def scaling(self, stored: CheckpointTensor, rank: int) -> float:
        """Unlike PEFT's alpha, it is not divided by the rank."""
        return (self.lora or NativeLoraKeys()).scaling


@dataclass(frozen=True)
class LoraPair:
    stored: CheckpointTensor
    a: str  # the names of its tensors
    b: str
    scaling: float
    swapped: bool  # `a` has the outputs of a stack, and `b` its inputs


class AdapterReader:
    """Implements `AdapterSource`. Without `base`, it refuses every adapter that holds a whole tensor."""

    def __init__(
        self,
        weight_specs: Sequence[WeightSpec],
        layouts: Sequence[Layout],
        max_loras: int,
        max_rank: int,
        base: BaseCheckpoint | None = None,
    ) -> None:
        self._weight_specs, self._layouts, self._base = weight_specs, layouts, base
        self.max_loras, self.max_rank = max_loras, max_rank
        # Comparing an embedding table takes long, so `read` reuses the result of `check`.
        self._cleared: deque[tuple[Path, int]] = deque(maxlen=CLEARED_FILES)

    def check(self, path: str) -> None:
        with _explained(path):
            self._open(path)

    def read(self, path: str) -> dict[WeightSpec, LoraDelta]:
        changes: dict[WeightSpec, LoraDelta] = {}
        by_expert: dict[WeightSpec, dict[int, LoraDelta]] = defaultdict(dict)
        with _explained(path):
            files, pairs = self._open(path)
            for pair in pairs:
                a, b = files.read_floats(pair.a), files.read_floats(pair.b) * pair.scaling
                if not (a.isfinite().all() and b.isfinite().all()):
                    raise TensorError(
                        f"its matrices for {pair.stored.name} hold NaN or infinity. Training had diverged"
                    )
                if pair.stored.stacked:
                    changes |= stack_deltas(pair.stored, a, b, pair.swapped)
                    continue
                for part in pair.stored.parts:
                    delta = LoraDelta(a, pair.stored.extract(Weight(b), part).values.T)
                    if pair.stored.expert is None:
                        changes[part] = delta
                    else:
                        by_expert[part][pair.stored.expert] = delta
        return changes | {part: join_experts(part, deltas) for part, deltas in by_expert.items()}

    def _open(self, path: str) -> tuple[TensorFiles, list[LoraPair]]:
        found = adapter_files(Path(path))
        keys, files = _read_config(found), TensorFiles([found.weights])
        if not files.tensors:
            raise TensorError("it holds no tensors. It was probably saved from a rank that had none; save it again")
        names = {(key[1], key[2]): name for name in files.tensors if (key := LORA_KEY.fullmatch(name))}
        layout, targets = self._match({module for module, _ in names}, keys.target_parameters or ())
        used = {name for (module, _), name in names.items() if module in targets}
        others = [name for name in files.tensors if name not in used]
        version = found.weights, found.weights.stat().st_ctime_ns
        if others and version not in self._cleared:
            changing = [name for name in others if not targets or not self._changes_nothing(files, name, layout)]
            if changing:
                raise TensorError(
                    f"no projection of this model matches {abbreviate(changing)}. It was made for another model, "
                    "or it also changes embeddings, the head, norms, biases or a tower, in which case merge it into "
                    "the base model"
                )
            self._cleared.append(version)
        for module in targets:
            if (module, "A") not in names or (module, "B") not in names:
                raise TensorError(f"{module} has only one of lora_A and lora_B. The save is probably incomplete")
        stacks = [(each, files.tensors[names[module, "A"]].shape) for module, each in targets.items() if each.stacked]
        pairs, has_swapped_stacks = [], are_swapped(stacks, keys.peft_version)
        for module, stored in targets.items():
            a, b, swapped = names[module, "A"], names[module, "B"], has_swapped_stacks and stored.stacked > 0
            rank = self._rank(files, stored, a, b, swapped)
            pairs.append(LoraPair(stored, a, b, keys.scaling(stored, rank), swapped))
        return files, pairs

    def _match(
        self, modules: Collection[str], target_parameters: Sequence[str]
    ) -> tuple[Layout, dict[str, CheckpointTensor]]:
        """The first layout that explains most of an adapter's module names, and the tensor that each name changes."""
        # A model may have tens of thousands of experts' names, so they are listed only if they may be needed.
        with_experts = target_parameters or any(".experts." in module for module in modules)
        changeable = [each for each in self._weight_specs if each.is_projection or (each.experts and with_experts)]

        def targets(layout: Layout) -> dict[str, CheckpointTensor]:
            named = by_module_name(layout.checkpoint_tensors(changeable), target_parameters)
            return {module: stored for module, stored in named.items() if module in modules}

        layouts = [layout for layout in self._layouts if all(map(layout.has_name_for, changeable))]
        return max(((layout, targets(layout)) for layout in layouts), key=lambda match: len(match[1]))

    def _changes_nothing(self, files: TensorFiles, name: str, layout: Layout) -> bool:
        """Trainers save more than they train: copies of the base's tensors, and matrices that never got a gradient."""

        def floats(name: str) -> Tensor | None:
            info = files.tensors.get(name)
            return files.read(name) if info and info.dtype in FLOATS and info.shape else None

        if self._base and self._base.skipped and re.search(self._base.skipped, name):
            return True
        if LORA_KEY.fullmatch(name):
            b = floats(name.replace(".lora_A.", ".lora_B."))
            return b is not None and not b.any()
        key, values = WHOLE_KEY.fullmatch(name), floats(name)
        if self._base is None or key is None or values is None:
            return False
        named = filter(layout.has_name_for, self._weight_specs)
        own = {stored.name: stored for stored in layout.checkpoint_tensors(named)}
        if "head" in layout.names:  # An encoder has none. A tied one is the embedding table.
            own.setdefault(layout.names["head"], own[layout.names["embed"]])
        return key[1] in own and self._base.holds(own[key[1]].parts, key[2] == "bias", values)

    def _rank(self, files: TensorFiles, stored: CheckpointTensor, a: str, b: str, swapped: bool) -> int:
        outputs, inputs = stored.shape[::-1] if swapped else stored.shape
        a_shape, experts = files.tensors[a].shape, stored.stacked or 1
        rank = max(a_shape[0] // experts, 1) if a_shape else 1  # A shape that is absurd is refused just below.
        for name, shape in ((a, (experts * rank, inputs)), (b, (outputs, rank * experts))):
            info = files.tensors[name]
            if info.shape != shape or info.dtype not in FLOATS:
                raise TensorError(
                    f"{name} is {info.dtype} {list(info.shape)}, where this model needs floats of {list(shape)}. "
                    "It was probably made for another base model"
                )
        if rank > self.max_rank:
            raise TensorError(
                f"its rank is {rank}, above {self.max_rank}. Start the server with --max-lora-rank {rank}"
            )
        return rank


def _read_config(files: AdapterFiles) -> PeftKeys | NativeKeys:
    config = read_json(files.config) or {}
    if not files.is_peft:
        return read_keys(config, NativeKeys)
    refuse(config, NEUTRAL_PEFT)
    return read_keys(config, PeftKeys)


def _for_module(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """PEFT takes the first pattern that matches the end of the module's name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        except re.error as error:
            raise ConfigError(f"the pattern {pattern!r} is not a regular expression ({error})") from None
    return default


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise RequestError(f"The adapter {path} cannot be loaded: in its config, {error}.") from None
    except (TensorError, StartupError, OSError) as error:
        raise RequestError(f"The adapter {path} cannot be loaded: {str(error).rstrip('.')}.") from None
