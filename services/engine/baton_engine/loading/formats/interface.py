"""What a way of storing quantized weights must be able to say. A weight that no format holds is plain floats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.files import TensorFiles
from baton_engine.loading.stacks import ExpertView
from baton_engine.models.config import ConfigError
from baton_engine.models.layout import CheckpointTensor
from baton_shared.model.headers import TensorInfo

Headers: TypeAlias = Mapping[str, TensorInfo]

CODES_SUFFIXES = ("weight", "qweight", "weight_packed")  # what the formats call the main tensor of a module


class TensorError(Exception):
    """What is wrong with a checkpoint's tensors and the likely cause. The loader says which model it is about."""


class WeightFormat(ABC):
    """Only `read` touches a weight, so that a checkpoint is refused or sized from its headers."""

    @abstractmethod
    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        """Whether that weight is in this format. The tensors decide, since a config may use another layout's names."""

    @abstractmethod
    def shapes(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, tuple[int, ...] | None]:
        """The tensors that make up the weight, apart from its bias. A shape of None is left to `check`."""

    @abstractmethod
    def check(self, stored: CheckpointTensor, tensors: Headers) -> None:
        """Raise `TensorError` for any other fault, such as a wrong type. Every tensor of `shapes` is there."""

    @abstractmethod
    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        """The whole weight, with its rows in the file's order."""

    @abstractmethod
    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        """Once loaded, scales included."""

    @abstractmethod
    def describe(self, held: Sequence[CheckpointTensor], tensors: Headers) -> str:
        """For `baton check`, given the weights that it holds."""


@dataclass(frozen=True)
class StackedFormat(WeightFormat):
    """A stack of experts, each of which is a matrix in another format."""

    inner: WeightFormat

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        view = ExpertView(stored, tensors)
        return self.inner.holds(view.stored, view.tensors)

    def shapes(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, tuple[int, ...] | None]:
        view = ExpertView(stored, tensors)
        return view.in_file(self.inner.shapes(view.stored, view.tensors))

    def check(self, stored: CheckpointTensor, tensors: Headers) -> None:
        view = ExpertView(stored, tensors)
        self.inner.check(view.stored, view.tensors)

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        raise AssertionError("a stack is read one expert at a time")

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        view = ExpertView(stored, tensors)
        return self.inner.bytes_per_weight(view.stored, view.tensors)

    def describe(self, held: Sequence[CheckpointTensor], tensors: Headers) -> str:
        views = [ExpertView(stored, tensors) for stored in held]
        experts = [view.stored for view, stored in zip(views, held, strict=True) for _ in range(stored.stacked)]
        headers = {name: info for view in views for name, info in view.tensors.items()}
        return f"{self.inner.describe(experts, headers)} of experts"


def format_of(formats: Sequence[WeightFormat], stored: CheckpointTensor, tensors: Headers) -> WeightFormat | None:
    if stored.stacked:
        formats = [StackedFormat(each) for each in formats]
    return next((each for each in formats if each.holds(stored, tensors)), None)


def wrong_type(name: str, info: TensorInfo) -> TensorError:
    return TensorError(
        f"{name} has the type {info.dtype}, which Baton does not load there. "
        "Fetch the unquantized model, or a quantized one whose config says how it was made"
    )


def unknown_method(method: str) -> ConfigError:
    return ConfigError(
        f"the weights are quantized with {method}, which Baton does not load. "
        "Fetch the unquantized model (--quantization makes it smaller while loading), or a version in GGUF, AWQ, "
        "GPTQ, FP8 or NVFP4"
    )
