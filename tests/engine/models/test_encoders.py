"""Models that embed or classify give transformers' numbers, through a real engine, whatever else is in the batch."""

import json
import shutil

import pytest
import torch

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.pooling import EncodedInput
from baton_shared.model.adapter import open_adapter
from tests.support.checkpoints import VOCAB_SIZE, write_json
from tests.support.encoder_checkpoints import (
    CONTEXT,
    ENCODER_CONFIGS,
    add_steps,
    dense,
    pooled,
    run,
    through_steps,
    tiny_encoder,
)
from tests.support.engines import Engine
from tests.support.models import random_ids
from tests.support.rewrites import edit_json, edit_tensors, tensors_of

# RoBERTa and MPNet give the padding token, which is 0 or 1 here, no position.
INPUTS = [[2 + each for each in random_ids(length, VOCAB_SIZE - 2, seed=length)] for length in (1, 7, 33, CONTEXT, 16)]
ENCODED = [EncodedInput(token_ids) for token_ids in INPUTS]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
BACKENDS = ["cpu", "reference", pytest.param("triton", marks=pytest.mark.full)]


def assert_close(found, expected):
    torch.testing.assert_close(found, torch.stack(list(expected)), atol=1e-4, rtol=1e-4)


def edit_config(path, **changes):
    edit_json(path / "config.json", **changes)


def states_of(model):
    return [run(model.base_model, token_ids).last_hidden_state[0] for token_ids in INPUTS]


def means_of(model):
    return [states.mean(0) for states in states_of(model)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model_type", [*ENCODER_CONFIGS, "gemma3_text"])
def test_an_encoder_gives_the_mean_of_its_hidden_states(tmp_path, model_type, backend):
    model = tiny_encoder(tmp_path, model_type)
    engine = Engine(tmp_path, backend=backend)
    assert_close(engine.embed(ENCODED), means_of(model))
    assert (engine.info.fallbacks, engine.info.max_model_len) == ([], CONTEXT)


@pytest.mark.parametrize("model_type", [*ENCODER_CONFIGS, "qwen3"])
def test_a_classifier_gives_its_logits(tmp_path, model_type):
    model = tiny_encoder(tmp_path, model_type, "ForSequenceClassification", num_labels=3)
    has_types = model_type in ("bert", "nomic_bert")
    inputs = [EncodedInput(token_ids, len(token_ids) // 2 if has_types else None) for token_ids in INPUTS]
    expected = [run(model, each.token_ids, each.second_text_start).logits[0] for each in inputs]
    engine = Engine(tmp_path)
    assert_close(engine.embed(inputs), expected)
    assert_close(engine.embed(inputs, activation="softmax"), [logits.softmax(0) for logits in expected])


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "xlm-roberta", "modernbert"])
def test_a_checkpoint_from_pretraining_embeds_without_its_head(tmp_path, model_type):
    model = tiny_encoder(tmp_path, model_type, "ForMaskedLM")
    assert_close(Engine(tmp_path).embed(ENCODED), means_of(model))


def test_an_adapter_changes_an_encoder_and_may_hold_its_head_but_not_a_trained_one(tmp_path):
    from peft import LoraConfig, get_peft_model

    base, folder = tmp_path / "base", tmp_path / "adapter"
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], init_lora_weights=False)
    model = get_peft_model(tiny_encoder(base, "bert", "ForSequenceClassification"), config).eval()
    model.save_pretrained(folder)
    engine, expected = Engine(base), [run(model, token_ids).logits[0] for token_ids in INPUTS]
    assert_close(engine.embed(ENCODED, adapter=open_adapter(str(folder))), expected)
    assert not torch.allclose(engine.embed(ENCODED), torch.stack(expected), atol=0.01)
    edit_tensors(folder, {"base_model.model.classifier.bias": torch.ones(2)}, "adapter_model.safetensors")
    with pytest.raises(RequestError, match=r"matches base_model.model.classifier.bias\. .* merge it"):
        engine.core.executor.check_adapter(str(folder))


def test_a_window_saves_no_room_for_an_input_that_is_read_whole(tmp_path):
    tiny_encoder(tmp_path, "gemma3_text", use_bidirectional_attention=False, sliding_window_pattern=4)
    add_steps(tmp_path, {"pooling_mode": "mean"})
    engine = Engine(tmp_path, kv_cache_tokens=64, max_num_batched_tokens=16)
    assert engine.info.max_model_len == 64
    assert engine.embed([EncodedInput(INPUTS[3][:64])]).isfinite().all()


def test_the_first_berts_norms_are_called_gamma_and_beta(tmp_path):
    model = tiny_encoder(tmp_path)
    norms = {name: tensor for name, tensor in tensors_of(tmp_path).items() if "LayerNorm" in name}
    renamed = {name.replace(".weight", ".gamma").replace(".bias", ".beta"): tensor for name, tensor in norms.items()}
    edit_tensors(tmp_path, dict.fromkeys(norms) | renamed)
    assert_close(Engine(tmp_path).embed(ENCODED), means_of(model))


def test_nomics_first_config_means_the_same(tmp_path):
    model = tiny_encoder(tmp_path, "nomic_bert", rope_parameters={"rope_theta": 500.0})
    sizes = {"n_embd": 48, "n_inner": 80, "n_layer": 3, "n_head": 4, "n_positions": 8192, "vocab_size": VOCAB_SIZE}
    rest = {"activation_function": "swiglu", "rotary_emb_base": 500, "max_trained_positions": CONTEXT, "prenorm": False}
    write_json(tmp_path / "config.json", {"model_type": "nomic_bert"} | sizes | rest)
    assert_close(Engine(tmp_path).embed(ENCODED), means_of(model))
    edit_config(tmp_path, moe_every_n_layers=2)
    with pytest.raises(StartupError, match="moe_every_n_layers is 2"):
        Engine(tmp_path)


def test_gtes_first_config_scales_its_rotation(tmp_path):
    model = tiny_encoder(tmp_path, "gte")
    model.rotary_emb.inv_freq = 1 / (20000 * 8) ** (torch.arange(0, 12, 2) / 12) / 8 ** (2 / 12)
    first = {"rope_theta": 20000, "rope_scaling": {"type": "ntk", "factor": 8.0}, "position_embedding_type": "rope"}
    edit_config(tmp_path, model_type="new", rope_parameters=None, **first)
    assert_close(Engine(tmp_path).embed(ENCODED), means_of(model))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_pooling_mode_and_step_is_applied_in_order(tmp_path, backend):
    model = tiny_encoder(tmp_path, "gemma3_text")
    steps = (
        dense(6 * 48, 40, "Tanh", bias=True, use_residual=True),
        {"dimension": 40},
        dense(40, 40, "GELU", use_residual=True),
    )
    add_steps(tmp_path, {"pooling_mode": MODES}, *steps)
    starts = [min(3, len(token_ids) - 1) for token_ids in INPUTS]
    expected = [
        through_steps(tmp_path, torch.cat([pooled(states, mode, start) for mode in MODES]))
        for states, start in zip(states_of(model), starts, strict=True)
    ]
    inputs = [EncodedInput(token_ids, None, start) for token_ids, start in zip(INPUTS, starts, strict=True)]
    engine = Engine(tmp_path, backend=backend)
    assert_close(engine.embed(inputs), expected)
    cut = engine.embed(inputs, activation="normalize", dimensions=9)
    assert_close(cut, [vector[:9] / vector[:9].norm() for vector in expected])


def test_a_last_token_is_pooled_after_chunks_and_prefix_hits(tmp_path):
    model = tiny_encoder(tmp_path, "qwen3")
    add_steps(tmp_path, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False})
    engine = Engine(tmp_path)
    whole = engine.embed(ENCODED)
    assert_close(whole, [states[-1] for states in states_of(model)])
    engine.restart(max_step_tokens=20)
    assert torch.equal(engine.embed(ENCODED), whole)
    assert torch.equal(engine.embed(ENCODED), whole)
    assert engine.load.prefix_hits > 0


def test_a_causal_models_mean_reads_every_token_each_time(tmp_path):
    model = tiny_encoder(tmp_path, "qwen3", "ForCausalLM")
    add_steps(tmp_path, {"pooling_mode": "mean"})
    engine = Engine(tmp_path).restart(max_step_tokens=20)
    assert_close(engine.embed(ENCODED * 2), means_of(model) * 2)


@pytest.mark.parametrize("tied", [True, False])
def test_a_language_model_reranks_by_the_logits_of_two_answers(tmp_path, tied):
    model = tiny_encoder(tmp_path, "qwen3", "ForCausalLM", tie_word_embeddings=tied)
    edit_config(tmp_path, classifier_from_token=["no", "he"])
    vocab = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    logits = [run(model, token_ids).logits[0, -1] for token_ids in INPUTS]
    expected = [(each[vocab["he"]] - each[vocab["no"]]).sigmoid()[None] for each in logits]
    assert_close(Engine(tmp_path).embed(ENCODED, activation="sigmoid"), expected)


@pytest.mark.parametrize(("model_type", "quantization"), [("mpnet", None), ("modernbert", None), ("bert", "int8")])
def test_a_vector_does_not_depend_on_its_batch(tmp_path, model_type, quantization):
    tiny_encoder(tmp_path, model_type)
    add_steps(tmp_path, {"pooling_mode": "mean"}, dense(48, 20, "Tanh"))
    engine = Engine(tmp_path, quantization=quantization)
    alone = torch.cat([engine.embed([each]) for each in ENCODED])
    assert torch.equal(engine.embed(ENCODED[::-1] * 3)[-len(ENCODED) :].flip(0), alone)
    assert torch.equal(engine.restart(in_flight=2, max_step_tokens=24).embed(ENCODED), alone)
    assert torch.equal(Engine(tmp_path, quantization=quantization, threads=3).embed(ENCODED), alone)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: shutil.rmtree(path / "2_Dense"), "2_Dense/config.json is missing"),
        (lambda path: (path / "2_Dense/model.safetensors").unlink(), "lacks 2_Dense/model.safetensors"),
        (lambda path: write_json(path / "2_Dense/config.json", dense(40, 20)), "takes 40 numbers, and gets 48"),
        (lambda path: write_json(path / "2_Dense/config.json", dense(48, 20, bias=True)), "lacks linear.bias"),
        (lambda path: write_json(path / "2_Dense/config.json", dense(48, 20, "Mish")), "the activation Mish"),
        (lambda path: edit_config(path, position_embedding_type="relative_key"), "position_embedding_type"),
        (lambda path: write_json(path / "sentence_bert_config.json", {"modality_config": {"message": {}}}), "template"),
        (lambda path: edit_config(path, is_decoder=True), "is_decoder"),
        (lambda path: edit_config(path, model_type="albert"), "no family for its model_type 'albert'"),
    ],
)
def test_a_checkpoint_that_would_give_other_vectors_is_refused(tmp_path, damage, message):
    tiny_encoder(tmp_path)
    add_steps(tmp_path, {"pooling_mode": "mean"}, dense(48, 20))
    damage(tmp_path)
    with pytest.raises(StartupError, match=message):
        Engine(tmp_path)
