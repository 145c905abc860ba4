"""A burst of long prompts, far beyond what the KV pool holds."""

import asyncio
import random

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.stack import Stack


@pytest.mark.parametrize(("inputs", "outputs"), [(400, 100), pytest.param(2000, 500, marks=pytest.mark.full)])
async def test_64_long_requests_on_a_pool_for_8_finish_with_their_solo_answers(tmp_path, inputs, outputs):
    model = tiny_checkpoint(tmp_path, max_position_embeddings=4096)
    prompts = [random.Random(number).choices(range(3, 300), k=inputs) for number in range(64)]
    with Stack(model, "--kv-cache-tokens", 8 * (inputs + outputs + 12)) as stack:
        async with stack.async_client() as client:

            async def complete(number):
                answer = await client.completions.create(
                    model=stack.model,
                    prompt=prompts[number],
                    max_tokens=outputs,
                    seed=number,
                    extra_body={"ignore_eos": True},
                )
                return answer.choices[0].text, answer.usage.completion_tokens

            burst, health = asyncio.gather(*map(complete, range(64))), []
            while not burst.done():
                health.append((await asyncio.to_thread(stack.request, "/health"))[0])
                await asyncio.sleep(0.1)
            assert set(health) == {200} and stack.replicas("engine")[0]["preemptions"] > 0
            assert burst.result()[::9] == [await complete(number) for number in range(0, 64, 9)]
            assert {tokens for _, tokens in burst.result()} == {outputs}
