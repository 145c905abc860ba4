"""A group of ranks is one replica: it ends as a whole, restarts as a whole, and its streams go on."""

import asyncio
import signal
import subprocess
import time
from ipaddress import ip_address

import psutil
import pytest

from tests.support.faults.sitecustomize import HANGS_A_FOLLOWER_ONCE
from tests.support.faulty_stack import FaultyStack
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import data_url, image_part, photo, saved
from tests.support.ranks import STORIES, engine_process, ranks_of, wait_until_ready
from tests.support.stack import BATON, Stack, clean_environment, have_ended, wait_for
from tests.support.streams import Streams, chat

STALL_SECONDS = 8


@pytest.fixture(scope="module")
def stack(tiny_model):
    # A cluster's usual settings must not draw one host's group off loopback.
    env = {"GLOO_SOCKET_IFNAME": "no-such-interface"}
    with FaultyStack(tiny_model, "--num-shard", 2, "--stall-timeout", STALL_SECONDS, env=env) as stack:
        yield stack


@pytest.fixture(scope="module")
def undisturbed(stack):
    async def run():
        return await Streams(stack, STORIES)

    return asyncio.run(run())


def test_a_group_is_one_engine_that_listens_only_on_loopback(stack):
    ranks = ranks_of(stack)
    listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert len(ranks) == 2 and len(listening) >= 3
    assert all(ip_address(address).is_loopback for address in listening)


@pytest.mark.parametrize(
    ("rank", "number"),
    [
        (1, signal.SIGKILL),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.full),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param(1, signal.SIGTERM, marks=pytest.mark.full),
    ],
)
async def test_streams_outlive_one_rank_unchanged_and_no_rank_is_left(stack, undisturbed, rank, number):
    ranks, resumes = ranks_of(stack), stack.resumes
    with stack.slowed():
        streams = Streams(stack, STORIES)
        await streams.flow()
        ranks[rank].send_signal(number)
    assert await streams == undisturbed
    assert stack.resumes > resumes or number == signal.SIGTERM
    wait_for(lambda: have_ended(ranks), "the old ranks to end")
    assert "Traceback" not in stack.log


@pytest.mark.full
async def test_a_stream_outlives_a_rank_that_hangs(stack):
    ranks, request = ranks_of(stack), [chat("Hang on.", 100, HANGS_A_FOLLOWER_ONCE)]
    disturbed = await Streams(stack, request)
    assert have_ended(ranks) and disturbed == await Streams(stack, request)


@pytest.mark.full
def test_an_idle_group_neither_times_out_nor_spins(stack):
    ranks = ranks_of(stack)
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(STALL_SECONDS + 2)
    assert ranks_of(stack) == ranks
    assert all(sum(rank.cpu_times()[:2]) - used < 1 for rank, used in zip(ranks, before, strict=True))


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.full)])
def test_with_no_supervisor_no_rank_outlives_the_leader(tiny_model, number):
    with engine_process(tiny_model, "-pp", 2) as engine:
        wait_until_ready(engine)
        ranks = [psutil.Process(engine.pid), *psutil.Process(engine.pid).children()]
        if number == signal.SIGKILL and psutil.LINUX:
            ranks[1].suspend()  # so that it cannot leave by itself
        ranks[0].send_signal(number)
        wait_for(lambda: have_ended(ranks), "both ranks to end")


def test_a_size_that_does_not_divide_the_model_is_refused_once_with_those_that_do(tiny_model):
    command = [*BATON, "engine", tiny_model, "-tp", "3", "--listen", f"ipc://{tiny_model}/refused"]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 78
    [line] = result.stderr.splitlines()
    assert line.startswith("baton: --tensor-parallel-size 3 does not divide") and "1, 2, 4." in line


@pytest.mark.full
def test_mllama_answers_about_a_picture_on_eight_ranks_as_on_one(tmp_path):
    model = tiny_media_checkpoint(tmp_path, "mllama")
    messages = [
        {"role": "user", "content": [image_part(data_url(saved(photo(60, 40)))), {"type": "text", "text": "?"}]}
    ]
    answers = []
    for size in (1, 8):
        with Stack(model, "--tensor-parallel-size", size) as stack:
            assert len(ranks_of(stack)) == size
            options = {"max_tokens": 6, "temperature": 0, "logprobs": True}
            answers.append(stack.client().chat.completions.create(model=stack.model, messages=messages, **options))
    one, eight = (answer.choices[0].logprobs.content for answer in answers)
    assert [x.token for x in eight] == [x.token for x in one] and len(one) > 1
    assert [x.logprob for x in eight] == pytest.approx([x.logprob for x in one], abs=1e-3)
