"""A sliding window frees the KV behind it, and the answer stays exact."""

import pytest
from msgspec.structs import replace

from baton_engine.cache_groups import Window
from baton_shared.prefix import BLOCK_SIZE
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import Engine, ask
from tests.support.models import logits_of, random_ids, transformers_model

WINDOW, STEP = 32, 24
PROMPT, ANSWER = random_ids(17 * WINDOW), 3 * WINDOW
REQUEST = ask(PROMPT, ANSWER, logprobs=0)
POOL_BLOCKS = (2 * WINDOW + STEP) // BLOCK_SIZE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("windows"), "mistral", sliding_window=WINDOW)


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model)


@pytest.fixture(scope="module")
def answer(engine):
    """With a pool that never has to reuse a block."""
    return engine.restart().run(REQUEST)[0]


def test_twenty_windows_give_transformers_logprobs(model, answer):
    logprobs = logits_of(transformers_model(model), PROMPT + answer.token_ids)[len(PROMPT) - 1 : -1].log_softmax(1)
    expected = logprobs[range(ANSWER), answer.token_ids].tolist()
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_pool_of_two_windows_and_a_step_serves_the_whole_context_with_the_same_bits(model, answer):
    engine = Engine(model, kv_cache_tokens=POOL_BLOCKS * BLOCK_SIZE, max_num_batched_tokens=STEP)
    assert engine.cache_groups == (Window(WINDOW),)
    assert (engine.info.num_blocks, engine.info.max_model_len) == (POOL_BLOCKS, 2048)
    assert engine.restart(max_step_tokens=STEP).run(REQUEST) == [answer]


def test_a_prefix_hit_needs_only_its_last_window(engine, answer):
    engine.restart(num_blocks=POOL_BLOCKS, max_step_tokens=STEP).run(ask(PROMPT, 1))
    (again,) = engine.run(REQUEST)
    assert again == answer and again.cached_tokens == len(PROMPT) - BLOCK_SIZE


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_preempted_sequence_resumes_with_the_same_bits(engine, answer, prefix_caching):
    engine.restart(num_blocks=POOL_BLOCKS + 6, max_step_tokens=STEP, prefix_caching=prefix_caching)
    assert engine.run(*(ask([token], 100) for token in range(3)), REQUEST)[3] == answer
    assert engine.load.preemptions > 0


def test_another_engine_resumes_it_with_the_same_bits(engine, answer):
    engine.restart(num_blocks=POOL_BLOCKS, max_step_tokens=STEP)
    (resumed,) = engine.run(replace(REQUEST, output_ids=answer.token_ids[:50]))
    assert (resumed.token_ids, resumed.logprobs) == (answer.token_ids, answer.logprobs[50:])
