"""The right GGUF file is chosen and downloaded alone, its keys stand for the small files, and damage is named."""

import random
import struct
import tracemalloc
from dataclasses import replace

import numpy
import pytest

from baton_shared.errors import StartupError
from baton_shared.model.gguf.names import choose_gguf
from baton_shared.tokenizer.load import load_tokenizer
from tests.shared.model.test_hub import fetch
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.gguf_files import Kind, converted, tokenizer_keys
from tests.support.hub import Hub
from tests.support.tokenizer_folders import open_folder

REPOSITORY = [
    *("m-BF16.gguf", "m-F16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-UD-Q4_K_XL.gguf", "m-q8_0.gguf"),
    *("Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf"),
]


@pytest.fixture(scope="module")
def model(tiny_model):
    return converted(tiny_model)


def read_everything(path, **settings):
    folder = open_folder(path, **settings)
    return folder.config, folder.end_token_ids, folder.chat_templates(), load_tokenizer(folder).encode("Hi", True)


def assert_refused(path, message, **settings):
    with pytest.raises(StartupError, match=message) as refusal:
        read_everything(path, **settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q8_0", "m-q8_0.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q6_K", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_is_a_whole_word_of_a_name(tag, chosen):
    assert choose_gguf("owner/m", REPOSITORY, tag) == chosen


def test_an_unknown_tag_is_told_the_files():
    with pytest.raises(StartupError, match=r"no GGUF file for Q5_K_M\. It has Q6_K/.*m-BF16\.gguf"):
        choose_gguf("owner/m", REPOSITORY, "Q5_K_M")


def test_only_the_chosen_files_are_downloaded_and_then_serve_with_no_network(model, tmp_path):
    repository = tmp_path / "repository"
    model.quantized([Kind.Q4_0]).write(repository / "tiny-Q4_K_M.gguf")
    model.quantized([Kind.Q8_0]).write(repository / "tiny-Q8_0.gguf", split_max_tensors=12)
    model.write(repository / "mmproj-Q8_0.gguf")
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny-GGUF"] = repository
        unfetched = fetch(hub, "owner/tiny-GGUF", wanted="config")
        assert hub.downloads == []
        default, tagged = fetch(hub, "owner/tiny-GGUF"), fetch(hub, "owner/tiny-GGUF:q8_0")
        parts = ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]
        assert sorted(hub.downloads) == default["weights"] + tagged["weights"] == ["tiny-Q4_K_M.gguf", *parts]
        assert unfetched["fingerprint"] == default["fingerprint"] != tagged["fingerprint"]
    assert fetch(hub, "owner/tiny-GGUF:q8_0") == tagged


def test_a_folder_with_other_weights_serves_its_gguf_file_only_if_asked(model, tmp_path):
    model.write(tmp_path / "tiny-F32.gguf")
    (tmp_path / "model.safetensors").touch()
    assert open_folder(tmp_path).gguf is None
    assert open_folder(tmp_path, load_format="gguf").weight_files == ["tiny-F32.gguf"]
    assert open_folder(f"{tmp_path}:F32").weight_files == ["tiny-F32.gguf"]


def test_the_file_alone_gives_the_template_the_end_tokens_and_the_sampling_defaults(model, tmp_path):
    path = model.changed({"general.sampling.temp": 0.6, "general.sampling.top_k": 20}).write(tmp_path / "tiny.gguf")
    (tmp_path / "chat_template.jinja").write_text("another model's")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    folder = open_folder(path)
    assert folder.chat_templates().default == CHAT_TEMPLATE
    assert folder.end_token_ids == [2, 0]  # the one that it states, and <|endoftext|>
    assert folder.generation_config == {"temperature": 0.6, "top_k": 20}


def test_the_fingerprint_follows_the_weights_and_not_the_name(model, tmp_path):
    other = model.changed(tensors={"output_norm.weight": numpy.ones(64, "f")})
    first, copy, changed = (
        open_folder(each.write(tmp_path / f"{name}.gguf")).fingerprint
        for name, each in (("first", model), ("copy", model), ("changed", other))
    )
    assert first == copy != changed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (tokenizer_keys(pre="tomorrow"), "pre-tokenizer 'tomorrow'.*--tokenizer"),
        (tokenizer_keys(pre=None), "pre-tokenizer 'default'.*--tokenizer"),
        (tokenizer_keys(model="rwkv"), "tokenizer model 'rwkv'.*--tokenizer"),
        (tokenizer_keys(model="llama", tokens=["a" * 10**6], token_type=[1]), "a token of 1,000,000 characters"),
        (tokenizer_keys(merges=None), "lacks its tokenizer's merges"),
        (tokenizer_keys(eos_token_id="two"), "damaged header: in tokenizer.ggml.eos_token_id"),
        ({"llama.block_count": 2**31 - 1}, "llama.block_count is 2147483647"),
        ({"llama.context_length": None}, "lacks llama.context_length"),
        ({"llama.attention.head_count": "four"}, "describe no model"),
        ({"llama.logit_scale": 0.5}, "llama.logit_scale is 0.5, which changes what the model computes"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.rope.scaling.type": "spiral"}, "llama.rope.scaling.type is spiral"),
        ({"prism.hadamard.version": 1}, r"rotated inputs \(prism.hadamard.version\)"),
        ({"general.type": "adapter"}, "holds a LoRA adapter, not a model"),
    ],
)
def test_a_key_that_baton_cannot_obey_is_named(model, tmp_path, keys, message):
    assert_refused(model.changed(keys).write(tmp_path / "tiny.gguf"), message)


def test_another_tokenizer_stands_in_for_an_unknown_one(model, tiny_model, tmp_path):
    path = model.changed(tokenizer_keys(pre="tomorrow")).write(tmp_path / "tiny.gguf")
    assert read_everything(path, tokenizer=str(tiny_model))[2:] == read_everything(tiny_model)[2:]


def test_an_unknown_architecture_an_unknown_type_and_a_missing_part_are_named(model, tmp_path):
    assert_refused(replace(model, architecture="rwkv7").write(tmp_path / "a.gguf"), "architecture 'rwkv7'.*safetensors")
    ternary = replace(model.changed(tensors={"extra": numpy.zeros((1, 66), "uint8")}), kinds={"extra": Kind.TQ2_0})
    assert_refused(ternary.write(tmp_path / "b.gguf"), "extra in .*b.gguf has the type TQ2_0.*Q4_K_M")
    first = model.write(tmp_path / "c.gguf", split_max_tensors=12)
    (tmp_path / "c-00002-of-00002.gguf").unlink()
    assert_refused(first, "c-00002-of-00002.gguf is missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "is not part 1 of 1.*NAME-00001-of-00003.gguf")
    assert_refused(tmp_path / "absent.gguf", "absent.gguf is not a file")


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (header(0, 2**40), "claims 1,099,511,627,776 keys"),
        (header(0, 1, struct.pack("<Q", 2**40)), "bytes in a string"),
        (header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 2**40)), "items in k"),
        (header(0, 1, KEY + struct.pack("<IIQQ", 9, 8, 2, 2**62)), "claims to be .* bytes long"),
        (header(0, 1, KEY + struct.pack("<IIQ", 9, 9, 1)), "k has a value of the unknown type 9"),
        (header(1, 0, KEY + struct.pack("<I", 2**30)), "axes in k"),
        (header(1, 0, KEY + struct.pack("<IQQIQ", 2, 2**60, 2**60, 0, 0)), "truncated.*lacks k"),
        (b"GGUF" + struct.pack(">I", 3), "is big-endian"),
        (b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DO'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_an_absurd_header_is_refused_without_reading_on(tmp_path, start, message):
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(start)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        assert_refused(tmp_path / "huge.gguf", message)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere_is_called_truncated(model, tmp_path):
    path = model.write(tmp_path / "tiny.gguf")
    data = path.read_bytes()
    for size in (len(data) - 1, len(data) // 2, *range(7000, 0, -293), 0):
        path.write_bytes(data[:size])
        assert_refused(path, "tiny.gguf is truncated")


def test_a_header_with_a_wrong_byte_is_read_or_refused(model, tmp_path):
    path, rng, refused = model.write(tmp_path / "tiny.gguf"), random.Random(0), 0
    data = path.read_bytes()
    end = data.rindex(b".weight", 0, 20_000)
    for at in (*rng.sample(range(700), 100), *rng.sample(range(700, end), 100)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            read_everything(path)
        except StartupError:
            refused += 1
    assert 50 < refused < 200
