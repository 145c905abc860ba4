"""Runs requests through a real engine in the test's own process."""

from dataclasses import dataclass, field, replace

import torch

from baton_engine.core import EngineCore
from baton_engine.intake import accept, accept_call
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.startup import start_engine
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Embed, Generate, Logprobs, Output, Sampling
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import open_model
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

POOL_TOKENS = 4096


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    error: str | None = None
    cached_tokens: int = field(default=0, compare=False)


def ask(token_ids, max_tokens=8, seed=0, choice=0, output_ids=(), **sampling):
    sampling = Sampling(seed=seed, max_tokens=max_tokens, **sampling)
    return Generate(0, Prompt(list(token_ids)), sampling, choice, list(output_ids))


class Engine:
    """The model is loaded once; `restart` gives it a new scheduler, with other limits and an empty prefix cache."""

    def __init__(self, model, devices=None, group=None, **settings):
        """`settings` are those of `EngineSettings` and of `ModelSettings`."""
        of_model = {name: settings.pop(name) for name in vars(ModelSettings()) if name in settings}
        folder = open_model(ModelSettings(str(model), **of_model))
        settings = EngineSettings(**{"kv_cache_tokens": POOL_TOKENS, "threads": 1} | settings)
        self.core, self.info = start_engine(folder, settings, devices=devices, group=group)
        self.config = self.core.scheduler.config  # as the engine has sized it
        self.cache_groups, self.drafter = self.config.cache_groups, self.core.scheduler.drafter
        self.restart()

    def restart(self, in_flight=1, **limits):
        config = SchedulerConfig(self.info.num_blocks, self.info.max_num_seqs, 512, 512, self.cache_groups)
        kept = ("num_state_pages", "checkpoint_interval", "whole_prompts", "prefix_caching")
        own = {name: getattr(self.config, name) for name in kept}
        self.core = EngineCore(Scheduler(replace(config, **own | limits), self.drafter), self.core.executor, in_flight)
        return self

    @property
    def load(self):
        return self.core.scheduler.load

    def run(self, *requests, frames=()):
        """Each request's `Answer`. `frames` has a list of frames for each request that has tensors."""
        answers = {}
        for index, request in enumerate(requests):
            sequence = accept(request, self.info, self.core.scheduler.config, frames[index] if frames else [], b"")
            answer = Answer(list(request.output_ids))
            if isinstance(sequence, Output):
                _take(answers.setdefault(index, answer), sequence)
            else:
                answers[sequence] = answer
                self.core.scheduler.add(sequence)
        while self.core.has_work:
            for sequence, outcome in self.core.step():
                _take(answers[sequence], outcome)
        assert self.load.used_blocks == 0
        return list(answers.values())

    def embed(self, inputs, **options):
        """[inputs, outputs]. `options` are fields of `Embed`."""
        call = accept_call(Embed(0, inputs, **options), self.info, b"")
        self.core.scheduler.embed_queue.add(call)
        while self.core.has_work:
            assert not [outcome for _, outcome in self.core.step() if isinstance(outcome, RequestError)]
        assert self.load.used_blocks == 0
        return torch.frombuffer(bytearray().join(call.outputs), dtype=torch.float32).view(len(inputs), -1)


def _take(answer, outcome):
    if isinstance(outcome, RequestError):
        answer.error = outcome.message
        return
    answer.token_ids += outcome.token_ids
    answer.logprobs += outcome.logprobs or []
    answer.finish_reason = outcome.finish_reason
    if outcome.started:
        answer.prompt_logprobs, answer.cached_tokens = outcome.started.prompt_logprobs, outcome.started.cached_tokens
