"""The scheduler and the step loop around a `PaperExecutor`, with the answers that they have given."""

from collections import defaultdict

from baton_engine.core import EngineCore
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Generate, Sampling
from baton_shared.messages.prompt import Prompt
from tests.support.paper_executor import CONTEXT, PaperExecutor, assert_nothing_is_held


class Rig:
    def __init__(self, num_blocks=64, max_num_seqs=8, step=64, interleaved=None, in_flight=1, **limits):
        self.scheduler = Scheduler(SchedulerConfig(num_blocks, max_num_seqs, step, interleaved or step, **limits))
        self.executor = PaperExecutor(self.scheduler.config.cache_groups)
        self.core = EngineCore(self.scheduler, self.executor, in_flight)
        self.answers, self.started, self.errors, self.finished = defaultdict(list), {}, {}, {}

    def add(self, request, context=CONTEXT):
        self.answers[request.id] = list(request.output_ids)
        self.scheduler.add(sequence := Sequence(request, context))
        return sequence

    def step(self):
        for sequence, outcome in self.core.step():
            number = sequence.request.id
            assert number not in self.finished and number not in self.errors
            if isinstance(outcome, RequestError):
                self.errors[number] = outcome
                continue
            assert outcome.index == len(self.answers[number])
            assert (outcome.started is None) == (number in self.started)
            self.started.setdefault(number, outcome.started)
            self.answers[number] += outcome.token_ids
            if outcome.finish_reason:
                self.finished[number] = outcome.finish_reason

    def finish(self):
        for _ in range(20_000):
            if not self.core.has_work:
                break
            self.step()
        load = self.scheduler.load
        assert (load.running, load.waiting, load.queued_tokens) == (0, 0, 0)
        assert_nothing_is_held(self.scheduler)
        assert not self.executor.open_grammars


def ask(number, prompt, max_tokens=8, media=(), **fields):
    return Generate(number, Prompt(list(prompt), list(media)), Sampling(seed=number, max_tokens=max_tokens), **fields)
