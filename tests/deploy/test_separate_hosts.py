"""The stack of docker-compose.yml, with no key or address given, and each replica on a host of its own."""

import asyncio
import json
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, pairwise

import pytest
import zmq

from baton_shared.links.connection import Connection
from baton_shared.messages.engine import FromEngine
from baton_shared.settings.links import LinkSettings
from tests.deploy.compose import Project, ready_workers
from tests.deploy.networks import Namespaces, open_network
from tests.deploy.tools import ROOT
from tests.support.faulty_stack import FaultyWorkers
from tests.support.stack import wait_for

GREEDY = {"temperature": 0, "ignore_eos": True}
STORY = GREEDY | {"prompt": "Once upon a time", "max_tokens": 30}


@pytest.fixture(scope="module")
def workers():
    with closing(FaultyWorkers()) as workers:
        yield workers


@pytest.fixture(scope="module")
def project(tiny_model, workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    dot_env = workers.variables | {
        "BATON_MODEL": str(tiny_model),
        "BATON_KEEP_ALIVE_INTERVAL": "0.2",
        "BATON_DISABLE_LOG_REQUESTS": "true",
    }
    with closing(open_network(folder)) as network:
        project = Project(network, folder, dot_env)
        yield project
        project.down()


@pytest.fixture
def stack(project):
    with project.network.joined():
        project.scale(engine=2, api=2, preprocess=1, detok=1)
        yield project


@pytest.fixture
def proxy(stack):
    if not isinstance(stack.network, Namespaces):
        pytest.skip("the proxy's own configuration needs network namespaces")
    stack.scale(proxy=1)
    return stack.containers("proxy")[0]


def streamed_text(events):
    *chunks, last = (line.removeprefix("data: ") for line in events.splitlines() if line.startswith("data: "))
    assert last == "[DONE]"
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


@contextmanager
def under_load(workers, servers, clients=4):
    """Streams follow each other throughout, and each must be the answer of an undisturbed stack."""
    expected, over = servers[0].json("/v1/completions", STORY)["choices"][0]["text"], threading.Event()

    def client(server):
        while True:
            status, events = server.ask("/v1/completions", STORY | {"stream": True})
            assert status == 200 and streamed_text(events) == expected, events[-500:]
            if over.is_set():
                return

    with ThreadPoolExecutor(clients) as threads, workers.slowed():
        running = [threads.submit(client, server) for server, _ in zip(cycle(servers), range(clients))]
        try:
            yield
        finally:
            over.set()
        for each in running:
            each.result()


def own_entry(api):
    return api.json("/status")["replicas"][0]


def tokens_read(api, engine):
    return ready_workers(api).get(engine.address, {}).get("prefix_queries", 0)


def words(seed, count):
    return " ".join(random.Random(seed).choices(["red", "fox", "sea", "hill", "stone", "wind", "rain"], k=count))


def test_later_turns_of_a_conversation_come_from_the_cache_whichever_api_they_reach(stack):
    apis = stack.containers("api")

    def converse(number):
        messages, usages = [{"role": "system", "content": words("system", 20)}], []
        for turn in range(4):
            messages.append({"role": "user", "content": words(f"{number} {turn}", 50)})
            body = GREEDY | {"messages": messages, "max_tokens": 24}
            reply = apis[(number + turn) % 2].json("/v1/chat/completions", body)
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            usages.append(reply["usage"])
        return usages

    before = [tokens_read(apis[0], engine) for engine in stack.containers("engine")]
    with ThreadPoolExecutor(16) as threads:
        conversations = list(threads.map(converse, range(16)))
    sent_before = cached = 0
    for usages in conversations:
        for earlier, later in pairwise(usages):
            sent_before += earlier["prompt_tokens"]
            cached += min(earlier["prompt_tokens"], later["prompt_tokens_details"]["cached_tokens"])
    print(f"{cached / sent_before:.1%} came from the cache")
    assert cached >= 0.9 * sent_before
    assert all(tokens_read(apis[0], e) > count for e, count in zip(stack.containers("engine"), before, strict=True))


def test_one_hot_prefix_keeps_both_engines_working(stack):
    apis, engines = stack.containers("api"), stack.containers("engine")

    def ask(number):
        body = GREEDY | {"prompt": f"{words('hot', 300)} {words(number, 10)}", "max_tokens": 200}
        apis[number % 2].json("/v1/completions", body)

    ask(-1)  # Now one engine has the prefix, and the other has not.
    before = [tokens_read(apis[0], engine) for engine in engines]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, range(48)))
    shares = [tokens_read(apis[0], engine) - count for engine, count in zip(engines, before, strict=True)]
    print(f"the engines read {shares} tokens")
    assert min(shares) >= 0.1 * sum(shares)


@pytest.fixture
def own_zmq_context(stack, monkeypatch):
    """A context's threads stay in the network where they began, so the process's shared one must not be used here."""
    context = zmq.Context()
    monkeypatch.setattr(zmq.Context, "instance", lambda: context)
    yield
    context.destroy(linger=0)


@pytest.mark.usefixtures("own_zmq_context")
@pytest.mark.parametrize("key", [None, "not the stack's key, though long enough"])
async def test_a_peer_without_the_generated_key_gets_nothing_from_a_worker(stack, key):
    heard, lost = [], asyncio.get_running_loop().create_future()
    address = f"tcp://{stack.containers('engine')[0].address}:7200"
    Connection(address, FromEngine, LinkSettings(cluster_key=key), lambda *said: heard.append(said), lost.set_result)
    assert "nothing listens" not in await lost
    assert not heard


def test_every_metric_that_the_dashboard_and_the_autoscalers_read_is_served(stack):
    assert stack.containers("api")[0].ask("/v1/completions", STORY | {"max_tokens": -2})[0] == 400
    stack.containers("api")[0].json("/v1/completions", STORY | {"max_tokens": 2})
    served = "".join(each.ask("/metrics")[1] for name in ("api", "engine") for each in stack.containers(name))
    files = [ROOT / "deploy/monitoring/dashboard.json", *ROOT.glob("deploy/kubernetes/base/*.yaml")]
    read = {name for file in files for name in re.findall(r"(?:vllm:|baton:|baton_|process_)\w+", file.read_text())}
    assert len(read) > 15 and not {name for name in read if not re.search(rf"^{name}[ {{]", served, re.MULTILINE)}


@contextmanager
def engines_paused(stack):
    for engine in stack.containers("engine"):
        engine.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for engine in stack.containers("engine"):
            engine.process.send_signal(signal.SIGCONT)


def test_the_proxy_passes_on_a_few_bytes_of_a_stream_that_cannot_end_yet(stack, proxy):
    with engines_paused(stack):
        connection = proxy.send("/v1/completions", STORY | {"stream": True})
        response = connection.getresponse()
        assert response.readline() == b": keep-alive\n"
    with closing(connection):
        assert streamed_text(response.read().decode()) == proxy.json("/v1/completions", STORY)["choices"][0]["text"]


def test_a_client_that_leaves_the_proxy_ends_its_request(stack, proxy):
    def in_flight():
        return sum(own_entry(api)["pending"] for api in stack.containers("api"))

    with engines_paused(stack):
        with closing(proxy.send("/v1/completions", STORY)):
            wait_for(in_flight, "the request to arrive")
        wait_for(lambda: not in_flight(), "the request to end")


def test_the_proxy_does_not_cap_a_body(proxy):
    body = json.dumps(STORY | {"max_tokens": 1}) + " " * (20 << 20)
    with closing(proxy.send("/live")) as connection:
        connection.getresponse().read()
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        assert connection.getresponse().status == 200


def test_the_proxy_loses_no_request_as_apis_come_and_go(stack, workers, proxy):
    with under_load(workers, [proxy]):
        old, new = stack.containers("api"), stack.start("api")
        wait_for(lambda: new.is_healthy() and own_entry(new)["generated_tokens"], "the new API to get requests")
        stack.stop(*old)
        before = own_entry(new)["generated_tokens"]
        wait_for(lambda: own_entry(new)["generated_tokens"] > before + 2 * STORY["max_tokens"], "more requests")


def test_no_request_is_lost_as_engines_are_added_removed_and_cut_off(stack, workers):
    apis, (leaving, silenced) = stack.containers("api"), stack.containers("engine")

    def resumes():
        return sum(own_entry(api)["resumes"] for api in apis)

    def wait_until_busy(engine):
        wait_for(lambda: ready_workers(apis[0])[engine.address]["running"], "a stream on the engine")

    with under_load(workers, apis):
        new = stack.start("engine")
        wait_for(new.is_healthy, "the new engine to be ready")
        ready_at = time.monotonic()
        wait_for(lambda: tokens_read(apis[0], new), "the new engine to take work", seconds=30)
        print(f"the new engine took work after {time.monotonic() - ready_at:.2f} s")

        wait_until_busy(leaving)
        stack.stop(leaving)
        wait_until_busy(silenced)
        before = resumes()
        stack.network.silence(silenced.address, silenced.process)
        wait_for(lambda: not any(silenced.address in ready_workers(api) for api in apis), "the APIs to notice")
        wait_for(lambda: resumes() > before, "its streams to resume")
    stack.remove(silenced)
