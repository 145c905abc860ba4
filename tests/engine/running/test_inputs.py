"""Each cache group's rows get the range of keys that its kind of attention reads."""

import torch

from baton_engine.cache_groups import Full, Window
from baton_engine.running.inputs import InputBuffers
from baton_engine.scheduling.plan import MediaEmbedding, NewSequence, StepPlan
from baton_shared.messages.engine import Sampling


def test_a_window_raises_the_starts_and_a_picture_the_ends_of_its_own_group_only():
    inputs = InputBuffers((Window(3, bidirectional=True), Full()), 16, 2, 64, torch.device("cpu"))
    # The second sequence starts from a prefix hit in the middle of its first picture.
    plan = StepPlan(slots=[0, 1], starts=[0, 16], counts=[2, 7], sample_counts=[1, 1], token_ids=[0] * 9)
    plan.new_sequences = [NewSequence(slot, [], 0, Sampling(0, 1), 0) for slot in plan.slots]
    plan.new_sequences[1].media_spans = [(1, 3), (14, 18), (19, 22), (30, 40)]
    plan.embeddings = [MediaEmbedding(2, b"a", 2, 2), MediaEmbedding(5, b"b", 0, 3)]
    inputs.update(plan)
    window, full = inputs.batch(inputs.stage(plan, padded_rows=9)).attn_metadata
    assert window.key_starts.tolist() == [0, 0, 14, 15, 16, 17, 18, 19, 20]
    assert window.key_ends.tolist() == [1, 2, 18, 18, 19, 22, 22, 22, 23]
    assert (full.key_starts.tolist(), full.key_ends.tolist()) == ([0] * 9, [1, 2, *range(17, 24)])
