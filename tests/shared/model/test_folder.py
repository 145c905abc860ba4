"""What every service learns from a model's folder."""

import pytest

from baton_shared.model.folder import open_model
from baton_shared.model.text import read_text
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_native, shard, tensors_of


def opened(path, **settings):
    return open_model(ModelSettings(str(path), **settings))


@pytest.mark.parametrize("torch_files", [False, True])
def test_fingerprint_follows_the_weights_and_not_the_path(tiny_model, tmp_path, torch_files):
    first, tuned = (copy_of(tiny_model, tmp_path / name) for name in ("first", "tuned"))
    name = "model.layers.1.self_attn.v_proj.weight"
    edit_tensors(tuned, {name: tensors_of(tuned)[name] * 1.001})
    for path in (first, tuned):
        shard(path, torch_files=torch_files)
    moved = copy_of(first, tmp_path / "moved")
    (moved / "README.md").write_text("Notes.")
    assert opened(first).fingerprint == opened(moved).fingerprint != opened(tuned).fingerprint


def test_fingerprint_follows_the_tokenizer_and_the_overrides(tiny_model, tmp_path):
    other = copy_of(tiny_model, tmp_path / "other")
    edit_json(other / "tokenizer.json", normalizer={"type": "Lowercase"})
    variants = [{}, {"tokenizer": str(other)}, {"hf_overrides": {"rope_theta": 5.0}}]
    assert len({opened(tiny_model, **settings).fingerprint for settings in variants}) == 3


def test_the_end_token_of_every_source_ends_an_answer(tiny_model, tmp_path):
    path = copy_of(tiny_model, tmp_path / "model")
    edit_json(path / "generation_config.json", eos_token_id=[7, 8])
    edit_json(path / "config.json", eos_token_id=0)
    assert opened(path).end_token_ids == [7, 8, 0, 2]
    assert opened(path, hf_overrides={"eos_token_id": 9}).end_token_ids == [7, 8, 9, 2]
    (path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_start|>"}}')
    assert opened(make_native(path)).end_token_ids == [2, 1]


def test_ordinary_text_in_the_config_is_an_end_token_only_if_no_generation_config_knows_better(tiny_model, tmp_path):
    path = copy_of(tiny_model, tmp_path / "model")
    edit_json(path / "config.json", eos_token_id=9)
    assert opened(path).end_token_ids == [2]
    edit_json(path / "generation_config.json", eos_token_id=None)
    assert opened(path).end_token_ids == [9, 2]


def test_what_params_json_leaves_out_comes_from_the_config_beside_it(tiny_model, tmp_path):
    path = make_native(copy_of(tiny_model, tmp_path / "model"), keep_original=True, max_seq_len=None, rope_theta=None)
    edit_json(path / "config.json", max_position_embeddings=32768, rope_theta=1e6)
    folder = opened(path, load_format="mistral")
    assert (folder.config["max_position_embeddings"], folder.config["rope_theta"]) == (32768, 1e6)
    fingerprint = folder.fingerprint
    (path / "config.json").unlink()
    assert opened(path, load_format="mistral").fingerprint == fingerprint


def test_override_of_a_section_keeps_its_other_keys(tmp_path):
    (tmp_path / "config.json").write_text('{"attn_config": {"alibi": true}, "rope_scaling": {"type": "linear"}}')
    overrides = {"attn_config": {"clip_qkv": 6}, "rope_scaling": {"rope_type": "yarn"}}
    assert opened(tmp_path, hf_overrides=overrides).config == overrides | {
        "attn_config": {"alibi": True, "clip_qkv": 6}
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_chat_template_saved_on_another_system_reads_like_a_clean_one(tmp_path, encoding, newline):
    template = f"{CHAT_TEMPLATE}\n{{# é 模型 #}}\n"
    (tmp_path / "chat_template.jinja").write_text(template, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "chat_template.jinja") == template
