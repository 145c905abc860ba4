"""How much text preprocess takes on."""

from baton_shared.errors import RequestError

MAX_PROMPT_CHARACTERS = 8_000_000  # about two million tokens; encoding takes a hundred bytes of memory a character


def check_length(characters: int, param: str) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise RequestError(
            f"The prompt has {characters} characters, which is beyond this model's maximum context length: at most"
            f" {MAX_PROMPT_CHARACTERS} characters are read. Shorten it.",
            param=param,
            code="context_length_exceeded",
        )
