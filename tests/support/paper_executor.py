"""An executor with no model, whose tokens depend on every KV entry that a real one would read.

In each cache group, a token's place in the pool holds a hash of all the tokens and media up to it. A block that is
stale, freed or shared too early, or in the wrong group therefore trips a check or changes the answer, which
`expected_answer` works out without any pool. A state page holds the same hash, and the position that it is for.
"""

import random
from itertools import accumulate, chain, pairwise
from zlib import crc32

import pytest

from baton_engine.cache_groups import Cross, Full, Window, blocks_for, blocks_to_run
from baton_engine.scheduling.plan import LAST_SAMPLED, NO_PAGE, OutOfMemory, StepResult
from baton_shared.messages.engine import Logprobs
from baton_shared.messages.prompt import MediaUnit, Prompt
from baton_shared.prefix import BLOCK_SIZE

VOCAB_SIZE = 5  # so small that text repeats itself, and drafts both hit and miss
CONTEXT = 128
MAX_CROSS_KEYS, MAX_PICTURE_TOKENS = 44, 22  # of a `random_prompt`

# Windows that end inside a block and at its edge, and one that is shorter than a run of drafts.
CACHE_GROUPS = [
    (Full(),),
    (Window(2),),
    (Window(32),),
    (Window(21), Window(21), Full()),
    (Window(17), Window(40)),
    (Window(19, bidirectional=True), Full()),
    (Full(), Cross()),
    (Cross(), Window(16), Full(), Cross()),
]
SEEDS = [*range(64), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(64, 320))]


def fold(state, value, adapter):
    """Python's hashes of strings and of None differ from one process to the next, and those of integers do not."""
    return hash((state, value, crc32(repr(adapter).encode())))


def sample(state, last_token, seed):
    return (last_token + 1) % VOCAB_SIZE if state % 8 else hash((state, seed)) % VOCAB_SIZE


def expected_answer(request, max_model_len=CONTEXT):
    adapter, sampling, prompt = request.adapter and request.adapter.path, request.sampling, request.prompt
    state, token_ids = 0, list(prompt.token_ids)
    for index in range(min(max_model_len, len(token_ids) + sampling.max_tokens) - 1):
        state = fold(state, _expected_input(prompt.media, index, token_ids[index]), adapter)
        if index == len(token_ids) - 1:
            token_ids.append(sample(state, token_ids[index], sampling.seed))
            if token_ids[-1] in sampling.stop_token_ids:
                break
    return token_ids[len(prompt.token_ids) :]


def _expected_input(media, index, token):
    """(the token or the tower's row in its place, the tower's rows that it attends to)"""
    embedding, attended = token, set()
    for unit in media:
        ((start, stop),) = unit.spans
        if not unit.cross_keys:
            embedding = (int(unit.digest), index - start) if start <= index < stop else embedding
        elif index < media[0].spans[0][0]:
            attended.update((int(unit.digest), row) for row in range(unit.rows))
        elif start <= index and (stop < 0 or index < stop):
            attended.update((int(unit.digest), row) for row in range(unit.cross_keys))
    return embedding, frozenset(attended)


def random_prompt(rng, stems, groups):
    """It starts like one of the stems, and may hold one or two of a few pictures, always at the same places."""
    token_ids = rng.choice(stems)[: rng.randint(0, 80)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 20))
    starts = [start for start in rng.choice([[], [], [0], [3], [3, 30]]) if start + 22 <= len(token_ids)]
    media = []
    for start, stop in zip(starts, [*starts[1:], -1], strict=False):
        picture = rng.randint(1, 3)
        unit = MediaUnit(b"%d" % picture, [(start, start + 19 + picture)], cost=rng.choice([1, 300]), tensors={})
        if Cross() in groups:
            unit.spans, unit.cross_keys, unit.padding_keys = [(start, stop)], 6 * picture, 22 - 6 * picture
        media.append(unit)
    return Prompt(token_ids, media)


def random_step_size(rng, groups):
    """A picture whose tokens see each other must fit in one step."""
    size = rng.choice([1, 7, 16, 200])
    return max(size, MAX_PICTURE_TOKENS) if any(group.bidirectional for group in groups) else size


def random_pool_size(rng, groups, max_step_tokens):
    """From the least that one sequence can finish in, to enough for many."""
    least = blocks_to_run(groups, CONTEXT, MAX_CROSS_KEYS, max_step_tokens)
    return least + rng.choice([0, 1, 6, 56]) * len(groups)


def random_states(rng):
    """Limits for `SchedulerConfig`: half of the models have recurrent layers, with from the fewest pages to many."""
    return {"num_state_pages": rng.choice([0, 0, 0, 0, 2, 3, 7, 60]), "checkpoint_interval": rng.choice([16, 48, 2048])}


def can_shrink(plan, groups):
    """Whether a smaller step could take its place. If one that cannot keeps failing, so does its request."""
    is_one_picture = len(plan.slots) == 1 and plan.embeddings and any(group.bidirectional for group in groups)
    return len(plan.token_ids) > 1 and not is_one_picture


def assert_nothing_is_held(scheduler):
    assert scheduler.load.used_blocks == 0
    assert not scheduler.states or scheduler.states.pool.num_used == 0


class Done:
    def __init__(self, result):
        self.result = lambda: result


class PaperGrammar:
    """It allows every token, and is often not ready."""

    def __init__(self, executor):
        self.matcher_id, self._executor = 0, executor
        executor.open_grammars.add(self)

    def can_start(self, answer):
        self.matcher_id = 1
        return self.can_sample(False)

    def can_sample(self, has_pending_token):
        assert self.matcher_id
        return self._executor.rng.random() < 0.7

    def stop(self):
        self.matcher_id = 0

    def close(self):
        self._executor.open_grammars.remove(self)


class PaperExecutor:
    def __init__(self, groups):
        self.plans = []  # those that ran
        self.rng, self.open_grammars = random.Random(0), set()
        self.fault = lambda plan: None  # may raise
        self.pool, self.tables, self.new_sequences, self.adapters, self.last_sampled = {}, {}, {}, {}, {}
        self.owners, self.tower_outputs, self.pages = {}, set(), {NO_PAGE: (0, 0)}
        self._windows = {at: getattr(kind, "size", 1 << 30) for at, kind in enumerate(groups) if kind.holds_tokens}
        self._sees_whole_pictures = any(kind.bidirectional for kind in groups)
        self._cross_groups = [at for at, kind in enumerate(groups) if not kind.holds_tokens]

    def has_read(self, adapter):
        return self.rng.random() < 0.7

    def open_grammar(self, grammar, tenant):
        return PaperGrammar(self)

    def prepare(self, plan):
        """What is applied even if the step fails."""
        for group, slot, index, blocks in plan.new_blocks:
            self.tables.setdefault((group, slot), {}).update(enumerate(blocks, index))
        self.tower_outputs -= set(plan.freed_tower_outputs)

    def submit(self, plan):
        self.prepare(plan)
        try:
            self.fault(plan)
        except OutOfMemory:  # It may have come after some of the layers.
            self.spoil_states(plan)
            raise
        self.plans.append(plan)
        writes = self._check_states(plan)
        self.new_sequences.update((new.slot, new) for new in plan.new_sequences)
        self.adapters.update((load.adapter_index, load.adapter.path) for load in plan.adapter_loads)
        embeddings = self._take_media(plan)
        rows, sampled = enumerate(plan.token_ids), []
        entries = zip(plan.slots, plan.starts, plan.counts, plan.sample_counts, strict=True)
        for entry, (slot, start, count, samples) in enumerate(entries):
            state = self._read(min(self._windows), slot, start - 1, start)[0][1] if start else 0
            if plan.state_reads:
                position, kept = self.pages[plan.state_reads[entry]]
                assert position == start, "a state was advanced twice, or not at all"
                assert kept == state, "a page holds another sequence's state"
            for index in range(start, start + count):
                row, token = next(rows)
                token = self.last_sampled[slot] if token == LAST_SAMPLED else token
                value = embeddings.get(row, token), self._cross_keys(slot, index)
                state = fold(state, value, self._adapter(slot))
                for group in self._windows:
                    self._write(group, slot, index, (value, state))
                if row in writes:
                    self.pages[writes[row]] = index + 1, state
                if index >= start + count - samples:
                    sampled.append(sample(state, token, self.new_sequences[slot].sampling.seed))
                    self.last_sampled[slot] = sampled[-1]
        # As in a layer, all rows are written before any attends.
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            self._attend(slot, start, start + count)
        scored = {x.slot: [Logprobs(-float(token), 1, [], []) for token in x.token_ids] for x in plan.scorings}
        return Done(StepResult(sampled, prompt_logprobs=scored, late_slots=self._spoil_late_rows(plan, sampled)))

    def _spoil_late_rows(self, plan, sampled):
        """A row whose mask is late gets a wrong token, which a step in flight goes on from."""
        late = []
        for slot, samples, stop in zip(plan.slots, plan.sample_counts, accumulate(plan.sample_counts), strict=True):
            if samples and self.new_sequences[slot].matcher_id and self.rng.random() < 0.1:
                self.last_sampled[slot] = sampled[stop - 1] = (sampled[stop - 1] + 1) % VOCAB_SIZE
                late.append(slot)
        return late

    def spoil_states(self, plan):
        self.pages.update((page, (None, None)) for _, page in plan.state_writes)

    def _check_states(self, plan):
        """Sequences run side by side, so none may touch a page that another writes. Returns the pages by row."""
        writes, row = dict(plan.state_writes), 0
        assert len(set(writes.values()) - {NO_PAGE}) == len(plan.state_writes)
        for page, count in zip(plan.state_reads, plan.counts, strict=False):
            first = next(writes[at] for at in range(row, row + count) if at in writes)
            assert page == first or page not in writes.values(), "a page is read while it is written"
            row += count
        return writes

    def _take_media(self, plan):
        """Returns the tower's rows that stand in for tokens, by the step's row."""
        self.tower_outputs |= {tower_run.unit.digest for tower_run in plan.tower_runs}
        assert {each.digest for each in plan.embeddings + plan.cross_stores} <= self.tower_outputs
        for store in plan.cross_stores:
            for group in self._cross_groups:
                for at in range(store.count):
                    self._write(group, store.slot, store.key_start + at, (int(store.digest), store.offset + at))
        return {x.row + at: (int(x.digest), x.offset + at) for x in plan.embeddings for at in range(x.count)}

    def _cross_keys(self, slot, index):
        spans = [span for span in self.new_sequences[slot].cross_spans if span.start <= index < span.stop]
        reads = [self._read(group, slot, x.key_start, x.key_stop) for x in spans for group in self._cross_groups]
        return frozenset().union(*reads)

    def _attend(self, slot, start, stop):
        """Every entry that these rows read must lead up to the last row's."""
        adapter = self._adapter(slot)
        if self._sees_whole_pictures:
            assert not any(first < stop < last for first, last in self.new_sequences[slot].media_spans), (
                "a picture is cut"
            )
        for group, window in self._windows.items():
            first = max(0, start + 1 - window)
            entries = self._read(group, slot, first, stop)
            for (_, before), (value, state) in pairwise(entries):
                assert fold(before, value, adapter) == state, "a block holds another prefix's KV"

    def _adapter(self, slot):
        index = self.new_sequences[slot].adapter_index
        return self.adapters[index] if index >= 0 else None

    def _write(self, group, slot, index, entry):
        block = self.tables[group, slot][index // BLOCK_SIZE]
        if self.owners.get(block) != group:
            self.owners[block], self.pool[block] = group, [None] * BLOCK_SIZE
        self.pool[block][index % BLOCK_SIZE] = entry

    def _read(self, group, slot, start, stop):
        blocks = [self.tables[group, slot][index] for index in range(start // BLOCK_SIZE, blocks_for(stop))]
        assert all(self.owners[block] == group for block in blocks), "a block holds another group's KV"
        entries = list(chain.from_iterable(self.pool[block] for block in blocks))
        return entries[start % BLOCK_SIZE :][: stop - start]
