"""`LLM`: answers any number of prompts in one blocking call."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypeVar

from baton.base import GENERATE_PATH, ModelHandle
from baton.inputs import Json, LoRARequest, Prompt, SamplingParams, prompt_fields, with_picture_urls, without_none
from baton.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    add_update,
    empty_output,
)

log = logging.getLogger("baton")

Value = TypeVar("Value")
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Progress: TypeAlias = bool | Callable[..., Any]  # whether to show a bar, or what to make it with in place of tqdm

POOLED_PER_REQUEST = 32


class LLM(ModelHandle):
    """A model on a private server. Results are in the order of the prompts.

    A call raises `ValueError` for what the server refuses, and `RuntimeError` if it fails. After either, and after
    Ctrl-C, the call's other prompts have been cancelled and the object can be used again.
    """

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. With no `sampling_params`, the model's generation config applies."""
        listed = _as_list(prompts)
        return self._generate(listed, prompt_fields, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. The text is the model's own, with its reasoning and tool calls in it."""
        if chat_template is not None:
            raise ValueError("Pass chat_template to LLM(), since a model keeps one template.")
        conversations: list[Any] = [messages] if len(messages) and isinstance(messages[0], Mapping) else [*messages]
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def fields(conversation: Conversation) -> Json:
            return {"messages": list(map(with_picture_urls, conversation))} | without_none(options)

        return self._generate(conversations, fields, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Give each prompt's embedding."""
        options = {"truncate_prompt_tokens": truncate_prompt_tokens, "dimensions": dimensions}
        data = self._pool("/v1/embeddings", {"input": _pooling_inputs(prompts)}, options, lora_request, use_tqdm)
        return [EmbeddingRequestOutput(EmbeddingOutput(each["embedding"])) for each in data]

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Give the probability of every label for each prompt."""
        options = {"truncate_prompt_tokens": truncate_prompt_tokens}
        data = self._pool("/classify", {"input": _pooling_inputs(prompts)}, options, lora_request, use_tqdm)
        return [ClassificationRequestOutput(ClassificationOutput(each["probs"])) for each in data]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against many documents, or each query against its own."""
        queries, documents = _as_list(data_1), _as_list(data_2)
        queries = _one_for_each(queries[0] if len(queries) == 1 else queries, len(documents), "queries")
        options = {"truncate_prompt_tokens": truncate_prompt_tokens}
        data = self._pool("/score", {"queries": queries, "documents": documents}, options, lora_request, use_tqdm)
        return [ScoringRequestOutput(ScoringOutput(each["score"])) for each in data]

    def update_weights(self, folder: str | os.PathLike[str]) -> None:
        """Serve the weights in this folder from now on. If it is refused, the old ones stay."""
        _run(self._client.update_weights(folder))

    def sleep(self, level: int = 1) -> None:
        """Free all the memory that the engines hold. Both levels do that."""
        _run(self._client.set_asleep(True, level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Load the newest weights again. Any `tags` wake the weights and the KV cache together."""
        _run(self._client.set_asleep(False))

    def is_sleeping(self) -> bool:
        return bool(_run(self._client.call("/is_sleeping", method="GET"))["is_sleeping"])

    def reset_prefix_cache(self) -> bool:
        """Let no later prompt find what is cached now."""
        return bool(_run(self._client.call("/reset_prefix_cache"))["success"])

    def pause_generation(self, *, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True) -> None:
        """Requests in flight are aborted, finished or frozen. Only `keep` lets new ones wait; otherwise they fail."""
        _run(self._client.call(f"/pause?mode={mode}&clear_cache={clear_cache}"))

    def resume_generation(self) -> None:
        _run(self._client.call("/resume"))

    def is_paused(self) -> bool:
        return bool(_run(self._client.call("/is_paused", method="GET"))["is_paused"])

    def _generate(
        self, prompts: list[Any], fields: Callable[[Any], Json], params: Any, adapters: Any, use_tqdm: Progress
    ) -> list[RequestOutput]:
        client = self._client
        params = _one_for_each(params, len(prompts), "sampling_params")
        if not all(each is None or isinstance(each, SamplingParams) for each in params):
            raise TypeError("sampling_params must be made with baton.SamplingParams, as in SamplingParams(**values).")
        adapters = _one_for_each(adapters, len(prompts), "lora_request")
        models = {adapter: _run(client.adapter_fields(adapter)) for adapter in dict.fromkeys(adapters)}

        def body(index: int) -> Json:
            return fields(prompts[index]) | client.sampling_fields(params[index]) | models[adapters[index]]

        def result(index: int, body: Json, answer: Json) -> RequestOutput:
            add_update(output := empty_output(str(index), body), answer)
            return output

        choices = max((each.n for each in params if each), default=1)
        outputs = _run(
            client.send_all(GENERATE_PATH, [1] * len(prompts), body, result, choices=choices, use_tqdm=use_tqdm)
        )
        structured = (output for output, own in zip(outputs, params, strict=True) if own and own.structured_outputs)
        if cut := sum(choice.finish_reason == "length" for output in structured for choice in output.outputs):
            log.warning("%d structured outputs reached max_tokens, and so are incomplete. Raise that limit", cut)
        return outputs

    def _pool(
        self, path: str, columns: dict[str, list[Any]], options: Json, adapter: LoRARequest | None, use_tqdm: Progress
    ) -> list[Json]:
        """Each of `columns` has an item for each input."""
        total = max(map(len, columns.values()))
        starts = range(0, total, POOLED_PER_REQUEST)
        options = without_none(options) | _run(self._client.adapter_fields(adapter))

        def body(index: int) -> Json:
            return options | {
                name: items[starts[index] : starts[index] + starts.step] for name, items in columns.items()
            }

        sizes = [min(POOLED_PER_REQUEST, total - start) for start in starts]
        sending = self._client.send_all(path, sizes, body, lambda _, __, answer: answer["data"], use_tqdm=use_tqdm)
        return [each for data in _run(sending) for each in data]


def _run(work: Coroutine[Any, Any, Value]) -> Value:
    """On a loop and a thread of its own, since the caller's thread may already run a loop, as a notebook's does."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1, "baton") as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # After Ctrl-C, leaving the block waits for the cancellation.
    finally:
        if not loop.is_running():
            loop.close()


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _one_for_each(given: Any, count: int, name: str) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"There are {len(given)} {name} for {count} prompts. Give one, or one for each.")
    return list(given)


def _pooling_inputs(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    fields = list(map(prompt_fields, _as_list(prompts)))
    if any(each.keys() != {"prompt"} for each in fields):
        raise ValueError("A prompt to embed or classify is a text or token ids, with nothing else.")
    return [each["prompt"] for each in fields]
