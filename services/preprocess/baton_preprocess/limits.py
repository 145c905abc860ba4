"""How much text preprocess takes on."""

from baton_shared.errors import RequestError
from baton_shared.tokenizer.interface import Tokenizer

MAX_PROMPT_CHARACTERS = 8_000_000  # about two million tokens; encoding takes 150 bytes of memory a character
COUNT_FIRST_CHARACTERS = 500_000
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


def check_could_fit(texts: list[str], context: int, tokenizer: Tokenizer, param: str) -> None:
    """Count a huge prompt in slices, and refuse it once it is too long, without encoding all of it."""
    if sum(map(len, texts)) < COUNT_FIRST_CHARACTERS:
        return
    at_least = 0
    for text in texts:
        for start in range(0, len(text), SLICE_CHARACTERS):
            at_least += max(0, len(tokenizer.encode(text[start : start + SLICE_CHARACTERS], False)) - CUT_TOKENS)
            if at_least > context:
                raise RequestError(
                    f"This model's maximum context length is {context} tokens. However, your {param} resulted in at"
                    f" least {at_least} tokens. Please reduce the length of the {param}.",
                    param=param,
                    code="context_length_exceeded",
                )
