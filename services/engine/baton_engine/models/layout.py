"""What one way of saving a family calls each weight, and how it arranges the rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from baton_engine.kernels.weight import Weight
from baton_engine.models.spec import WeightSpec


@dataclass(frozen=True)
class CheckpointTensor:
    """One module of a checkpoint. It may stack the rows of several of the decoder's."""

    name: str  # without .weight or .bias
    parts: tuple[WeightSpec, ...]
    paired_rotary: bool
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """With the outputs first, even if the file is transposed."""
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def weight(self) -> str:
        """The name of its main tensor."""
        return self.name if self.parts[0].is_parameter else f"{self.name}.weight"

    @property
    def bias(self) -> bool:
        return self.parts[0].bias

    def extract(self, weight: Weight, part: WeightSpec, rows: slice = slice(None)) -> Weight:
        """Those rows of that part, in the decoder's order, for base weights and LoRA's B matrices alike."""
        start = sum(earlier.shape[0] for earlier in self.parts[: self.parts.index(part)])
        weight = weight.take_rows(slice(start, start + part.shape[0])).take_rows(rows)
        if self.paired_rotary and part.head_size:
            pairs = torch.arange(weight.outputs).view(-1, part.head_size // 2, 2)
            weight = weight.take_rows(pairs.transpose(1, 2).flatten())
        return weight


@dataclass(frozen=True)
class Layout:
    title: str
    names: Mapping[str, str]  # by role, with {} for the layer; roles that share a name are stacked in one tensor
    unused: str = "(?!)"  # matches the tensors that checkpoints carry and that the decoder has no use for
    paired_rotary: bool = False  # a head rotates rows 2i and 2i + 1, where the decoder rotates i and i + size / 2
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    tower_prefix: str = ""  # comes before a module's path in the tower
    tower_renames: Mapping[str, str] = field(default_factory=dict)  # what it writes for parts of such a path
    tower_computed: Collection[str] = ()  # the paths that it leaves out

    def with_prefix(self, old: str, new: str) -> "Layout":
        """The same, with another prefix."""
        names = {role: new + name[len(old) :] if name.startswith(old) else name for role, name in self.names.items()}
        return replace(self, names=names)

    def checkpoint_tensors(self, weight_specs: Iterable[WeightSpec]) -> list[CheckpointTensor]:
        groups = defaultdict(list)
        for weight_spec in weight_specs:
            if weight_spec.role not in self.tower_computed:
                groups[self._name(weight_spec)].append(weight_spec)
        return [
            CheckpointTensor(name, tuple(parts), self.paired_rotary, self.transposed and parts[0].layer is not None)
            for name, parts in groups.items()
        ]

    def _name(self, weight_spec: WeightSpec) -> str:
        if not weight_spec.in_tower:
            return self.names[weight_spec.role].format(weight_spec.layer)
        path = weight_spec.role
        for part, spelling in self.tower_renames.items():
            path = path.replace(part, spelling)
        return self.tower_prefix + path


def detect_layout(layouts: Sequence[Layout], weight_specs: Sequence[WeightSpec], names: Collection[str]) -> Layout:
    """The layout that explains most of a file's module names; the first one in a tie."""
    return max(
        layouts, key=lambda layout: sum(stored.name in names for stored in layout.checkpoint_tensors(weight_specs))
    )
