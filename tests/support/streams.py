"""Streams that a test can watch while it does things to the server."""

import asyncio
from dataclasses import dataclass, field


@dataclass
class Streamed:
    """Equal for two runs that gave the same answer."""

    texts: dict = field(default_factory=dict)  # by choice
    logprobs: dict = field(default_factory=dict)
    finish_reasons: dict = field(default_factory=dict)
    usage: tuple | None = None
    chunks: int = field(default=0, compare=False)


class Streams:
    """Starts a streamed chat for each of `requests`, which are keyword arguments; await it for their results."""

    def __init__(self, stack, requests):
        self.results = [Streamed() for _ in requests]
        self._client = stack.async_client()
        reads = (self._read(stack.model, *pair) for pair in zip(requests, self.results, strict=True))
        self._done = asyncio.gather(*reads, return_exceptions=True)

    async def _read(self, model, request, result):
        options = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        async for chunk in await self._client.chat.completions.create(**options, **request):
            result.chunks += 1
            if chunk.usage:
                result.usage = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
            for choice in chunk.choices:
                result.texts[choice.index] = result.texts.get(choice.index, "") + (choice.delta.content or "")
                if choice.logprobs:
                    result.logprobs.setdefault(choice.index, []).extend(x.logprob for x in choice.logprobs.content)
                if choice.finish_reason:
                    assert choice.index not in result.finish_reasons
                    result.finish_reasons[choice.index] = choice.finish_reason
        return result

    async def flow(self, chunks=2):
        """Wait until every stream has had that many more chunks or has ended. Some must still be running."""
        targets = [result.chunks + chunks for result in self.results]
        while any(x.chunks < target and not x.usage for x, target in zip(self.results, targets, strict=True)):
            assert not self._done.done(), self._done.result()
            await asyncio.sleep(0.005)
        assert not all(result.usage for result in self.results), "the streams were too short to disturb"

    def __await__(self):
        """A stream that failed gives its exception."""
        return self._finish().__await__()

    async def _finish(self):
        async with self._client:
            return await self._done


def chat(text, max_tokens, seed, **fields):
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": max_tokens, "seed": seed, "extra_body": {"ignore_eos": True}} | fields
