"""Gives the engine the token ids of a request's bad words, and of the markers by which it counts reasoning."""

from baton_shared.markup_formats import ReasoningFormat
from baton_shared.messages.preprocess import Prepare, Prepared, Text
from baton_shared.messages.prompt import ThinkingBudget
from baton_shared.tokenizer.interface import Tokenizer

ANCHOR = "☺"  # SentencePiece never joins it to the text after it.


def add_token_rules(
    request: Prepare, prepared: Prepared, tokenizer: Tokenizer, reasoning: ReasoningFormat | None
) -> None:
    """Call it once the answer's markup is planned. A model that does not reason has nothing for a budget to limit."""
    words = (word.lstrip(" ") or word for word in request.bad_words)
    # As in vLLM, a word is banned both at the start of a text and after a space.
    spellings = {tuple(encode_mid_text(tokenizer, each)) for word in words for each in (word, f" {word}")}
    prepared.bad_words_token_ids = [*prepared.bad_words_token_ids, *sorted(map(list, spellings))]
    if request.thinking_budget is None or reasoning is None:
        return
    opening = reasoning.opening.rstrip()
    if isinstance(request.input, Text):
        is_open = request.input.text.rfind(opening) > request.input.text.rfind(reasoning.closing)
    else:
        is_open = prepared.markup is not None and prepared.markup.in_reasoning
    markers = encode_mid_text(tokenizer, opening), encode_mid_text(tokenizer, reasoning.closing)
    prepared.thinking = ThinkingBudget(request.thinking_budget, *markers, is_open=is_open)


def encode_mid_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text that follows another, and so lacks the space that SentencePiece puts at the start."""
    anchor = ANCHOR if tokenizer.vocabulary.drops_first_space else ""
    return tokenizer.encode_rendered(anchor + text, False)[len(tokenizer.encode_rendered(anchor, False)) :]
