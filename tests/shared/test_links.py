"""The links between an API and its workers: order, keys, and sessions that end."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
import zmq

from baton_shared.errors import StartupError
from baton_shared.links.connection import Connection
from baton_shared.links.listener import Listener
from baton_shared.links.security import find_cluster_key
from baton_shared.links.sockets import CHUNK_BYTES
from baton_shared.links.tensors import attach, detach
from baton_shared.messages.detok import FromDetok, ToDetok
from baton_shared.messages.session import Cancel, Failure, Hello, Isolating, Report
from baton_shared.model.folder import open_model
from baton_shared.settings.links import LinkSettings, WorkerSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.worker import Worker
from tests.api.stand_ins import until
from tests.support.ports import free_port

KEY = "a secret that is long enough"


class Echo:
    """Answers each id of a Cancel, with the frames that it came with."""

    pending = 0

    def __init__(self, worker):
        self.worker, self.sessions, self.ended = worker, [], threading.Event()

    def on_session_start(self, session):
        self.sessions.append(session)

    def on_message(self, session, message, frames):
        for number in message.ids:
            self.worker.send(session, Failure(number, "echo"), frames)

    def on_session_end(self, session):
        self.ended.set()


class Peer:
    def __init__(self, address, key=None, **links):
        self.heard = asyncio.Queue()
        self.lost = asyncio.get_running_loop().create_future()
        self.link = Connection(
            address, FromDetok, LinkSettings(cluster_key=key, **links), self._hear, self.lost.set_result
        )

    def _hear(self, message, frames):
        self.heard.put_nowait((message, frames))

    async def next(self, kind):
        while True:
            message, frames = await asyncio.wait_for(self.heard.get(), 20)
            if isinstance(message, kind):
                return message, frames


@pytest.fixture
def start(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    @contextmanager
    def start(key=None, **links):
        address = f"tcp://127.0.0.1:{free_port()}"
        settings = WorkerSettings(listen=address, probe_port=free_port())
        model = open_model(ModelSettings(str(tmp_path)))
        echo = Echo(Worker("detok", ToDetok, model, settings, LinkSettings(cluster_key=key, **links)))
        with echo.worker.serving(echo, owns_process=False):
            echo.worker.ready()
            yield address, echo

    return start


@pytest.mark.parametrize("key", [None, KEY])
async def test_a_burst_of_messages_arrives_whole_and_in_order(start, key):
    with start(key) as (address, _):
        peer = Peer(address, key)
        assert (await peer.next(Hello))[0].service == "detok"
        peer.link.send(Cancel(list(range(20_000))))
        assert [(await peer.next(Failure))[0].id for _ in range(20_000)] == list(range(20_000))
    assert "lost" in await peer.lost


async def test_a_strided_array_crosses_a_link_unchanged(start):
    array, frames = np.arange(600_000, dtype=np.int32).reshape(600, 1000).T[::2], []
    ref = attach(frames, array)
    with start() as (address, _):
        peer = Peer(address)
        peer.link.send(Cancel([1]), frames)
        assert np.array_equal(detach((await peer.next(Failure))[1], ref), array)
        peer.link.close()


async def test_frames_of_any_size_cross_a_link_whole(start):
    sizes = (0, CHUNK_BYTES - 1, CHUNK_BYTES, 0, CHUNK_BYTES + 1, 3 * CHUNK_BYTES, 5)
    frames = [random.Random(size).randbytes(size) for size in sizes]
    with start(KEY) as (address, echo):
        peer = Peer(address, KEY)
        peer.link.send(Cancel([1]), frames)
        assert (await peer.next(Failure))[1] == frames
        echo.worker.send(echo.sessions[0], Failure(2, "x" * 3 * CHUNK_BYTES))
        assert await peer.next(Failure) == (Failure(2, "x" * 3 * CHUNK_BYTES), [])
        peer.link.close()


@pytest.mark.full
async def test_a_frame_that_takes_longer_than_the_silence_limit_does_not_end_the_session(start):
    async def forward(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await asyncio.sleep(len(data) / 4e6)

    async def slow_link(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    frame = bytes(20 << 20)  # takes five seconds each way
    with start(silence_timeout=3) as (address, _):
        async with await asyncio.start_server(slow_link, "127.0.0.1", 0) as proxy:
            peer = Peer(f"tcp://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", silence_timeout=3)
            await peer.next(Hello)
            peer.link.send(Cancel([1]), [frame])
            assert (await peer.next(Failure))[1] == [frame] and not peer.lost.done()
            peer.link.close()


@pytest.mark.parametrize("key", [None, "another secret, long enough too"])
async def test_a_peer_with_a_wrong_key_or_none_gets_nothing_and_is_logged_once(start, key, caplog):
    with start(KEY) as (address, echo):
        for _ in range(3):
            peer = Peer(address, key)
            await peer.lost
            assert peer.heard.empty() and not echo.sessions
        await until(lambda: caplog.records)
    assert caplog.text.count("Refused a handshake") == 1


async def test_a_malformed_frame_ends_one_session_only(start):
    with start() as (address, _):
        peer = Peer(address)
        with zmq.Context() as context, context.socket(zmq.DEALER) as other:
            other.connect(address)
            for junk in (b"", b"\xc1\xff", b"\x91" * 100_000, b"\x81\xa4type\xa4Nope"):
                other.send(junk)
                assert other.poll(20_000) and b"Goodbye" in other.recv()
        peer.link.send(Cancel([7]))
        assert (await peer.next(Failure))[0].id == 7
        peer.link.close()


async def test_a_worker_drops_the_work_of_an_api_that_left(start):
    with start() as (address, echo):
        peer = Peer(address)
        await peer.next(Report)
        peer.link.close()
        assert await asyncio.to_thread(echo.ended.wait, 20)


async def test_isolated_work_starts_only_after_the_api_has_heard_of_it(start):
    with start() as (address, echo):
        peer = Peer(address)
        await peer.next(Report)

        def work():
            with echo.worker.isolating(echo.sessions[0], 5):
                return [message for message, _ in peer.heard._queue if isinstance(message, Isolating)]

        assert await asyncio.to_thread(work) == [Isolating(5)]
        peer.link.close()


async def test_an_address_where_nothing_listens_is_reported(tmp_path):
    for address in (f"ipc://{tmp_path}/none", f"tcp://127.0.0.1:{free_port()}"):
        assert await Peer(address).lost == "nothing listens there"


def test_a_worker_refuses_to_listen_beyond_loopback_without_a_key():
    with pytest.raises(StartupError, match="BATON_CLUSTER_KEY"):
        Listener("tcp://0.0.0.0:7300", LinkSettings(), private_network=False)


def test_services_that_start_together_share_one_new_private_key(tmp_path, caplog):
    file = tmp_path / "cluster.key"
    with ThreadPoolExecutor(16) as threads:
        keys = set(threads.map(find_cluster_key, [LinkSettings(cluster_key_file=str(file))] * 16))
    assert keys == {file.read_text().strip()} and len(keys.pop()) == 64
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("*key")] == [0o600]
    assert caplog.text.count(f"no cluster key in {file}") == 1
    assert find_cluster_key(LinkSettings(cluster_key=KEY, cluster_key_file=str(file))) == KEY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_gives_the_same_key_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "key").write_text(f"{KEY}\r\n", encoding)
    assert find_cluster_key(LinkSettings(cluster_key_file=str(tmp_path / "key"))) == KEY


@pytest.mark.parametrize(("name", "reason"), [("empty", "at least 16"), ("no/folder", "neither read nor made")])
def test_a_key_file_that_gives_no_key_stops_the_start(tmp_path, name, reason):
    (tmp_path / "empty").touch()
    with pytest.raises(StartupError, match=reason):
        Listener("tcp://127.0.0.1:7300", LinkSettings(cluster_key_file=str(tmp_path / name)), private_network=False)


async def test_an_acknowledgement_that_comes_late_is_not_taken_for_the_next(start, monkeypatch):
    with start() as (address, echo):
        peer = Peer(address)
        await peer.next(Report)

        def work():
            with echo.worker.isolating(echo.sessions[0], 5):
                return [message.id for message, _ in peer.heard._queue if isinstance(message, Isolating)]

        with monkeypatch.context() as patch:
            patch.setattr("baton_shared.worker.worker.ACK_SECONDS", 0.01)
            assert work() == []  # It blocks this loop, as a pause of the API would.
        await until(lambda: sum(isinstance(message, Isolating) for message, _ in peer.heard._queue) == 2)
        peer.link.send(Cancel([1]))
        await until(lambda: any(isinstance(message, Failure) for message, _ in peer.heard._queue))
        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            wait([working], timeout=0.2)  # A second pause, in which the work must not start.
            assert await asyncio.wrap_future(working) == [5, None, 5]
        peer.link.close()
