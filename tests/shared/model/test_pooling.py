"""A checkpoint's own files, and vLLM's flags, decide whether it generates, embeds or classifies."""

import pytest

from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import write_json
from tests.support.encoder_checkpoints import add_steps, dense

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
RERANKER = CLASSIFIER | {"id2label": {"0": "LABEL_0"}}
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}


def folder_of(path, config, **settings):
    path.mkdir(exist_ok=True)
    write_json(path / "config.json", config)
    return open_model(ModelSettings(str(path), **settings))


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (QWEN, {}, None),
        (QWEN, {"runner": "pooling"}, ("embed", ("lasttoken",), "normalize")),
        (QWEN, {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}, ("embed", ("mean",), "normalize")),
        (QWEN, {"convert": "classify"}, ("classify", (), "softmax")),
        (QWEN, {"hf_overrides": {"is_original_qwen3_reranker": True}}, ("classify", ("lasttoken",), "sigmoid")),
        (BERT, {}, ("embed", ("mean",), "none")),
        (BERT, {"pooler_config": {"normalize": True}}, ("embed", ("mean",), "normalize")),
        (CLASSIFIER, {}, ("classify", (), "softmax")),
        (CLASSIFIER, {"convert": "embed"}, ("embed", ("mean",), "none")),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, {}, ("classify", (), "sigmoid")),
        (RERANKER | {"problem_type": "regression"}, {}, ("classify", (), "none")),
    ],
)
def test_the_config_and_the_flags_choose_the_task(tmp_path, config, settings, expected):
    pooling = folder_of(tmp_path, config, **settings).pooling
    assert (pooling and (pooling.task, pooling.modes, pooling.activation)) == expected


def test_the_first_qwen3_reranker_is_known_by_its_name_unless_it_is_told_to_generate(tmp_path):
    path = tmp_path / "Qwen3-Reranker-0.6B"
    assert folder_of(path, QWEN).pooling.answer_tokens == ("yes", "no")
    assert folder_of(path, QWEN, runner="generate").pooling is None


def test_a_cross_encoders_files_choose_its_activation_and_its_answers(tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    assert folder_of(tmp_path, RERANKER).pooling.score_activation == "sigmoid"
    assert folder_of(tmp_path, RERANKER | identity).pooling.score_activation == "none"
    write_json(tmp_path / "modules.json", [{"type": "a.Transformer"}, {"type": "b.LogitScore", "path": "1_LogitScore"}])
    (tmp_path / "1_LogitScore").mkdir()
    write_json(tmp_path / "1_LogitScore/config.json", {"true_token_id": 9, "false_token_id": 0})
    assert folder_of(tmp_path, QWEN).pooling.answer_tokens == (9, 0)


def test_sentence_transformers_files_give_the_modes_the_length_and_the_prompts(tmp_path):
    prompts = {"prompts": {"query": "q: ", "document": "", "passage": "p: "}, "default_prompt_name": "query"}
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "include_prompt": False}
    add_steps(tmp_path, flags, config_sentence_transformers=prompts, tokenizer_config={"model_max_length": 512})
    pooling = folder_of(tmp_path, QWEN).pooling
    assert (pooling.modes, pooling.activation, pooling.pools_prompt) == (("cls", "mean"), "normalize", False)
    assert (pooling.max_tokens, pooling.default_prompt, pooling.document_prompt) == (512, "q: ", "p: ")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 256}\r\n', encoding="utf-8-sig")
    assert folder_of(tmp_path, QWEN).pooling.max_tokens == 256


def test_services_that_would_pool_differently_do_not_take_each_other_for_the_same_model(tmp_path):
    add_steps(tmp_path, {"pooling_mode": "mean"}, dense(4, 4))
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "2_Dense/model.safetensors").read_bytes())
    plain, other = folder_of(tmp_path, BERT), folder_of(tmp_path, BERT, pooler_config={"pooling_type": "CLS"})
    assert plain.config_fingerprint != other.config_fingerprint
    before, weights = plain.fingerprint, tmp_path / "2_Dense/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert folder_of(tmp_path, BERT).fingerprint != before


@pytest.mark.parametrize(
    ("config", "settings", "modules", "message"),
    [
        (BERT, {"runner": "generate"}, [], "is an encoder, so no text can be generated"),
        (QWEN, {"runner": "pooling", "convert": "none"}, [], "needs --convert embed or classify"),
        (QWEN, {"pooler_config": {"normalize": False}}, [], "does not apply"),
        (BERT, {"pooler_config": {"step_tag_id": 1}}, [], "--pooler-config has a wrong key"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, [], "Pass --convert embed"),
        (BERT, {}, [{"type": "Transformer"}, {"type": "x.SpladePooling"}], "Transformer, SpladePooling"),
        (BERT, {}, [{"type": "Transformer"}, {"type": "Pooling", "path": "../other"}], "a folder beside it"),
        (BERT, {}, {"type": "Transformer"}, "is not a list of steps"),
    ],
)
def test_what_cannot_be_served_as_asked_is_refused(tmp_path, config, settings, modules, message):
    write_json(tmp_path / "modules.json", modules)
    with pytest.raises(StartupError, match=message):
        assert folder_of(tmp_path, config, **settings).pooling
