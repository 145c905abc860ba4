"""A step that the device has been given, and the reading of its results."""

from torch import Tensor

from baton_engine.kernels.interface import LogprobsTensors
from baton_engine.running.sampler import SampledRows
from baton_engine.running.staging import Download
from baton_engine.scheduling.plan import StepResult
from baton_shared.messages.engine import Logprobs


class LaunchedStep:
    """`scores` are the drawn tokens' own, and `prompt_scores` are (slot, a run of its prompt's) in order."""

    def __init__(
        self,
        draws: SampledRows,
        token_ids: Tensor,
        scores: LogprobsTensors | None,
        prompt_scores: list[tuple[int, LogprobsTensors]],
    ) -> None:
        self.draws = draws
        self.token_ids = token_ids  # on the device
        self._has_scores = scores is not None
        self._scored_slots = [slot for slot, _ in prompt_scores]
        tensors = [token_ids]
        for part in [*(run for _, run in prompt_scores), *([scores] if scores else [])]:
            tensors += [part.logprobs, part.ranks, part.top_ids, part.top_logprobs]
        self._download = Download(tensors, token_ids.device)
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        if self._result is None:
            token_ids, *lists = self._download.wait()
            runs = [list(map(Logprobs, *lists[at : at + 4])) for at in range(0, len(lists), 4)]
            result = StepResult(token_ids, runs.pop() if self._has_scores else [], {}, self.draws.record(token_ids))
            for slot, run in zip(self._scored_slots, runs, strict=True):
                result.prompt_logprobs.setdefault(slot, []).extend(run)
            self._result = result
        return self._result
