"""The same weights give the same logits, however they were saved."""

import json
import logging

import pytest
import torch

from baton_engine.loading import LoadOptions, checkpoint_dtype
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import YARN, write_case
from tests.support.models import CPU_BACKENDS, distance, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import edit_json, edit_tensors, make_native, save_tensors, shard, tensors_of

IDS = random_ids()


def shards_without_an_index(path):
    shard(path)
    (path / "model.safetensors.index.json").unlink()


def one_torch_file(path, **options):
    torch.save(tensors_of(path), path / "pytorch_model.bin", **options)
    (path / "model.safetensors").unlink()


def native_torch_file(path):
    torch.save(tensors_of(make_native(path), "consolidated.safetensors"), path / "consolidated.00.pth")
    (path / "consolidated.safetensors").unlink()


def native_names_beside_a_hugging_face_config(path):
    make_native(path, keep_original=True)
    (path / "consolidated.safetensors").replace(path / "model.safetensors")
    (path / "params.json").unlink()


def native_with_a_stale_index(path):
    make_native(path, keep_original=True)
    shard(path)
    for file in path.glob("model-*"):
        file.unlink()


def misaligned(path):
    data = (path / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    (path / "model.safetensors").write_bytes(
        (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :]
    )


REWRITES = {
    "shards": shard,
    "shards without an index": shards_without_an_index,
    "torch file": one_torch_file,
    "torch shards": lambda path: shard(path, torch_files=True),
    "torch file from before 1.6": lambda path: one_torch_file(path, _use_new_zipfile_serialization=False),
    "native": make_native,
    "merged native fine-tune": lambda path: make_native(path, lora={"rank": 16, "scaling": 2.0}, moe=None),
    "native window as text": lambda path: make_native(path, sliding_window="20"),
    "native torch file": native_torch_file,
    "native names, Hugging Face config": native_names_beside_a_hugging_face_config,
    "native with a stale index": native_with_a_stale_index,
    "misaligned data": misaligned,
    "rotary buffers": lambda path: edit_tensors(path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_layout_is_recognised_with_no_flag(path, expected, rewrite):
    REWRITES[rewrite](path)
    for backend in CPU_BACKENDS:
        model = load(path, backend)
        model.assert_close(model.logits(IDS), expected)


@pytest.mark.parametrize(
    ("config", "params"),
    [
        (
            {"model_type": "ministral", "head_dim": 24, "layer_types": ["full_attention", "sliding_attention"]},
            {"sliding_window": [None, 20]},
        ),
        (
            {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.0}},
            {
                "yarn": {
                    "factor": 4,
                    "original_max_position_embeddings": 512,
                    "beta": 8,
                    "alpha": 2,
                    "apply_scale": False,
                }
            },
        ),
    ],
)
def test_native_params_mean_what_their_hugging_face_keys_do(tmp_path, config, params):
    expected = logits_of(transformers_model(tiny_checkpoint(tmp_path, "mistral", **config)), IDS)
    model = load(make_native(tmp_path, **params))
    model.assert_close(model.logits(IDS), expected)


def test_folder_with_two_layouts_loads_one_says_which_and_takes_a_flag(path, expected, caplog):
    make_native(path, keep_original=True)
    edit_tensors(path, {"output.weight": torch.zeros(320, 64)}, "consolidated.safetensors")
    with caplog.at_level(logging.INFO, "baton_engine"):
        assert distance(load(path).logits(IDS), expected) < 1e-3
    assert "model.safetensors (Hugging Face layout); --load-format mistral" in caplog.text
    assert not load(path, load_format="mistral").logits(IDS).any()


def test_config_format_and_overrides_change_what_is_computed(path, expected):
    make_native(path, keep_original=True)
    edit_json(path / "config.json", rope_theta=50.0)
    assert distance(load(path).logits(IDS), expected) > 0.5
    assert distance(load(path, config_format="mistral").logits(IDS), expected) < 1e-3
    assert distance(load(path, hf_overrides={"rope_theta": 10000}).logits(IDS), expected) < 1e-3


@pytest.mark.parametrize("save", ["both names", "only the head's name", "no prefix"])
def test_tied_table_loads_however_it_was_saved(tmp_path, save):
    expected = logits_of(transformers_model(tiny_checkpoint(tmp_path, tie_word_embeddings=True)), IDS)
    tensors = tensors_of(tmp_path)
    if save == "no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    else:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if save == "only the head's name":
            del tensors["model.embed_tokens.weight"]
    save_tensors(tmp_path, tensors)
    assert distance(load(tmp_path).logits(IDS), expected) < 1e-3


def test_head_that_differs_from_the_table_is_used_though_the_config_ties_them(path, expected, caplog):
    edit_json(path / "config.json", tie_word_embeddings=True)
    assert distance(load(path).logits(IDS), expected) < 1e-3
    assert "they differ" in caplog.text


def test_stacked_projections_load_from_torch_files_as_mpt_ships_them(tmp_path):
    expected = load(tiny_checkpoint(tmp_path, "mpt")).logits(IDS)
    shard(tmp_path, torch_files=True)
    assert torch.equal(load(tmp_path).logits(IDS), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_keep_their_own_type_whatever_the_config_says(path, dtype):
    save_tensors(path, {name: tensor.to(dtype) for name, tensor in tensors_of(path).items()})
    assert checkpoint_dtype(open_model(ModelSettings(str(path)))) == dtype
    model = load(path, "cpu", LoadOptions(dtype))
    model.assert_close(model.logits(IDS), logits_of(transformers_model(path), IDS))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_int8_changes_the_logits_only_a_little(path, expected, backend):
    logits = load(path, backend, LoadOptions(quantization="int8")).logits(IDS)
    assert 1e-3 < (logits - expected).std() / expected.std() < 0.08


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("rewrite", [shard, make_native])
def test_json_files_saved_on_windows_load_like_clean_ones(path, expected, rewrite, encoding):
    rewrite(path)
    for file in path.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert distance(load(path).logits(IDS), expected) < 1e-3
    assert open_model(ModelSettings(str(path))).end_token_ids == [2]


def test_native_ministral_3_serves_its_text_part_with_scaled_queries(tmp_path):
    expected = logits_of(transformers_model(write_case(tmp_path, "ministral3")), random_ids())
    edit_json(tmp_path / "config.json", rms_norm_eps=1e-5, rope_theta=1000.0, tie_word_embeddings=False)
    tower = ["vision_encoder.ln_pre", "vision_language_adapter.w_in", "patch_merger.merging_layer"]
    edit_tensors(tmp_path, {f"{name}.weight": torch.ones(8) for name in [*tower, "pre_mm_projector_norm"]})
    make_native(
        tmp_path,
        yarn={"original_max_position_embeddings": 16, "factor": 128, "apply_scale": False, "beta": 32, "alpha": 1},
        llama_4_scaling={"original_max_position_embeddings": 16, "beta": 0.3},
        vision_encoder={"hidden_size": 8},
    )
    model = load(tmp_path, language_model_only=True)
    model.assert_close(model.logits(random_ids()), expected)
