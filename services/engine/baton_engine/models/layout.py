"""What one way of saving a family calls each weight, and how it arranges the rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from baton_engine.kernels.weight import Weight
from baton_engine.models.spec import WeightSpec


@dataclass(frozen=True)
class CheckpointTensor:
    """One weight as a checkpoint stores it. It may hold the rows of several of the decoder's, its parts."""

    name: str  # without .weight or .bias
    parts: tuple[WeightSpec, ...]
    layout: "Layout"

    @property
    def shape(self) -> tuple[int, ...]:
        """With the outputs first, even if the file is transposed."""
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def file_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def transposed(self) -> bool:
        return self.layout.transposed and self.parts[0].is_projection

    @property
    def weight_name(self) -> str:
        return self.name if self.parts[0].is_parameter else f"{self.name}.weight"

    @property
    def bias(self) -> bool:
        return self.parts[0].bias

    def extract(self, weight: Weight, part: WeightSpec, rows: slice = slice(None)) -> Weight:
        """Those rows of that part, in the decoder's order, for base weights and LoRA's B matrices alike."""
        index = self.parts.index(part)
        if self.layout.qkv_by_head and part.role in ("q", "k", "v"):
            by_head = torch.arange(weight.outputs).view(-1, len(self.parts), part.head_size)
            weight = weight.take_rows(by_head[:, index].flatten()[rows])
        else:
            start = sum(earlier.shape[0] for earlier in self.parts[:index])
            weight = weight.take_rows(slice(start, start + part.shape[0])).take_rows(rows)
        if self.layout.paired_rotary and (size := part.rotary_size):
            heads = torch.arange(weight.outputs).view(-1, part.head_size)
            evens, odds, unrotated = heads[:, 0:size:2], heads[:, 1:size:2], heads[:, size:]
            weight = weight.take_rows(torch.cat([evens, odds, unrotated], dim=1).flatten())
        return weight


@dataclass(frozen=True)
class Layout:
    title: str
    names: Mapping[str, str]  # by role, with {} for the layer; roles that share a name are stacked in one tensor
    unused: str | None = None  # a pattern for the tensors that checkpoints carry and that the decoder has no use for
    paired_rotary: bool = False  # a head rotates rows 2i and 2i + 1, where the decoder rotates i and i + size / 2
    qkv_by_head: bool = False  # the stacked tensor has q, k and v of the first head, then of the second, and so on
    transposed: bool = False  # the projections are [inputs, outputs]
    tower_prefix: str = ""  # comes before a module's path in the tower
    tower_renames: Mapping[str, str] = field(default_factory=dict)  # parts of such a path, and what the file has
    tower_computed: Collection[str] = ()  # the paths that the file leaves out, for the tower to compute

    def with_names(self, **names: str) -> "Layout":
        """The same, with other names for some roles."""
        return replace(self, names={**self.names, **names})

    def with_prefix(self, old: str, new: str) -> "Layout":
        """The same, with `new` in place of `old` wherever a name starts with it."""
        names = {role: new + name.removeprefix(old) for role, name in self.names.items() if name.startswith(old)}
        return self.with_names(**names)

    def checkpoint_tensors(self, weight_specs: Iterable[WeightSpec]) -> list[CheckpointTensor]:
        parts_by_name = defaultdict(list)
        for weight_spec in weight_specs:
            if weight_spec.role not in self.tower_computed:
                parts_by_name[self._name(weight_spec)].append(weight_spec)
        return [CheckpointTensor(name, tuple(parts), self) for name, parts in parts_by_name.items()]

    def _name(self, weight_spec: WeightSpec) -> str:
        if not weight_spec.in_tower:
            return self.names[weight_spec.role].format(weight_spec.layer)
        path = weight_spec.role
        for old, new in self.tower_renames.items():
            path = path.replace(old, new)
        return self.tower_prefix + path


def detect_layout(layouts: Sequence[Layout], weight_specs: Sequence[WeightSpec], names: Collection[str]) -> Layout:
    """The layout that explains most of a file's module names; the first one in a tie."""

    def explained(layout: Layout) -> int:
        return len([stored for stored in layout.checkpoint_tensors(weight_specs) if stored.name in names])

    return max(layouts, key=explained)
