"""A GGUF file gives the logits of the model that it was made from, or of its own weights once dequantized."""

import gguf
import numpy
import pytest
import torch
from msgspec.structs import replace

from baton_engine.loading import checkpoint_dtype
from baton_engine.loading.formats.gguf_blocks import read_rows
from baton_shared.errors import StartupError
from baton_shared.model.gguf.header import TENSOR_TYPES
from tests.support import groups
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import Engine, ask
from tests.support.families import write_checkpoint
from tests.support.gguf_files import QUANTIZED, WIDE_LLAMA, Kind, converted
from tests.support.models import distance, load, logits_of, random_ids, transformers_model
from tests.support.tokenizer_folders import open_folder

IDS = random_ids()
TOLERANCE = 1e-3
# The families whose tensors the converter rewrites, in sizes at which every matrix can be quantized.
REWRITTEN = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "mixtral": {"sliding_window": None, "intermediate_size": 64},
    "qwen3_5_text": {"linear_value_head_dim": 128},  # A block of 256 weights spans two heads.
    "deepseek_v3": {"qk_nope_head_dim": 32, "kv_lora_rank": 64, "rope_parameters": None, "rope_scaling": None},
}


def logits(model, path, **settings):
    return load(model.write(path), **settings).logits(IDS)


@pytest.fixture(scope="module")
def llama(tiny_model):
    return converted(tiny_model)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return converted(tiny_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE_LLAMA))


@pytest.fixture(scope="module")
def mixed(wide):
    return wide.quantized()


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_any_block_is_read_as_the_gguf_package_reads_it(kind):
    _, weights, size = TENSOR_TYPES[kind]
    assert (weights, size) == gguf.GGML_QUANT_SIZES[kind]
    rows = numpy.random.default_rng(0).integers(256, size=(300, 3 * size), dtype=numpy.uint8)
    if kind == Kind.NVFP4:
        rows.reshape(-1, size)[:, :4] &= 0x7F  # Its scales have no sign.
    with numpy.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(rows, kind))
    sound = expected.abs().amax(1) < 1e30
    weight = read_rows(kind.name, torch.from_numpy(rows)[sound])
    error = (weight.dequantize() - expected[sound]).abs().amax(1)
    assert sound.sum() > 100 and (error <= 1e-6 * expected[sound].abs().amax(1)).all()


@pytest.mark.parametrize("family", REWRITTEN)
def test_the_converters_rewrites_are_undone_in_floats_in_blocks_and_under_an_adapter(tmp_path, family):
    folder = write_checkpoint(tmp_path / "original", family, REWRITTEN[family])
    model = converted(folder)
    loaded = load(model.write(tmp_path / "floats.gguf"))
    assert distance(loaded.logits(IDS), logits_of(transformers_model(folder), IDS)) < TOLERANCE

    adapted = peft_adapter(folder, tmp_path / "adapter", target_modules=r".*(attn|linear_attn)\.\w*proj\w*")
    loaded.model.load_adapter(0, loaded.model.read_adapter(str(tmp_path / "adapter")))
    assert distance(loaded.logits(IDS, adapter_index=0), logits_of(adapted, IDS)) < TOLERANCE

    for kinds in ([Kind.Q8_0, Kind.Q4_1, Kind.MXFP4], [Kind.Q4_K]) if family == "qwen3_5_text" else ([Kind.Q5_0],):
        blocks = model.quantized(kinds)
        expected = logits(blocks.dequantized(), tmp_path / "dequantized.gguf")
        assert blocks.kinds and distance(logits(blocks, tmp_path / "blocks.gguf"), expected) < TOLERANCE


def test_every_type_mixes_in_one_model(mixed, tmp_path):
    assert set(mixed.kinds.values()) == set(QUANTIZED)
    expected = logits(mixed.dequantized(), tmp_path / "floats.gguf")
    assert distance(logits(mixed, tmp_path / "mixed.gguf"), expected) < TOLERANCE


# The cpu back end compiles a kernel for each form of weight.
@pytest.mark.parametrize("kinds", [[Kind.Q4_K, Kind.Q6_K], pytest.param(QUANTIZED, marks=pytest.mark.full)])
def test_on_the_cpu_an_answer_is_close_and_the_same_alone_in_a_crowd_and_resumed(wide, tmp_path, kinds):
    path = wide.quantized(kinds).write(tmp_path / "model.gguf")
    rounded, exact = (load(path, backend).logits(IDS).log_softmax(-1) for backend in ("cpu", "reference"))
    assert (rounded - exact).abs().mean() < 0.06
    engine, request = Engine(path), ask(IDS, 12, temperature=0.9, logprobs=3)
    (alone,) = engine.run(request)
    others = [ask(random_ids(3 * seed, seed=seed), 9, seed=seed) for seed in range(1, 9)]
    assert engine.restart(max_step_tokens=13).run(*others, request)[-1] == alone
    (resumed,) = engine.restart().run(replace(request, output_ids=alone.token_ids[:5]))
    assert (resumed.token_ids, resumed.logprobs) == (alone.token_ids, alone.logprobs[5:])
    assert not engine.info.fallbacks


@pytest.mark.full
def test_two_ranks_give_the_logprobs_of_one_though_they_cut_blocks_in_half(mixed, tmp_path):
    folders = {family: write_checkpoint(tmp_path / family, family, config) for family, config in REWRITTEN.items()}
    models = {family: converted(folder).quantized([Kind.Q5_1]) for family, folder in folders.items()}
    models["qwen3_5_text"] = converted(folders["qwen3_5_text"]).quantized([Kind.Q4_K])
    folders["mixed"], models["mixed"] = tiny_checkpoint(tmp_path / "mixed", **WIDE_LLAMA), mixed
    plain, jobs = ask(IDS, 3, temperature=0, logprobs=5, prompt_logprobs=5), {}
    for name, model in models.items():
        requests = [plain, replace(plain, adapter=groups.random_adapter(folders[name], tmp_path / f"{name}-adapter"))]
        jobs[name] = groups.Job(
            str(model.write(tmp_path / f"{name}.gguf")), requests, settings={"backend": "reference"}
        )
    for name, outcome in groups.run_in_group(jobs, 2, 1).items():
        for answer, expected in zip(outcome.answers, groups.run_job(jobs[name]).answers, strict=True):
            assert groups.distance(answer, expected) < TOLERANCE, name


def test_nvfp4s_scale_multiplies_a_matrix_or_each_expert(tmp_path):
    model = converted(write_checkpoint(tmp_path, "mixtral", REWRITTEN["mixtral"])).quantized([Kind.NVFP4])
    scales = {"blk.0.attn_v": [1.5], "blk.1.ffn_up_exps": [0.5, 1, 2, 3, 4]}
    scales, floats = {name: numpy.float32(each) for name, each in scales.items()}, model.dequantized()
    scaled = {f"{name}.weight": (floats.tensors[f"{name}.weight"].T * each).T for name, each in scales.items()}
    model = model.changed(tensors={f"{name}.scale": each for name, each in scales.items()})
    expected = logits(floats.changed(tensors=scaled), tmp_path / "floats.gguf")
    assert distance(logits(model, tmp_path / "blocks.gguf"), expected) < TOLERANCE


def test_a_model_is_the_same_split_with_no_suffix_with_joined_projections_and_with_a_prediction_layer(llama, tmp_path):
    expected = logits(llama, tmp_path / "whole.gguf")
    first = llama.write(tmp_path / "split" / "model.gguf", split_max_tensors=8, small_first_shard=True)
    joined = {}
    for layer in (0, 1):
        names = [f"blk.{layer}.attn_{role}.weight" for role in "qkv"]
        joined[f"blk.{layer}.attn_qkv.weight"] = numpy.concatenate([llama.tensors[name] for name in names])
        joined |= dict.fromkeys(names)
    predicting = llama.changed(
        {"llama.block_count": 3, "llama.nextn_predict_layers": 1}, {"blk.2.nextn.enorm.weight": numpy.ones(64, "f")}
    )
    paths = [
        *(first, first.parent, max(first.parent.iterdir())),
        llama.write(tmp_path / "sha256-0123"),  # as Ollama keeps it
        llama.changed(tensors=joined).write(tmp_path / "joined.gguf"),
        predicting.write(tmp_path / "predicting.gguf"),
    ]
    for path in paths:
        assert torch.equal(load(path).logits(IDS), expected), path


def test_the_type_of_the_activations_follows_the_matrices_and_not_the_norms(llama, mixed, tmp_path):
    halves = llama.changed(tensors={name: x.astype("float16") for name, x in llama.tensors.items() if x.ndim > 1})
    assert checkpoint_dtype(open_folder(halves.write(tmp_path / "halves.gguf"))) == torch.float16
    assert checkpoint_dtype(open_folder(mixed.write(tmp_path / "mixed.gguf"))) == torch.bfloat16


def test_overrides_supply_what_a_file_cannot_state(tmp_path):
    folder = tiny_checkpoint(tmp_path, "mistral")
    expected = logits_of(transformers_model(folder), IDS)
    model = converted(tiny_checkpoint(tmp_path, "llama"))
    overrides = {"model_type": "mistral", "sliding_window": 20}
    assert distance(logits(model, tmp_path / "model.gguf", hf_overrides=overrides), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {"blk.1.ffn_up.weight": None}, r"lacks blk\.1\.ffn_up\.weight"),
        ({}, {"blk.0.attn_sinks.weight": numpy.ones(4, "f")}, r"no place for blk\.0\.attn_sinks"),
        ({"llama.feed_forward_length": 97}, {}, r"ffn_gate\.weight is \[96, 64\], where the config implies \[97, 64\]"),
        ({"llama.attention.head_count": 3}, {}, "not a multiple"),
        ({"llama.embedding_length": 2**31 - 1}, {}, "hidden_size"),
    ],
)
def test_keys_and_tensors_that_do_not_fit_are_refused(llama, tmp_path, keys, tensors, message):
    with pytest.raises(StartupError, match=message):
        logits(llama.changed(keys, tensors), tmp_path / "model.gguf")


def test_a_scale_that_is_not_a_number_is_refused(llama, tmp_path):
    model = llama.quantized([Kind.Q8_0])
    model.tensors["blk.1.attn_k.weight"][5, :2] = 0xFF
    with pytest.raises(StartupError, match=r"blk\.1\.attn_k\.weight in model\.gguf holds NaN"):
        logits(model, tmp_path / "model.gguf")
