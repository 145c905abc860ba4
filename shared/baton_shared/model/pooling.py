"""Works out whether a checkpoint embeds or classifies, and how, from its config and sentence-transformers' files."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton_shared.errors import StartupError
from baton_shared.messages.pooling import OutputActivation
from baton_shared.model.text import read_json, read_text
from baton_shared.settings.model import ModelSettings

Value = TypeVar("Value")
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Width: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 20)]

POOLING_FILES = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/config.json"]
STEP_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# These cannot generate text, whatever class their config names.
ENCODER_TYPES = {"bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert", "nomic_bert"}
ENCODER_TYPES |= {"gte", "new"}
# The flags of older files, in the order in which their vectors are joined.
MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
VLLM_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
SCORE_ACTIVATIONS: dict[str, OutputActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
NO_STATED_LIMIT = 1 << 24  # A tokenizer that has no limit writes a huge number.


@dataclass(frozen=True)
class DenseStep:
    """A linear layer after pooling, whose weights are in a folder of its own. In a GGUF file, that names its tensor."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str  # the name of torch's class
    residual: bool


@dataclass(frozen=True)
class LayerNormStep:
    folder: str
    width: int


@dataclass(frozen=True)
class PoolingConfig:
    task: Literal["embed", "classify"]
    # Empty for a model whose own head pools: the `...ForSequenceClassification` of its family.
    modes: tuple[PoolingMode, ...]
    activation: OutputActivation  # unless a request says otherwise
    steps: tuple[DenseStep | LayerNormStep, ...] = ()
    labels: tuple[str, ...] = ()
    # A language model's score is its logit for the first of these tokens, less that for any second.
    answer_tokens: tuple[int | str, ...] = ()
    is_qwen3_reranker: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    default_prompt: str = ""
    pools_prompt: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # for a reranker's own template
    score_activation: OutputActivation = "sigmoid"  # for a reranker's one logit

    @property
    def is_reranker(self) -> bool:
        return len(self.labels) == 1

    @property
    def query_prompt(self) -> str:
        return self.prompts.get("query") or self.default_prompt

    @property
    def document_prompt(self) -> str:
        return next(filter(None, map(self.prompts.get, DOCUMENT_PROMPTS)), self.default_prompt)


class _ListedStep(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Each version of sentence-transformers keeps the classes in other packages."""
        return self.type.rpartition(".")[2]


class _PoolingFile(Struct):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True


class _DenseFile(Struct):
    in_features: Width
    out_features: Width
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"


class _LayerNormFile(Struct):
    dimension: Width


class _LogitScoreFile(Struct):
    true_token_id: Annotated[int, Meta(ge=0)]
    false_token_id: Annotated[int, Meta(ge=0)] | None = None


class _TransformerFile(Struct):
    max_seq_length: Width | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class _ModelFile(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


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
    keys = _convert(config, _TaskKeys, f"The config of {name}")
    if settings.runner in ("generate", "transcription"):
        if keys.is_encoder or settings.convert in ("embed", "classify"):
            cause = f"{name} is an encoder" if keys.is_encoder else f"--convert is {settings.convert}"
            raise StartupError(f"{cause}, so no text can be generated. Leave out --runner and --task.")
        return None
    is_qwen3_reranker = keys.is_original_qwen3_reranker or (
        keys.model_type == "qwen3" and "qwen3-reranker" in name.lower()  # Its first files do not say what it is.
    )
    pooling = _from_modules(name, path) if path else _from_gguf(keys.gguf_pooling)
    if pooling is None or settings.convert not in ("auto", "none", pooling.task):
        pooling = _from_config(name, keys, settings, is_qwen3_reranker)
    if pooling is None:
        if settings.pooler_config:
            raise StartupError(f"--pooler-config does not apply to {name}, which generates. Add --runner pooling.")
        return None
    if path:
        pooling = _with_text_options(pooling, path)
    if pooling.task == "classify":
        head = _convert(config, _ClassifierKeys, f"The config of {name}")
        pooling = replace(pooling, labels=pooling.labels or head.labels(), is_qwen3_reranker=is_qwen3_reranker)
        pooling = _with_activations(pooling, name, path, head)
    return _overridden(pooling, _convert(settings.pooler_config or {}, _PoolerOverrides, "--pooler-config"))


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


def _from_modules(name: str, path: Path) -> PoolingConfig | None:
    """None if there are no steps after the transformer, as in most cross-encoders."""
    file = path / "modules.json"
    try:
        modules = msgspec.json.decode(read_text(file) or "[]", type=list[_ListedStep])
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not a list of steps ({error}). Mend it, or download it again.") from None
    modules = [module for module in modules if module.kind != "Dropout"]
    kinds = " ".join(module.kind for module in modules)
    if kinds in ("", "Transformer"):
        return None
    if not re.fullmatch("Transformer (LogitScore|Pooling( Dense| LayerNorm)*( Normalize)?)", kinds):
        raise StartupError(
            f"{name} has the steps {kinds[:200].replace(' ', ', ')} (modules.json). Baton runs a Transformer, then"
            " Pooling, any Dense and LayerNorm steps and Normalize; or a Transformer and LogitScore."
        )
    if modules[1].kind == "LogitScore":
        score = _step_config(path, modules[1], _LogitScoreFile)
        tokens = tuple(each for each in (score.true_token_id, score.false_token_id) if each is not None)
        return PoolingConfig("classify", ("lasttoken",), "sigmoid", labels=("LABEL_0",), answer_tokens=tokens)
    stated, flags = _step_config(path, modules[1], _PoolingFile), _step_config(path, modules[1], dict[str, Any])
    modes = (stated.pooling_mode,) if isinstance(stated.pooling_mode, str) else stated.pooling_mode
    modes = modes or tuple(mode for flag, mode in MODE_FLAGS.items() if flags.get(flag)) or ("mean",)
    steps = tuple(_read_step(path, module) for module in modules[2:] if module.kind != "Normalize")
    activation: OutputActivation = "normalize" if modules[-1].kind == "Normalize" else "none"
    pooling = PoolingConfig("embed", modes, activation, steps, pools_prompt=stated.include_prompt)
    if _model_file(path).model_type == "CrossEncoder" and steps and isinstance(steps[-1], DenseStep):
        return replace(pooling, task="classify", labels=tuple(f"LABEL_{n}" for n in range(steps[-1].outputs)))
    return pooling


def _read_step(path: Path, module: _ListedStep) -> DenseStep | LayerNormStep:
    if module.kind == "LayerNorm":
        return LayerNormStep(module.path, _step_config(path, module, _LayerNormFile).dimension)
    dense = _step_config(path, module, _DenseFile)
    activation = dense.activation_function.rpartition(".")[2]
    return DenseStep(module.path, dense.in_features, dense.out_features, dense.bias, activation, dense.use_residual)


def _step_config(path: Path, module: _ListedStep, kind: type[Value]) -> Value:
    if not re.fullmatch(r"\w[\w .-]{0,99}", module.path):
        raise StartupError(f"{path / 'modules.json'} must give its {module.kind} step the name of a folder beside it.")
    file = path / module.path / "config.json"
    if (content := read_json(file)) is None:
        raise StartupError(f"{file} is missing, and modules.json lists that step. Copy or download the whole model.")
    return _convert(content, kind, str(file))


def _model_file(path: Path) -> _ModelFile:
    file = path / "config_sentence_transformers.json"
    return _convert(read_json(file) or {}, _ModelFile, str(file))


def _with_text_options(pooling: PoolingConfig, path: Path) -> PoolingConfig:
    file = min(path.glob("sentence_*_config.json"), default=path / "sentence_bert_config.json")
    transformer, model = _convert(read_json(file) or {}, _TransformerFile, str(file)), _model_file(path)
    if pooling.task == "embed" and "message" in transformer.modality_config:
        raise StartupError(f"{file} puts each text to embed into a chat template, which is not implemented.")
    text_options = transformer.processing_kwargs.get("common", {}) | transformer.processing_kwargs.get("text", {})
    if unread := text_options.keys() - {"padding", "padding_side", "pad_to_multiple_of", "truncation"}:
        raise StartupError(f"{file} sets the tokenizer's option {min(unread)[:80]}, which is not implemented.")
    limit = (read_json(path / "tokenizer_config.json") or {}).get("model_max_length")
    tokenizer_limit = int(limit) if isinstance(limit, int | float) and 1 <= limit < NO_STATED_LIMIT else None
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    return replace(
        pooling,
        max_tokens=transformer.max_seq_length or tokenizer_limit,
        lower_case=transformer.do_lower_case,
        template_kwargs=transformer.processing_kwargs.get("chat_template", {}),
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
    )


def _with_activations(pooling: PoolingConfig, name: str, path: Path | None, keys: _ClassifierKeys) -> PoolingConfig:
    """Probabilities are those of transformers' pipeline, and a reranker's scores those of sentence-transformers."""
    activation: OutputActivation = "softmax"
    if keys.problem_type == "regression":
        activation = "none"
    elif pooling.is_reranker or keys.problem_type == "multi_label_classification":
        activation = "sigmoid"
    stated = (
        (_model_file(path).activation_fn if path else None)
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


def _convert(content: dict[str, Any], kind: type[Value], source: str) -> Value:
    try:
        return msgspec.convert(content, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source} has a wrong key: {str(error).replace('`$.', '`')}.") from None
