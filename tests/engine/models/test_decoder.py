"""What the decoder promises the runner and the towers, beside a family's logits."""

import pytest
import torch

from baton_shared.errors import RequestError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import YARN
from tests.support.models import CPU_BACKENDS, Sequence, load, random_ids, transformers_model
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


def test_text_model_refuses_media(tiny_model):
    model = load(tiny_model).model
    with pytest.raises(RequestError, match="only text"):
        model.encode({}, {}, lambda: None)
