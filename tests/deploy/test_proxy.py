"""HAProxy with the stack's configuration, on loopback and in front of a stand-in for the APIs."""

import asyncio
import os
import re
import subprocess
from contextlib import suppress

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.deploy.tools import ROOT, need
from tests.support.ports import free_port


@pytest.fixture
async def proxy(tmp_path):
    """(a client, the process). The API's first answer to a POST is to hang up, and later ones count the body."""
    if os.geteuid():
        pytest.skip("the proxy starts as root")
    posts = []

    async def api(request):
        size = len(await request.content.read())
        if request.method == "POST":
            posts.append(size)
            if len(posts) == 1:
                request.transport.close()
        return web.json_response(posts)

    port, file = free_port(), tmp_path / "haproxy.cfg"
    async with RawTestServer(api) as server, aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
        text = (ROOT / "deploy/docker/haproxy.cfg").read_text().replace("bind :8000", f"bind 127.0.0.1:{port}")
        text = re.sub(r"bind 127.0.0.1:8001 .*", "", text)
        file.write_text(re.sub(r"server-template .*", f"server api 127.0.0.1:{server.port}", text))
        file.chmod(0o600)
        with subprocess.Popen([need("haproxy"), "-db", "-f", file], env={"BATON_SSL_CERT_REQS": "0"}) as process:
            try:
                while process.poll() is None:
                    with suppress(aiohttp.ClientConnectionError):
                        await client.get("/live")
                        break
                    await asyncio.sleep(0.02)
                yield client, psutil.Process(process.pid)
            finally:
                process.kill()


async def test_a_long_prompt_is_sent_again_if_its_api_dies_before_answering(proxy):
    client, _ = proxy
    response = await client.post("/v1/completions", data=b"x" * 900_000)
    assert response.status == 200 and await response.json() == [900_000] * 2


async def test_it_reads_private_files_and_then_serves_as_its_own_user_with_large_cookies(proxy):
    client, process = proxy
    assert (
        await client.get("/", headers={"Cookie": "a=" + "x" * 8000, "X-Token": "x" * 8000, "X-More": "x" * 8000})
    ).ok
    assert process.uids().effective == 99
