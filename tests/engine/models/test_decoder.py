"""What the decoder promises the runner and the towers, beside a family's logits."""

import math

import pytest
import torch

from baton_engine.loading import LoadOptions
from baton_shared.errors import RequestError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import YARN, write_case
from tests.support.family_checkpoints import family_checkpoint
from tests.support.models import CPU_BACKENDS, Sequence, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import tensors_of

IDS = random_ids(20)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tower_output_stands_in_for_tokens_that_are_outside_the_vocabulary(tmp_path, family, backend):
    reference = transformers_model(tiny_checkpoint(tmp_path, family))
    states = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        inputs = reference.get_input_embeddings()(torch.tensor(IDS))
        inputs[3:9] = states
        expected = reference(inputs_embeds=inputs[None]).logits[0]
    model, sequence = load(tmp_path, backend), Sequence([*IDS[:3], *[10**6] * 6, *IDS[9:]])
    model.step([(sequence, len(IDS))], embeddings=[(3, states)])
    model.assert_close(sequence.logits[0], expected)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_three_rows_of_positions_match_qwen2_vl(tmp_path, backend):
    from transformers import Qwen2VLTextConfig, Qwen2VLTextModel

    tiny_checkpoint(tmp_path, "qwen2", rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors_of(tmp_path).items()}
    head = tensors.pop("lm_head.weight")
    reference = Qwen2VLTextModel(Qwen2VLTextConfig.from_json_file(tmp_path / "config.json")).eval()
    reference.load_state_dict(tensors)
    positions = torch.randint(200, (3, len(IDS)), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    with torch.no_grad():
        expected = reference(torch.tensor([IDS]), position_ids=positions[:, None]).last_hidden_state[0] @ head.T
    model, sequence = load(tmp_path, backend), Sequence(IDS)
    model.step([(sequence, len(IDS))], positions=positions)
    model.assert_close(sequence.logits[0], expected)


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [(None, 2048), ({"type": "linear", "factor": 2}, 4096), (YARN | {"original_max_position_embeddings": 2048}, 8192)],
)
def test_rotary_scaling_stretches_the_context(tmp_path, scaling, positions):
    assert load(tiny_checkpoint(tmp_path, rope_scaling=scaling)).model.max_positions == positions


def test_interleaved_rows_of_positions_match_qwen3_vl(tmp_path):
    reference = transformers_model(write_case(tmp_path, "qwen3_vl"))
    positions = torch.randint(200, (3, len(IDS)), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    with torch.no_grad():
        hidden = reference.model.language_model(torch.tensor([IDS]), position_ids=positions[:, None]).last_hidden_state
        expected = reference.lm_head(hidden[0])
    model, sequence = load(tmp_path), Sequence(IDS)
    model.step([(sequence, len(IDS))], positions=positions)
    model.assert_close(sequence.logits[0], expected)


def test_tower_output_is_not_scaled_and_gets_the_per_layer_input_of_the_pad_token(tmp_path):
    reference = transformers_model(write_case(tmp_path, "gemma4"))
    text, ids = reference.model.language_model, torch.tensor([[*IDS[:3], *[0] * 6, *IDS[9:]]])
    states = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        inputs = text.embed_tokens(ids)
        inputs[0, 3:9] = states
        hidden = text(inputs_embeds=inputs, per_layer_inputs=text.get_per_layer_inputs(ids)).last_hidden_state
        expected = 4 * torch.tanh(reference.lm_head(hidden[0]) / 4)
    model, sequence = load(tmp_path), Sequence(IDS)
    model.step([(sequence, len(IDS))], embeddings=[(3, states)])
    model.assert_close(sequence.logits[0], expected)


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [({"attn_factor": 0.878}, 0.878 * (1 + 0.1 * math.log(YARN["factor"]))), ({"apply_yarn_scaling": False}, 1.0)],
)
def test_vllms_keys_for_yarns_magnitude_are_obeyed(tmp_path, keys, magnitude):
    """transformers passes over them, so it is given a copy that states the result."""
    published = tiny_checkpoint(tmp_path / "published", "qwen3", rope_scaling=YARN | keys)
    explicit = tiny_checkpoint(tmp_path / "explicit", "qwen3", rope_scaling=YARN | {"attention_factor": magnitude})
    model = load(published)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(explicit), IDS))


@pytest.mark.parametrize(
    ("keys", "positions"),
    [
        ({"dual_chunk_attention_config": {"chunk_size": 512, "original_max_position_embeddings": 512}}, 512),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 2048),
        ({"unsloth_version": "2025.1", "embedding_multiplier": 1.0, "num_experts": 0, "rope_interleaved": False}, 2048),
    ],
)
def test_a_key_that_changes_nothing_within_the_context_is_passed_over(tmp_path, keys, positions):
    model = load(tiny_checkpoint(tmp_path, "qwen2", **keys))
    assert model.model.max_positions == positions
    model.assert_close(model.logits(IDS), logits_of(transformers_model(tmp_path), IDS))


def test_gemmas_embedding_scale_is_rounded_to_the_type_of_the_weights(tmp_path):
    reference = transformers_model(family_checkpoint(tmp_path, "gemma3_text", hidden_size=72)).bfloat16().float()
    assert reference.model.embed_tokens.embed_scale == 8.5 != 72**0.5
    reference.save_pretrained(tmp_path)
    reference.model.rotary_emb = transformers_model(tmp_path).model.rotary_emb  # whose frequencies were rounded too
    model = load(tmp_path, options=LoadOptions(torch.bfloat16))
    model.assert_close(model.logits(IDS), logits_of(reference, IDS))


def test_text_model_refuses_media(tiny_model):
    model = load(tiny_model).model
    with pytest.raises(RequestError, match="only text"):
        model.encode({}, {}, lambda: None)
