"""Builds tiny random checkpoints that embed or classify, and computes with transformers what each should give."""

import json
from string import ascii_lowercase

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.checkpoints import VOCAB_SIZE, write_json, write_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REAL_ENCODERS = {"bert": f"{MINILM}, {E5}, {MS_MARCO}", "mpnet": MPNET, "distilbert": SST2}

CONTEXT = 160  # beyond MPNet's last bucket, and beyond the CPU's chunk of keys
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
TOKEN_IDS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
ENCODER_CONFIGS = {
    "bert": SIZES,
    "distilbert": {"dim": 48, "hidden_dim": 80, "n_layers": 3, "n_heads": 4},
    "xlm-roberta": SIZES | {"type_vocab_size": 1, "max_position_embeddings": CONTEXT + 2},
    "mpnet": SIZES | {"max_position_embeddings": CONTEXT + 2},
    "modernbert": SIZES | TOKEN_IDS | {"local_attention": 12, "classifier_pooling": "mean"},
    "nomic_bert": SIZES,
    "gte": SIZES,
}
CONFIGS = ENCODER_CONFIGS | {
    "gemma3_text": DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 12,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 16,
    },
    "qwen3": DECODER | {"pad_token_id": 0},
}
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,:?", *ascii_lowercase]
WORD_PIECES += [f"##{letter}" for letter in ascii_lowercase]


def tiny_encoder(path, model_type="bert", head="", **changes):
    """`head` ends the name of an auto class, as "ForSequenceClassification" does. Returns transformers' model."""
    import transformers

    keys = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT} | CONFIGS[model_type] | changes
    config = transformers.AutoConfig.for_model(model_type, **keys)
    model = getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_norm = parameter.dim() == 1 and name.endswith(".weight") and model_type != "gemma3_text"
        parameter.data = noise / min(parameter.shape) ** 0.5 if parameter.dim() == 2 else noise * 0.3 + is_norm
    model.save_pretrained(path)
    if model_type in ENCODER_CONFIGS:
        (path / "vocab.txt").write_text("\n".join(WORD_PIECES) + "\n")
        write_json(path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": True})
    else:
        write_tokenizer(path)
    return model


def add_steps(path, pooling, *steps, normalize=True, **files):
    """Write sentence-transformers' files. A step is a Dense's config, or a LayerNorm's. `files` are further ones."""
    generator = torch.Generator().manual_seed(1)
    kinds = ["Pooling", *("LayerNorm" if "dimension" in step else "Dense" for step in steps)]
    folders = [f"{index}_{kind}" for index, kind in enumerate(kinds + ["Normalize"] * normalize, 1)]
    for folder, config in zip(folders, [pooling, *steps], strict=False):
        (path / folder).mkdir()
        write_json(path / folder / "config.json", config)
        if shapes := _step_shapes(config):
            tensors = {name: torch.randn(shape, generator=generator) * 0.2 for name, shape in shapes.items()}
            save_file(tensors, path / folder / "model.safetensors")
    modules = [("", "Transformer"), *((folder, folder.partition("_")[2]) for folder in folders)]
    write_json(
        path / "modules.json", [{"path": at, "type": f"sentence_transformers.models.{kind}"} for at, kind in modules]
    )
    for name, content in files.items():
        write_json(path / f"{name}.json", content)


def dense(inputs, outputs, activation="Identity", bias=False, **more):
    keys = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return keys | {"activation_function": f"torch.nn.modules.activation.{activation}"} | more


def _step_shapes(config):
    if "dimension" in config:
        return dict.fromkeys(["norm.weight", "norm.bias"], (config["dimension"],))
    if "in_features" not in config:
        return {}
    shape = config["out_features"], config["in_features"]
    shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config["bias"] else {})
    return shapes | ({"residual.weight": shape} if config.get("use_residual") and shape[0] != shape[1] else {})


def run(model, token_ids, second_text_start=None):
    """transformers' output for one input."""
    inputs = {"input_ids": torch.tensor([token_ids])}
    if second_text_start is not None:
        inputs["token_type_ids"] = (torch.arange(len(token_ids)) >= second_text_start).long()[None]
    with torch.no_grad():
        return model(**inputs)


def pooled(states, mode, start=0):
    weights, rows = torch.arange(1.0, len(states) + 1)[start:], states[start:]
    return {
        "cls": rows[0],
        "lasttoken": rows[-1],
        "max": rows.amax(0),
        "mean": rows.mean(0),
        "mean_sqrt_len_tokens": rows.sum(0) / len(rows) ** 0.5,
        "weightedmean": weights @ rows / weights.sum(),
    }[mode]


def through_steps(path, x):
    """What the folder's Dense and LayerNorm steps make of a pooled vector."""
    for file in sorted(path.glob("*_*/model.safetensors")):
        config, weights = json.loads(file.with_name("config.json").read_text()), load_file(file)
        if "dimension" in config:
            x = functional.layer_norm(x, x.shape, weights["norm.weight"], weights["norm.bias"])
            continue
        activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2])()
        result = activation(functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
        shortcut = functional.linear(x, weights["residual.weight"]) if "residual.weight" in weights else x
        x = result + shortcut if config.get("use_residual") else result
    return x
