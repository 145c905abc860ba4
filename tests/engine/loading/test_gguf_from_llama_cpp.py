"""Files from llama.cpp's own converter and quantizer give the logits and the tokens of the models they were made from.

These tests skip unless LLAMA_CPP_SOURCE names a checkout of llama.cpp, and LLAMA_QUANTIZE its llama-quantize.
"""

import random
from pathlib import Path
from pydoc_data.topics import topics
from unicodedata import is_normalized

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from baton_shared.model.gguf.architectures import DENSE, HYBRIDS, MIXTURES
from baton_shared.model.gguf.checkpoint import GgufCheckpoint
from tests.support import llama_cpp
from tests.support.checkpoints import CONFIGS as HAND_WRITTEN
from tests.support.checkpoints import SMOL
from tests.support.families import CASES, FAMILY_CASES, write_checkpoint
from tests.support.family_checkpoints import CONFIGS, FULL, LATENT_YARN
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.models import distance, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import copy_of, edit_json, save_tensors, tensors_of
from tests.support.tokenizer_folders import random_text, tokenizer_of

pytestmark = [pytest.mark.full, pytest.mark.skipif(not llama_cpp.SOURCE, reason="LLAMA_CPP_SOURCE is not set")]

IDS = random_ids()
SEPARATOR = "\n__ggml_vocab_test__\n"
PROSE = " ".join(topics["objects"].split())
GEMMA3 = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 7}
LAGUNA = {"moe_router_logit_softcapping": 0.0, "mlp_layer_types": ["dense", "sparse"]}
GRANITE4 = {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4}
DEEPSEEK = {"rope_scaling": LATENT_YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
LONGROPE = {"type": "longrope"} | {key: [1, 1.5, 2, 3, 5, 8] for key in ("short_factor", "long_factor")}
NEMOTRON = {"mamba_head_dim": 16, "time_step_limit": [0.0, 1e30], "hybrid_override_pattern": "ME*EM"}
# A file cannot state all that a config can. With these changes, a case is as the published models of its family are.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "ministral": {"layer_types": [FULL, FULL]},
    "gpt2": {"n_ctx": 2048},
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "glm": {"head_dim": 16, "rope_theta": 1e4, "rms_norm_eps": 1e-5},
    "gpt_neox": {"rotary_emb_base": 10000},
    "gpt-neox-sequential": {"rotary_emb_base": 10000},
    "muse_glimmer": {"post_norm_eps": 1e-8},
    "laguna": LAGUNA,
    "laguna-gated-by-element": LAGUNA,
    "granitemoehybrid": GRANITE4,
    "granite4-dense": GRANITE4 | {"num_experts_per_tok": 0},
    "granite4-h-without-experts": GRANITE4,
    "lfm2": {"conv_bias": False, "layer_types": ["conv", FULL, "conv"]},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "deepseek_v3": DEEPSEEK,
    "deepseek-plain-queries": {"rope_interleave": True},
    "mistral-small-4": {"rope_parameters": LATENT_YARN | {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    "nemotron_h": NEMOTRON,
    "nemotron-h-without-latents": NEMOTRON | {"hybrid_override_pattern": "M-*-M"},
    "phi3": {"rope_scaling": LONGROPE, "original_max_position_embeddings": 512},
}
VARIANTS = ["llama-tied-biases", "rotary-linear", "rotary-llama3", "rotary-yarn", "mistral-small", "gemma4-experts"]
# The converter does not take these as transformers saves them. Other cases have their architectures.
UNCONVERTED = {"gemma4_unified_text", "mistral4", "kimi_k25"}
CONVERTED = sorted({*FAMILY_CASES, *VARIANTS, *AS_PUBLISHED, "qwen2_vl"} - UNCONVERTED)


def write_as_published(path, case):
    """Returns the logits that it should give."""
    from transformers.models.auto import modeling_auto as auto

    if case == "qwen2_vl":
        return logits_of(transformers_model(tiny_media_checkpoint(path, case)), IDS)
    family, changes = CASES[case]
    text_config = (CONFIGS.get(family, {}) | changes).get("text_config")
    published = AS_PUBLISHED.get(case, {})
    write_checkpoint(path, family, changes | ({"text_config": text_config | published} if text_config else published))
    expected = logits_of(transformers_model(path), IDS)
    if family not in HAND_WRITTEN:
        names = (
            auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if text_config else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        edit_json(path / "config.json", architectures=[names[family]])
    if family == "qwen3_vl_moe":
        tensors = tensors_of(path)
        save_tensors(
            path, tensors | {name: each.mT.contiguous() for name, each in tensors.items() if "experts" in name}
        )
    return expected


@pytest.fixture(scope="module")
def converted(tmp_path_factory, request):
    """(the folder, the expected logits) of each case that was selected."""
    root = tmp_path_factory.mktemp("converted")
    tests = [item for item in request.session.items if {"converted", "case"} <= set(item.fixturenames)]
    cases = [item.callspec.params["case"] for item in tests]
    expected = {case: write_as_published(root / case, case) for case in cases}
    llama_cpp.convert_tiny([root / case for case in cases])
    return {case: (root / case, logits) for case, logits in expected.items()}


@pytest.mark.parametrize("case", CONVERTED)
def test_every_family_converts_to_a_file_with_its_logits(converted, case):
    folder, expected = converted[case]
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
    assert distance(load(folder / "model.gguf").logits(IDS), expected) < 1e-3


def test_those_files_have_every_architecture(converted):
    if len(converted) < len(CONVERTED):
        pytest.skip("only some cases were selected")
    found = {GgufCheckpoint(folder, "model.gguf").architecture for folder, _ in converted.values()}
    assert found == (DENSE | MIXTURES | HYBRIDS).keys()


@pytest.mark.parametrize(
    "name",
    [
        *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
        *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_llama_cpps_vocabularies_give_the_ids_that_it_has_recorded(name):
    path = Path(llama_cpp.SOURCE, "models", f"ggml-vocab-{name}.gguf")
    texts, lines = (Path(f"{path}.{suffix}").read_bytes().decode() for suffix in ("inp", "out"))
    tokenizer = tokenizer_of(path)
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, lines.removesuffix("\n").split("\n"), strict=True):
        if name != "qwen35" or is_normalized("NFC", text):  # Its record lacks the original's normalizer.
            assert tokenizer.encode(text, False) == list(map(int, line.split())), text


@pytest.mark.parametrize(
    "model",
    [SMOL, "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"],
)
def test_a_real_tokenizer_converts_to_one_with_its_ids(tmp_path, model):
    folder = snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "*.model"])
    if "xlm" in model:  # The converter does not take it with the head that it was trained with.
        folder = copy_of(folder, tmp_path / "headless")
        edit_json(folder / "config.json", architectures=["XLMRobertaModel"])
    tokenizer = tokenizer_of(llama_cpp.convert(folder, tmp_path / "vocabulary.gguf", "--vocab-only"))
    original, rng = Tokenizer.from_file(f"{folder}/tokenizer.json"), random.Random(0)
    original.no_truncation()
    original.no_padding()
    for text in [PROSE, *(random_text(rng, ["The", "Ünï"]) for _ in range(1000))]:
        assert tokenizer.encode(text, True) == original.encode(text).ids, text


def dequantized_logits(folder, path, ids):
    """transformers' Llama in float32. The `gguf` package dequantizes each weight as it is needed."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, stored = AutoConfig.from_pretrained(folder), {each.name: each for each in gguf.GGUFReader(path).tensors}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)

    def read_weight(module, _):
        tensor = stored.get(f"{module.gguf_name}.weight", stored["token_embd.weight"])
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if module.gguf_name.endswith(("attn_q", "attn_k")):
            values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        module.weight = torch.nn.Parameter(values)

    for name, module in model.named_modules():
        if hasattr(module, "weight"):
            module.gguf_name = names.get_name(name)
            module.register_forward_pre_hook(read_weight)
            module.register_forward_hook(lambda module, *_: setattr(module, "weight", None))
    return logits_of(model, ids)


def compare_with_dequantized(folder, path):
    """The mean gap in the logprobs of 512 tokens of prose, and the ratio of the perplexities."""
    ids = tokenizer_of(path).encode(PROSE, True)[:513]
    own, expected = (
        logits.log_softmax(-1)[range(512), ids[1:]]
        for logits in (load(path, "cpu").logits(ids[:-1]), dequantized_logits(folder, path, ids[:-1]))
    )
    return float((own - expected).abs().mean()), float((expected - own).mean().exp())


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    return folder, llama_cpp.convert(folder, tmp_path_factory.mktemp("smol") / "F16.gguf", "--outtype", "f16")


@pytest.mark.skipif(not llama_cpp.QUANTIZER, reason="LLAMA_QUANTIZE is not set")
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q2_K"])
def test_a_quantized_real_model_scores_text_as_its_dequantized_weights_do(smol, kind):
    folder, path = smol
    gap, ratio = compare_with_dequantized(folder, llama_cpp.quantize(path, kind))
    print(f"{kind}: a mean gap of {gap:.4f}, and {ratio:.4f} times the perplexity")
    assert gap <= 0.06 and ratio == pytest.approx(1, abs=0.01)
