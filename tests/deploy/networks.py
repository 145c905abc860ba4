"""Gives test processes addresses of their own, and names that resolve to several of them."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.deploy.name_server import serve_names
from tests.deploy.tools import find
from tests.support.stack import BATON

CLONE_NEWNET = 0x40000000
GATEWAY = "10.77.0.1"
WITH_RESOLVER = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'  # in a mount namespace that only this host sees
WITH_NAMES_FROM_A_FILE = """
import json, pathlib, sys
from baton_api.replicas import discovery
from baton_cli.main import main
names = pathlib.Path(sys.argv.pop(1))
async def resolve(host):
    return json.loads(names.read_text()).get(host, [])
discovery.resolve = resolve
main()
"""


def open_network(folder):
    if all(map(find, ("ip", "nsenter", "unshare"))):
        trial = [find("unshare"), "--net", "--mount", find("ip"), "link", "add", "switch", "type", "bridge"]
        if subprocess.run(trial, capture_output=True).returncode == 0:
            return Namespaces(folder)
    return LoopbackAddresses(folder)


class Namespaces:
    """Each host is a network namespace on one bridge, which is in a namespace too: nothing leads in or out."""

    def __init__(self, folder):
        self.names = {}
        self.baton = BATON
        self._cleanup, self._holders, self._numbers = ExitStack(), {}, count(2)
        self._resolver = folder / "resolv.conf"
        self._resolver.write_text(f"nameserver {GATEWAY}\n")
        self._hold(GATEWAY)
        self._ip(GATEWAY, "link add switch type bridge", f"address add {GATEWAY}/24 dev switch", "link set switch up")
        with self.joined():
            server = serve_names(GATEWAY, self.names)
        self._cleanup.callback(server.server_close)
        self._cleanup.callback(server.shutdown)

    def add_host(self):
        number = next(self._numbers)
        address, cable = f"10.77.0.{number}", f"cable{number}"
        pid = self._hold(address)
        self._ip(
            GATEWAY, f"link add {cable} type veth peer name eth0 netns {pid}", f"link set {cable} master switch up"
        )
        self._ip(address, f"address add {address}/24 dev eth0", "link set eth0 up")
        return address

    def on_host(self, address, command, variables):
        private_mounts = [find("unshare"), "--mount", "--propagation", "private"]
        return [*self._enter(address), *private_mounts, "sh", "-c", WITH_RESOLVER, self._resolver, *command], variables

    def publish(self, names):
        self.names.update(names)

    def silence(self, address, process):
        """Pull its cable: the process runs on, and no peer is told anything."""
        self._ip(GATEWAY, f"link set cable{address.rpartition('.')[2]} nomaster")

    @contextmanager
    def joined(self):
        """The calling thread, and those that it starts, reach the hosts and nothing else."""
        bridge = Path(f"/proc/{self._holders[GATEWAY]}/ns/net")
        with Path("/proc/thread-self/ns/net").open() as home, bridge.open() as away:
            _move_thread(away)
            try:
                yield
            finally:
                _move_thread(home)

    def close(self):
        self._cleanup.close()

    def _hold(self, address):
        """A namespace lasts as long as a process in it, and this one ends with the tests, however they end."""
        command = [find("unshare"), "--net", "sh", "-c", "echo; exec cat"]
        holder = self._cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        self._holders[address] = holder.pid
        self._ip(address, "link set lo up")
        return holder.pid

    def _enter(self, address):
        return [find("nsenter"), f"--net=/proc/{self._holders[address]}/ns/net"]

    def _ip(self, address, *lines):
        subprocess.run([*self._enter(address), find("ip"), "-batch", "-"], input="\n".join(lines).encode(), check=True)


def _move_thread(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


class LoopbackAddresses:
    """For a user who may not make namespaces. The APIs look names up in a file."""

    def __init__(self, folder):
        self._prefix, self._numbers = f"127.77.{os.getpid() % 256}", count(2)
        self._names = folder / "names.json"
        self.baton = [sys.executable, "-c", WITH_NAMES_FROM_A_FILE, self._names]
        self.publish({})
        try:
            socket.create_server((f"{self._prefix}.1", 0)).close()
        except OSError:
            pytest.skip("this machine has neither network namespaces nor more than one loopback address")

    def add_host(self):
        return f"{self._prefix}.{next(self._numbers)}"

    def on_host(self, address, command, variables):
        return command, {name: value.replace("0.0.0.0", address) for name, value in variables.items()}

    def publish(self, names):
        draft = self._names.with_suffix(".new")
        draft.write_text(json.dumps(names))
        draft.replace(self._names)

    def silence(self, address, process):
        process.send_signal(signal.SIGSTOP)

    def joined(self):
        return ExitStack()

    def close(self):
        """Nothing was set up."""
