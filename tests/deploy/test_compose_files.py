"""The compose files as Compose itself reads them, offline, and the monitoring that they start."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from baton_cli.commands import COMMANDS
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.catalog import NOT_INHERITED, PER_MODEL, model_environments
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.model import ModelSettings
from tests.deploy import dockerfile
from tests.deploy.tools import ROOT, need
from tests.support.valkey import Valkey

SERVICES = ["api", "preprocess", "engine", "detok"]


@pytest.fixture
def config(tmp_path):
    """In a folder of its own, so that the .env of whoever runs the tests plays no part."""
    if subprocess.check_output([need("docker-compose"), "version", "--short"]).startswith(b"1."):
        pytest.skip("docker-compose is version 1")
    for file in ROOT.glob("docker-compose*.yml"):
        shutil.copy(file, tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")

    def config(*flags, **variables):
        command = [need("docker-compose"), "-f", "docker-compose.yml", *flags, "config", "--format", "json"]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return config


def test_with_no_configuration_only_the_proxy_is_published_and_only_to_this_machine(config):
    services = config()
    assert services.keys() == {"proxy", "store", *SERVICES}
    assert [(name, port["host_ip"]) for name, x in services.items() for port in x.get("ports", ())] == [
        ("proxy", "127.0.0.1")
    ]
    for service in services.values():
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
        assert int(service["stop_grace_period"].removesuffix("s")) > LinkSettings.shutdown_grace


@pytest.mark.parametrize("flags", [(), ("-f", "docker-compose.gpu.yml")])
@pytest.mark.parametrize("name", SERVICES)
def test_a_service_takes_every_setting_it_is_given_and_owns_its_volumes(config, name, flags):
    service = config(*flags)[name]
    assert service["build"]["target"] == name and service["command"] == [name]
    given = {key: value for key, value in service["environment"].items() if key.startswith("BATON_") and value}
    assert given.keys() <= {setting.variable for group in COMMANDS[name].groups for setting in settings_of(group)}
    for group in COMMANDS[name].groups:
        read(group, given)
    owned = next(rest for _, rest in dockerfile.instructions(name) if "install -d -o 1000" in rest).split()
    assert {volume["target"] for volume in service["volumes"] if volume["type"] == "volume"} <= set(owned)


def test_the_gpu_file_has_engines_claim_gpus_in_a_volume_that_they_share(config):
    engine = config("-f", "docker-compose.gpu.yml")["engine"]
    assert engine["build"]["args"]["DEVICE"] == "cuda"
    assert engine["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    claims = engine["environment"]["BATON_GPU_CLAIMS"]
    assert any(claims.startswith(f"{x['target']}/") and x["type"] == "volume" for x in engine["volumes"])


def test_a_second_models_workers_scale_alone_under_the_names_that_the_api_asks_for(config, tmp_path):
    values = dict.fromkeys(NOT_INHERITED, "{}") | {"lora_modules": "sql=/adapters/sql"}
    (tmp_path / ".env").write_text("".join(f"{PER_MODEL[name].variable}={value}\n" for name, value in values.items()))
    services = config("-f", "docker-compose.models.yml", SECOND_MODEL="owner/second", SECOND_REVISION="v2")
    _, entry = model_environments({name: text for name, text in services["api"]["environment"].items() if text})
    assert read(ModelSettings, entry) == ModelSettings("owner/second", "v2")
    for name in SERVICES[1:]:
        second = services[f"second-{name}"]
        assert second["command"] == [name] and second["networks"]["default"]["aliases"] == [name]
        assert read(ModelSettings, second["environment"]) == read(ModelSettings, entry)
        assert second["volumes"] == services[name]["volumes"] and not second["environment"]["BATON_LORA_MODULES"]
    assert set(services["api"]["depends_on"]) == services.keys() - {"api", "proxy"}


def test_proxies_tokens_and_a_ca_bundle_reach_every_service(config, tmp_path):
    bundle = str(tmp_path / "ca.pem")
    given = {"HTTPS_PROXY": "http://proxy.invalid", "no_proxy": "a", "HF_TOKEN": "b", "HUGGING_FACE_HUB_TOKEN": "c"}
    services = config(**given, SSL_CERT_FILE=bundle, REQUESTS_CA_BUNDLE=bundle)
    for service in map(services.get, SERVICES):
        assert service["environment"].items() >= (given | {"SSL_CERT_FILE": bundle}).items()
        assert service["build"]["args"]["HTTPS_PROXY"] == given["HTTPS_PROXY"]
        assert [volume["source"] for volume in service["volumes"] if volume["target"] == bundle] == [bundle]


@pytest.mark.parametrize("flags", [(), ("-f", "docker-compose.gpu.yml")])
def test_torchs_index_reaches_the_engines_build_only_if_it_is_set(config, flags):
    assert config(*flags, TORCH_INDEX="https://torch.invalid")["engine"]["build"]["args"]["TORCH_INDEX"]
    assert config(*flags)["engine"]["build"].get("args", {}).get("TORCH_INDEX") is None


def test_a_proxy_on_the_host_can_be_reached_by_the_build_and_by_every_service(config):
    for service in map(config(BUILD_NETWORK="host").get, SERVICES):
        assert service["build"]["network"] == "host" and "host.docker.internal" in str(service["extra_hosts"])


def test_no_container_needs_the_checkouts_files_to_be_readable_by_others(config):
    for service in config("--profile", "monitoring").values():
        sources = [volume["source"] for volume in service["volumes"] if volume["type"] == "bind"]
        if not all(source.endswith("no-pem.txt") for source in sources):  # That one is never read.
            assert service["user"] == "root" and "DAC_OVERRIDE" in service["cap_add"]
        build = service.get("build", {})
        for line in build.get("dockerfile_inline", "").splitlines()[1:]:
            _, mode, source, _ = line.split()
            assert mode == "--chmod=644" and (Path(build["context"]) / source).is_file()


def test_the_manual_asks_for_buildx_since_the_build_has_secrets(config):
    assert config()["api"]["build"]["secrets"] and "buildx 0.17" in (ROOT / "docs/guides/docker.md").read_text()


def test_an_api_key_from_the_shell_is_not_lost(config):
    assert config(BATON_API_KEY="secret")["api"]["environment"]["BATON_API_KEY"] == "secret"


def test_an_api_key_in_dot_env_reaches_no_worker(config, tmp_path):
    (tmp_path / ".env").write_text("BATON_API_KEY=secret\nVLLM_API_KEY=secret\n")
    assert [name for name, x in config().items() if "secret" in x.get("environment", {}).values()] == ["api"]


def test_only_the_apis_reach_the_store_and_one_variable_names_another(config, tmp_path):
    services = config("--profile", "monitoring", "-f", "docker-compose.models.yml")
    assert services["api"]["environment"]["BATON_RESPONSE_STORE"] == "redis://store:6379"
    assert list(services["store"]["networks"]) == ["store"]
    assert {name for name, service in services.items() if "store" in service["networks"]} == {"api", "store"}
    with Valkey(*services["store"]["command"]) as valkey:
        assert "noeviction" in str(valkey.command("CONFIG", "GET", "maxmemory-policy"))
    (tmp_path / ".env").write_text("BATON_RESPONSE_STORE=redis://:secret@mine\n")
    assert [name for name, x in config().items() if "secret@" in str(x.get("environment"))] == ["api"]


def test_a_certificate_goes_to_the_proxy_and_not_to_the_api(config, tmp_path):
    given = {f"BATON_SSL_{name}": f"/tls/{name}" for name in ("CERTFILE", "KEYFILE", "CA_CERTS")}
    (tmp_path / ".env").write_text(
        "".join(f"{name}={path}\n" for name, path in given.items()) + "BATON_SSL_CERT_REQS=2"
    )
    services = config()
    assert services["proxy"]["environment"] == given | {"BATON_SSL_CERT_REQS": "2"}
    assert {volume["source"] for volume in services["proxy"]["volumes"]} > set(given.values())
    assert read(AccessSettings, services["api"]["environment"]) == AccessSettings()


def test_dot_env_gives_any_setting_and_moves_only_the_published_port(config, tmp_path):
    (tmp_path / ".env").write_text("BATON_MAX_MODEL_LEN=512\nBATON_PORT=9000\nMODEL_ID=some/model\n")
    services = config()
    assert services["engine"]["environment"]["BATON_MAX_MODEL_LEN"] == "512"
    assert services["detok"]["environment"]["BATON_MODEL"] == "some/model"
    assert (services["proxy"]["ports"][0]["published"], services["api"]["environment"]["BATON_PORT"]) == (
        "9000",
        "8000",
    )


def test_the_monitoring_profile_scrapes_each_service_where_it_answers(config, tmp_path):
    services = config("--profile", "monitoring")
    assert {"prometheus", "grafana"} <= services.keys()
    for volume in (volume for service in services.values() for volume in service["volumes"]):
        assert volume["type"] == "volume" or (tmp_path / volume["source"]).is_file()
    jobs = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yml").read_text())["scrape_configs"]
    scraped = {found["names"][0]: str(found["port"]) for job in jobs for found in job["dns_sd_configs"]}
    assert scraped == {name: services[name]["healthcheck"]["test"][-1] for name in SERVICES}


@pytest.mark.parametrize(("keys", "sent"), [("", ""), ("a%s$b", "a%s$b"), ("new,old", "new"), ("new old", "new")])
def test_prometheus_is_given_a_key_for_the_apis_metrics(config, tmp_path, keys, sent):
    service = config("--profile", "monitoring", BATON_API_KEY=keys)["prometheus"]
    api, *_ = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yml").read_text())["scrape_configs"]
    # `config` prints a compose file, in which each $ is doubled.
    *shell, script = (part.replace("$$", "$") for part in service["entrypoint"])
    script = script.replace(api["authorization"]["credentials_file"], "key").replace("exec prometheus", "true")
    variables = {name: value.replace("$$", "$") for name, value in service["environment"].items()}
    subprocess.run([*shell, script], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "key").read_text() == sent


def test_prometheus_accepts_its_configuration_and_the_dashboards_queries(tmp_path):
    check = [need("promtool"), "check", "config", "--syntax-only"]  # The key's file is only in the container.
    subprocess.run([*check, ROOT / "deploy/monitoring/prometheus.yml"], check=True)
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    rules = [
        {"record": re.sub(r"\W", "_", panel["title"]) + target["refId"], "expr": target["expr"]}
        for panel in panels
        for target in panel["targets"]
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([need("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)
