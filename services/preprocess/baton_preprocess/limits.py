"""How much text preprocess takes on."""

from baton_preprocess.threads import stop_if_abandoned
from baton_shared.errors import RequestError
from baton_shared.tokenizer.interface import Tokenizer

MAX_PROMPT_CHARACTERS = 8_000_000
# Encoding takes some 150 bytes of memory for each token. These hold where the context does not, or is shorter.
MAX_ENCODED_TOKENS = 1 << 20
MAX_DESCRIBED_TOKENS = 1 << 18  # with each token's text and place
COUNT_FIRST_BYTES = 1 << 18  # A text has no more tokens than bytes.
SLICE_CHARACTERS = 50_000
CUT_TOKENS = 32  # cutting a text in two adds fewer tokens than this


def check_length(characters: int, param: str) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise RequestError(
            f"The prompt has {characters} characters, which is beyond this model's maximum context length: at most"
            f" {MAX_PROMPT_CHARACTERS} characters are read. Shorten it.",
            param=param,
            code="context_length_exceeded",
        )


def utf8_size(texts: list[str]) -> int:
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts)


def check_could_fit(texts: list[str], context: int, tokenizer: Tokenizer, param: str) -> None:
    if at_least := _count_beyond(texts, context, tokenizer):
        raise RequestError(
            f"This model's maximum context length is {context} tokens. However, your {param} resulted in at"
            f" least {at_least} tokens. Please reduce the length of the {param}.",
            param=param,
            code="context_length_exceeded",
        )


def check_can_encode(texts: list[str], limit: int, tokenizer: Tokenizer, param: str) -> None:
    """For text that need not fit the context: it is to be truncated or only tokenized, or a template may drop it."""
    if _count_beyond(texts, limit, tokenizer):
        problem = f"{param} has more than {limit} tokens, which is the most that this request can have encoded."
        raise RequestError(f"{problem} Shorten it, or send it in parts.", param=param, code="context_length_exceeded")


def _count_beyond(texts: list[str], limit: int, tokenizer: Tokenizer) -> int | None:
    """Count a huge text in slices, and stop once it surely has more than `limit` tokens. None if it may not have."""
    if utf8_size(texts) < max(COUNT_FIRST_BYTES, limit):
        return None
    at_least = 0
    for text in texts:
        for start in range(0, len(text), SLICE_CHARACTERS):
            stop_if_abandoned()
            at_least += max(0, len(tokenizer.encode(text[start : start + SLICE_CHARACTERS], False)) - CUT_TOKENS)
            if at_least > limit:
                return at_least
    return None
