"""Tokenizes the inputs of a model that embeds or classifies, and cuts or refuses those that are too long.

Only the client's own texts are ever cut. Special tokens, a prompt and a reranker's template stay whole.
"""

from dataclasses import dataclass
from typing import Any

from baton_preprocess.chat.sandbox import compile_template
from baton_preprocess.limits import CUT_TOKENS, MAX_PROMPT_CHARACTERS
from baton_preprocess.threads import stop_if_abandoned
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.pooling import EncodedInput, PoolingInput, PoolingInputs
from baton_shared.model.folder import ModelFolder
from baton_shared.model.pooling import PoolingConfig
from baton_shared.model.templates import read_template_setting
from baton_shared.tokenizer.huggingface import HuggingFaceTokenizer
from baton_shared.tokenizer.interface import Tokenizer

# A text is first read up to this many characters for each token that may be kept, and further only if that is too few.
CHARACTERS_PER_TOKEN = 16
MIN_READ_CHARACTERS = 20_000
# The prompt that Qwen3-Reranker was trained with. Its first files have only the chat template of its base model.
QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


@dataclass(frozen=True)
class LaidOutText:
    """An input as the tokenizer reads it: one text or a pair."""

    texts: str | tuple[str, str]
    # Where the client's query, if there is one, and then its text lie: (the index in a pair, characters).
    places: list[tuple[int, range]]
    add_special_tokens: bool
    is_partial: bool  # The end of a huge text has been left out.


def size_of_inputs(request: PoolingInputs) -> int:
    """In characters."""
    return sum(len(each.text) + len(each.query or "") + len(request.prompt) for each in request.inputs)


class InputEncoder:
    def __init__(self, folder: ModelFolder, pooling: PoolingConfig, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise StartupError(f"{folder.name} needs a tokenizer.json to embed or classify. Pass --tokenizer-mode hf.")
        self._pooling, self._tokenizer = pooling, tokenizer
        self._special_ids = set(tokenizer.vocabulary.special_ids.values())
        self._has_token_types = (folder.config.get("type_vocab_size", 2) or 0) > 1
        source = _pair_template(folder, pooling)
        self._template = compile_template(source) if source else None

    def encode(self, request: PoolingInputs) -> list[EncodedInput]:
        pooling_start = 0 if self._pooling.pools_prompt else self._prompt_length(request)
        encoded = [self._encode(each, request) for each in request.inputs]
        for given, each in zip(request.inputs, encoded, strict=True):
            if not each.token_ids:
                raise RequestError(f"{given.where} has no tokens.", param=given.where)
            if isinstance(given.text, str):  # No prompt is put before token ids.
                each.pooling_start = min(pooling_start, len(each.token_ids) - 1)
        return encoded

    def _encode(self, given: PoolingInput, request: PoolingInputs) -> EncodedInput:
        if isinstance(given.text, list):
            return EncodedInput(self._fit(given.text, [self._between_special_tokens(given.text)], given, request))
        laid_out = self._lay_out(given.text, given, request)
        encoding = self._tokenizer.encodings([laid_out.texts], laid_out.add_special_tokens, offsets=False)[0]
        token_ids, types = encoding.ids, encoding.type_ids
        if len(token_ids) > min(filter(None, [request.max_tokens, request.max_query_tokens, request.max_text_tokens])):
            encoding = self._tokenizer.encodings([laid_out.texts], laid_out.add_special_tokens, offsets=True)[0]
            spans = [_tokens_of(encoding, *place) for place in laid_out.places]
            kept = self._fit(list(range(len(token_ids))), spans, given, request, laid_out.is_partial)
            token_ids, types = [token_ids[index] for index in kept], [types[index] for index in kept]
        return EncodedInput(token_ids, types.index(1) if self._has_token_types and 1 in types else None)

    def _lay_out(self, whole: str, given: PoolingInput, request: PoolingInputs) -> LaidOutText:
        prompt, text = request.prompt, self._readable_part(whole, given, request)
        query = None if given.query is None else self._readable_part(given.query, given, request)
        is_partial = len(text) < len(whole) or len(query or "") < len(given.query or "")
        if self._pooling.lower_case:
            prompt, text, query = prompt.lower(), text.lower(), query and query.lower()
        if query is None:
            places = [(0, range(len(prompt), len(prompt) + len(text)))]
            return LaidOutText(prompt + text, places, request.add_special_tokens, is_partial)
        if self._template is None:
            places = [(0, range(len(prompt), len(prompt) + len(query))), (1, range(len(text)))]
            return LaidOutText((prompt + query, text), places, request.add_special_tokens, is_partial)
        rendered = self._render(prompt, query, text, given.where)
        query, text = query.strip(), text.strip()  # A template may have trimmed them.
        found = [(rendered.find(query), len(query)), (rendered.rfind(text), len(text))]
        places = [(0, range(start, start + length) if start >= 0 else range(0)) for start, length in found]
        return LaidOutText(rendered, places, add_special_tokens=False, is_partial=is_partial)

    def _render(self, instruction: str, query: str, text: str, where: str) -> str:
        assert self._template is not None
        roles = [("system", instruction)] if instruction else []
        roles += [("query", query), ("document", text)]
        messages = [{"role": role, "content": content} for role, content in roles]
        variables = {**self._tokenizer.named_tokens, **self._pooling.template_kwargs, "messages": messages}
        try:
            return self._template.render(variables | ({"instruction": instruction} if instruction else {}))
        except Exception as error:  # A template raises what it likes.
            raise RequestError(f"The model's template refused {where}: {error}", param=where) from None

    def _readable_part(self, text: str, given: PoolingInput, request: PoolingInputs) -> str:
        """Enough of a text to fill the input, from the side that is kept, so that a huge one costs little."""
        size = max(MIN_READ_CHARACTERS, CHARACTERS_PER_TOKEN * request.max_tokens)
        while size < len(text):
            stop_if_abandoned()
            if size > MAX_PROMPT_CHARACTERS:
                problem = f"{given.where} has {len(text)} characters, and at most {MAX_PROMPT_CHARACTERS} are read."
                raise RequestError(problem, param=given.where, code="context_length_exceeded")
            part = text[-size:] if request.truncate == "left" else text[:size]
            if len(self._tokenizer.encode(part, False)) > request.max_tokens + CUT_TOKENS:
                return part
            size *= 2
        return text

    def _fit(
        self,
        tokens: list[int],
        spans: list[range],
        given: PoolingInput,
        request: PoolingInputs,
        is_partial: bool = False,
    ) -> list[int]:
        """The tokens that are kept. Only those in `spans` may go."""
        limits = [request.max_query_tokens, request.max_text_tokens][-len(spans) :]
        lengths = [min(len(span), limit or len(span)) for span, limit in zip(spans, limits, strict=True)]
        fixed = len(tokens) - sum(map(len, spans))
        if (total := fixed + sum(lengths)) > request.max_tokens:
            if request.truncate is None or request.max_tokens - fixed < len(spans):
                raise _too_long(given.where, total, is_partial, fixed, request)
            lengths = _shorten_longest_first(lengths, request.max_tokens - fixed)
        kept = tokens.copy()
        for span, length in sorted(zip(spans, lengths, strict=True), key=lambda each: -each[0].start):
            dropped = span[: len(span) - length] if request.truncate == "left" else span[length:]
            del kept[dropped.start : dropped.stop]
        return kept

    def _between_special_tokens(self, token_ids: list[int]) -> range:
        ordinary = [index for index, token_id in enumerate(token_ids) if token_id not in self._special_ids]
        return range(ordinary[0], ordinary[-1] + 1) if ordinary else range(0)

    def _prompt_length(self, request: PoolingInputs) -> int:
        """With the special tokens before it, as sentence-transformers counts it."""
        prompt = request.prompt.lower() if self._pooling.lower_case else request.prompt
        token_ids = self._tokenizer.encode(prompt, request.add_special_tokens) if prompt else []
        return len(token_ids) - 1 if token_ids and token_ids[-1] in self._special_ids else len(token_ids)


def _pair_template(folder: ModelFolder, pooling: PoolingConfig) -> str | None:
    """A template for reranking has the roles `query` and `document`. Any other is left over from a chat model."""
    if folder.settings.chat_template:
        if not pooling.is_reranker:
            raise StartupError(f"--chat-template does not apply to {folder.name}, which neither chats nor reranks.")
        return read_template_setting(folder.settings.chat_template).default
    own = templates.default if (templates := folder.chat_templates()) else ""
    if all(f'"{role}"' in own or f"'{role}'" in own for role in ("query", "document")):
        return own
    return QWEN3_RERANKER_TEMPLATE if pooling.is_qwen3_reranker else None


def _tokens_of(encoding: Any, sequence: int, characters: range) -> range:
    """The tokens that end within these characters. The first may take in the space before them."""
    found = [
        index
        for index, (own, (_, stop)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True))
        if own == sequence and stop - 1 in characters
    ]
    return range(found[0], found[-1] + 1) if found else range(0)


def _shorten_longest_first(lengths: list[int], room: int) -> list[int]:
    """As transformers does: the shorter of two texts keeps up to half the room, and the longer gets the rest."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _too_long(where: str, total: int, is_partial: bool, fixed: int, request: PoolingInputs) -> RequestError:
    problem = (
        f"This model's maximum context length is {request.max_tokens} tokens, but {where} has"
        f" {'at least ' if is_partial else ''}{total}. Shorten it, or send `truncate: true` to have it cut."
    )
    if request.truncate:
        problem = (
            f"{where} cannot be cut to {request.max_tokens} tokens, since its special tokens and prompt take {fixed}."
        )
    return RequestError(problem, param=where, code="context_length_exceeded")
