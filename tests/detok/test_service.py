"""A real detok worker, with no API before it."""

from baton_shared.messages.detok import Detokenize, Job, TextOptions
from baton_shared.messages.session import Isolating
from tests.support.lone_worker import lone_worker
from tests.support.tokenizer_folders import smollm_path, tokenizer_of


async def test_the_worker_answers_small_large_and_isolated_calls_without_torch():
    ids = tokenizer_of(smollm_path()).encode("one, two", False)
    job = Job(TextOptions(), ids, final=True)
    async with lone_worker("detok", smollm_path()) as worker:
        good, bad = (await worker.ask(Detokenize(1, [job, Job(TextOptions(), ids, state=b"\xc1")]))).results
        assert [delta.text for delta in good.deltas] == ["one", ",", " two"] and not good.error
        assert bad.error

        assert (await worker.ask(Detokenize(2, [job] * 5000))).results == [good] * 5000

        assert await worker.ask(Detokenize(3, [job], isolate=True)) == Isolating(3)
        assert await worker.next() == Isolating(None)
        assert (await worker.next()).results == [good]
