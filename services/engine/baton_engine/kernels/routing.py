"""What the kernels of a mixture of experts exchange: the rule that chooses experts, and the choices of one step.

Each row of a step chooses `top_k` experts. A row with one of its experts is a *pair*. The grouped product works on the
pairs sorted by expert, so that each expert's rows are adjacent and its weights are read once. All of it stays in
tensors whose shapes depend only on the number of rows, so a step can be captured.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class RouterOptions:
    """How a row's logits become its experts and their weights.

    An expert's score is the sigmoid of its logit, or its share of the softmax. The experts with the highest sums of
    score and bias are chosen; without a bias or groups, those with the highest logits. The lowest id wins a tie, and
    NaN loses to every number. A chosen expert's weight is its score, renormalized and then scaled.
    """

    sigmoid: bool = False
    bias: Tensor | None = None  # float32 [experts]; it affects only the choice
    groups: int = 1  # equal runs of experts; a group's value is the sum of its two best experts' values
    top_groups: int = 1  # only experts in this many best groups may be chosen
    renormalize: bool = True  # divide by `eps` plus the sum of the chosen scores
    eps: float = 0.0
    scale: float = 1.0
    expert_scales: Tensor | None = None  # float32 [experts]


@dataclass(frozen=True)
class Routing:
    """`Kernels.route` writes the first two, and `Kernels.sort_by_expert` the others. All are contiguous.

    A rank may hold only some of the experts. The pairs of the others have no place in the sorted order.
    """

    expert_ids: Tensor  # [rows, top_k], best first and distinct within a row
    weights: Tensor  # float32 [rows, top_k]
    places: Tensor  # [rows, top_k]: where each pair stands in the sorted order, or -1
    starts: Tensor  # [held experts + 1]: the e-th has the places from starts[e] to starts[e + 1], in the order of rows
    source_rows: Tensor  # [rows * top_k]: the row of the pair at each place; 0 at the places left over
    # [rows * top_k]: the row's adapter * held experts + e at each place; -1 if it has none, and at the places left over
    adapter_indices: Tensor

    @staticmethod
    def empty(rows: int, top_k: int, held_experts: int, device: torch.device) -> "Routing":
        def indices(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        return Routing(
            expert_ids=indices(rows, top_k),
            weights=torch.empty(rows, top_k, device=device),
            places=indices(rows, top_k),
            starts=indices(held_experts + 1),
            source_rows=indices(rows * top_k),
            adapter_indices=indices(rows * top_k),
        )

    def first_rows(self, rows: int) -> "Routing":
        """A view of the same memory for a smaller step."""
        pairs = rows * self.expert_ids.shape[1]
        return Routing(
            expert_ids=self.expert_ids[:rows],
            weights=self.weights[:rows],
            places=self.places[:rows],
            starts=self.starts,
            source_rows=self.source_rows[:pairs],
            adapter_indices=self.adapter_indices[:pairs],
        )
