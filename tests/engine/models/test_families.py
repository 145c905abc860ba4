"""Every family gives the logits of an independent reference, however its tokens are fed to it.

The same table of cases drives test_same_answer.py and parallel/test_groups.py.
"""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
import torch

from baton_engine.kernels.quantize import quantize_int4
from baton_engine.kernels.weight import Weight
from baton_engine.loading import LoadOptions
from baton_engine.models.families import FAMILIES
from baton_engine.models.sublayer_spec import AttentionSpec, LatentAttentionSpec
from baton_engine.models.weight_spec import NormSpec
from baton_shared.errors import StartupError
from tests.support import family_checkpoints, family_table
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import write_json
from tests.support.encoder_checkpoints import ENCODER_CONFIGS
from tests.support.engines import Engine, ask
from tests.support.families import CASES, FAMILY_CASES, build_case, case_params
from tests.support.family_checkpoints import family_checkpoint
from tests.support.media_checkpoints import MEDIA_FAMILIES
from tests.support.models import distance, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import copy_of, save_tensors, tensors_of

IDS = random_ids()
TOLERANCE = 0.003
NOT_ADAPTED = r".*(vision|visual|projector|audio|mixer\.out_proj).*"  # PEFT refuses the last, which is Nemotron's
TABLES = r"embed_(tokens|in)|embeddings|wte|wpe|lm_head"
ROUTERS = r"\.(gate|shared_expert_gate|router|router\.proj|router\.layer)\.weight|proj_bias"
# Between them these have every building block.
VARIED = ["llama", "mpt", "gemma4", "gemma4_text", "muse_glimmer", "ministral3", "olmo3", "gpt_neox"]
VARIED += ["gpt_oss", "mistral4"]
QUICK = [case for case in CASES if case in FAMILY_CASES or case.startswith(("rotary", "mpt"))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a case's folder, and the logits that it should give for `IDS`."""

    @cache
    def build(case):
        path = tmp_path_factory.mktemp(case)
        return path, build_case(path, case, IDS)

    return build


def test_every_family_has_a_case():
    tested = {FAMILIES[each].title for each in [*(CASES[case][0] for case in FAMILY_CASES), *MEDIA_FAMILIES]}
    tested |= {FAMILIES[each].title for each in ENCODER_CONFIGS}
    assert tested == {family.title for family in FAMILIES.values()}


def test_the_docs_table_of_families_is_up_to_date():
    assert family_table.PAGE.read_text() == family_table.updated_page(), "run python -m tests.support.family_table"


@pytest.mark.parametrize("backend", case_params(["cpu", "reference"], quick=["cpu"]))
@pytest.mark.parametrize("case", case_params(CASES, quick=QUICK))
def test_logits_match_whole_chunked_from_the_cache_and_in_a_mixed_batch(built, case, backend):
    path, expected = built(case)
    model = load(path, backend)
    model.tolerance = min(model.tolerance, TOLERANCE)
    model.assert_matches(IDS, expected)


@pytest.mark.parametrize("case", case_params(FAMILY_CASES, quick=VARIED))
def test_an_engine_decodes_past_the_window_and_from_its_prefix_cache_with_captured_steps(built, case):
    path, _ = built(case)
    engine, reference = Engine(path).restart(max_step_tokens=7), transformers_model(path)
    request = ask(IDS[:37], max_tokens=30, logprobs=5)
    for cached_tokens in (0, 32):
        (answer,) = engine.run(request)
        assert (answer.cached_tokens, len(answer.token_ids)) == (cached_tokens, 30)
        expected = logits_of(reference, IDS[:37] + answer.token_ids).log_softmax(-1)[36:-1]
        for row, wanted in zip(answer.logprobs, expected, strict=True):
            assert row.top_logprobs == pytest.approx(wanted[row.top_ids].tolist(), abs=TOLERANCE)
    assert not engine.info.fallbacks


@pytest.mark.parametrize(
    "case",
    case_params(
        [*FAMILY_CASES, "mistral-small-4"], quick=["gemma4", "gpt_neox", "glm4", "deepseek_v3", "mistral-small-4"]
    ),
)
def test_an_adapter_on_every_projection_matches_peft(built, case, tmp_path):
    path, plain = built(case)
    stacks = [name for name in transformers_model(path).state_dict() if re.search(r"\.experts\.\w+_proj$", name)]
    options = {"exclude_modules": NOT_ADAPTED, "fan_in_fan_out": case == "gpt2", "target_parameters": stacks}
    adapted = peft_adapter(path, tmp_path, **options)
    expected, model = logits_of(adapted, IDS), load(path, "cpu")
    model.model.load_adapter(0, model.model.read_adapter(str(tmp_path)))
    assert distance(model.logits(IDS, 7, 0), expected) < TOLERANCE < 0.3 < distance(plain, expected)


def rounded_to_int8(weight):
    groups = [(group, group.abs().amax(1, keepdim=True) / 127) for group in weight.split(256, dim=1)]
    return torch.cat([(group / scales).round() * scales for group, scales in groups], dim=1)


def rounded_to_int4(weight):
    return quantize_int4(Weight(weight)).dequantize()


def rounded_to_fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("case", case_params(FAMILY_CASES, quick=["llama", "gemma4"]))
def test_quantizing_while_loading_matches_transformers_on_the_rounded_weights(built, case, quantization):
    path, plain = built(case)
    reference = transformers_model(path)
    left_alone = TABLES if quantization == "fp8" else "wpe"
    roundings = {"int8": rounded_to_int8, "int4": rounded_to_int4, "fp8": rounded_to_fp8}
    for name, weight in reference.named_parameters():
        rounded = rounded_to_int8 if re.search(TABLES, name) else roundings[quantization]
        if weight.dim() == 2 and not re.search(f"{left_alone}|{ROUTERS}", name):
            is_transposed = re.search(r"\.c_(attn|proj|fc)\.", name)
            weight.data = rounded(weight.data.T).T if is_transposed else rounded(weight.data)
        elif weight.dim() == 3 and ".experts." in name:
            is_transposed = reference.get_submodule(name.rpartition(".")[0]).is_transposed
            weight.data = torch.stack([rounded(each.T).T if is_transposed else rounded(each) for each in weight.data])
    expected = logits_of(reference, IDS)
    logits = load(path, "cpu", LoadOptions(quantization=quantization)).logits(IDS, 7)
    if quantization != "fp8":  # The cpu back end rounds the activations too, which costs about as much as int8.
        assert (logits - expected).abs().median() < (2 if quantization == "int8" else 0.3) * (
            plain - expected
        ).abs().median()
        logits = load(path, "reference", LoadOptions(quantization=quantization)).logits(IDS, 7)
    assert distance(logits, expected) < TOLERANCE < distance(plain, expected)


@pytest.mark.parametrize("case", case_params(FAMILY_CASES, quick=["gemma4"]))
def test_a_missing_tensor_of_any_kind_is_named(built, case, tmp_path):
    path = copy_of(built(case)[0], tmp_path / "model")
    tensors = tensors_of(path)
    one_of_each_kind = {name.translate(str.maketrans("", "", "0123456789")): name for name in sorted(tensors)[::-1]}
    for name in one_of_each_kind.values():
        if not any(word in name for word in ("vision", "visual", "projector", "audio")):
            save_tensors(path, {other: tensor for other, tensor in tensors.items() if other != name})
            with pytest.raises(StartupError, match=f"lacks {name}"):
                load(path)


@pytest.mark.parametrize("model_type", family_checkpoints.CONFIGS)
def test_a_config_means_the_same_after_transformers_has_spelt_it_out(model_type, tmp_path):
    """Once as published, and once with no keys at all, which tests the family's defaults."""
    from transformers import AutoConfig

    published = family_checkpoints.CONFIGS[model_type]
    bare = {"text_config": {"bos_token_id": 1}} if "text_config" in published else {}
    if model_type == "glm4_moe":
        bare = {"head_dim": 128}  # transformers' default heads do not divide its default width.
    if model_type == "mistral3":
        bare = {"text_config": {"model_type": "ministral3"}, "tie_word_embeddings": False}
    for config in [published] if model_type == "granitemoehybrid" else [published, bare]:
        write_json(tmp_path / "config.json", config := {"model_type": model_type} | config)
        spelt_out = json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False))
        translate = FAMILIES[model_type].translate
        assert translate(config) == translate(spelt_out)


@pytest.mark.parametrize(("max_model_len", "length"), [(32, 32), (None, 50)])
@pytest.mark.parametrize("rope_type", ["longrope", "su"])
def test_longrope_has_the_factors_that_transformers_gives_a_sequence_as_long_as_the_context(
    tmp_path, rope_type, max_model_len, length, caplog
):
    factors = {"short_factor": [1, 1.1, 1.2, 1.4, 1.7, 2], "long_factor": [1, 2, 4, 8, 16, 32]}
    family_checkpoint(tmp_path, "phi3", original_max_position_embeddings=32, rope_scaling={"type": rope_type} | factors)
    model = load(tmp_path, options=LoadOptions(max_model_len=max_model_len))
    assert distance(model.logits(IDS[:length], 7), logits_of(transformers_model(tmp_path), IDS[:length])) < TOLERANCE
    assert ("pass --max-model-len 32" in caplog.text) == (max_model_len is None)


def decoder_without(**neutral):
    return lambda family: replace(family, translate=lambda config: replace(family.translate(config), **neutral))


def sublayers_changed(change):
    def translate(family, config):
        spec = family.translate(config)
        return replace(spec, layers=tuple(tuple(filter(None, map(change, layer))) for layer in spec.layers))

    return lambda family: replace(family, translate=lambda config: translate(family, config))


def attention_changed(change):
    return sublayers_changed(
        lambda each: change(each) if isinstance(each, AttentionSpec | LatentAttentionSpec) else each
    )


def attention_without(**neutral):
    return attention_changed(lambda each: replace(each, **neutral))


def rotary_without(**neutral):
    return attention_changed(lambda each: replace(each, rotary=replace(each.rotary, **neutral)))


def layouts_without(**neutral):
    return lambda family: replace(family, layouts=[replace(layout, **neutral) for layout in family.layouts])


def config_with(**keys):
    def translate(family, config):
        return family.translate((config.get("text_config") or config) | keys)

    return lambda family: replace(family, translate=lambda config: translate(family, config))


BUILDING_BLOCKS = {
    "partial rotary": ("phi3", rotary_without(size=16)),
    "proportional rotary": ("gemma4_text", rotary_without(scaling=None)),
    "rotary base by layer type": ("gemma3_text", rotary_without(theta=5000.0)),
    "rotary scaling by layer type": ("olmo3", rotary_without(scaling=None)),
    "layers without rotary": ("smollm3", config_with(no_rope_layers=[1, 1])),
    "adjacent-pair rotary": ("glm4", layouts_without(paired_rotary=False)),
    "q, k and v stacked by head": ("gpt_neox", layouts_without(stacked_by_head=())),
    "scaled queries": ("ministral3", rotary_without(query_scaling=None)),
    "window": ("gemma2", attention_without(window=0)),
    "1 + w norms": ("gemma2", decoder_without(norm=NormSpec(1e-6))),
    "a plain final norm": ("muse_glimmer", decoder_without(final_norm=None)),
    "norms after sublayers": ("glm4", decoder_without(post_norm=None)),
    "their own epsilon": ("muse_glimmer", config_with(post_norm_eps=1e-5)),
    "weightless norm of q and k": ("muse_glimmer", attention_without(qk_norm=None)),
    "norm of q and k across heads": ("olmo2", attention_without(qk_norm=None)),
    "norm of v": ("gemma4", attention_without(value_norm=False)),
    "norm of the embeddings": ("muse_glimmer", decoder_without(embedding_norm=False)),
    "soft cap of scores": ("gemma2", attention_without(soft_cap=0.0)),
    "soft cap of logits": ("gemma2", decoder_without(logit_soft_cap=0.0)),
    "embedding multiplier": ("granite", decoder_without(embedding_scale=1.0)),
    "score multiplier": ("granite", attention_without(scale=0.25)),
    "update multiplier": ("granite", decoder_without(update_scale=1.0)),
    "logit multiplier": ("granite", decoder_without(logit_scale=1.0)),
    "gated attention": ("muse_glimmer", attention_without(output_gate=False)),
    "parallel sublayers": ("gpt_neox", decoder_without(parallel_sublayers=False)),
    "layer scalars": ("gemma4", decoder_without(layer_scalars=False)),
    "per-layer inputs": ("gemma4", config_with(hidden_size_per_layer_input=0)),
    "limits of Mamba's steps": ("nemotron_h", config_with(time_step_limit=None)),
    "a delta net stacked by key head": ("qwen3_next", layouts_without(stacked_by_head=("q", "output_gate"))),
    "sinks": ("gpt_oss", attention_without(sinks=False)),
    "alternating gate and up": ("gpt_oss", layouts_without(alternating_experts=False)),
    "paired rotary part of a latent key": ("deepseek_v3", attention_without(paired_rotary=False)),
    "YaRN's factor on latent scores": ("deepseek_v3", attention_without(scale=32**-0.5)),
    "epsilon of the latents' norms": ("glm4_moe_lite", attention_without(latent_norm=NormSpec(0.05))),
    "scaled latent queries": ("mistral4", rotary_without(query_scaling=None)),
    "whose KV is read": ("gemma4", attention_changed(lambda x: replace(x, kv_source=0) if x.kv_source == 1 else x)),
}


@pytest.mark.full  # it tests the tests
@pytest.mark.parametrize("building_block", BUILDING_BLOCKS)
def test_the_cases_notice_a_building_block_that_is_taken_out(built, building_block, monkeypatch):
    case, take_out = BUILDING_BLOCKS[building_block]
    path, expected = built(case)
    monkeypatch.setitem(FAMILIES, case, take_out(FAMILIES[case]))
    monkeypatch.setattr("baton_engine.loading.architecture.account_for", lambda *_: None)
    assert distance(load(path).logits(IDS), expected) > 10 * TOLERANCE
