"""What one way of saving a family calls each weight, and how it arranges the rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from baton_engine.kernels.weight import Weight
from baton_engine.models.spec import Module


@dataclass(frozen=True)
class Stored:
    """One module of a checkpoint. It may stack the rows of several of the decoder's."""

    name: str  # without .weight or .bias
    parts: tuple[Module, ...]
    paired_rotary: bool
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """With the outputs first, even if the file is transposed."""
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def weight(self) -> str:
        """The name of its main tensor."""
        return self.name if self.parts[0].bare else f"{self.name}.weight"

    @property
    def bias(self) -> bool:
        return self.parts[0].bias

    def cut(self, weight: Weight, part: Module, rows: slice = slice(None)) -> Weight:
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
    tower_spelling: Mapping[str, str] = field(default_factory=dict)  # what it writes for parts of such a path
    tower_computes: Collection[str] = ()  # the paths that it leaves out

    def moved(self, old: str, new: str) -> "Layout":
        """The same, with another prefix."""
        names = {role: new + name[len(old) :] if name.startswith(old) else name for role, name in self.names.items()}
        return replace(self, names=names)

    def store(self, modules: Iterable[Module]) -> list[Stored]:
        groups = defaultdict(list)
        for module in modules:
            if module.role not in self.tower_computes:
                groups[self._name(module)].append(module)
        return [
            Stored(name, tuple(parts), self.paired_rotary, self.transposed and parts[0].layer is not None)
            for name, parts in groups.items()
        ]

    def _name(self, module: Module) -> str:
        if not module.in_tower:
            return self.names[module.role].format(module.layer)
        path = module.role
        for part, spelling in self.tower_spelling.items():
            path = path.replace(part, spelling)
        return self.tower_prefix + path


def recognise(layouts: Sequence[Layout], modules: Sequence[Module], names: Collection[str]) -> Layout:
    """The layout that explains most of a file's module names; the first one in a tie."""
    return max(layouts, key=lambda layout: sum(stored.name in names for stored in layout.store(modules)))
