"""What one way of saving a family calls each weight, and how it arranges the rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from baton_engine.kernels.weight import Weight
from baton_engine.models.weight_spec import WeightSpec

EXPERT = "{expert}"


@dataclass(frozen=True)
class CheckpointTensor:
    """One weight as a checkpoint stores it. It may hold the rows of several of the decoder's, its parts."""

    name: str  # without .weight or .bias
    parts: tuple[WeightSpec, ...]
    layout: "Layout"
    expert: int | None = None  # whose matrix it is, if each expert has a tensor of its own

    @property
    def stacked(self) -> int:
        """The number of experts along its first axis, or 0. `shape` is then that of one expert's matrix."""
        return self.parts[0].experts if self.expert is None else 0

    @property
    def shape(self) -> tuple[int, ...]:
        """With the outputs first, even if the file is transposed."""
        if len(self.parts) == 1:  # It may be a scalar.
            return self.parts[0].shape
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def file_shape(self) -> tuple[int, ...]:
        return self._with_stack(self.shape[::-1] if self.transposed else self.shape)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return self._with_stack(self.shape[:1])

    def _with_stack(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.stacked, *shape) if self.stacked else shape

    @property
    def transposed(self) -> bool:
        if self.stacked:
            return self.layout.transposed_stacks
        return self.layout.transposed and self.parts[0].is_projection

    @property
    def is_bare(self) -> bool:
        """Whether it is a parameter by itself, and not a module's weight."""
        return self.layout.bare_stacks if self.stacked else self.parts[0].is_parameter

    @property
    def weight_name(self) -> str:
        if self._has_old_norm_names:
            return f"{self.name}.gamma"
        return self.name if self.is_bare else f"{self.name}.weight"

    @property
    def bias_name(self) -> str:
        if self._has_old_norm_names:
            return f"{self.name}.beta"
        return f"{self.name}_bias" if self.is_bare else f"{self.name}.bias"

    @property
    def _has_old_norm_names(self) -> bool:
        return self.layout.gamma_and_beta and self.name.endswith("LayerNorm")

    @property
    def bias(self) -> bool:
        return self.parts[0].bias

    def extract(self, weight: Weight, part: WeightSpec, rows: slice = slice(None)) -> Weight:
        """Those rows of that part, in the decoder's order, for base weights and LoRA's B matrices alike."""
        index = self.parts.index(part)
        if part.role in self.layout.stacked_by_head:
            by_head = torch.arange(weight.outputs).view(part.shape[0] // part.head_size, -1)
            own = by_head.split([each.head_size for each in self.parts], dim=1)[index]
            weight = weight.take_rows(own.flatten()[rows])
        elif self.layout.alternating_experts and part.experts and len(self.parts) > 1:
            weight = weight.take_rows(slice(index, None, len(self.parts))).take_rows(rows)
        else:
            start = sum(earlier.shape[0] for earlier in self.parts[:index])
            weight = weight.take_rows(slice(start, start + part.shape[0])).take_rows(rows)
        is_paired = self.layout.paired_rotary or part.paired_rotary or (part.in_tower and self.layout.paired_tower)
        if (size := part.rotary_size) and (is_paired or part.rotary_last):
            heads = torch.arange(weight.outputs).view(-1, part.head_size)
            if part.rotary_last:
                heads = heads.roll(size, dims=1)
            if is_paired:
                heads = torch.cat([heads[:, 0:size:2], heads[:, 1:size:2], heads[:, size:]], dim=1)
            weight = weight.take_rows(heads.flatten())
        return weight


@dataclass(frozen=True)
class Layout:
    title: str
    # By role, with {} for the layer. Roles that share a name share a tensor. The name of the experts' matrices has
    # {expert} in it, or else is that of a stack: one tensor whose first axis is the expert.
    names: Mapping[str, str]
    unused: str | None = None  # a pattern for the tensors that checkpoints carry and that the decoder has no use for
    paired_rotary: bool = False  # a head rotates rows 2i and 2i + 1, where the decoder rotates i and i + size / 2
    paired_tower: bool = False  # the same for the tower alone
    # A tensor that these roles share has the first head of each, then the second head of each, and so on.
    stacked_by_head: Collection[str] = ()
    transposed: bool = False  # the projections are [inputs, outputs]
    bare_stacks: bool = False  # a stack's name does not end in .weight, and that of its bias ends in _bias
    transposed_stacks: bool = False  # they are [experts, inputs, outputs]
    alternating_experts: bool = False  # an expert's rows of gate and of up take turns
    up_before_gate: bool = False  # in a tensor that the two share
    gamma_and_beta: bool = False  # A LayerNorm's weight and bias are called so, as in the first BERT checkpoints.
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

    def has_name_for(self, weight_spec: WeightSpec) -> bool:
        return weight_spec.in_tower or weight_spec.role in self.names

    def checkpoint_tensors(self, weight_specs: Iterable[WeightSpec]) -> list[CheckpointTensor]:
        parts_by_name = defaultdict(list)
        for weight_spec in weight_specs:
            if weight_spec.role not in self.tower_computed:
                parts_by_name[self._name(weight_spec)].append(weight_spec)
        tensors = []
        for name, listed in parts_by_name.items():
            parts = tuple(reversed(listed) if self.up_before_gate and listed[0].role == "gate" else listed)
            if EXPERT in name:
                experts = range(parts[0].experts)
                tensors += [CheckpointTensor(name.replace(EXPERT, str(each)), parts, self, each) for each in experts]
            else:
                tensors.append(CheckpointTensor(name, parts, self))
        return tensors

    def _name(self, weight_spec: WeightSpec) -> str:
        if not weight_spec.in_tower:
            return self.names[weight_spec.role].format(weight_spec.layer, expert=EXPERT)
        path = weight_spec.role
        for old, new in self.tower_renames.items():
            path = path.replace(old, new)
        return self.tower_prefix + path


def detect_layout(layouts: Sequence[Layout], weight_specs: Sequence[WeightSpec], names: Collection[str]) -> Layout:
    """The layout that explains most of a file's module names; the first one in a tie.

    A layout that has no name for some role is not considered.
    """

    def explained(layout: Layout) -> int:
        return len([stored for stored in layout.checkpoint_tensors(weight_specs) if stored.name in names])

    return max((layout for layout in layouts if all(map(layout.has_name_for, weight_specs))), key=explained)
