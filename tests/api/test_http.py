"""A request finds its route however a client or a proxy has spelled it, and a wrong one is told what is true."""

import asyncio
import json
import re
import socket
from importlib.metadata import version
from tempfile import TemporaryDirectory

import pytest

from baton_shared.errors import StartupError
from baton_shared.listening import listen_on_path
from tests.api.stand_ins import stand_in_api, until

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}


async def raw_reply(api, head):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(api.lifecycle.url.rpartition(":")[2]))
    writer.write(head + b"\r\nHost: x\r\n\r\n")
    line = await reader.readline()
    writer.close()
    return int(line.split()[1])


async def test_a_path_may_have_spare_slashes_and_may_leave_out_v1():
    async with stand_in_api(served_model_name=("/models//a",)) as api:
        for path in ("/v1/chat/completions/", "/v1//chat/completions", "/chat/completions", "/messages/"):
            assert (await api.post(path, **CHAT)).status == 200
        for path in (b"//v1/models", b"/v1/models/", b"/models", b"//health//", b"/v1/models//models//a"):
            assert await raw_reply(api, b"GET %b HTTP/1.1" % path) == 200


async def test_an_unknown_route_gets_a_hint_only_when_it_is_true():
    hints = {
        "/v1/v1/messages": "The route is /v1/messages, so take /v1 out",
        "/openai/v1/chat/completions": "The route is /v1/chat/completions, so take /openai out",
        "/v1/generate": "The route is /generate, so take /v1 out",
        "/v1/images/generations": "/openapi.json lists the routes",
        "/api/nothing": "/openapi.json lists the routes",
    }
    async with stand_in_api() as api:
        for path, hint in hints.items():
            response = await api.post(path)
            assert response.status == 404 and hint in (await response.json())["error"]["message"]
        response = await api.http.get("/v1/completions")
        assert (response.status, response.headers["Allow"]) == (405, "POST")


async def test_under_a_root_path_routes_work_whether_or_not_the_proxy_strips_it():
    async with stand_in_api(root_path="team/llm/") as api:
        for path in ("/team/llm/v1/chat/completions", "/v1/chat/completions", "/team/llm/chat/completions/"):
            assert (await api.post(path, **CHAT)).status == 200
        assert (await api.post("/team/llmx/v1/chat/completions", **CHAT)).status == 404
        page = await api.http.get("/team/llm")
        script = re.search(r'"(static/[^"]+)"', await page.text())[1]
        assert page.url.path == "/team/llm/" and (await api.http.get(page.url.path + script)).status == 200
        assert (await (await api.http.get("/openapi.json")).json())["servers"] == [{"url": "/team/llm"}]


async def test_the_cookies_of_a_sign_on_proxy_fit():
    cookies = {"Cookie": "; ".join(f"session_{number}={'x' * 4000}" for number in range(8))}
    async with stand_in_api() as api:
        assert [(await api.http.get(path, headers=cookies)).status for path in ("/", "/v1/models")] == [200, 200]


async def test_only_100_continue_may_be_expected(caplog):
    async with stand_in_api() as api:
        assert await raw_reply(api, b"POST /v1/completions HTTP/1.1\r\nExpect: \xffx") == 417
        assert await raw_reply(api, b"OPTIONS * HTTP/1.1\r\nExpect: \xffx") == 404
        assert await raw_reply(api, b"GET /\xff HTTP/1.1") in (400, 404)
        assert await raw_reply(api, b"GET /v1/models/%ff HTTP/1.1") == 404
        assert (await api.http.post("/v1/chat/completions", json=CHAT, expect100=True)).status == 200
    assert "Traceback" not in caplog.text


async def test_invocations_answers_in_the_form_of_its_body():
    async with stand_in_api() as api:
        bodies = (CHAT, {"prompt": "hi"}, {"inputs": "hi", "parameters": {"max_new_tokens": 2}})
        chat, completion, tgi = [await (await api.post("/invocations", **body)).json() for body in bodies]
        assert (chat["object"], completion["object"]) == ("chat.completion", "text_completion")
        assert len(tgi[0]["generated_text"]) == 4
        assert [(await api.http.request(method, "/ping")).status for method in ("GET", "POST")] == [200, 200]


async def test_every_replica_tells_its_version():
    own = version("baton-llm")
    async with stand_in_api() as api:
        assert await (await api.http.get("/version")).json() == {"version": own}
        assert [each["version"] for each in (await (await api.http.get("/status")).json())["replicas"]] == [own] * 4
        assert (await (await api.http.get("/metrics")).text()).count(f'version="{own}"') == 4


async def test_load_is_reported_by_a_route_and_in_the_header_that_a_balancer_asks_for():
    async with stand_in_api() as api:

        async def report(wanted, **fields):
            headers = {"endpoint-load-metrics-format": wanted}
            async with api.http.post("/v1/chat/completions", json=CHAT | fields, headers=headers) as response:
                await response.read()
                return response.headers.get("endpoint-load-metrics")

        assert (
            await report("text") == "TEXT named_metrics.kv_cache_usage_perc=0.0, named_metrics.num_requests_waiting=0.0"
        )
        figures = json.loads((await report("JSON", stream=True)).removeprefix("JSON "))
        assert figures == {"named_metrics": {"kv_cache_usage_perc": 0, "num_requests_waiting": 0}}
        assert await report("BIN") is None
        await until(api.server.admission.idle.is_set)
        async with api.post(stream=True, max_tokens=50_000):
            assert await (await api.http.get("/load")).json() == {"server_load": 1}


def test_a_unix_socket_is_taken_over_only_from_a_dead_server():
    with TemporaryDirectory(dir="/tmp") as folder:
        with listen_on_path(f"{folder}/api"), pytest.raises(StartupError, match="is in use"):
            listen_on_path(f"{folder}/api")
        with listen_on_path(f"{folder}/api"), socket.socket(socket.AF_UNIX) as client:
            client.connect(f"{folder}/api")
        with pytest.raises(StartupError, match="Cannot listen on --uds"):
            listen_on_path(f"{folder}/no/such/folder")
