"""Works out whether a checkpoint embeds or classifies, and how, from its config and sentence-transformers' files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_shared.errors import StartupError
from baton_shared.messages.pooling import OutputActivation
from baton_shared.model.pooling import ENCODER_TYPES, DenseStep, PoolingConfig, PoolingMode
from baton_shared.model.pooling_files import read_modules, stated_score_activation, with_text_options
from baton_shared.model.text import convert_keys
from baton_shared.settings.model import ModelSettings

VLLM_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
SCORE_ACTIVATIONS: dict[str, OutputActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}


class _GgufPooling(Struct):
    mode: PoolingMode
    dense_steps: dict[str, tuple[int, int]]  # the shape of each tensor, by its name


class _TaskKeys(Struct):
    """Of any model's config. `classifier_from_token` and `is_original_qwen3_reranker` are vLLM's."""

    model_type: Any = None
    architectures: Any = None
    classifier_from_token: tuple[str, str] | None = None  # the false answer, then the true one
    is_original_qwen3_reranker: bool = False
    use_bidirectional_attention: Any = None
    gguf_pooling: _GgufPooling | None = None

    def class_name(self, ending: str) -> str | None:
        """The class that the model was saved from, if the pattern matches its end."""
        found = re.search(rf"\b\w{{0,80}}{ending}\b", str(self.architectures))
        return found[0] if found else None

    @property
    def is_encoder(self) -> bool:
        return str(self.model_type) in ENCODER_TYPES or self.use_bidirectional_attention is True


class _ClassifierKeys(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, Meta(ge=1, le=1 << 16)] | None = None
    problem_type: str | None = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None

    def labels(self) -> tuple[str, ...]:
        names = self.id2label or {}
        return tuple(names.get(index, f"LABEL_{index}") for index in range(self.num_labels or len(names) or 2))


class _PoolerOverrides(Struct, forbid_unknown_fields=True):
    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None


def read_pooling(name: str, path: Path | None, config: dict[str, Any], settings: ModelSettings) -> PoolingConfig | None:
    """None for a model that generates. A GGUF file has no `path`, since the files beside it are not its own."""
    keys = convert_keys(config, _TaskKeys, f"The config of {name}")
    if settings.runner in ("generate", "transcription"):
        if keys.is_encoder or settings.convert in ("embed", "classify"):
            cause = f"{name} is an encoder" if keys.is_encoder else f"--convert is {settings.convert}"
            raise StartupError(f"{cause}, so no text can be generated. Leave out --runner and --task.")
        return None
    is_qwen3_reranker = keys.is_original_qwen3_reranker or (
        keys.model_type == "qwen3" and "qwen3-reranker" in name.lower()  # Its first files do not say what it is.
    )
    pooling = read_modules(name, path) if path else _from_gguf(keys.gguf_pooling)
    if pooling is None or settings.convert not in ("auto", "none", pooling.task):
        pooling = _from_config(name, keys, settings, is_qwen3_reranker)
    if pooling is None:
        if settings.pooler_config:
            raise StartupError(f"--pooler-config does not apply to {name}, which generates. Add --runner pooling.")
        return None
    if path:
        pooling = with_text_options(pooling, path)
    if pooling.task == "classify":
        head = convert_keys(config, _ClassifierKeys, f"The config of {name}")
        pooling = replace(pooling, labels=pooling.labels or head.labels(), is_qwen3_reranker=is_qwen3_reranker)
        pooling = _with_activations(pooling, name, path, head)
    return _overridden(pooling, convert_keys(settings.pooler_config or {}, _PoolerOverrides, "--pooler-config"))


def _from_config(name: str, keys: _TaskKeys, settings: ModelSettings, is_qwen3_reranker: bool) -> PoolingConfig | None:
    # Without files that say how to pool, these are the choices of sentence-transformers and of vLLM.
    embedder = PoolingConfig("embed", ("lasttoken",), "normalize")
    if keys.is_encoder:
        embedder = PoolingConfig("embed", ("mean",), "none")
    if settings.convert == "embed":
        return embedder
    if keys.classifier_from_token or (is_qwen3_reranker and keys.class_name("CausalLM")):
        false, true = keys.classifier_from_token or ("no", "yes")
        return PoolingConfig("classify", ("lasttoken",), "sigmoid", labels=(true,), answer_tokens=(true, false))
    if settings.convert == "classify" or keys.class_name("ForSequenceClassification"):
        return PoolingConfig("classify", (), "softmax")
    if keys.is_encoder and (other := keys.class_name("For(TokenClassification|QuestionAnswering|MultipleChoice)")):
        raise StartupError(
            f"{name} is a {other}, whose head Baton does not serve. Pass --convert embed to serve its embeddings."
        )
    if keys.is_encoder or (settings.runner == "pooling" and settings.convert == "auto"):
        return embedder
    if settings.runner == "pooling":
        raise StartupError(f"{name} generates text, so --runner pooling needs --convert embed or classify.")
    return None


def _from_gguf(stated: _GgufPooling | None) -> PoolingConfig | None:
    """A file does not say whether its vectors are normalised. llama.cpp and Ollama normalise them all."""
    if stated is None:
        return None
    shapes = stated.dense_steps.items()
    steps = tuple(DenseStep(name, inputs, outputs, False, "Identity", False) for name, (outputs, inputs) in shapes)
    return PoolingConfig("embed", (stated.mode,), "normalize", steps)


def _with_activations(pooling: PoolingConfig, name: str, path: Path | None, keys: _ClassifierKeys) -> PoolingConfig:
    """Probabilities are those of transformers' pipeline, and a reranker's scores those of sentence-transformers."""
    activation: OutputActivation = "softmax"
    if keys.problem_type == "regression":
        activation = "none"
    elif pooling.is_reranker or keys.problem_type == "multi_label_classification":
        activation = "sigmoid"
    stated = (
        (stated_score_activation(path) if path else None)
        or (keys.sentence_transformers or {}).get("activation_fn")
        or keys.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    if (score_activation := SCORE_ACTIVATIONS.get(str(stated).rpartition(".")[2])) is None:
        raise StartupError(f"{name} passes its scores through {str(stated)[:80]}, which is not implemented.")
    return replace(pooling, activation=activation, score_activation=score_activation)


def _overridden(pooling: PoolingConfig, overrides: _PoolerOverrides) -> PoolingConfig:
    if overrides.pooling_type:
        if pooling.task == "classify":
            raise StartupError("--pooler-config cannot set the pooling_type of a classifier, which its head decides.")
        pooling = replace(pooling, modes=(VLLM_MODES[overrides.pooling_type],))
    if False in (overrides.normalize, overrides.use_activation):
        return replace(pooling, activation="none", score_activation="none")
    if pooling.task == "embed" and (overrides.normalize or overrides.use_activation):
        return replace(pooling, activation="normalize")
    return pooling
