"""With a certificate, the stack's proxy speaks HTTPS and an image's health check still passes."""

import asyncio
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPSConnection

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from tests.deploy.compose import Project
from tests.deploy.networks import Namespaces, open_network
from tests.deploy.tools import ROOT
from tests.support.stack import wait_for

AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("baton.test")


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with closing(open_network(folder)) as network:
        if not isinstance(network, Namespaces):
            pytest.skip("the proxy's own configuration needs network namespaces")
        project = Project(network, folder, {"BATON_MODEL": str(tiny_model)})
        yield project
        project.down()


@pytest.fixture
def files(tmp_path):
    pems = {
        "BATON_SSL_CERTFILE": CERTIFICATE.cert_chain_pems[0],
        "BATON_SSL_KEYFILE": CERTIFICATE.private_key_pem,
        "BATON_SSL_CA_CERTS": AUTHORITY.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in pems}


def lets_in(proxy, authority=None):
    """A client with a certificate from that authority."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    AUTHORITY.configure_trust(tls)
    if authority:
        authority.issue_cert("client.test").configure_cert(tls)
    with suppress(OSError), closing(HTTPSConnection(proxy.address, proxy.port, context=tls)) as connection:
        connection.request("GET", "/live")
        return connection.getresponse().status == 200
    return False


@pytest.mark.parametrize(
    ("asked", "anonymous", "stranger"), [("", True, True), ("1", True, False), ("2", False, False)]
)
def test_the_proxy_ends_tls_and_checks_clients_as_the_api_would(project, files, asked, anonymous, stranger):
    variables = files | {"BATON_SSL_CERT_REQS": asked}
    with project.network.joined():
        if not project.containers("api"):
            project.start("api", **variables)
        proxy = project.start("proxy", **variables)
        wait_for(lambda: proxy.process.poll() is not None or lets_in(proxy, AUTHORITY), "the proxy")
        assert lets_in(proxy, AUTHORITY)
        assert (lets_in(proxy), lets_in(proxy, trustme.CA())) == (anonymous, stranger)


@pytest.mark.parametrize("name", ["BATON_SSL_KEYFILE", "BATON_SSL_CA_CERTS", "BATON_SSL_CERT_REQS"])
def test_the_proxy_does_not_start_with_tls_settings_and_no_certificate(project, files, name):
    assert project.start("proxy", **{name: files.get(name, "2")}).process.wait(60) == 1


@pytest.mark.parametrize("encrypted", [False, True])
async def test_the_health_check_speaks_whatever_the_port_does(encrypted):
    async def healthy(request):
        return web.Response()

    app, tls = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    app.router.add_get("/health", healthy)
    CERTIFICATE.configure_cert(tls)
    server = Server(app)
    await server.start_server(ssl=tls if encrypted else None)
    async with server:
        for path, code in (("/health", 0), ("/nowhere", 1)):
            command = [sys.executable, "-IS", ROOT / "deploy/docker/probe.py", path, str(server.port)]
            assert await (await asyncio.create_subprocess_exec(*command)).wait() == code
