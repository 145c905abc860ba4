"""Reads the files in which sentence-transformers says how a model pools and how it takes its texts."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton_shared.errors import StartupError
from baton_shared.messages.pooling import OutputActivation
from baton_shared.model.pooling import DenseStep, LayerNormStep, PoolingConfig, PoolingMode
from baton_shared.model.text import convert_keys, read_json, read_text

Value = TypeVar("Value")
Width: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 20)]

POOLING_FILES = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/config.json"]
STEP_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The flags of older files, in the order in which their vectors are joined.
MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
NO_STATED_LIMIT = 1 << 24  # A tokenizer that has no limit writes a huge number.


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


def read_modules(name: str, path: Path) -> PoolingConfig | None:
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
    return convert_keys(content, kind, str(file))


def _model_file(path: Path) -> _ModelFile:
    file = path / "config_sentence_transformers.json"
    return convert_keys(read_json(file) or {}, _ModelFile, str(file))


def stated_score_activation(path: Path) -> str | None:
    return _model_file(path).activation_fn


def with_text_options(pooling: PoolingConfig, path: Path) -> PoolingConfig:
    file = min(path.glob("sentence_*_config.json"), default=path / "sentence_bert_config.json")
    transformer, model = convert_keys(read_json(file) or {}, _TransformerFile, str(file)), _model_file(path)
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
