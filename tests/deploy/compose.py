"""Does what Compose would with docker-compose.yml: each replica gets its command, environment, volumes and address."""

import json
import re
import subprocess
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import yaml

from tests.deploy.tools import ROOT, need
from tests.support.stack import PATIENCE, clean_environment, wait_for

VARIABLE = re.compile(r"\$\{(\w+):-([^{}]*)\}")


def read_compose_file(variables):
    """As in Compose, a variable's value stays text, though YAML would read `off` as false."""
    text = json.dumps(yaml.safe_load((ROOT / "docker-compose.yml").read_text()))
    while VARIABLE.search(text):
        text = VARIABLE.sub(lambda match: json.dumps(variables.get(match[1], ""))[1:-1] or match[2], text)
    return json.loads(text)


@dataclass
class Container:
    service: str
    address: str
    port: int  # that its health check asks
    process: subprocess.Popen
    log: Path

    def send(self, path, body=None):
        connection = HTTPConnection(self.address, self.port, timeout=PATIENCE)
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
        return connection

    def ask(self, path, body=None):
        """(status, text)."""
        connection = self.send(path, body)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def json(self, path, body=None):
        status, text = self.ask(path, body)
        assert status == 200, text
        return json.loads(text)

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.ask("/health")[0] == 200
        except OSError:
            return False


class Project:
    def __init__(self, network, folder, dot_env):
        self.network = network
        self.services = read_compose_file(dot_env)["services"]
        self._folder, self._dot_env = folder, {"BATON_RESPONSE_STORE": "off"} | dot_env  # No store is started.
        self._listed, self._started = [], []

    def containers(self, service):
        return [container for container in self._listed if container.service == service]

    def start(self, service, **more):
        """`more` adds to .env for this one container."""
        dot_env, address = self._dot_env | more, self.network.add_host()
        declared = read_compose_file(dot_env)["services"][service]
        variables = dot_env | {k: v for k, v in declared.get("environment", {}).items() if v is not None}
        port = 8000 if service == "proxy" else int(declared["healthcheck"]["test"][-1])
        command, variables = self.command(service, declared, variables, address)
        command, variables = self.network.on_host(address, command, variables)
        log = self._folder / f"{service}-{address}.log"
        with log.open("w") as output:
            process = subprocess.Popen(command, env=clean_environment(**variables), stdout=output, stderr=output)
        self._started.append(container := Container(service, address, port, process, log))
        self._list([*self._listed, container])
        return container

    def command(self, service, declared, variables, address):
        """The command and the variables that run a service from this checkout. Folders stand in for its volumes."""
        mounts = dict(reversed(volume.split(":")[:2]) for volume in declared["volumes"])
        for target, source in mounts.items():
            if not source.startswith((".", "/")):
                (volume := self._folder / source).mkdir(exist_ok=True)
                variables = {name: re.sub(f"^{target}", str(volume), value) for name, value in variables.items()}
        if service == "proxy":
            return [need("haproxy"), "-db", "-f", self._proxy_configuration(address, mounts)], variables
        return [*self.network.baton, *declared["command"]], variables

    def scale(self, **counts):
        """Add replicas up to these counts, and wait until every API has every worker."""
        for service, wanted in counts.items():
            for _ in range(wanted - len(self.containers(service))):
                self.start(service)
        workers = {each.address for each in self._listed if each.service not in ("api", "proxy")}
        wait_for(lambda: all(container.is_healthy() for container in self._listed), "every container's health")
        for api in self.containers("api"):
            wait_for(lambda api=api: workers == set(ready_workers(api)), "the API to find every worker")

    def stop(self, *containers):
        """As Docker does it: all at once, and the name stands for a container until it has ended."""
        for container in containers:
            container.process.terminate()
        for container in containers:
            assert container.process.wait(PATIENCE) == 0, container.log.read_text()
            self.remove(container)

    def remove(self, container):
        container.process.kill()
        container.process.wait()
        self._list([each for each in self._listed if each is not container])

    def down(self):
        for container in self._started:
            self.remove(container)
            print(f"--- {container.log.name}\n{container.log.read_text()[-3000:]}")  # shown if a test fails

    def _proxy_configuration(self, address, mounts):
        """A folder of links stands for the container's /etc/baton."""
        (folder := self._folder / f"proxy-{address}").mkdir()
        for target, source in mounts.items():
            (folder / Path(target).name).symlink_to(ROOT / source)
        (file := folder / "own.cfg").write_text((folder / "haproxy.cfg").read_text().replace("/etc/baton", str(folder)))
        return file

    def _list(self, containers):
        self._listed = containers
        self.network.publish({name: [each.address for each in self.containers(name)] for name in self.services})


def assert_answers_chats(api):
    wait_for(api.is_healthy, "the API's health")
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    assert api.json("/v1/chat/completions", body | {"ignore_eos": True})["usage"]["completion_tokens"] == 8
    reply = api.json("/v1/chat/completions", body | {"response_format": {"type": "json_object"}})
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


def ready_workers(api):
    """Their entries in /status, by address."""
    workers = (entry for entry in api.json("/status")["replicas"][1:] if entry["state"] == "ready")
    return {entry["name"].partition(":")[0]: entry for entry in workers}
