"""Measures what scheduling and batch preparation add to a decode step of 256 sequences.

    python -m bench.scheduling

The scheduler and the runner are the real ones. The model and the sampling kernel take no time.
"""

import json
import random
import statistics
import time

import torch

from baton_engine.cache_groups import Full
from baton_engine.core import EngineCore
from baton_engine.kernels.interface import Target
from baton_engine.kernels.reference import ReferenceKernels
from baton_engine.running.grammars import GrammarWorkers
from baton_engine.running.runner import Capacity, ModelRunner
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.engine import Generate, Sampling
from baton_shared.messages.prompt import Prompt

SEQUENCES, CONTEXT, STEP_TOKENS = 256, 8192, 8192


class InstantModel:
    vocab_size, hidden_size = 32_000, 1
    cache_groups = (Full(),)
    pools = False

    def allocate_buffers(self, max_rows):
        self._hidden = torch.zeros(max_rows, 1)

    def forward(self, batch, advance):
        return self._hidden[: len(batch.token_ids)]

    def read_adapter(self, path):
        raise NotImplementedError

    def logits(self, out, hidden):
        pass


class InstantKernels(ReferenceKernels):
    def sample(self, out, logits, rows):
        torch.remainder(rows.noise_keys[:, 0], logits.shape[1], out=out)


def median_step_ms(queued, output_tokens):
    """Over the last 200 steps of the answers, planned one step ahead as on a GPU."""
    model, kernels = InstantModel(), InstantKernels(Target(torch.device("cpu"), torch.float32))
    capacity = Capacity(STEP_TOKENS, SEQUENCES, SEQUENCES, CONTEXT)
    runner = ModelRunner(model, kernels, capacity, GrammarWorkers(lambda: None, model.vocab_size))
    core = EngineCore(
        Scheduler(SchedulerConfig(1 << 17, SEQUENCES, STEP_TOKENS, STEP_TOKENS, async_scheduling=True)), runner, 2
    )
    for number in range(SEQUENCES + queued):
        prompt = Prompt(random.choices(range(model.vocab_size), k=random.randint(100, 156)))
        sampling = Sampling(number, CONTEXT, temperature=0.7, top_p=0.9, top_k=40)
        core.scheduler.add(Sequence(Generate(number, prompt, sampling), CONTEXT))
    seconds = []
    for _ in range(output_tokens):
        start = time.perf_counter()
        core.step()
        assert core.scheduler.load.running
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[-200:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for queued, output_tokens in ((256, 220), (2560, 220), (256, 2200)):
        step_ms = round(median_step_ms(queued, output_tokens), 3)
        print(json.dumps({"queued": queued, "output_tokens": output_tokens, "step_ms": step_ms}))
