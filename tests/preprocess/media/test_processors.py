"""Each family's processor against its reference: transformers' processor, or mistral-common."""

import io
import random
import sys
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.transcription.request import TranscriptionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil
from transformers.models.pixtral import image_processing_pil_pixtral
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from baton_shared.errors import RequestError, StartupError
from baton_shared.links.tensors import detach
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, ToolCall, Turn, unreadable
from tests.support.checkpoints import write_json
from tests.support.processor_folders import (
    SMOLVLM,
    TEKKEN_SPECIALS,
    WHISPER,
    open_processor,
    process,
    write_audio_tekken,
    write_picture_files,
    write_picture_tekken,
)
from tests.support.tokenizer_folders import tokenizer_of

VISION = {
    "idefics3": {"patch_size": 8},
    "qwen2_vl": {},
    "qwen2_5_vl": {},
    "qwen3_vl": {"patch_size": 16},
    "mllama": {"image_size": 28, "patch_size": 14},
    "gemma3": {"image_size": 40, "patch_size": 4},
    "gemma4": {"patch_size": 2},
    "mistral3": {"patch_size": 8},
}
PLACEHOLDERS = {
    "gemma3": "<image_soft_token>",
    "gemma4": "<|image|>",
    "mistral3": "[IMG]",
    "idefics3": "<image>",
    "qwen2_vl": "<|image_pad|>",
    "qwen2_5_vl": "<|image_pad|>",
    "qwen3_vl": "<|image_pad|>",
    "mllama": "<|image|>",
}
QWEN_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
_sides = random.Random(0)
SIZES = [(1, 1), (28, 28), (64, 64), (190, 1), (2, 150), *(_sides.sample(range(3, 400), 2) for _ in range(25))]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def sound(seconds):
    return np.random.default_rng(0).normal(0, 0.1, int(seconds * 16000)).astype(np.float32)


def tiny_folder(path, family, **options):
    write_json(path / "config.json", {"model_type": family, "vision_config": VISION[family]})
    return write_picture_files(path, family, **options)


def normalised(unit, frames):
    """[..., 3, height, width], as the tower is to compute it."""
    pixels = detach(frames, unit.tensors["pixels"])
    assert pixels.dtype == np.uint8
    return np.moveaxis((pixels - np.array(unit.options["mean"])) / unit.options["std"], -1, -3)


def rendered(renderer, *turns):
    messages = [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
        }
        for index, parts in enumerate(turns)
    ]
    return renderer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def covered(prompt):
    return [index for unit in prompt.media for start, stop in unit.spans for index in range(start, stop)]


@pytest.mark.parametrize("low_detail", [False, True])
def test_smolvlm_gets_the_ids_and_pixels_of_transformers(low_detail):
    pictures = noise(700, 300), noise(90, 100)
    turns = ["Look:\n", pictures[0], "\nWhat is it?"], ["Noise."], [pictures[1], "And this?"]
    size = {"size": {"longest_edge": 1100}}
    reference = transformers.AutoProcessor.from_pretrained(SMOLVLM, **size, do_image_splitting=not low_detail)
    expected = reference(text=rendered(reference, *turns), images=list(pictures), return_tensors="np")
    prompt, frames = process(open_processor(SMOLVLM, size), *turns, low_detail=low_detail)
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert covered(prompt) == np.flatnonzero(expected["input_ids"][0] == reference.image_token_id).tolist()
    assert np.abs([normalised(unit, frames) for unit in prompt.media] - expected["pixel_values"][0]).max() < 1e-5
    assert 500 < prompt.media[0].cost < 2000  # a tile is about 200 GFLOP, and a token about 0.2


def test_idefics3_tiles_pictures_of_any_shape_as_transformers_does(tmp_path):
    tiny_folder(tmp_path, "idefics3", size={"longest_edge": 75})
    processor, reference = open_processor(tmp_path), Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    for size in SIZES:
        prompt, frames = process(processor, [noise(*size)])
        expected = reference([noise(*size)], return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose([normalised(unit, frames) for unit in prompt.media], expected, atol=1e-5)


@pytest.mark.parametrize("family", QWEN_FAMILIES)
def test_qwen_resizes_pictures_of_any_shape_as_transformers_does(tmp_path, family):
    tiny_folder(tmp_path, family)
    processor, reference = open_processor(tmp_path), Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    for size in SIZES:
        prompt, frames = process(processor, [noise(*size)])
        expected = reference([noise(*size)], return_tensors="np")
        assert prompt.media[0].options["grid"] == expected["image_grid_thw"][0].tolist()
        patches = reference.patchify(normalised(prompt.media[0], frames), reference.patch_size, 2, 2)[0]
        np.testing.assert_allclose(patches, expected["pixel_values"], atol=1e-5)
    with pytest.raises(RequestError, match="200 times"):
        processor.cut(noise(201, 1))


@pytest.mark.parametrize("family", QWEN_FAMILIES)
def test_qwen_gets_the_ids_and_positions_of_transformers(tmp_path, family):
    slot = tiny_folder(tmp_path, family)["<|image_pad|>"]
    pictures = noise(200, 90), noise(60, 170), noise(56, 56)
    turns = ["One ", pictures[0], pictures[1]], ["Yes."], [pictures[2], "Why?"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    grids = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)(list(pictures), return_tensors="pt")["image_grid_thw"]
    text = rendered(tokenizer, *turns).replace("<|image_pad|>", "{}")
    ids = tokenizer(text.format(*("<|image_pad|>" * int(grid.prod() // 4) for grid in grids)), return_tensors="pt")
    with torch.device("meta"):
        sections = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"depth": 1}}
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sections))
    positions, _ = model.get_rope_index(ids.input_ids, (ids.input_ids == slot).int(), grids)
    prompt, frames = process(open_processor(tmp_path), *turns)
    assert prompt.token_ids == ids.input_ids[0].tolist()
    assert detach(frames, prompt.positions).tolist() == positions[:, 0].tolist()


def assert_same_prompt(tmp_path, reference, **options):
    """Compares the ids of a chat with three pictures. Returns the ids, and where the tower's rows go."""
    pictures = noise(200, 90), noise(60, 170), noise(56, 56)
    turns = ["One\n", pictures[0], pictures[1]], ["Yes."], [pictures[2], "\nWhy?"]
    expected = reference(text=rendered(reference.tokenizer, *turns), images=[list(pictures)], **options)
    prompt, _ = process(open_processor(tmp_path, options), *turns)
    ids = np.asarray(expected["input_ids"][0])
    assert prompt.token_ids == ids.tolist()
    return ids, covered(prompt)


@pytest.mark.parametrize("crops", [False, True], ids=["whole", "pan and scan"])
def test_gemma3_gets_the_ids_and_pixels_of_transformers(tmp_path, crops):
    slot = tiny_folder(tmp_path, "gemma3")["<image_soft_token>"]
    names = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=names)
    reference = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil.from_pretrained(tmp_path), tokenizer)
    options = {"do_pan_and_scan": crops, "pan_and_scan_min_crop_size": 50}
    ids, rows = assert_same_prompt(tmp_path, reference, **options)
    assert rows == np.flatnonzero(ids == slot).tolist() and len(rows) == 256 * (8 if crops else 3)
    processor = open_processor(tmp_path, options)
    for size in SIZES:
        prompt, frames = process(processor, [noise(*size)])
        expected = reference(text="<start_of_image>", images=noise(*size), **options)["pixel_values"]
        np.testing.assert_allclose([normalised(unit, frames) for unit in prompt.media], expected, atol=1e-5)


def test_gemma4_gets_the_ids_and_pixels_of_transformers(tmp_path):
    slot = tiny_folder(tmp_path, "gemma4")["<|image|>"]
    names = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    names |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=names)
    pictures = transformers.Gemma4ImageProcessorPil.from_pretrained(tmp_path)
    with patch.object(transformers.Gemma4Processor, "check_argument_for_proper_class"):  # Video needs torchvision.
        reference = transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), pictures, tokenizer, None)
    ids, rows = assert_same_prompt(tmp_path, reference, max_soft_tokens=140)
    assert rows == np.flatnonzero(ids == slot).tolist()
    processor = open_processor(tmp_path)
    for size in SIZES:
        prompt, frames = process(processor, [noise(*size)])
        patches = convert_image_to_patches(normalised(prompt.media[0], frames), 2)
        expected = pictures([noise(*size)])
        assert prompt.media[0].rows == expected["num_soft_tokens_per_image"][0]
        np.testing.assert_allclose(patches, expected["pixel_values"][0, : len(patches)], atol=1e-5)


def test_mistral3_gets_the_ids_and_pixels_of_transformers(tmp_path, monkeypatch):
    # It imports one function from the module that needs torchvision, and the module for Pillow has the same one.
    monkeypatch.setitem(
        sys.modules, "transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral
    )
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    slot = tiny_folder(tmp_path, "mistral3")["[IMG]"]
    pictures = transformers.PixtralImageProcessorPil.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, rows = assert_same_prompt(tmp_path, PixtralProcessor(pictures, tokenizer, 8, 2))
    assert rows == np.flatnonzero(ids == slot).tolist()
    processor = open_processor(tmp_path)
    for size in SIZES:
        prompt, frames = process(processor, [noise(*size)])
        if size == (190, 1):  # transformers shrinks it to nothing.
            assert prompt.media[0].rows == 6
            continue
        expected = pictures([noise(*size)], patch_size=16)["pixel_values"][0]
        np.testing.assert_allclose(normalised(prompt.media[0], frames), expected, atol=1e-5)


def native_mistral3(path, version="v7"):
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "norm_eps": 1e-5, "vocab_size": 320}
    vision = {"patch_size": 8, "spatial_merge_size": 2, "max_image_size": 96}
    write_json(path / "params.json", sizes | {"vision_encoder": vision})
    write_picture_tekken(path, version)
    return open_processor(path)


def test_native_mistral3_gets_the_ids_of_mistral_common(tmp_path, monkeypatch):
    # Its resizing needs OpenCV, and decides no id.
    monkeypatch.setattr("mistral_common.tokens.tokenizers.image.transform_image", lambda *_: np.zeros(1))
    processor, reference = native_mistral3(tmp_path), MistralTokenizer.from_file(tmp_path / "tekken.json")

    def chunk(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}

    for size in [*SIZES, (200, 35)]:
        turns = ["See [IMG]", noise(*size)], ["Yes."], [noise(40, 20), "and", noise(*size), "?"]
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": list(map(chunk, each))} for role, each in zip(roles, turns, strict=True)]
        prompt, _ = process(processor, *turns)
        assert prompt.token_ids == reference.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert covered(prompt) == [index for index, token_id in enumerate(prompt.token_ids) if token_id == 10]


@pytest.mark.parametrize(("version", "rows"), [("v13", []), ("v15", [1, 2])])
def test_native_mistral3_shows_each_tools_picture_in_its_own_result_or_says_that_it_cannot(tmp_path, version, rows):
    processor, calls = native_mistral3(tmp_path, version), [ToolCall(name * 9, "look", "{}") for name in "ab"]
    results = [Turn("tool", [MediaPart("image", "", "part")], tool_call_id=call.id) for call in reversed(calls)]
    chat = Chat([Turn("user", [TextPart("Look.")]), Turn("assistant", [], tool_calls=calls), *results])
    prompt, _ = processor.prompt(chat, [processor.cut(noise(32, 16)), processor.cut(noise(16, 16))])
    assert [unit.rows for unit in prompt.media] == rows
    text = bytes(each - TEKKEN_SPECIALS for each in prompt.token_ids if each >= TEKKEN_SPECIALS).decode()
    assert text.count(unreadable("an image").text) == 2 - len(rows)


def test_mllama_fits_pictures_of_any_shape_as_transformers_does(tmp_path):
    tiny_folder(tmp_path, "mllama")
    processor, reference = open_processor(tmp_path), MllamaImageProcessorPil.from_pretrained(tmp_path)
    for size in [*SIZES, (20, 9), (30, 50), (100, 20)]:
        prompt, frames = process(processor, [noise(*size)])
        expected, unit = reference([noise(*size)]), prompt.media[0]
        tiles = expected["num_tiles"][0][0]
        assert (unit.options["aspect_ratio_id"], unit.cross_keys) == (expected["aspect_ratio_ids"][0, 0], tiles * 5)
        np.testing.assert_allclose(normalised(unit, frames), expected["pixel_values"][0, 0, :tiles], atol=1e-5)


def test_mllama_text_sees_the_pictures_that_transformers_shows_it(tmp_path):
    tiny_folder(tmp_path, "mllama")
    pictures = [noise(30, 50 + index) for index in range(4)]
    turns = ["One ", pictures[0], pictures[1], " two"], ["Yes."], [pictures[2], "Why", pictures[3], "?"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    reference = transformers.MllamaProcessor(MllamaImageProcessorPil.from_pretrained(tmp_path), tokenizer)
    expected = reference(text=rendered(tokenizer, *turns), images=[pictures], return_tensors="np")
    prompt, _ = process(open_processor(tmp_path), *turns)
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert prompt.media[-1].spans[0][1] == -1
    for unit, seen in zip(prompt.media, expected["cross_attention_mask"][0].any(-1).T, strict=True):
        start, stop = unit.spans[0]
        assert np.flatnonzero(seen).tolist() == list(range(start, stop if stop > 0 else len(seen)))


@pytest.mark.parametrize("family", VISION)
def test_a_typed_placeholder_is_plain_text(tmp_path, family):
    typed = PLACEHOLDERS[family]
    slot, processor = tiny_folder(tmp_path, family)[typed], open_processor(tmp_path)
    plain, _ = process(processor, ["a", noise(40, 40), "b"])
    prompt, _ = process(processor, [f"a {typed}", noise(40, 40), f"b{typed}{typed}"])
    assert prompt.token_ids.count(slot) == plain.token_ids.count(slot)
    table = tokenizer_of(tmp_path).vocabulary.token_bytes
    assert b"".join(table[each] for each in prompt.token_ids if each != slot).count(typed.encode()) == 3
    assert slot not in process(processor, [typed])[0].token_ids
    with pytest.raises(RequestError, match="chat template wrote"):
        process(processor, [typed[:3], typed[3:], noise(40, 40)])


@pytest.mark.parametrize("family", VISION)
def test_units_are_named_by_their_content_and_low_detail_is_cheaper(tmp_path, family):
    large = {"size": {"longest_edge": 700}} if family == "mistral3" else {}
    tiny_folder(tmp_path, family, max_pixels=1 << 20, max_soft_tokens=280, do_pan_and_scan=True, **large)
    processor = open_processor(tmp_path)
    first, again, other = (process(processor, [noise(width, 500)])[0].media for width in (700, 700, 701))
    assert first[0].digest == again[0].digest != other[0].digest
    low = process(processor, [noise(700, 500)], low_detail=True)[0].media
    assert sum(unit.cross_keys or unit.rows for unit in low) < sum(unit.cross_keys or unit.rows for unit in first)


def test_processor_kwargs_are_obeyed_or_refused_by_name(tmp_path):
    tiny_folder(tmp_path, "qwen2_vl")
    for kwargs in ({"max_pixels": 5 * 28 * 28}, {"size": {"longest_edge": 5 * 28 * 28}}):
        assert process(open_processor(tmp_path, kwargs), [noise(300, 300)])[0].media[0].rows == 4
    with pytest.raises(StartupError, match=r"'fps'.*max_pixels"):
        open_processor(tmp_path, {"fps": 2})
    with pytest.raises(StartupError, match=r"--mm-processor-kwargs.*max_pixels"):
        open_processor(tmp_path, {"max_pixels": "many"})


def test_whisper_gets_the_spectrogram_of_transformers():
    samples = sound(3.3) * np.linspace(0, 1, 52800, dtype=np.float32)
    processor = open_processor(WHISPER)
    prompt, frames = processor.window_prompt(processor.cut(samples).pieces[0], [50258])
    expected = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000)["input_features"][0]
    assert (prompt.media[0].spans, prompt.media[0].cross_keys) == ([(0, -1)], 1500)
    np.testing.assert_allclose(detach(frames, prompt.media[0].tensors["features"]), expected, atol=1e-3)


def test_whisper_cuts_a_long_recording_in_its_pauses():
    samples = sound(70)
    for second in (5, 26, 53):
        samples[second * 16000 : second * 16000 + 8000] *= 0.01
    bounds = np.array(open_processor(WHISPER).bounds(samples)) / 16000
    assert bounds[:, 0].tolist() == [0, *bounds[:-1, 1]]
    np.testing.assert_allclose(bounds[:, 1], [26.25, 53.25, 70], atol=0.2)


def test_voxtral_gets_the_ids_of_mistral_common_and_the_spectrogram_of_transformers(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "voxtral"})
    write_audio_tekken(tmp_path)
    processor, reference = open_processor(tmp_path), MistralTokenizer.from_file(tmp_path / "tekken.json")
    short, long = sound(1), sound(31)

    def wav(samples):
        soundfile.write(file := io.BytesIO(), samples, 16000, format="WAV")
        return file.getvalue()

    def chunk(part):
        is_text = isinstance(part, str)
        return {"type": "text", "text": part} if is_text else {"type": "input_audio", "input_audio": wav(part)}

    turns = ["Hear [AUDIO][BEGIN_AUDIO]", long, "this"], ["Yes."], [short]
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": list(map(chunk, parts))} for role, parts in zip(roles, turns, strict=True)]
    prompt, frames = process(processor, *turns)
    assert prompt.token_ids == reference.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert covered(prompt) == [index for index, token_id in enumerate(prompt.token_ids) if token_id == 24]
    padding = {"padding": True, "truncation": False, "pad_to_multiple_of": 480000}
    expected = transformers.WhisperFeatureExtractor(128)(long, sampling_rate=16000, **padding)["input_features"][0]
    windows = [detach(frames, unit.tensors["features"]) for unit in prompt.media[:2]]
    np.testing.assert_allclose(np.concatenate(windows, 1), expected, atol=1e-3)
    for language in ("de", None):
        request = TranscriptionRequest(audio=wav(long), language=language)
        prompt, _ = processor.transcription_prompt(processor.cut(long), language)
        assert prompt.token_ids == reference.encode_transcription(request).tokens


@pytest.mark.parametrize("family", VISION)
def test_an_untemplated_prompt_writes_a_picture_as_the_template_does(tmp_path, family):
    tiny_folder(tmp_path, family)
    processor, picture = open_processor(tmp_path), noise(64, 64)
    parts = [TextPart("<|im_start|>user\nSee"), MediaPart("image", "", "inputs"), TextPart("<|im_end|>\nassistant\n")]
    prompt, _ = processor.prompt(Chat([Turn("user", parts)], untemplated=True), [processor.cut(picture, False)])
    assert prompt == process(processor, ["See", picture])[0]
