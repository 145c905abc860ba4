"""A group spans hosts, by its own flags or under torchrun."""

import signal
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.deploy.networks import Namespaces, open_network
from tests.support.ports import free_port
from tests.support.ranks import STORIES, engine_process, ranks_of, wait_until_ready
from tests.support.stack import BATON, PATIENCE, Stack, have_ended, wait_for
from tests.support.streams import Streams


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dtype", "float16"], "Rank 1 has --dtype float16, but rank 0 has auto."),
        (["--device", "nonsense"], "--device cannot be 'nonsense'"),
    ],
)
def test_what_one_host_refuses_comes_out_on_both_as_one_sentence(tiny_model, flags, words):
    group = ["-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        engine_process(tiny_model, *group, "--node-rank", 1, *flags) as second,
        engine_process(tiny_model, *group) as first,
    ):
        for host in (first, second):
            assert host.wait(PATIENCE) == 78
            assert host.log().splitlines()[-1].startswith(f"baton: {words}") and "Traceback" not in host.log()


@pytest.mark.full
@pytest.mark.parametrize("nodes", [1, 2])
def test_under_torchrun_the_group_gets_ready_and_ends_as_a_whole(tiny_model, nodes):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", nodes, "--nproc-per-node", 2 // nodes]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--no-python"]
    flags = "-tp", 2, "--master-port", free_port()
    with ExitStack() as running:
        agents = [
            running.enter_context(engine_process(tiny_model, *flags, baton=[*torchrun, "--node-rank", n, "--", *BATON]))
            for n in range(nodes)
        ]
        wait_until_ready(agents[0])  # which a group is only once it has generated tokens
        ranks = [rank for agent in agents for rank in psutil.Process(agent.pid).children(recursive=True)]
        assert len(ranks) == 2
        ranks[1].kill()
        assert all(agent.wait(PATIENCE) != 0 for agent in agents) and have_ended(ranks)


@pytest.mark.full
async def test_a_group_serves_across_two_namespaces_and_outlives_a_rank_of_the_second(tiny_model, tmp_path):
    with closing(open_network(tmp_path)) as network:
        if not isinstance(network, Namespaces):
            pytest.skip("this user may not make network namespaces")
        hosts = network.add_host(), network.add_host()
        network.publish({"first": [hosts[0]]})
        group = ["-tp", 2, "-pp", 2, "--nnodes", 2, "--master-addr", "first"]
        key = {"BATON_CLUSTER_KEY": "a secret that both hosts have"}
        with network.joined():
            first, second = (
                Stack(tiny_model, *group, "--node-rank", node, "--host", host, env=key, host=host, baton=baton)
                for node, host in enumerate(hosts)
                for baton in [network.on_host(host, BATON, {})[0]]
            )
            try:
                first.wait_until_healthy()
                undisturbed = await Streams(first, STORIES)
                assert all(result.usage[1] == 200 for result in undisturbed)

                ranks, streams = [*ranks_of(first), *second.children()], Streams(first, STORIES)
                assert len(ranks) == 4
                await streams.flow()
                ranks[-1].send_signal(signal.SIGKILL)
                assert await streams == undisturbed
                wait_for(lambda: have_ended(ranks), "the old ranks to end")

                ranks = [*ranks_of(first), *second.children()]
                network.silence(hosts[1], None)
                wait_for(lambda: have_ended(ranks), "both halves of a group that is cut in two to end")
            finally:
                second.stop()
                first.stop()
