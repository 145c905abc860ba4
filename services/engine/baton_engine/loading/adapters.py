"""Reads LoRA adapters as PEFT and mistral-finetune save them, whichever layout the base model came in."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.accounting import abbreviate
from baton_engine.loading.base_checkpoint import BaseCheckpoint
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.interface import TensorError
from baton_engine.models.config import ConfigError, Count, read_keys, refuse
from baton_engine.models.layout import CheckpointTensor, Layout, detect_layout
from baton_engine.models.linear import LoraDelta
from baton_engine.models.spec import WeightSpec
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
    "target_parameters": [[]],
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

    def scaling(self, module: str, rank: int) -> float:
        if rank != (stated := _for_module(self.rank_pattern, module, self.r)):
            raise ConfigError(f"r is {stated:g}, but {module} has rank {rank}, so the config is another adapter's")
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


class NativeLoraKeys(Struct):
    scaling: Finite = 2.0


class NativeKeys(Struct):
    lora: NativeLoraKeys | None = None

    def scaling(self, module: str, rank: int) -> float:
        """Unlike PEFT's alpha, it is not divided by the rank."""
        return (self.lora or NativeLoraKeys()).scaling


@dataclass(frozen=True)
class LoraPair:
    stored: CheckpointTensor
    a: str  # the names of its tensors
    b: str
    scaling: float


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
        self._projections = [weight_spec for weight_spec in weight_specs if weight_spec.is_projection]
        self.max_loras, self.max_rank = max_loras, max_rank
        # Comparing an embedding table takes long, so `read`, which runs inside a step, reuses the result of `check`.
        self._cleared: deque[tuple[Path, int]] = deque(maxlen=CLEARED_FILES)

    def check(self, path: str) -> None:
        with _explained(path):
            self._open(path)

    def read(self, path: str) -> dict[WeightSpec, LoraDelta]:
        changes = {}
        with _explained(path):
            files, pairs = self._open(path)
            for pair in pairs:
                a, b = files.read_floats(pair.a), files.read_floats(pair.b) * pair.scaling
                if not (a.isfinite().all() and b.isfinite().all()):
                    raise TensorError(
                        f"its matrices for {pair.stored.name} hold NaN or infinity. Training had diverged"
                    )
                for part in pair.stored.parts:
                    changes[part] = LoraDelta(a, pair.stored.extract(Weight(b), part).values.T)
        return changes

    def _open(self, path: str) -> tuple[TensorFiles, list[LoraPair]]:
        found = adapter_files(Path(path))
        keys, files = _read_config(found), TensorFiles([found.weights])
        if not files.tensors:
            raise TensorError("it holds no tensors. It was probably saved from a rank that had none; save it again")
        names = {(key[1], key[2]): name for name in files.tensors if (key := LORA_KEY.fullmatch(name))}
        adapted = {module for module, _ in names}
        layout = detect_layout(self._layouts, self._projections, adapted)
        projections = layout.checkpoint_tensors(self._projections)
        targets = {stored.name: stored for stored in projections if stored.name in adapted}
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
        pairs = []
        for module, stored in targets.items():
            if (module, "A") not in names or (module, "B") not in names:
                raise TensorError(f"{module} has only one of lora_A and lora_B. The save is probably incomplete")
            a, b = names[module, "A"], names[module, "B"]
            pairs.append(LoraPair(stored, a, b, keys.scaling(module, self._rank(files, stored, a, b))))
        return files, pairs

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
        own = {stored.name: stored for stored in layout.checkpoint_tensors(self._weight_specs)}
        own.setdefault(layout.names["head"], own[layout.names["embed"]])  # A tied head is the embedding table.
        return key[1] in own and self._base.holds(own[key[1]].parts, key[2] == "bias", values)

    def _rank(self, files: TensorFiles, stored: CheckpointTensor, a: str, b: str) -> int:
        outputs, inputs = stored.shape
        a_shape = files.tensors[a].shape
        rank = max(a_shape[0], 1) if a_shape else 1  # A shape that is absurd is refused just below.
        for name, shape in ((a, (rank, inputs)), (b, (outputs, rank))):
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
