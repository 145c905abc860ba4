"""What the scheduler and an executor share: the limits, the plan for one step, and its result.

A plan is plain data, so that it can cross processes. A slot is the row that a running sequence has in the executor's
tables.
"""

from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from baton_engine.cache_groups import CacheKind, Full
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, Logprobs, Sampling
from baton_shared.messages.prompt import MediaUnit, TensorRef
from baton_shared.messages.tenant import Tenant

LAST_SAMPLED = -1  # in place of a token that the step before is still sampling
NO_PAGE = -1  # in place of a state page: to read it gives zeros, and to write it does nothing
NO_END = 2**31 - 1  # a position that no sequence reaches


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    max_num_seqs: int
    max_step_tokens: int
    interleaved_prefill_tokens: int  # the most prompt tokens in a step while other sequences are decoding
    cache_groups: tuple[CacheKind, ...] = (Full(),)
    prefix_caching: bool = True
    max_loras: int = 1
    async_scheduling: bool = False  # schedule a sequence's next token while its last is still being sampled
    max_drafts: int = 0
    max_drafting_seqs: int = 4  # a larger batch is compute-bound, so drafts would slow it
    cached_media_rows: int = 16384
    stages: int = 1  # of pipeline parallelism; the decodes are split into this many steps, to keep every stage busy
    num_state_pages: int = 0  # 0 unless the model has recurrent layers
    checkpoint_interval: int = 2048  # tokens between two recurrent states that stay cached, in whole blocks
    # Each prompt is read in one step, even beyond `max_step_tokens`, as an encoder or the pooling of all rows needs.
    whole_prompts: bool = False

    @property
    def max_chunk_tokens(self) -> int:
        """The most tokens of one sequence in a step. A sliding window can free no block within them."""
        return NO_END if self.whole_prompts else self.max_step_tokens

    @property
    def has_bidirectional_pictures(self) -> bool:
        """All the tokens of a picture must then be in one step."""
        return any(group.bidirectional for group in self.cache_groups)


class CrossSpan(Struct, array_like=True):
    """The tokens from `start` to `stop` attend to the cross-attention keys from `key_start` to `key_stop`."""

    start: int
    stop: int
    key_start: int
    key_stop: int
    is_leading: bool = False  # the tokens before the first unit's span


class NewSequence(Struct):
    """A sequence that starts to run. The executor keeps this until another sequence takes the slot."""

    slot: int
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    sampling: Sampling
    choice: int
    adapter_index: int = -1
    matcher_id: int = 0  # see `GrammarState`
    positions: TensorRef | None = None
    cross_spans: list[CrossSpan] = []
    media_spans: list[tuple[int, int]] = []  # (start, stop) of each run of tokens that a tower's output replaces
    second_text_start: int = NO_END  # the first token of type 1


class TowerRun(Struct):
    """Run the tower, and keep its output under the unit's digest."""

    slot: int
    unit: MediaUnit


class MediaEmbedding(Struct, array_like=True):
    """`count` rows of a tower output, from `offset` on, stand in for the step's tokens from `row` on."""

    row: int
    digest: bytes
    offset: int
    count: int


class CrossStore(Struct, array_like=True):
    """`count` rows of a tower output, from `offset` on, become a slot's cross-attention keys from `key_start` on."""

    slot: int
    digest: bytes
    offset: int
    count: int
    key_start: int


class AdapterLoad(Struct, array_like=True):
    slot: int  # of the sequence that needs it
    adapter_index: int
    adapter: Adapter


class PromptScoring(Struct, array_like=True):
    """Give the log-probability of `token_ids` under the step's rows from `row` on."""

    slot: int
    row: int
    token_ids: list[int]
    top: int


class PooledRows(Struct, array_like=True):
    """Pool the step's rows from `start` to `stop`. The input's first token has row `origin`, or would have."""

    slot: int
    origin: int
    start: int
    stop: int


class StepPlan(Struct):
    # One entry for each sequence: it computes `counts` tokens from index `starts` on, and samples from its last
    # `sample_counts` rows, which exceeds one only with draft tokens. A step that only runs a tower has no entry.
    slots: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    sample_counts: list[int] = []
    token_ids: list[int] = []  # one for each row
    # Only with recurrent layers: the page that holds each entry's state before its first row, and (row, page) for each
    # row after which the state is stored. Only the first page that an entry writes may be the one that it reads.
    state_reads: list[int] = []
    state_writes: list[tuple[int, int]] = []
    new_sequences: list[NewSequence] = []
    new_blocks: list[tuple[int, int, int, list[int]]] = []  # (cache group, slot, index in its table, block ids)
    adapter_loads: list[AdapterLoad] = []
    freed_tower_outputs: list[bytes] = []  # the digests of tower outputs that the executor need not keep
    tower_runs: list[TowerRun] = []
    embeddings: list[MediaEmbedding] = []
    cross_stores: list[CrossStore] = []
    scorings: list[PromptScoring] = []
    poolings: list[PooledRows] = []
    frames: list[bytes] = []  # what the plan's `TensorRef`s point into


class StepResult(Struct):
    token_ids: list[int]  # one for each sampled row; -1 if no token could be sampled
    logprobs: list[Logprobs] = []  # one for each sampled row, if any of them asked
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # by slot
    errors: dict[int, str] = {}  # by slot: why its row has -1, if that was not NaN
    late_slots: list[int] = []  # Their grammars' masks were not ready, so their tokens do not count.
    pooled: dict[int, bytes] = {}  # by slot: the pooling head's output, as float32


class OutOfMemory(Exception):
    """The step did not fit."""


class RanksDiverged(Exception):
    """A step failed on one rank where it could not go on to the collectives that the others wait in."""


class SequenceFailed(Exception):
    """The step cannot run because of one sequence. None of its layers has run."""

    def __init__(self, slot: int, error: RequestError) -> None:
        super().__init__(error.message)
        self.slot = slot
        self.error = error


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the step. After `OutOfMemory`, neither it nor any step submitted since has sampled anything."""


class GrammarState(Protocol):
    """One sequence's way through its grammar, which other threads follow. No method waits."""

    matcher_id: int  # by which the executor finds the masks of the sequence's present run

    def can_start(self, answer: list[int]) -> bool:
        """Whether the sequence may begin to run, after this much of its answer. Asking sets the work going."""

    def can_sample(self, has_pending_token: bool) -> bool:
        """Whether the mask of its next token will be ready in time."""

    def stop(self) -> None:
        """The sequence's run has ended."""

    def close(self) -> None:
        """The sequence has ended."""


class BackgroundWork(Protocol):
    """What an executor does on other threads, so that one request's grammar or adapter holds up no step."""

    def open_grammar(self, grammar: str, tenant: Tenant) -> GrammarState: ...

    def has_read(self, adapter: Adapter) -> bool:
        """Whether a step can load the adapter without waiting for its files. Asking sets the reading going."""


class Executor(BackgroundWork, Protocol):
    """Runs steps in the order of their submission."""

    def submit(self, plan: StepPlan) -> PendingStep:
        """After `OutOfMemory` or `SequenceFailed`, the plan's blocks and frees are applied, but nothing is sampled."""

    def check_adapter(self, path: str) -> None:
        """For another thread; may raise `RequestError`."""
