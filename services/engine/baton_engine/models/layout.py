"""What one way of saving a family calls each weight, and how it arranges the rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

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
    def bias(self) -> bool:
        return self.parts[0].bias

    def cut(self, weight: Weight, part: Module) -> Weight:
        """That part's rows, in the decoder's order. Base weights and LoRA's B matrices both come through here."""
        start = sum(earlier.shape[0] for earlier in self.parts[: self.parts.index(part)])
        weight = weight.take_rows(slice(start, start + part.shape[0]))
        if self.paired_rotary and part.head_size:
            pairs = torch.arange(part.shape[0]).view(-1, part.head_size // 2, 2)
            weight = weight.take_rows(pairs.transpose(1, 2).flatten())
        return weight


@dataclass(frozen=True)
class Layout:
    title: str
    names: Mapping[str, str]  # by role, with {} for the layer; roles that share a name are stacked in one tensor
    unused: str = "(?!)"  # matches the tensors that checkpoints carry and that the decoder has no use for
    paired_rotary: bool = False  # a head rotates rows 2i and 2i + 1, where the decoder rotates i and i + size / 2
    transposed: bool = False  # the layers' matrices are [inputs, outputs]

    def moved(self, old: str, new: str) -> "Layout":
        """The same, with another prefix."""
        names = {role: new + name[len(old) :] if name.startswith(old) else name for role, name in self.names.items()}
        return replace(self, names=names)

    def store(self, modules: Iterable[Module]) -> list[Stored]:
        groups = defaultdict(list)
        for module in modules:
            groups[self.names[module.role].format(module.layer)].append(module)
        return [
            Stored(name, tuple(parts), self.paired_rotary, self.transposed and parts[0].layer is not None)
            for name, parts in groups.items()
        ]


def recognise(layouts: Sequence[Layout], modules: Sequence[Module], names: Collection[str]) -> Layout:
    """The layout that explains most of a file's module names; the first one in a tie."""
    return max(layouts, key=lambda layout: sum(stored.name in names for stored in layout.store(modules)))
