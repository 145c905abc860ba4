"""llama.cpp's encoders, and the keys by which a file of any architecture says that it embeds or classifies."""

from baton_shared.errors import StartupError
from baton_shared.model.gguf.config import ArchitectureKeys, Config, GgufArchitecture

POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by llama.cpp's number
RANK = 4
DENSE_STEPS = ("dense_2", "dense_3")  # EmbeddingGemma's
BIDIRECTIONAL = {"attention.causal": False}
WINDOW = {"attention.sliding_window": "sliding_window"}


def pooling_keys(keys: ArchitectureKeys) -> Config:
    """In the terms that model/pooling_choice.py reads."""
    tensors, kind = keys.checkpoint.tensors, keys.get("pooling_type")
    if kind == RANK and keys.checkpoint.architecture in ("qwen3", "qwen3vl"):
        return {"is_original_qwen3_reranker": True, "classifier_from_token": ["no", "yes"]}
    if kind == RANK or "cls.output.weight" in tensors:
        if not {"cls.weight", "cls.output.weight"} <= tensors.keys():
            raise StartupError(
                f"{keys.checkpoint.path} lacks a layer of its classifier, which llama.cpp's converter leaves out of a"
                " BERT. Its scores would be wrong, so fetch the original safetensors repository."
            )
        shape, labels = tensors["cls.output.weight"].shape, keys.get("classifier.output_labels", [])
        head = {"architectures": ["ForSequenceClassification"], "num_labels": shape[0] if len(shape) == 2 else 1}
        return head | {"id2label": {str(index): label for index, label in enumerate(labels)}}
    if not kind:
        return {}
    if kind not in POOLING_MODES:
        raise keys.unimplemented("pooling_type")
    steps = {name: info.shape for name in DENSE_STEPS if (info := tensors.get(f"{name}.weight"))}
    return {"gguf_pooling": {"mode": POOLING_MODES[kind], "dense_steps": steps}}


def _token_types(keys: ArchitectureKeys, config: Config) -> Config:
    table = keys.checkpoint.tensors.get("token_types.weight")
    return {"type_vocab_size": table.shape[0] if table else 0}


def _bert(keys: ArchitectureKeys, config: Config) -> Config:
    """RoBERTa is stored as a BERT, without the rows before its first position. Only DistilBERT has no token types."""
    positions = {"max_position_embeddings": keys.checkpoint.tensors["position_embd.weight"].shape[0]}
    if keys.has_tensor("token_types.weight"):
        return positions | _token_types(keys, config)
    sizes = {"dim": config["hidden_size"], "hidden_dim": config["intermediate_size"]}
    return (
        positions
        | sizes
        | {"model_type": "distilbert", "n_layers": keys.layers, "n_heads": config["num_attention_heads"]}
    )


def _modernbert(keys: ArchitectureKeys, config: Config) -> Config:
    sliding_rope = {"rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": keys.layer_types(3, full_first=True),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope},
        "classifier_pooling": POOLING_MODES[keys.get("classifier.pooling_type", 1)],
    }


def _embedding_gemma(keys: ArchitectureKeys, config: Config) -> Config:
    scalar = config["head_dim"]
    return {"use_bidirectional_attention": True, "layer_types": keys.layer_types(6), "query_pre_attn_scalar": scalar}


MODERNBERT_KEYS = {
    "attention.sliding_window": "local_attention",
    "attention.layer_norm_epsilon": "norm_eps",
    "hidden_activation": "hidden_activation",
    "classifier.activation": "classifier_activation",
}
ENCODERS = {
    "bert": GgufArchitecture("bert", derive=_bert, fixed=BIDIRECTIONAL),
    "nomic-bert": GgufArchitecture("nomic_bert", derive=_token_types, fixed=BIDIRECTIONAL),
    "modern-bert": GgufArchitecture("modernbert", MODERNBERT_KEYS, _modernbert, fixed=BIDIRECTIONAL),
    "gemma-embedding": GgufArchitecture(
        "gemma3_text", WINDOW | {"rope.freq_base_swa": "rope_local_base_freq"}, _embedding_gemma, fixed=BIDIRECTIONAL
    ),
}
