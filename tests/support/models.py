"""Drives a `Model` on any back end as the runner would, and compares its logits with a reference's."""

from functools import cache
from itertools import accumulate, cycle

import torch

from baton_engine.cache_groups import Window
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionMetadata, Target
from baton_engine.kernels.recurrence import StateMetadata
from baton_engine.loading import LoadOptions, load_model
from baton_engine.models.interface import Batch
from baton_shared.model.folder import open_model
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.model import ModelSettings

CPU_BACKENDS = ["reference", "cpu"]
# Of a logprob. The reference back end is float32 throughout, and the others round the KV pool to 16 bits.
TOLERANCES = {"reference": 1e-3}
MATCH = 0.05

MAX_ROWS = 640
NUM_BLOCKS = 256
NUM_STATE_PAGES = 8


@cache
def kernels_for(backend, dtype=torch.float32, device="cpu"):
    return create_kernels(backend, Target(torch.device(device), dtype))


def load(path, backend="reference", options=None, device="cpu", **settings):
    """`settings` are those of `ModelSettings`."""
    options = options or LoadOptions()
    kernels = kernels_for(backend, options.dtype, device)
    return Driver(load_model(open_model(ModelSettings(str(path), **settings)), kernels, options), kernels)


class Sequence:
    def __init__(self, ids, adapter_index=-1):
        self.ids, self.adapter_index = list(ids), adapter_index
        self.blocks, self.computed, self.logits, self.page = [], 0, [], None


class Driver:
    def __init__(self, model, kernels):
        self.model, self.kernels = model, kernels
        self.tolerance = TOLERANCES.get(kernels.name, MATCH)
        model.allocate_buffers(MAX_ROWS)
        model.allocate_cache(NUM_BLOCKS * len(model.cache_groups), NUM_STATE_PAGES)
        self._free, self._pages = [], cycle(range(NUM_STATE_PAGES))

    def logits(self, ids, chunk=MAX_ROWS, adapter_index=-1):
        """[tokens, vocabulary], computed `chunk` tokens at a time."""
        return self.together([Sequence(ids, adapter_index)], [chunk])[0]

    def together(self, sequences, chunks):
        """Each step gives every unfinished sequence up to its own chunk of tokens."""
        self._free = torch.randperm(NUM_BLOCKS, generator=torch.Generator().manual_seed(0)).tolist()
        while work := [
            (sequence, min(chunk, len(sequence.ids) - sequence.computed))
            for sequence, chunk in zip(sequences, chunks, strict=True)
            if sequence.computed < len(sequence.ids)
        ]:
            self.step(work)
        return [torch.cat(sequence.logits) for sequence in sequences]

    def step(self, work, **changes):
        """`work` is a list of (sequence, number of tokens), and `changes` replace fields of the batch."""
        hidden = self.model.forward(Batch(**self._batch(work) | changes), lambda: None)
        logits = torch.empty(len(hidden), self.model.vocab_size, device=self.kernels.device)
        self.model.logits(logits, hidden)
        for (sequence, count), own in zip(work, logits.cpu().split([count for _, count in work]), strict=True):
            sequence.logits.append(own)
            sequence.computed += count

    def _batch(self, work):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)

        groups = self.model.cache_groups
        for sequence, count in work:
            sequence.page = next(self._pages) if sequence.page is None else sequence.page
            while len(sequence.blocks) * BLOCK_SIZE < sequence.computed + count:
                sequence.blocks.append(self._free.pop() if self._free else len(sequence.blocks))
        rows = [(each, at) for each, count in work for at in range(each.computed, each.computed + count)]
        width = max(len(sequence.blocks) for sequence, _ in work)
        adapters = [sequence.adapter_index for sequence, _ in rows]
        # Each group has a range of the pool to itself.
        table = ints([each.blocks + [0] * (width - len(each.blocks)) for each, _ in work])
        cache_indices = ints([each.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for each, at in rows])
        return {
            "token_ids": ints([sequence.ids[at] for sequence, at in rows]),
            "positions": ints([[at for _, at in rows]] * 3),
            "cache_indices": [cache_indices + index * NUM_BLOCKS * BLOCK_SIZE for index in range(len(groups))],
            "attn_metadata": [
                AttentionMetadata(
                    query_starts=ints([0, *accumulate(count for _, count in work)]),
                    table_rows=ints(range(len(work))),
                    block_table=table + index * NUM_BLOCKS,
                    key_starts=ints(
                        [max(0, at + 1 - group.size) if isinstance(group, Window) else 0 for _, at in rows]
                    ),
                    key_ends=ints([at + 1 for _, at in rows]),
                    max_rows=max(count for _, count in work),
                    max_keys=max(at + 1 for _, at in rows),
                )
                for index, group in enumerate(groups)
            ],
            "state_metadata": StateMetadata(
                query_starts=ints([0, *accumulate(count for _, count in work)]),
                read_pages=ints([each.page if each.computed else -1 for each, _ in work]),
                write_pages=ints([page for each, count in work for page in [-1] * (count - 1) + [each.page]]),
                max_rows=max(count for _, count in work),
            ),
            "adapter_indices": ints(adapters) if max(adapters) >= 0 else None,
        }

    def assert_close(self, logits, expected):
        assert distance(logits, expected) < self.tolerance

    def assert_matches(self, ids, expected, lengths=(*range(1, 18), 31, 32, 33)):
        """Whole at each length, in chunks, a token at a time, from another's blocks, and in a mixed batch."""
        for length in (*lengths, len(ids)):
            self.assert_close(self.logits(ids[:length]), expected[:length])
        for chunk in (1, 7):
            self.assert_close(self.logits(ids, chunk), expected)

        first, second = Sequence(ids[: 2 * BLOCK_SIZE]), Sequence(ids)
        self.together([first], [len(ids)])
        second.blocks, second.computed, second.page = first.blocks, 2 * BLOCK_SIZE, first.page
        self.step([(second, len(ids) - second.computed)])
        self.assert_close(second.logits[0], expected[2 * BLOCK_SIZE :])

        mixed = [Sequence(ids[::-1]), Sequence(ids), Sequence(ids[:17]), Sequence(ids[:5])]
        for logits in self.together(mixed, [5, 13, 16, 1])[1:]:
            self.assert_close(logits, expected[: len(logits)])


def distance(logits, expected):
    """The largest difference of any token's logprob at any position."""
    assert logits.shape == expected.shape
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def random_ids(count=50, vocab_size=320, seed=0):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def auto_class(config):
    """transformers lists Mistral Small 4's text model among those with a tower."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_tower = hasattr(config, "vision_config") or config.model_type == "mistral4"
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def transformers_model(path):
    from transformers import AutoConfig

    model, report = auto_class(AutoConfig.from_pretrained(path)).from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def logits_of(model, ids):
    """From a model of transformers or peft."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
