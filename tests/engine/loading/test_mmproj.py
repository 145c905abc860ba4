"""A GGUF model reads pictures with the tower in its mmproj file, and gives the logprobs of the original checkpoint."""

import json

import gguf
import pytest
from gguf import GGMLQuantizationType as Kind

from baton_shared.errors import StartupError
from baton_shared.model.gguf.names import choose_mmproj
from tests.support import llama_cpp
from tests.support.checkpoints import VOCAB_SIZE, write_json
from tests.support.engines import Engine
from tests.support.gguf_files import GgufModel, converted
from tests.support.media_cases import TOP, Reference, run
from tests.support.media_checkpoints import AUDIO_FAMILIES, CLASSES, FULL, SLIDING, tiny_media_checkpoint
from tests.support.media_files import photo
from tests.support.models import load
from tests.support.processor_folders import open_processor, process
from tests.support.rewrites import copy_of, edit_json, edit_tensors, save_tensors, tensors_of

TOLERANCE = 2e-3


def distance(reference, file, **settings):
    """The prompt is made from the GGUF files too, apart from the tokenizer."""
    settings["tokenizer"] = str(reference.path)
    of_model = {name: value for name, value in settings.items() if name != "processor_kwargs"}
    reference.processor = open_processor(file, settings.get("processor_kwargs"), **of_model)
    case = reference.case([reference.part(1), "and", reference.part(0), "?"])
    [answer] = run(Engine(file, **of_model), case, prompt_logprobs=TOP)
    return reference.distance(case, answer)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """(the reference, the text model, the tower), converted with the `gguf` package's names."""
    root = tmp_path_factory.mktemp("smolvlm")
    original = tiny_media_checkpoint(root / "original", "idefics3")
    text, tensors = copy_of(original, root / "text"), tensors_of(original)
    config, processor = (json.loads((original / f"{x}config.json").read_text()) for x in ("", "preprocessor_"))
    write_json(text / "config.json", config["text_config"])
    of_tower = [name for name in tensors if "vision_model" in name or "connector" in name]
    save_tensors(text, {name.replace("text_model.", ""): x for name, x in tensors.items() if name not in of_tower})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    keys = {"image_size": 32, "patch_size": 4, "embedding_length": 32, "block_count": 2, "attention.head_count": 2}
    keys |= {"projection_dim": 128, "projector.scale_factor": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    keys |= {"preproc_image_size": processor["size"]["longest_edge"]}
    tower = GgufModel(
        "clip",
        {"clip.projector_type": "idefics3"} | {f"clip.vision.{key}": value for key, value in keys.items()},
        {names.get_name(name, (".weight", ".bias")): tensors[name].numpy() for name in of_tower},
    )
    return Reference(original, "idefics3"), converted(text), tower


def test_the_mmproj_file_beside_a_model_is_its_tower(smolvlm, tmp_path):
    reference, model, tower = smolvlm
    tower.write(tmp_path / "mmproj-tiny-F32.gguf")
    assert distance(reference, model.write(tmp_path / "tiny-F32.gguf")) < TOLERANCE


def test_a_file_with_the_first_converters_names_may_be_given_from_elsewhere(smolvlm, tmp_path):
    reference, model, tower = smolvlm
    swapped = {
        name.replace("ffn_up", "ffn_x").replace("ffn_down", "ffn_up").replace("ffn_x", "ffn_down"): tensor
        for name, tensor in tower.tensors.items()
    }
    file = GgufModel("clip", tower.keys, swapped).write(tmp_path / "blobs/sha256-1")
    assert distance(reference, model.write(tmp_path / "tiny.gguf"), mmproj=str(file)) < TOLERANCE


def test_a_gemma3_whose_vocabulary_ends_before_its_picture_token_reads_pictures(tmp_path):
    folder = tiny_media_checkpoint(tmp_path, "gemma3")
    tokenizer = folder / "tokenizer.json"
    parts = ["What is", photo(50, 25), "?"]
    expected, _ = process(open_processor(folder), parts)
    tokenizer.write_text(tokenizer.read_text().replace("<image_soft_token>", "<pad>"))
    assert process(open_processor(folder), parts)[0] == expected


def test_a_quantized_tower_gives_the_output_of_its_dequantized_weights(smolvlm, tmp_path):
    def encode(tower):
        loaded = load(model, mmproj=str(tower.write(tmp_path / "tower.bin"))).model.tower
        pixels, options = loaded.largest_unit(16)
        return loaded.encode({"pixels": pixels["pixels"] + 1}, options, lambda: None)

    model, quantized = smolvlm[1].write(tmp_path / "tiny.gguf"), smolvlm[2].quantized([Kind.Q8_0, Kind.Q4_0])
    assert len(quantized.kinds) > 8 and encode(quantized).allclose(encode(quantized.dequantized()), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"clip.projector_type": "minicpmv"}, "type 'minicpmv'"),
        ({"clip.projector_type": "gemma3"}, "does not belong to a llama model"),
        ({"clip.vision.projection_dim": 64}, "width 64, and this one's is 128"),
    ],
)
def test_a_tower_that_does_not_fit_is_left_out_or_if_asked_for_refused(smolvlm, tmp_path, caplog, keys, why):
    model, tower = smolvlm[1].write(tmp_path / "tiny.gguf"), smolvlm[2].changed(keys).write(tmp_path / "mmproj.gguf")
    assert load(model).model.tower is None and why in caplog.text
    with pytest.raises(StartupError, match=why):
        load(model, mmproj=tower.name)


def test_a_damaged_tower_is_refused_unless_only_text_is_served(smolvlm, tmp_path):
    model, tower = smolvlm[1].write(tmp_path / "tiny.gguf"), smolvlm[2]
    for change, fault in (
        (tower.changed({"clip.vision.patch_size": None}), "describe no tower.*patch_size"),
        (
            tower.changed(tensors={"v.blk.1.attn_k.weight": None}),
            "lacks vision_model.encoder.layers.1.self_attn.k_proj",
        ),
        (tower.changed({"clip.vision.block_count": 1}), r"no place for v\.blk\.1"),
    ):
        change.write(tmp_path / "mmproj.gguf")
        with pytest.raises(StartupError, match=fault):
            load(model)
        assert load(model, language_model_only=True).model.tower is None
    with pytest.raises(StartupError, match=r"--mmproj none\.gguf is neither"):
        load(model, mmproj="none.gguf")


@pytest.mark.parametrize(
    ("model", "towers", "chosen"),
    [
        ("gemma-3-4b-it-UD-Q4_K_XL.gguf", "mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-12B mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Q8_0/Big-VL-Q8_0-00001-of-00002.gguf", "mmproj-F16 Big-VL.mmproj-Q8_0", "Big-VL.mmproj-Q8_0"),
        ("owner_Qwen3-VL-8B-IQ4_XS.gguf", "mmproj-owner_Qwen3-VL-8B-f16", "mmproj-owner_Qwen3-VL-8B-f16"),
        ("SmolLM2-135M-Q8_0.gguf", "mmproj-SmolVLM-256M-f16 ._mmproj-F16", None),
    ],
)
def test_a_tower_is_chosen_by_its_name(model, towers, chosen):
    assert choose_mmproj(model, [model, *(f"{each}.gguf" for each in towers.split())]) == (chosen and f"{chosen}.gguf")


# A file cannot state all that a config can. With these changes, a tiny model is as the published ones are.
GEMMA = {"vocab_size": VOCAB_SIZE + 3}  # The converter drops the rows that no token has.
AS_PUBLISHED = {
    "idefics3": {"architectures": ["VLlama3ForCausalLM"]},
    "gemma3": GEMMA | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]},
    "gemma4": GEMMA | {"use_bidirectional_attention": None, "vocab_size_per_layer_input": GEMMA["vocab_size"]},
    "gemma4_unified": GEMMA,
    # The converter knows the projector's layer 2 only if the tower has one.
    "mistral3": {"vision": {"num_hidden_layers": 3}},
    "qwen2_vl": {"vision": {"depth": 3}},
    "qwen2_5_vl": {"vision": {"depth": 3}},
}
OVERRIDES = {"qwen2_5_vl": {"vision_config": {"window_size": 56}}}
CONVERTED = [family for family in CLASSES if family not in (*AUDIO_FAMILIES, "mllama")]


def as_published(family, name, tensor):
    if family == "gemma3":
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    return name, tensor.mT if "experts" in name else tensor


@pytest.fixture(scope="module")
def by_llama_cpp(tmp_path_factory, request):
    """The reference of each family that was selected. Its folder holds the converter's two files."""
    root, references = tmp_path_factory.mktemp("mmproj"), {}
    for item in request.session.items:
        if "by_llama_cpp" in item.fixturenames:
            family = item.callspec.params["family"]
            path = tiny_media_checkpoint(root / family, family, **AS_PUBLISHED.get(family, {}))
            if family == "gemma3":  # The converter always writes this one in F16.
                name = "multi_modal_projector.mm_input_projection_weight"
                edit_tensors(path, {name: tensors_of(path)[name].half().float()})
            references[family] = Reference(path, family)
            stated = json.loads((path / "preprocessor_config.json").read_text())
            options = references[family].processor._options
            mean_and_std = {"image_mean": options.image_mean, "image_std": options.image_std}
            edit_json(path / "preprocessor_config.json", **mean_and_std | stated, image_seq_length=25)
            save_tensors(path, dict(as_published(family, *each) for each in tensors_of(path).items()))
    llama_cpp.convert_tiny([each.path for each in references.values()], mmproj=True)
    return references


@pytest.mark.full
@pytest.mark.skipif(not llama_cpp.SOURCE, reason="LLAMA_CPP_SOURCE is not set")
@pytest.mark.parametrize("family", CONVERTED)
def test_every_family_with_pictures_converts_to_files_with_its_logprobs(by_llama_cpp, family):
    reference = by_llama_cpp[family]
    error = reference.path / "error.txt"
    assert not error.exists(), error.read_text()
    stated = json.loads((reference.path / "preprocessor_config.json").read_text())
    sizes = {key: stated[key] for key in ("min_pixels", "max_pixels", "size", "max_soft_tokens") if key in stated}
    sizes = sizes if family.startswith(("qwen", "gemma4")) else {}  # A file does not state those.
    file = reference.path / "model.gguf"
    assert distance(reference, file, hf_overrides=OVERRIDES.get(family), processor_kwargs=sizes) < TOLERANCE
