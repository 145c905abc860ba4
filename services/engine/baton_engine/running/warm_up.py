"""Made-up steps that an engine runs before it is ready: to check its kernels, capture its graphs and measure memory."""

from collections import Counter
from itertools import product
from random import Random

import torch

from baton_engine.cache_groups import blocks_for
from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.self_check import NOT_CAPTURABLE, SelfCheck, explain, give_up
from baton_engine.models.interface import Model
from baton_engine.models.sharding import Communicator
from baton_engine.running.memory import MIN_STATE_PAGES
from baton_engine.running.runner import SCORED_ROWS, Capacity, ModelRunner
from baton_engine.scheduling.plan import (
    NO_END,
    NO_PAGE,
    CrossSpan,
    NewSequence,
    OutOfMemory,
    PooledRows,
    PromptScoring,
    RanksDiverged,
    StepPlan,
)
from baton_shared.errors import StartupError
from baton_shared.messages.engine import MAX_TOP_LOGPROBS, Sampling
from baton_shared.prefix import BLOCK_SIZE

# The new rows of each sequence in a prompt step, a mixed step and a decode step: one for each size of matrix tile.
CHECKED_STEPS = ([260, 9, 5, 1], [36, 1, 1, 1], [1, 1, 1, 1])
REPLAYED_STEPS = ([1, 1, 1], [1, 9, 2])  # a decode step and a mixed one
FIRST_SLOT_BLOCKS = 20  # of each cache group; every other checked sequence has one block
# Enough for the checked sequences to have blocks of their own. Larger steps share blocks, as their results are unread.
BLOCKS_PER_GROUP = FIRST_SLOT_BLOCKS + 3
STATE_SLOTS = MIN_STATE_PAGES // 2  # the slots that keep a state, in two pages that take turns
CROSS_KEYS = 72  # of made-up media, which all sequences share
# Some rows see all of them and the rest a part, as in a conversation about two pictures.
CROSS_SPANS = [CrossSpan(0, 2, 0, CROSS_KEYS, is_leading=True), CrossSpan(2, NO_END, 7, CROSS_KEYS - 3)]
TEXT_SLOT = 1  # has no media and no adapter
# A replay splits attention differently, and rounding grows layer by layer. A stale input changes logits by their size.
REPLAY_TOLERANCE = 0.1
SAMPLINGS = [
    Sampling(seed=0, max_tokens=1, temperature=0.8, top_k=50, top_p=0.9, logprobs=MAX_TOP_LOGPROBS),
    Sampling(seed=1, max_tokens=1, temperature=0, repetition_penalty=1.3, logit_bias={0: 5}),
    Sampling(seed=2, max_tokens=1, temperature=2, min_p=0.001, typical_p=0.8),
    Sampling(seed=3, max_tokens=1, allowed_token_ids=[0, 1]),
]
EAGER = "steps run without graphs, which is slower"


class WarmUp:
    """Its steps leave rubbish in the pool, which does no harm: a block is written before it is read.

    Every rank of a group makes the same steps, and all give up their graphs if one does.
    """

    def __init__(
        self,
        runner: ModelRunner,
        model: Model,
        kernels: Kernels,
        capacity: Capacity,
        comm: Communicator,
        with_adapters: bool,
    ) -> None:
        """`with_adapters` says that the model has a made-up adapter at index 0."""
        self._comm = comm
        self._runner = runner
        self._model = model
        self._kernels = kernels
        self._capacity = capacity
        self._num_blocks = 0
        # A step with media or adapters runs more kernels, and so has graphs of its own.
        self._kinds = list(product({False, bool(model.cross_keys)}, {False, with_adapters}))
        self._kinds.sort(reverse=True)  # The first runs every kernel.
        self._random = Random(0)
        self._lengths: Counter[int] = Counter()
        self._pages: dict[int, int] = {}  # by slot, the state page that was written last

    def allocate_pool(self, num_blocks: int = 0, num_state_pages: int = 0) -> None:
        """By default, the smallest that the made-up steps need."""
        self._runner.forget_captures()  # They hold the old pool's addresses.
        # In a smaller pool the checked sequences would overwrite each other's keys, and seem to show a fault.
        self._num_blocks = max(num_blocks, BLOCKS_PER_GROUP * len(self._model.cache_groups))
        self._model.allocate_cache(self._num_blocks, max(num_state_pages, MIN_STATE_PAGES))
        self._lengths.clear()

    def check_kernels(self, check: SelfCheck) -> None:
        """Compare each operation with the reference. This also compiles what requests will need."""
        self.allocate_pool()
        buckets, self._runner.buckets = self._runner.buckets, []
        with check.watching():
            self._store_cross_keys()
            for counts in CHECKED_STEPS:
                self._run(self._plan(counts, *self._kinds[0], scored=counts is CHECKED_STEPS[0]))
        replaced = set().union(*self._comm.all_gather_object(check.replaced, set[str]))
        if buckets and (blocking := replaced & NOT_CAPTURABLE):
            give_up(self._kernels, "graphs", f"the fallback of {min(blocking)} cannot be captured", EAGER)
        else:
            self._runner.buckets = buckets

    def capture_graphs(self) -> None:
        """Capture every bucket, largest first so that the others reuse its memory, and check a replay."""
        runner = self._runner
        if not runner.buckets:
            return
        self._store_cross_keys()
        try:
            steps = [self._fill(rows) for rows in runner.token_buckets] + [[1] * rows for rows in runner.buckets]
            for counts, kind in product(sorted(steps, key=sum, reverse=True), self._kinds):
                self._lengths.clear()
                self._run(self._plan(counts, *kind))
            # Every comparison is made even after a fault, since the other ranks go on to the next one.
            faults = [self._compare_a_replay(counts, *kind) for counts, kind in product(REPLAYED_STEPS, self._kinds)]
            fault = next(filter(None, faults), None)
        except (OutOfMemory, RanksDiverged, StartupError):
            raise
        except Exception as error:
            fault = explain(self._kernels, "graphs", error)
        if fault := next(filter(None, self._comm.all_gather_object(fault, str | None)), None):
            give_up(self._kernels, "graphs", fault, EAGER)
            runner.buckets = []
            runner.forget_captures()

    def reach_peak(self) -> int:
        """Make the allocator hold all that serving needs: the graphs, and the largest step's and media unit's scratch.

        Returns the bytes of the small pool that this takes.
        """
        self.allocate_pool()
        self.capture_graphs()
        # A kernel has a tile for each range of row counts, and every range has a power of two in it.
        for power in range(4, self._capacity.max_rows.bit_length()):
            self._lengths.clear()
            self._run(self._plan(self._fill(1 << power), *self._kinds[0]))
        # Every row and every slot is in use, with one prompt as long as that allows, and its logprobs.
        capacity, counts = self._capacity, []
        slots, rows = min(capacity.num_slots, capacity.max_rows), capacity.max_rows
        for later_slots in reversed(range(slots)):
            counts.append(min(rows - later_slots, capacity.max_model_len))
            rows -= counts[-1]
        self._lengths.clear()
        self._run(self._plan(counts, scored=True))
        if (tower := self._model.tower) is not None:
            tensors, options = tower.largest_unit(capacity.max_model_len)
            on_device = {name: tensor.to(self._kernels.device) for name, tensor in tensors.items()}
            self._model.encode(on_device, options, lambda: None)
        return self._num_blocks * self._model.block_bytes + MIN_STATE_PAGES * self._model.page_bytes

    def _fill(self, rows: int) -> list[int]:
        """The lengths of the fewest prompts that have so many rows together."""
        whole, rest = divmod(rows, self._capacity.max_model_len)
        return [self._capacity.max_model_len] * whole + ([rest] if rest else [])

    def _store_cross_keys(self) -> None:
        """Random numbers stand in for a tower's output, so that no rank needs the tower."""
        model, device = self._model, self._kernels.device
        if not model.cross_keys:
            return
        keys = torch.arange(CROSS_KEYS)
        blocks = torch.tensor([self._blocks(group, 0, CROSS_KEYS) for group in range(len(model.cache_groups))])
        cache_indices = blocks[:, keys // BLOCK_SIZE] * BLOCK_SIZE + keys % BLOCK_SIZE
        states = torch.randn(CROSS_KEYS, model.hidden_size, generator=torch.Generator().manual_seed(0))
        states = states.to(device, self._kernels.activation_dtype)
        model.store_cross(states, cache_indices.to(device, torch.int32).contiguous(), -1, lambda: None)

    def _blocks(self, group: int, slot: int, num_keys: int) -> list[int]:
        first = group * BLOCKS_PER_GROUP
        if slot > 0:
            first += FIRST_SLOT_BLOCKS + slot - 1
        return [(first + index) % self._num_blocks for index in range(blocks_for(num_keys))]

    def _add_state_pages(self, plan: StepPlan, slot: int, start: int) -> None:
        """No state is advanced in place, so that a plan gives the same logits when it is run again."""
        read = self._pages.get(slot, NO_PAGE) if start else NO_PAGE
        plan.state_reads.append(read)
        if slot < STATE_SLOTS:
            self._pages[slot] = 2 * slot + 1 if read == 2 * slot else 2 * slot
            plan.state_writes.append((len(plan.token_ids) - 1, self._pages[slot]))

    def _compare_a_replay(self, counts: list[int], cross: bool, adapters: bool) -> str | None:
        """Replay a step with tokens, lengths and padding that no capture has seen, and say what is wrong with it."""
        runner, buckets = self._runner, self._runner.buckets
        self._lengths.clear()
        self._run(self._plan([5, 3, 2], cross, adapters))
        plan = self._plan(counts, cross, adapters)
        self._run(plan)
        replayed = self._outputs(plan).clone()
        runner.buckets = []
        self._run(plan)
        runner.buckets = buckets
        eager = self._outputs(plan)
        if self._model.pools and not runner.pooled:  # Only the leader of a group has the head.
            return None
        error = float(((replayed - eager).std(1) / eager.std(1)).max())
        agrees = error <= REPLAY_TOLERANCE or replayed.allclose(eager, equal_nan=True)
        return None if agrees else f"a replay's logits differ from an eager step's by {error:.0%}"

    def _outputs(self, plan: StepPlan) -> torch.Tensor:
        """Of the step that has just run. A classifier may have only one, so its hidden states stand for it."""
        pooled = self._runner.pooled
        return pooled.hidden[: len(plan.token_ids)].float() if pooled else self._runner.logits[: len(plan.slots)]

    def _run(self, plan: StepPlan) -> None:
        self._runner.submit(plan).result()

    def _plan(self, counts: list[int], cross: bool = False, adapters: bool = False, scored: bool = False) -> StepPlan:
        """Continue the sequence in each slot by so many random tokens, as far as the runner's capacity allows."""
        plan, capacity = StepPlan(), self._capacity
        for slot, wanted in enumerate(counts[: capacity.num_slots]):
            count = min(wanted, capacity.max_model_len, capacity.max_rows - len(plan.token_ids))
            if not count:
                break
            start = min(self._lengths[slot], capacity.max_model_len - count)
            self._lengths[slot] = length = start + count
            token_ids = self._random.choices(range(self._model.vocab_size), k=count)
            new = NewSequence(slot, token_ids, length, SAMPLINGS[slot % len(SAMPLINGS)], choice=0)
            if cross and slot != TEXT_SLOT:
                new.cross_spans = CROSS_SPANS
            if adapters and slot != TEXT_SLOT:
                new.adapter_index = 0
            plan.new_sequences.append(new)
            for index, group in enumerate(self._model.cache_groups):
                blocks = self._blocks(index, slot, length) if group.holds_tokens else self._blocks(index, 0, CROSS_KEYS)
                plan.new_blocks.append((index, slot, 0, blocks))
            plan.slots.append(slot)
            plan.starts.append(start)
            plan.counts.append(count)
            plan.sample_counts.append(0 if self._model.pools else 1)
            if self._model.pools:
                row = len(plan.token_ids)
                plan.poolings.append(PooledRows(slot, row - start, row, row + count))
            plan.token_ids += token_ids
            self._add_state_pages(plan, slot, start)
        if scored and not self._model.pools and (targets := plan.token_ids[1 : min(plan.counts[0], SCORED_ROWS + 1)]):
            plan.scorings.append(PromptScoring(0, 0, targets, top=1))
        return plan
