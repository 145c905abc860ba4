"""Vision and audio checkpoints load in each of their layouts, with every tensor of the tower accounted for."""

import json
import signal
import subprocess
import sys
from functools import cache

import openai
import pytest
import torch
from torch.nn import functional

from baton_engine.cache_groups import blocks_to_hold
from baton_engine.inspection import EngineConfig, inspect
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from baton_engine.loading import LoadOptions, load_model
from baton_shared.errors import StartupError
from baton_shared.links.tensors import detach
from baton_shared.model.folder import open_model
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from tests.support import rewrites
from tests.support.checkpoints import write_json
from tests.support.engines import Engine
from tests.support.families import case_params, write_case
from tests.support.media_cases import TOP, Reference, run
from tests.support.media_checkpoints import (
    MEDIA_FAMILIES,
    make_native_mistral3,
    make_native_voxtral,
    tiny_media_checkpoint,
)
from tests.support.media_files import asking, audio_part, photo, recorded, siren
from tests.support.models import CPU_BACKENDS, load, random_ids
from tests.support.processor_folders import open_processor, process
from tests.support.rewrites import copy_of, edit_json, edit_tensors, save_tensors, tensors_of
from tests.support.stack import Stack

TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return cache(lambda family: tiny_media_checkpoint(tmp_path_factory.mktemp(family), family, window_seconds=2.56))


def assert_matches(engine, reference, tolerance=TOLERANCE):
    one, two = reference.part(0), reference.part(1)
    cases = [reference.case(["What is", one, "?"]), reference.case([two, "and", one, "?"])]
    for case, answer in zip(cases, run(engine, *cases, prompt_logprobs=TOP), strict=True):
        assert reference.distance(case, answer) < tolerance


@pytest.fixture(scope="module")
def fp8_voxtral(original, tmp_path_factory):
    """(native FP8, Hugging Face FP8, the reference on the dequantized weights). Part of the tower is FP8 too."""
    root = tmp_path_factory.mktemp("voxtral")
    quantized, dequantized = (copy_of(original("voxtral"), root / name) for name in ("fp8", "dequantized"))
    save_tensors(dequantized, rewrites.make_fp8(quantized, keep=["audio_tower.layers.0"]))
    scheme = rewrites.compressed_tensors()
    native = make_native_voxtral(copy_of(quantized, root / "native"), quantization=scheme | {"ignore": ["output"]})
    edit_json(quantized / "config.json", quantization_config=scheme)
    return native, quantized, Reference(dequantized, "voxtral")


@pytest.mark.parametrize("layout", [0, 1], ids=["native", "hugging face"])
def test_fp8_voxtral_matches_transformers_on_dequantized_weights(fp8_voxtral, layout):
    assert_matches(Engine(fp8_voxtral[layout], threads=1), fp8_voxtral[2])


@pytest.mark.full
def test_native_fp8_voxtral_is_served_with_the_flags_that_mistral_gives(fp8_voxtral):
    native, _, reference = fp8_voxtral
    sound = (reference.part(1) * 32768).round() / 32768  # as a WAV file holds it
    case = reference.case([sound, "What is this?"])
    [expected] = run(Engine(reference.path, threads=1), case)
    assert reference.distance(case, expected) < TOLERANCE
    with Stack(
        native, "--tokenizer_mode", "mistral", "--config_format", "mistral", "--load_format", "mistral"
    ) as stack:
        messages = asking(audio_part(recorded(sound)), "What is this?")
        reply = stack.client().chat.completions.create(
            model=stack.model, messages=messages, temperature=0, max_tokens=6, logprobs=True
        )
    assert reply.usage.prompt_tokens == len(case.prompt.token_ids)
    logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx([each.logprob for each in expected.logprobs], abs=TOLERANCE)


@pytest.mark.full
def test_voxtral_transcribes_and_translates_and_then_stops_quietly(original):
    reference = Reference(original("voxtral"), "voxtral")
    file, fields = ("speech.wav", recorded(siren(3))), {"extra_body": {"max_completion_tokens": 6}}
    with Stack(reference.path) as stack:
        audio, fields["model"] = stack.client().audio, stack.model
        plain = audio.transcriptions.create(file=file, include=["logprobs"], **fields)
        german = audio.transcriptions.create(file=file, language="de", response_format="verbose_json", **fields)
        assert plain.text == "".join(each.token for each in plain.logprobs).strip() != ""
        [segment] = german.segments
        assert (german.language, segment.start) == ("de", 0) and german.text not in ("", plain.text)
        assert segment.end == pytest.approx(german.duration, abs=1e-3)
        assert audio.translations.create(file=file, **fields).text not in ("", plain.text)
        with pytest.raises(openai.BadRequestError, match="takes no prompt"):
            audio.transcriptions.create(file=file, prompt="Baton", **fields)
        stack.process.send_signal(signal.SIGINT)
        assert stack.process.wait(30) == 0 and "leaked" not in stack.log


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mllama", "voxtral", "gemma3", "gemma4_unified", "mistral3"])
def test_tensors_may_be_named_as_transformers_holds_them(original, family, tmp_path):
    reference, path = Reference(original(family), family), copy_of(original(family), tmp_path / "copy")
    assert reference.model.state_dict().keys() != tensors_of(path).keys()
    save_tensors(path, {name: tensor.clone() for name, tensor in reference.model.state_dict().items()})
    assert_matches(Engine(path, threads=1), reference)


def test_gemma3_loads_with_siglip_at_either_depth(original, tmp_path):
    reference, path = Reference(original("gemma3"), "gemma3"), copy_of(original("gemma3"), tmp_path / "copy")
    flat = {name.replace("vision_model.", ""): tensor for name, tensor in tensors_of(path).items()}
    for prefix in ("vision_tower.", "vision_tower.vision_model."):
        save_tensors(path, {name.replace("vision_tower.", prefix): tensor for name, tensor in flat.items()})
        assert_matches(Engine(path, threads=1), reference)


def test_gemma4s_small_models_read_a_picture_from_left_to_right(original, tmp_path):
    path = tiny_media_checkpoint(tmp_path, "gemma4", use_bidirectional_attention=None)
    engine = Engine(path, threads=1).restart(max_step_tokens=7)
    assert_matches(engine, Reference(path, "gemma4"))
    with pytest.raises(AssertionError):  # It has the same weights, so only the direction differs.
        assert_matches(engine, Reference(original("gemma4"), "gemma4"), tolerance=0.1)


def test_native_mistral3_matches_transformers_on_the_prompt_of_mistrals_tokenizer(original, tmp_path):
    native = make_native_mistral3(copy_of(original("mistral3"), tmp_path / "native"))
    reference = Reference(original("mistral3"), "mistral3")
    reference.processor, reference.model.config.image_token_id = open_processor(native), 10
    assert_matches(Engine(native, threads=1), reference)


def test_pixtral_12b_has_biases_and_neither_a_norm_nor_merged_patches(original, tmp_path):
    native, file = make_native_mistral3(copy_of(original("mistral3"), tmp_path / "native")), "consolidated.safetensors"
    params = json.loads((native / "params.json").read_text())
    for key in ("spatial_merge_size", "mm_projector_id", "add_pre_mm_projector_layer_norm", "adapter_bias"):
        del params["vision_encoder"][key]
    write_json(native / "params.json", params)
    biases = {f"vision_language_adapter.{name}.bias": torch.linspace(-1, 1, 128) for name in ("w_in", "w_out")}
    dropped = {"patch_merger.merging_layer.weight": None, "pre_mm_projector_norm.weight": None}
    edit_tensors(native, biases | dropped, file)
    prompt, frames = process(open_processor(native), [photo(48, 32, 0)])
    [unit], tensors = prompt.media, tensors_of(native, file)
    pixels = torch.from_numpy(detach(frames, unit.tensors["pixels"]))
    normalised = (pixels - torch.tensor(unit.options["mean"])) / torch.tensor(unit.options["std"])
    vision = Reference(original("mistral3"), "mistral3").model.model.vision_tower
    states = vision(normalised.permute(2, 0, 1)[None]).last_hidden_state[0]
    w_in, w_out = (
        [tensors[f"vision_language_adapter.{name}.{leaf}"] for leaf in ("weight", "bias")] for name in ("w_in", "w_out")
    )
    expected = functional.linear(functional.gelu(functional.linear(states, *w_in)), *w_out)
    torch.testing.assert_close(load(native).model.encode({"pixels": pixels}, unit.options, lambda: None), expected)
    assert unit.rows == len(expected) == 24


def test_qwen2_vl_loads_as_it_was_first_published(tmp_path):
    """With a flat config, a tied head and bfloat16."""
    path = tiny_media_checkpoint(tmp_path, "qwen2_vl", dtype=torch.bfloat16)
    config = json.loads((path / "config.json").read_text())
    text = config.pop("text_config")
    rotary = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
    del config["vision_config"]["rope_parameters"], text["layer_types"]
    changes = {"rope_theta": rotary["rope_theta"], "rope_scaling": scaling, "tie_word_embeddings": True}
    write_json(path / "config.json", text | config | changes)
    edit_tensors(path, {"lm_head.weight": None})
    assert_matches(Engine(path, threads=1), Reference(path, "qwen2_vl"), tolerance=0.05)


@pytest.mark.parametrize("family", MEDIA_FAMILIES)
def test_a_tower_also_runs_in_16_bits_as_on_a_gpu(original, family, monkeypatch):
    def encode():
        tower = load(original(family)).model.tower
        tensors, options = tower.largest_unit(16)
        return tower.encode({name: blank + 1 for name, blank in tensors.items()}, options, lambda: None)

    exact = encode()
    monkeypatch.setattr("baton_engine.models.towers.tower.tower_dtype", lambda *_: torch.bfloat16)
    rounded = encode()
    assert rounded.dtype == torch.bfloat16 and (rounded - exact).norm() < 0.1 * exact.norm()


def encode_noise(tower):
    tensors, options = tower.largest_unit(16)
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randint(4, blank.shape, generator=generator).to(blank) for name, blank in tensors.items()}
    return tower.encode(noise, options, lambda: None)


@pytest.mark.parametrize("family", case_params(MEDIA_FAMILIES, quick=["whisper", "qwen2_5_vl"]))
def test_a_tower_is_quantized_with_the_rest_and_never_below_8_bits(original, family):
    def encode(backend, quantization):
        return encode_noise(load(original(family), backend, LoadOptions(quantization=quantization)).model.tower)

    exact = encode("reference", None)
    for backend in CPU_BACKENDS:
        rounded = encode(backend, "int8")
        assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.1
    assert torch.equal(encode("cpu", "int4"), rounded)


def test_a_towers_memory_is_counted_as_it_is_held(original):
    def tower_bytes(quantization):
        whole, text = (
            inspect(open_model(settings), EngineConfig(EngineSettings(quantization=quantization)))
            for settings in (ModelSettings(str(original("idefics3")), language_model_only=x) for x in (False, True))
        )
        types = torch.device("cpu"), torch.float32, torch.float32
        return whole.rank_bytes(*types)[0] - text.rank_bytes(*types)[0]

    tower = load(original("idefics3")).model.tower
    matrices = sum(each.weight.numel() for each in tower.modules() if isinstance(each, torch.nn.Linear))
    assert tower_bytes(None) - tower_bytes("int8") == pytest.approx(3 * matrices, rel=0.01)


@pytest.mark.full
def test_a_tower_gives_the_same_bits_on_any_threads_and_ignores_an_8_bit_kv_cache(original):
    def encode(**target):
        kernels = create_kernels("cpu", Target(torch.device("cpu"), torch.float32, **target))
        return encode_noise(
            load_model(open_model(ModelSettings(str(original("mllama")))), kernels, LoadOptions()).tower
        )

    exact = encode(threads=1)
    assert torch.equal(encode(threads=3), exact)
    assert (encode(kv_dtype=torch.float8_e4m3fn) - exact).norm() < 1e-4 * exact.norm()


def test_cross_attention_layers_share_their_tensors_with_the_other_layers(original):
    model = load(original("mllama")).model
    keys_and_values = 2 * 16 * 2 * 16 * 4  # of one layer: tokens, heads, head size, float32
    assert blocks_to_hold(model.cache_groups, 16) * model.block_bytes == 3 * keys_and_values


def test_native_voxtral_may_keep_its_text_embedding_outside_the_audio_prefix(original, tmp_path):
    path = make_native_voxtral(copy_of(original("voxtral"), tmp_path / "native"))
    expected, file = load(path).logits(random_ids(9)), "consolidated.safetensors"
    name = "mm_whisper_embeddings.tok_embeddings.weight"
    edit_tensors(path, {name: None, "tok_embeddings.weight": tensors_of(path, file)[name]}, file)
    assert torch.equal(load(path).logits(random_ids(9)), expected)


@pytest.mark.parametrize("family", [family for family in MEDIA_FAMILIES if family != "whisper"])
def test_language_model_only_loads_no_tower_and_changes_no_logit(original, family, caplog):
    text_only = load(original(family), language_model_only=True)
    assert text_only.model.tower is None and "--language-model-only is set, so only" in caplog.text
    assert torch.equal(text_only.logits(random_ids(9)), load(original(family)).logits(random_ids(9)))


def test_whisper_cannot_do_without_its_tower(original):
    with pytest.raises(StartupError, match="Leave out --language-model-only"):
        load(original("whisper"), language_model_only=True)


def test_a_model_whose_tower_baton_lacks_says_that_it_serves_only_text(tmp_path, caplog):
    assert load(write_case(tmp_path, "muse_glimmer")).model.tower is None
    assert "Baton has no tower for Muse Glimmer, so only the model's text part is served." in caplog.text


def test_a_model_that_reads_more_than_pictures_says_what_is_left_out(original, caplog):
    assert load(original("gemma4")).model.tower is not None
    assert "Baton reads no audio or video with Gemma 4, so only text and pictures are served." in caplog.text


def test_a_model_that_was_saved_without_its_tower_says_how_to_serve_its_text(original, tmp_path):
    path = copy_of(original("gemma3"), tmp_path / "copy")
    save_tensors(path, {name: tensor for name, tensor in tensors_of(path).items() if "language_model" in name})
    with pytest.raises(StartupError, match=r"lacks vision_tower.*--language-model-only"):
        load(path)
    assert load(path, language_model_only=True).model.tower is None
    edit_json(path / "config.json", vision_config=None)
    assert load(path).model.tower is None and open_processor(path) is None


def test_a_config_cannot_choose_the_towers_attention_code(original):
    chosen = dict.fromkeys(["attn_implementation", "_attn_implementation"], "eager")
    tower = load(original("idefics3"), hf_overrides={"vision_config": chosen}).model.tower
    assert tower.vision_model.config._attn_implementation == "baton"


def test_a_native_audio_encoder_of_another_kind_is_refused(fp8_voxtral, tmp_path):
    path = copy_of(fp8_voxtral[0], tmp_path / "copy")
    params = json.loads((path / "params.json").read_text())
    params["multimodal"]["whisper_model_args"]["encoder_args"]["causal"] = True
    write_json(path / "params.json", params)
    with pytest.raises(StartupError, match="sets causal for the audio encoder"):
        load(path)


def test_an_engine_imports_transformers_only_for_a_tower():
    code = "import sys, baton_engine.startup; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
