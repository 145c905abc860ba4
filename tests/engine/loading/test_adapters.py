"""LoRA adapters give peft's logits, in either format and on any base, or are refused."""

import pytest
import torch

from baton_engine.loading import LoadOptions
from baton_shared.errors import RequestError
from baton_shared.model.adapter import open_adapter
from tests.support.adapters import native_adapter, peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import CPU_BACKENDS, Sequence, distance, load, logits_of, random_ids
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_fp8, make_native, save_tensors, tensors_of

IDS = random_ids()
FILE = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def adapter(original, tmp_path_factory):
    """(its folder, peft's logits)."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(peft_adapter(original, folder), IDS)


def with_adapter(base, adapter, backend="reference", options=None):
    model = load(base, backend, options)
    model.model.load_adapter(1, model.model.read_adapter(open_adapter(str(adapter)).path))
    return model, model.logits(IDS, adapter_index=1)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True}),
        ("qwen3", {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"layers\.0\..*": 3}}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mpt", {}),
    ],
)
def test_adapter_matches_peft(tmp_path, family, options):
    base = tiny_checkpoint(tmp_path / "base", family)
    expected = logits_of(peft_adapter(base, tmp_path / "adapter", **options), IDS)
    for backend in CPU_BACKENDS:
        model, logits = with_adapter(base, tmp_path / "adapter", backend)
        model.assert_close(logits, expected)
        assert distance(model.logits(IDS), expected) > 0.5


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_both_formats_give_the_same_logits_on_both_layouts(original, path, adapter, tmp_path, backend):
    native_adapter(adapter[0], tmp_path / "checkpoint_000100" / "consolidated", head_size=16)
    model, first = with_adapter(original, adapter[0], backend)
    model.assert_close(first, adapter[1])
    for base in (original, make_native(path)):
        for folder in (adapter[0], tmp_path / "checkpoint_000100"):
            assert torch.equal(with_adapter(base, folder, backend)[1], first)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_adapter_works_on_quantized_bases(original, path, adapter, tmp_path, backend):
    dequantized = copy_of(original, tmp_path / "dequantized")
    save_tensors(dequantized, make_fp8(path))
    model, logits = with_adapter(make_native(path), adapter[0], backend)
    model.assert_close(logits, logits_of(peft_adapter(dequantized, tmp_path / "same"), IDS))
    _, logits = with_adapter(original, adapter[0], backend, LoadOptions(quantization="int8"))
    assert (logits - adapter[1]).std() / adapter[1].std() < 0.08


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_adapters_share_a_batch_and_an_index_forgets_what_it_held(original, expected, adapter, tmp_path, backend):
    other = logits_of(peft_adapter(original, tmp_path, seed=1, r=2, target_modules=["v_proj"]), IDS)
    model = load(original, backend)
    for index, folder in [(0, adapter[0]), (7, adapter[0]), (7, tmp_path)]:
        model.model.load_adapter(index, model.model.read_adapter(str(folder)))
    indices = [0, -1, 7, 0]
    mixed = model.together([Sequence(IDS, index) for index in indices], [9, 50, 1, 16])
    for index, logits, wanted in zip(indices, mixed, [adapter[1], expected, other, adapter[1]], strict=True):
        model.assert_close(logits, wanted)
        if backend == "cpu":
            assert torch.equal(logits, model.logits(IDS, adapter_index=index))


def test_adapter_in_a_torch_file_with_a_windows_config_loads(original, adapter, tmp_path):
    torch.save(tensors_of(adapter[0], FILE), tmp_path / "adapter_model.bin")
    config = (adapter[0] / "adapter_config.json").read_text()
    (tmp_path / "adapter_config.json").write_text(config, encoding="utf-16", newline="\r\n")
    assert distance(with_adapter(original, tmp_path)[1], adapter[1]) < 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_tensors_that_are_copies_of_the_bases_are_passed_over_until_one_value_differs(tmp_path, tied):
    base, folder = tiny_checkpoint(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "adapter"
    trained = peft_adapter(base, folder, target_modules=["q_proj", "v_proj"], modules_to_save=["input_layernorm"])
    trained.save_pretrained(folder, save_embedding_layers=True)
    head = "base_model.model.lm_head.weight"
    assert {head, "base_model.model.model.embed_tokens.weight"} < tensors_of(folder, FILE).keys()
    model, logits = with_adapter(base, folder)
    model.assert_close(logits, logits_of(trained, IDS))

    changed = tensors_of(folder, FILE)[head]
    changed[-1, -1] += 1e-3
    edit_tensors(folder, {head: changed}, FILE)
    with pytest.raises(RequestError, match=rf"matches {head}\. It was"):
        model.model.check_adapter(str(folder))


def test_matrices_that_never_got_a_gradient_may_belong_to_any_module(original, adapter, tmp_path):
    folder, module = copy_of(adapter[0], tmp_path / "copy"), "base_model.model.vision_tower.fc1"
    untrained = {f"{module}.lora_A.weight": torch.ones(4, 8), f"{module}.lora_B.weight": torch.zeros(8, 4)}
    edit_tensors(folder, untrained, FILE)
    assert distance(with_adapter(original, folder)[1], adapter[1]) < 1e-3


def prefixed(folder):
    save_tensors(folder, {f"extra.{name}": tensor for name, tensor in tensors_of(folder, FILE).items()}, FILE)


def tensors(changes):
    return lambda folder: edit_tensors(folder, changes, FILE)


def config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (prefixed, r"no projection of this model matches extra\.base_model\..* and 25 more"),
        (tensors({"base_model.model.lm_head.weight": torch.ones(320, 64)}), r"lm_head\.weight.*merge it"),
        (tensors({f"{Q}.lora_B.weight": None}), "q_proj has only one of lora_A and lora_B"),
        (tensors({f"{Q}.lora_B.weight": torch.ones(128, 4)}), r"lora_B.weight is F32 \[128, 4\].*another base"),
        (
            tensors({f"{Q}.lora_A.weight": torch.ones(200, 64), f"{Q}.lora_B.weight": torch.ones(64, 200)}),
            "--max-lora-rank 200",
        ),
        (lambda folder: save_tensors(folder, {}, FILE), "holds no tensors"),
        (lambda folder: (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-9]), "truncated"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "not adapter_config.json"),
        (config(r=16), "r is 16"),
        (config(use_dora=True), "use_dora"),
        (config(init_lora_weights="pissa"), "init_lora_weights"),
        (config(peft_type="IA3"), "peft_type"),
        (config(lora_alpha="big"), "lora_alpha"),
    ],
)
def test_adapter_that_does_not_fit_is_refused_and_leaves_its_index_alone(original, adapter, tmp_path, damage, message):
    model, before = with_adapter(original, adapter[0])
    damage(broken := copy_of(adapter[0], tmp_path / "broken"))
    with pytest.raises(RequestError, match=message):
        model.model.check_adapter(str(broken))
    with pytest.raises(RequestError, match=message):
        model.model.load_adapter(1, model.model.read_adapter(str(broken)))
    assert torch.equal(model.logits(IDS, adapter_index=1), before)


def test_adapter_that_diverged_is_refused(original, adapter, tmp_path):
    edit_tensors(copy_of(adapter[0], tmp_path / "nan"), {f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}, FILE)
    with pytest.raises(RequestError, match="q_proj hold NaN"):
        with_adapter(original, tmp_path / "nan")


def test_digest_follows_the_content_and_not_the_path(adapter, tmp_path):
    copy = copy_of(adapter[0], tmp_path / "copy")
    digests = [open_adapter(str(adapter[0])).digest, open_adapter(str(copy / FILE)).digest]
    for change in (config(lora_alpha=9), tensors({f"{Q}.lora_B.weight": torch.ones(64, 4)})):
        change(copy)
        digests.append(open_adapter(str(copy)).digest)
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize(
    ("name", "message"), [("", "not a LoRA adapter"), ("absent", "not a folder"), ("a\0b", "not a folder")]
)
def test_path_that_is_no_adapter_is_a_request_error(tmp_path, name, message):
    with pytest.raises(RequestError, match=message):
        open_adapter(str(tmp_path / name))
