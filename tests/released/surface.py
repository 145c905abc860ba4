"""Runs the four services as compose would, and reads the names that they offer from the outside."""

import re
import subprocess
from contextlib import ExitStack, contextmanager

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.compose import Container
from tests.deploy.tools import ROOT
from tests.support.ports import free_port
from tests.support.stack import BATON, PATIENCE, clean_environment, wait_for

RECORDED_FOLDER = "/recorded"  # In a stored file, this stands for the folder that holds the model and the adapter.


def baton(*arguments, **variables):
    command, environment = [*BATON, *map(str, arguments)], clean_environment(**variables)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)


@contextmanager
def running_services(folder):
    """Yields each by name. The workers read or make `folder`'s key file, and the API is told the key that it holds."""
    key_file, services, addresses = folder / "cluster-key", {}, []
    (template := folder / "template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    with ExitStack() as cleanup:

        def start(service, port, *flags, **variables):
            log = folder / f"{service}.log"
            with log.open("w") as output:
                command = [*BATON, service, folder / "model", *map(str, flags)]
                process = subprocess.Popen(command, env=clean_environment(**variables), stdout=output, stderr=output)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            services[service] = Container(service, "127.0.0.1", port, process, log)

        for service in ("engine", "preprocess", "detok"):
            address, port = f"tcp://127.0.0.1:{free_port()}", free_port()
            flags = ["--listen", address, "--probe-port", port, "--cluster-key-file", key_file]
            start(service, port, *flags, BATON_CHAT_TEMPLATE=str(template))
            addresses += [f"--{service}-addresses", address]
        wait_for(services["detok"].is_healthy, "detok")
        port, adapters = free_port(), ["--allow-runtime-lora", "--lora-registry", folder / "lora-registry"]
        store = ["--response-store", folder / "responses.sqlite", "--response-store-days", 36500]
        start(
            "api", port, "--port", port, *addresses, *adapters, *store, BATON_CLUSTER_KEY=key_file.read_text().strip()
        )
        wait_for(lambda: all(each.is_healthy() for each in services.values()), "every service")
        yield services


def request_fields(api):
    """By route, the fields of its JSON body. A nested one is named as in `messages[].role`."""
    description = api.json("/openapi.json")
    schemas = description["components"]["schemas"]

    def fields(schema, path, outer):
        if reference := schema.get("$ref"):
            if outer.count(reference) < 2:  # A type may hold itself, as a content block does.
                yield from fields(schemas[reference.split("/")[-1]], path, [*outer, reference])
            return
        for option in [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]:
            yield from fields(option, path, outer)
        if schema.get("items"):
            yield from fields(schema["items"], f"{path}[]", outer)
        for name, inner in schema.get("properties", {}).items():
            yield (field := f"{path}.{name}".lstrip("."))
            yield from fields(inner, field, outer)

    routes = {}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            routes[f"{method.upper()} {re.sub(r'{.*?}', '*', path)}"] = sorted(set(fields(body, "", [])))
    return routes


def metric_names(services):
    """By service, each metric's name alone and with each of its labels."""
    assert services["api"].ask("/v1/completions", {"prompt": 5})[0] == 400  # A count of errors starts with the first.
    services["api"].json("/v1/completions", {"prompt": "a", "max_tokens": 2})
    names = {}
    for name, service in services.items():
        families = text_string_to_metric_families(service.ask("/metrics")[1])
        # prometheus_client adds the process_ and _created metrics by itself, and not on every system.
        samples = [x for family in families for x in family.samples if not re.search("^process_|_created$", x.name)]
        names[name] = sorted({x.name for x in samples} | {f"{x.name}/{label}" for x in samples for label in x.labels})
    return names


def compose_names():
    text = (ROOT / "docker-compose.yml").read_text()
    content = yaml.safe_load(text)
    variables = set(re.findall(r"\$\{(\w+)", text))
    return {
        "services": sorted(content["services"]),
        "volumes": sorted(content["volumes"]),
        "variables": sorted(variables),
    }


def variable_names():
    """Those in the settings reference, which another test holds equal to the code."""
    return sorted(set(re.findall(r"`([A-Z][A-Z0-9_]{3,})`", (ROOT / "docs/reference/settings.md").read_text())))
