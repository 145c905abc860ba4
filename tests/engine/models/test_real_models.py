"""Real weights give transformers' logprobs, also after a rewrite into Mistral's layout and into FP8."""

import pytest
import torch

from baton_engine.loading import LoadOptions
from baton_shared.model.folder import fetch_weights, open_model
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import SMOL
from tests.support.engines import Engine, ask
from tests.support.families import REAL_MODELS
from tests.support.models import MATCH, load, logits_of, transformers_model
from tests.support.rewrites import copy_of, make_fp8, make_native

pytestmark = pytest.mark.full  # tests/stack compares SmolLM2 with transformers through a server.

BFLOAT16 = LoadOptions(torch.bfloat16)
TEXT = (
    "The lighthouse keeper counted 143 steps each evening, and wrote the number down although it never changed. "
    "In March a storm took the lowest three, so the log reads 140 from then on. His daughter, who studied tides, "
    "said that the sea would have the rest by 2090; he answered that somebody should be there to count them.\n\n"
    "def steps(year):\n    return max(0, 140 - 2 * (year - 2020))\n"
)


def fetched(name):
    """(its folder, the ids of the text)."""
    from tokenizers import Tokenizer

    folder = open_model(ModelSettings(name))
    fetch_weights(folder)
    return folder.path, Tokenizer.from_file(str(folder.path / "tokenizer.json")).encode(TEXT).ids


def assert_prompt_logprobs_match(logits, expected, ids):
    chosen = torch.tensor(ids[1:])[:, None]
    ours, theirs = (each[:-1].log_softmax(-1).gather(1, chosen) for each in (logits, expected))
    assert theirs.mean() > -5  # a model that has lost its way would agree with anything that is just as lost
    assert (ours - theirs).abs().max() < MATCH


@pytest.fixture(scope="module")
def smol():
    return fetched(SMOL)


@pytest.mark.parametrize("name", [REAL_MODELS[model_type] for model_type in ("gpt2", "gpt_neox", "olmo2")])
def test_published_weights_match_transformers_with_default_settings(name):
    path, ids = fetched(name)
    chosen = torch.tensor(ids[1:])[:, None]
    expected = logits_of(transformers_model(path), ids)[:-1].log_softmax(-1).gather(1, chosen).flatten()
    (answer,) = Engine(name).restart(max_step_tokens=64).run(ask(ids, max_tokens=0, prompt_logprobs=0))
    assert expected.mean() > -5  # a model that has lost its way would agree with anything that is just as lost
    assert [row.logprob for row in answer.prompt_logprobs] == pytest.approx(expected.tolist(), abs=MATCH)


def test_a_published_mixture_of_experts_matches_transformers():
    """Keys in 16 bits tip a few near ties between experts, so only the mean is close with default settings."""
    name = REAL_MODELS["granitemoe"]
    path, ids = fetched(name)
    expected = logits_of(transformers_model(path), ids)[:-1].log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])
    assert expected.mean() > -5
    for kv_cache_dtype, summary in (("float32", torch.max), ("auto", torch.mean)):
        engine = Engine(name, DeviceSettings(kv_cache_dtype=kv_cache_dtype)).restart(max_step_tokens=64)
        (answer,) = engine.run(ask(ids, max_tokens=0, prompt_logprobs=0))
        assert summary((torch.tensor([[row.logprob] for row in answer.prompt_logprobs]) - expected).abs()) < 0.01


def test_smol_matches_transformers_and_its_native_rewrite_gives_the_same_bits(smol, tmp_path):
    path, ids = smol
    logits = load(path, "cpu", BFLOAT16).logits(ids)
    assert_prompt_logprobs_match(logits, logits_of(transformers_model(path), ids), ids)
    native = make_native(copy_of(path, tmp_path / "native"))
    assert torch.equal(load(native, "cpu", BFLOAT16).logits(ids), logits)


def test_smol_in_native_fp8_with_row_scales_matches_transformers_on_the_dequantized_weights(smol, tmp_path):
    path, ids = smol
    native, reference = copy_of(path, tmp_path / "native"), transformers_model(path)
    assert reference.load_state_dict(make_fp8(native), strict=False).missing_keys == ["lm_head.weight"]
    make_native(native, quantization={"qformat_weight": "fp8_e4m3"})
    assert_prompt_logprobs_match(load(native, "cpu", BFLOAT16).logits(ids), logits_of(reference, ids), ids)
