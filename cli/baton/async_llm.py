"""`AsyncLLM`: streams each prompt's answer on the caller's event loop."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from baton.base import GENERATE_PATH, ModelHandle
from baton.inputs import Json, LoRARequest, Prompt, RequestOutputKind, SamplingParams, prompt_fields
from baton.outputs import CompletionOutput, RequestOutput, add_update, empty_output


class AsyncEngineArgs:
    """The arguments of `AsyncLLM`, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str, **options: Any) -> None:
        self.model = model
        self.options = options


class AsyncLLM(ModelHandle):
    """A model on a private server. It takes the same arguments as `LLM`, and raises the same errors."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._streams: dict[str, asyncio.Task[None]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(engine_args.model, **engine_args.options)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield outputs as `sampling_params.output_kind` says. Closing the generator cancels the request."""
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._streams:
            raise ValueError(f"The request {request_id!r} is still running. Give each request an id of its own.")
        kind = sampling_params.output_kind if sampling_params else RequestOutputKind.CUMULATIVE
        body = prompt_fields(prompt) | self._client.sampling_fields(sampling_params)
        updates: asyncio.Queue[Json | None] = asyncio.Queue()

        async def read() -> None:
            fields = body | await self._client.adapter_fields(lora_request) | {"stream": True}
            await self._client.stream(GENERATE_PATH, fields, updates.put_nowait)

        reading = self._streams[request_id] = asyncio.create_task(read())
        reading.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            output: RequestOutput | None = None  # It is made once the server has accepted `n`.
            while update := await updates.get():
                output = output or empty_output(request_id, body)
                before = [(len(choice.text), len(choice.token_ids)) for choice in output.outputs]
                add_update(output, update)
                if kind is RequestOutputKind.DELTA:
                    indices = [choice["index"] for choice in update["choices"]]
                    yield replace(output, outputs=[_since(output.outputs[i], *before[i]) for i in indices])
                elif kind is RequestOutputKind.CUMULATIVE or output.finished:
                    yield replace(output, outputs=[_since(choice, 0, 0) for choice in output.outputs])
            if not reading.cancelled():
                reading.result()
            elif not (output and output.finished):
                yield _aborted(output or empty_output(request_id, body), kind)
        finally:
            reading.cancel()
            del self._streams[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each of these streams ends with an output whose `finish_reason` is "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if reading := self._streams.get(each):
                reading.cancel()

    async def update_weights(self, folder: str | os.PathLike[str]) -> None:
        """Serve the weights in this folder from now on. If it is refused, the old ones stay."""
        await self._client.update_weights(folder)

    async def sleep(self, level: int = 1) -> None:
        """Free all the memory that the engines hold. Both levels do that."""
        await self._client.set_asleep(True, level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Load the newest weights again. Any `tags` wake the weights and the KV cache together."""
        await self._client.set_asleep(False)

    async def is_sleeping(self) -> bool:
        return bool((await self._client.call("/is_sleeping", method="GET"))["is_sleeping"])

    async def reset_prefix_cache(self) -> bool:
        """Let no later prompt find what is cached now."""
        return bool((await self._client.call("/reset_prefix_cache"))["success"])

    async def pause_generation(
        self, *, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
    ) -> None:
        """Requests in flight are aborted, finished or frozen. Only `keep` lets new ones wait; otherwise they fail."""
        await self._client.call(f"/pause?mode={mode}&clear_cache={clear_cache}")

    async def resume_generation(self) -> None:
        await self._client.call("/resume")

    async def is_paused(self) -> bool:
        return bool((await self._client.call("/is_paused", method="GET"))["is_paused"])


def _since(choice: CompletionOutput, characters: int, tokens: int) -> CompletionOutput:
    """A copy that later updates do not change, without the text and the tokens up to these counts."""
    logprobs = None if choice.logprobs is None else choice.logprobs[tokens:]
    return replace(choice, text=choice.text[characters:], token_ids=choice.token_ids[tokens:], logprobs=logprobs)


def _aborted(output: RequestOutput, kind: RequestOutputKind) -> RequestOutput:
    choices = output.outputs
    if kind is RequestOutputKind.DELTA:
        choices = [_since(each, len(each.text), len(each.token_ids)) for each in choices if not each.finished()]
    choices = [replace(choice, finish_reason=choice.finish_reason or "abort") for choice in choices]
    return replace(output, outputs=choices, finished=True)
