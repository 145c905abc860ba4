"""The inputs of a model that embeds or classifies: as a client wrote them, and as the engine reads them."""

from typing import Literal, TypeAlias

from msgspec import Struct

# What is done to a model's output last: L2 normalisation for an embedding, and the others for a classifier's logits.
OutputActivation: TypeAlias = Literal["none", "normalize", "sigmoid", "softmax"]


class PoolingInput(Struct, array_like=True):
    where: str  # its place in the client's request, for errors: "input[3]"
    text: str | list[int]  # Token ids are taken as they are.
    query: str | None = None  # A cross-encoder reads it and the text as a pair.


class PoolingInputs(Struct, tag=True, omit_defaults=True):
    inputs: list[PoolingInput]
    max_tokens: int  # of each input, with its special tokens
    truncate: Literal["left", "right"] | None = None  # the side on which a longer input is cut; None refuses it
    max_query_tokens: int | None = None  # Beyond these two, a text is cut even if the input would fit.
    max_text_tokens: int | None = None
    prompt: str = ""  # stands before each input; a language model that reranks reads it as its instruction
    add_special_tokens: bool = True


class EncodedInput(Struct, array_like=True, omit_defaults=True, gc=False):
    token_ids: list[int]
    second_text_start: int | None = None  # the first token of type 1, for a model that has token types
    pooling_start: int = 0  # The tokens before this one belong to a prompt that the model does not pool.
