"""Runs the head of a model that embeds or classifies on a step's rows, and brings its outputs to the host."""

import numpy as np
from torch import Tensor

from baton_engine.models.pooler import Pooler
from baton_engine.running.staging import Download, to_device
from baton_engine.scheduling.plan import PooledRows, StepResult


class PooledStep:
    """A step that the device has been given."""

    def __init__(self, pooler: Pooler, hidden: Tensor, poolings: list[PooledRows]) -> None:
        spans = pooler.spans([(each.origin, each.start, each.stop) for each in poolings])
        outputs = pooler.run(hidden, to_device(np.array(spans, np.int32), hidden.device))
        self.hidden = hidden  # valid until the next step
        self._slots = [each.slot for each in poolings]
        self._download = Download([outputs], hidden.device)

    def result(self) -> StepResult:
        (outputs,) = self._download.tensors()
        return StepResult(
            [], pooled={slot: row.tobytes() for slot, row in zip(self._slots, outputs.numpy(), strict=True)}
        )
