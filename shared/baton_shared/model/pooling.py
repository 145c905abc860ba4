"""How a model that embeds or classifies turns an input into one vector."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from baton_shared.messages.pooling import OutputActivation

PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# These cannot generate text, whatever class their config names.
ENCODER_TYPES = {"bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert", "nomic_bert"}
ENCODER_TYPES |= {"gte", "new"}
DOCUMENT_PROMPTS = ("document", "passage", "corpus")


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
