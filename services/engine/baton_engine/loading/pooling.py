"""Gives a model the head that its checkpoint's files describe, in place of the language head, and loads that head."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from baton_engine.kernels.interface import Activation, Kernels
from baton_engine.loading.accounting import account_for
from baton_engine.loading.files import TensorFiles
from baton_engine.loading.formats.interface import TensorError
from baton_engine.loading.weights import CheckpointWeights
from baton_engine.models.layout import Layout
from baton_engine.models.pooler import Pooler
from baton_engine.models.spec import DecoderSpec, DenseSpec, HeadNormSpec, PoolingSpec
from baton_engine.models.weight_spec import NormSpec, WeightSpec
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.model.pooling import DenseStep, LayerNormStep, PoolingConfig
from baton_shared.tokenizer.load import load_tokenizer

log = logging.getLogger(__name__)

# The heads that a checkpoint may hold beside the one that is served: of pretraining, of another task or of a decoder.
OTHER_HEADS = (
    r"(^|\.)pooler\.|^(cls|lm_head|head|decoder|output|score|classifier|pre_classifier|qa_outputs)\."
    r"|^vocab_(transform|layer_norm|projector)\."
)
STEP_ACTIVATIONS: dict[str, Activation | Literal["tanh"] | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
STEP_NORM = NormSpec(1e-5, centered=True, bias=True)  # torch's LayerNorm
ANSWER_ROLE = "answer"


def with_pooling_head(folder: ModelFolder, spec: DecoderSpec, pooling: PoolingConfig) -> DecoderSpec:
    """An encoder's spec comes with the steps that lead up to its classifier. A decoder's reads the last token."""
    hidden, num_labels = spec.hidden_size, len(pooling.labels)
    if pooling.answer_tokens:
        if spec.encoder:
            raise StartupError(f"{folder.name} is an encoder, so it has no answer whose logit could be its score.")
        head = PoolingSpec(
            pooling.modes, (DenseSpec(ANSWER_ROLE, hidden, 1, is_stored=False),), reads_language_head=True
        )
        return replace(spec, pooling=head)
    if not pooling.modes:
        head = spec.pooling or PoolingSpec(("lasttoken",))
        classifier = DenseSpec("classifier", hidden, num_labels, bias=spec.pooling is not None)
        return replace(spec, pooling=replace(head, steps=(*head.steps, classifier)), tied=True)
    width, steps = hidden * len(pooling.modes), []
    for step in pooling.steps:
        steps.append(replace(_step_spec(folder.name, step, width), is_stored=folder.gguf is not None))
        width = steps[-1].outputs
    return replace(spec, pooling=PoolingSpec(pooling.modes, tuple(steps)), tied=True)


def _step_spec(name: str, step: DenseStep | LayerNormStep, width: int) -> DenseSpec | HeadNormSpec:
    if (inputs := step.width if isinstance(step, LayerNormStep) else step.inputs) != width:
        raise StartupError(f"{name} cannot be loaded: its step {step.folder} takes {inputs} numbers, and gets {width}.")
    if isinstance(step, LayerNormStep):
        return HeadNormSpec(step.folder, width, STEP_NORM)
    if step.activation not in STEP_ACTIVATIONS:
        raise StartupError(
            f"{name} cannot be loaded: its step {step.folder} has the activation {step.activation[:80]}, and Baton"
            f" implements {', '.join(STEP_ACTIVATIONS)}."
        )
    activation = STEP_ACTIVATIONS[step.activation]
    return DenseSpec(step.folder, width, step.outputs, step.bias, activation, step.residual)


def describe_head(spec: DecoderSpec, pooling: PoolingConfig) -> str:
    assert spec.pooling is not None
    steps = [" and ".join(spec.pooling.modes) + " pooling", *(step.folder for step in pooling.steps)]
    if pooling.task == "embed":
        steps += ["normalisation"] if pooling.activation == "normalize" else []
        return f"embeddings of {spec.pooled_size} numbers, by {', '.join(steps)}"
    return f"{'reranking' if pooling.is_reranker else f'{len(pooling.labels)} labels'}, by {', '.join(steps)}"


def load_pooler(
    folder: ModelFolder, spec: DecoderSpec, kernels: Kernels, source: CheckpointWeights, dtype: torch.dtype
) -> Pooler:
    assert spec.pooling is not None
    assert folder.pooling is not None
    if folder.gguf and folder.gguf.architecture == "gemma-embedding" and not spec.pooling.steps:
        log.warning("%s lacks EmbeddingGemma's dense steps, so its vectors are not the original model's.", folder.name)
    weights: dict[WeightSpec, tuple[Tensor, Tensor | None]] = {}
    for step in spec.pooling.steps:
        if step.is_stored:
            weights |= {each: found for each in step.weight_specs() if (found := source.plain(each, torch.float32))}
        elif spec.pooling.reads_language_head:
            weights[step.weight_specs()[0]] = _answer_weight(folder, folder.pooling.answer_tokens, spec, source), None
        else:
            weights |= _read_step(folder, step)

    def read(weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        values, bias = weights[weight_spec]
        # A difference of two rows has more digits than the checkpoint's type holds.
        keeps_type = weight_spec.norm or weight_spec.role == ANSWER_ROLE
        return values if keeps_type else values.to(dtype), bias

    return Pooler(spec.pooling, kernels, read)


def _answer_weight(
    folder: ModelFolder, tokens: Sequence[int | str], spec: DecoderSpec, source: CheckpointWeights
) -> Tensor:
    """One row, whose product with a hidden state is the first token's logit less any second's."""
    if spec.logit_soft_cap:
        raise StartupError(f"{folder.name} caps its logits, which Baton does not do when it reranks by them.")
    spelt = [[token] if isinstance(token, int) else load_tokenizer(folder).encode(token, False) for token in tokens]
    for token, token_ids in zip(tokens, spelt, strict=True):
        if len(token_ids) != 1 or token_ids[0] >= spec.vocab_size:
            raise StartupError(f"{folder.name} scores by the answer {token!r}, which is not one of its tokens.")
    rows = source.rows(spec.outer_weights()["embed" if spec.tied else "head"], [each[0] for each in spelt])
    return (rows[:1] - rows[1:].sum(0)) * spec.logit_scale


def _read_step(folder: ModelFolder, step: DenseSpec | HeadNormSpec) -> dict[WeightSpec, tuple[Tensor, Tensor | None]]:
    """From the step's own file, in the folder that its role names."""
    file, weight_specs = folder.step_weight_files[step.role], step.weight_specs()
    modules = ["linear", "residual"] if isinstance(step, DenseSpec) else ["norm"]
    layout = Layout("sentence-transformers", dict(zip((each.role for each in weight_specs), modules, strict=False)))
    files, tensors = TensorFiles([folder.path / file]), layout.checkpoint_tensors(weight_specs)
    try:
        account_for(files.tensors, tensors, formats=[], unused=[])
    except TensorError as error:
        raise StartupError(f"{folder.name} cannot be loaded: in its {file}, {error}.") from None
    return {
        stored.parts[0]: (
            files.read_finite(stored.weight_name),
            files.read_finite(stored.bias_name) if stored.bias else None,
        )
        for stored in tensors
    }
