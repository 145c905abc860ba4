"""An executor with no model, whose tokens depend on every KV entry that a real one would read.

Each place in its pool holds a hash of all the tokens up to it. A stale, shared-too-early or misplaced block
therefore changes the answer, which `expected_answer` works out without any pool.
"""

from baton_engine.scheduling.plan import LAST_SAMPLED, StepResult
from baton_shared.messages.engine import Logprobs
from baton_shared.prefix import BLOCK_SIZE

VOCAB_SIZE = 5  # so small that text repeats itself, and drafts both hit and miss


def fold(state, token, adapter):
    return hash((state, token, adapter))


def draw(state, last_token, seed):
    return (last_token + 1) % VOCAB_SIZE if state % 8 else hash((state, seed)) % VOCAB_SIZE


def expected_answer(request, max_model_len):
    adapter, sampling = request.adapter and request.adapter.path, request.sampling
    state, answer, last = 0, [], request.prompt.token_ids[-1]
    for token in request.prompt.token_ids:
        state = fold(state, token, adapter)
    while len(answer) < min(sampling.max_tokens, max_model_len - len(request.prompt.token_ids)):
        answer.append(last := draw(state, last, sampling.seed))
        state = fold(state, last, adapter)
        if last in sampling.stop_token_ids:
            break
    return answer


class Done:
    def __init__(self, result):
        self.result = lambda: result


class PaperExecutor:
    def __init__(self):
        self.plans = []  # those that ran
        self.fault = lambda plan: None  # may raise
        self.pool, self.tables, self.admissions, self.adapters, self.last_drawn = {}, {}, {}, {}, {}

    def submit(self, plan):
        for slot, index, blocks in plan.new_blocks:
            self.tables.setdefault(slot, {}).update(enumerate(blocks, index))
        self.fault(plan)
        self.plans.append(plan)
        self.admissions.update((admission.slot, admission) for admission in plan.admissions)
        self.adapters.update((load.adapter_slot, load.path) for load in plan.adapter_loads)
        tokens, drawn = iter(plan.token_ids), []
        for slot, start, count, samples in zip(plan.slots, plan.starts, plan.counts, plan.samples, strict=True):
            admission = self.admissions[slot]
            adapter = self.adapters[admission.adapter_slot] if admission.adapter_slot >= 0 else None
            state = 0
            for index in range(start):
                token, stored = self.pool[self._place(slot, index)]
                state = fold(state, token, adapter)
                assert state == stored, "a block holds another prefix's KV"
            for index in range(start, start + count):
                token = next(tokens)
                token = self.last_drawn[slot] if token == LAST_SAMPLED else token
                state = fold(state, token, adapter)
                self.pool[self._place(slot, index)] = token, state
                if index >= start + count - samples:
                    drawn.append(draw(state, token, admission.sampling.seed))
                    self.last_drawn[slot] = drawn[-1]
        scored = {x.slot: [Logprobs(-float(token), 1, [], []) for token in x.token_ids] for x in plan.scorings}
        return Done(StepResult(drawn, prompt_logprobs=scored))

    def _place(self, slot, index):
        return self.tables[slot][index // BLOCK_SIZE], index % BLOCK_SIZE
