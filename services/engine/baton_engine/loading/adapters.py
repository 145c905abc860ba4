"""Reads LoRA adapters as PEFT and mistral-finetune save them, whichever layout the base model came in."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton_engine.kernels.weight import Weight
from baton_engine.loading.accounting import TensorError, abbreviate
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.models.families.family import ConfigError, Count, read_keys, refuse
from baton_engine.models.layout import CheckpointTensor, Layout, detect_layout
from baton_engine.models.linear import LoraDelta
from baton_engine.models.spec import WeightSpec
from baton_shared.errors import RequestError, StartupError
from baton_shared.model.adapter import AdapterFiles, adapter_files
from baton_shared.model.text import read_json

KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")

HARMLESS_PEFT: dict[str, list[Any]] = {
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
class Pair:
    stored: CheckpointTensor
    a: str  # the names of its tensors
    b: str
    scaling: float


class AdapterReader:
    """Implements `AdapterSource`."""

    def __init__(
        self, weight_specs: Sequence[WeightSpec], layouts: Sequence[Layout], slots: int, max_rank: int
    ) -> None:
        self._projections = [weight_spec for weight_spec in weight_specs if weight_spec.is_projection]
        self._layouts, self.slots, self.max_rank = layouts, slots, max_rank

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

    def _open(self, path: str) -> tuple[TensorFiles, list[Pair]]:
        found = adapter_files(Path(path))
        keys, files = _read_config(found), TensorFiles([found.weights])
        if not files.tensors:
            raise TensorError("it holds no tensors. It was probably saved from a rank that had none; save it again")
        names = {(key[1], key[2]): name for name in files.tensors if (key := KEY.fullmatch(name))}
        adapted = {module for module, _ in names}
        layout = detect_layout(self._layouts, self._projections, adapted)
        targets = {
            stored.name: stored for stored in layout.checkpoint_tensors(self._projections) if stored.name in adapted
        }
        used = {name for (module, _), name in names.items() if module in targets}
        if unmatched := [name for name in files.tensors if name not in used]:
            raise TensorError(
                f"no projection of this model matches {abbreviate(unmatched)}. It was made for another model, "
                "or it also changes embeddings, the head, norms, biases or a tower, in which case merge it into the "
                "base model"
            )
        pairs = []
        for module, stored in targets.items():
            if (module, "A") not in names or (module, "B") not in names:
                raise TensorError(f"{module} has only one of lora_A and lora_B. The save is probably incomplete")
            a, b = names[module, "A"], names[module, "B"]
            pairs.append(Pair(stored, a, b, keys.scaling(module, self._rank(files, stored, a, b))))
        return files, pairs

    def _rank(self, files: TensorFiles, stored: CheckpointTensor, a: str, b: str) -> int:
        rank, (outputs, inputs) = max((*files.tensors[a].shape[:1], 1)), stored.shape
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
    refuse(config, HARMLESS_PEFT)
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
