"""The key guards every route but the probes and the page, and browsers get in only from the allowed origins."""

import asyncio
import json
import logging
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import ClientConnectionError

from baton_api.access import Access
from baton_api.dialects import DIALECTS
from baton_shared.errors import StartupError
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.declare import read
from tests.api.stand_ins import stand_in_api, until

PROMPT = {"prompt": "hi", "max_tokens": 2}
SITE = "https://chat.example"


@asynccontextmanager
async def guarded(**settings):
    async with stand_in_api(access=AccessSettings(**settings)) as api:
        yield api.http


async def test_only_the_probes_and_the_page_are_open():
    routes = [(route.method, route.path) for dialect in DIALECTS for route in dialect.routes]
    routes += [("GET", "/openapi.json"), ("GET", "/nowhere"), ("HEAD", "/metrics"), ("POST", "/health")]
    async with guarded(api_key=("key",)) as client:
        statuses = {(method, path): (await client.request(method, path)).status for method, path in routes}
    opened = {route for route, status in statuses.items() if status != 401 and not route[1].startswith("/static/")}
    assert opened - {("GET", "/")} == {("GET", "/health"), ("GET", "/live"), ("GET", "/api/version")}


async def test_any_of_the_keys_is_taken_in_either_header():
    right = [{"Authorization": "Bearer one"}, {"Authorization": "bearer twö"}, {"x-api-key": "one"}]
    right.append({"Authorization": "Bearer wrong", "x-api-key": "one"})
    wrong = [{"Authorization": each} for each in ("Bearer on", "Bearer one1", "Bearer", "one", "Basic one", "")]
    async with guarded(api_key=("one", "twö")) as client:
        statuses = [(await client.post("/v1/completions", json=PROMPT, headers=each)).status for each in right + wrong]
    assert statuses == [200] * len(right) + [401] * len(wrong)


async def test_a_requests_log_line_says_which_key_it_came_with(caplog):
    caplog.set_level("INFO", "baton_api")
    async with guarded(api_key=("one", "two")) as client:
        await client.post("/v1/completions", json=PROMPT, headers={"x-api-key": "two"})
    assert [record.fields["caller"] for record in caplog.records if "tokens in" in record.message] == ["key-2"]


async def test_each_dialect_words_its_own_refusal():
    async with guarded(api_key=("key",)) as client:
        openai, anthropic, tgi = [await client.post(path) for path in ("/v1/responses", "/v1/messages", "/generate")]
        assert (await openai.json())["error"]["code"] == "invalid_api_key"
        assert (await anthropic.json())["error"]["type"] == "authentication_error"
        assert (await tgi.json())["error_type"] == "unauthorized"
        assert (await (await client.post("/")).json())["error_type"] == "unauthorized"  # GET / is the web page's.
        assert openai.headers["WWW-Authenticate"] == "Bearer"


async def test_browsers_are_shut_out_by_default():
    async with guarded() as client:
        asked = await client.options("/v1/completions", headers={"Origin": SITE})
        read = await client.get("/v1/models", headers={"Origin": SITE})
        assert "Access-Control-Allow-Origin" not in {*asked.headers, *read.headers}
        for site, status in (("cross-site", 403), ("same-origin", 200)):
            posted = await client.post("/v1/completions", json=PROMPT, headers={"Origin": SITE, "Sec-Fetch-Site": site})
            assert posted.status == status


async def test_a_post_from_another_origin_is_refused_even_with_no_sec_fetch_site():
    async with stand_in_api() as api:

        async def status(headers):
            headers["Content-Type"] = "text/plain"
            return (await api.http.post("/v1/completions", data=json.dumps(PROMPT), headers=headers)).status

        for origin in (SITE, "null", "http://127.0.0.1:1", "http://192.168.1.9"):
            assert await status({"Origin": origin}) == 403
        assert await status({"Origin": api.lifecycle.url}) == 200
        # The server's own page, behind proxies that keep Host, pass it on under another name, or drop it.
        for proxied in ({"Host": "chat.example"}, {"X-Forwarded-Host": "chat.example"}, {"X-Requested-With": "fetch"}):
            assert await status({"Origin": SITE} | proxied) == 200
        assert len(api.engine.heard) == 4


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({}, 403),
        ({"api_key": ("key",)}, 200),
        ({"allowed_hosts": ("Chat.example",)}, 200),
        ({"allowed_hosts": ("*",)}, 200),
    ],
)
async def test_a_keyless_server_on_loopback_refuses_a_foreign_name_that_points_at_it(settings, status):
    async with stand_in_api(access=AccessSettings(**settings)) as api:
        port = api.lifecycle.url.rpartition(":")[2]

        async def get(host):
            headers = {"Host": host, "x-api-key": "key", "X-Forwarded-For": "10.0.0.1"}
            return (await api.http.get("/v1/models", headers=headers)).status

        assert [await get(f"{name}:{port}") for name in ("chat.example", "CHAT.example.")] == [status] * 2
        for own in ("localhost", "LOCALHOST.", "app.localhost", "127.0.0.1", "[::1]", "host.docker.internal"):
            assert await get(f"{own}:{port}") == 200
        for through_a_proxy in ("chat.example", "chat.example:443"):
            assert await get(through_a_proxy) == 200


@pytest.mark.parametrize(("allowed", "answer", "to_others"), [(SITE + "/", SITE, None), ("*", "*", "*")])
async def test_an_allowed_origin_may_ask_with_no_key_and_read_streams_and_errors(allowed, answer, to_others):
    page = {"Origin": SITE, "Sec-Fetch-Site": "cross-site"}
    async with guarded(api_key=("key",), allowed_origins=(allowed,)) as client:
        asked = await client.options("/v1/completions", headers=page | {"Access-Control-Request-Headers": "x-api-key"})
        refused = await client.post("/v1/completions", json=PROMPT, headers=page)
        stream = await client.post(
            "/v1/completions", json=PROMPT | {"stream": True}, headers=page | {"x-api-key": "key"}
        )
        other = await client.get("/live", headers={"Origin": SITE + ".org"})
    assert [each.status for each in (asked, refused, stream)] == [204, 401, 200]
    assert {each.headers["Access-Control-Allow-Origin"] for each in (asked, refused, stream)} == {answer}
    assert asked.headers["Access-Control-Allow-Headers"] == "x-api-key"
    assert other.headers.get("Access-Control-Allow-Origin") == to_others


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [("0.0.0.0", (), True), ("::", (), True), ("0.0.0.0", ("k",), False), ("::1", (), False)],
)
def test_listening_beyond_loopback_with_no_key_is_warned_of(address, keys, warns, caplog):
    Access(AccessSettings(api_key=keys)).note_listening(address, 8000)
    assert ("no --api-key" in caplog.text) == warns


async def test_a_malformed_header_does_not_bring_its_key_into_the_log(caplog):
    caplog.set_level(logging.DEBUG, "aiohttp.server")
    async with stand_in_api() as api:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(api.lifecycle.url.rpartition(":")[2]))
        writer.write(b"GET /live HTTP/1.1\r\nHost: a\r\nAuthorization : Bearer hunter2\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "not valid HTTP" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_body_that_is_not_compressed_as_it_says_leaves_no_traceback(caplog):
    async with stand_in_api() as api:
        async with api.http.post("/v1/completions", data=b"{}", headers={"Content-Encoding": "gzip"}) as response:
            assert response.status == 400
        await until(lambda: caplog.records)
    assert "Traceback" not in caplog.text


async def test_a_clients_request_id_is_used_if_it_is_fit_for_a_log():
    async with stand_in_api() as api:
        fit, unfit = [
            await api.http.post("/v1/completions", json=PROMPT, headers={"X-Request-Id": each})
            for each in ("a-1", "a b")
        ]
        assert (fit.headers["X-Request-Id"], (await fit.json())["id"]) == ("a-1", "cmpl-a-1")
        assert len(unfit.headers["X-Request-Id"]) == 32
        in_body = await api.http.post("/v1/completions", json=PROMPT | {"request_id": "b-2"})
        assert (in_body.headers["X-Request-Id"], (await in_body.json())["id"]) == ("b-2", "cmpl-b-2")


async def test_a_client_certificate_can_be_required(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both")
    files = {"ssl_certfile": str(tmp_path / "both"), "ssl_ca_certs": str(tmp_path / "authority")}
    stranger, member = (ssl.create_default_context(cafile=tmp_path / "authority") for _ in range(2))
    authority.issue_cert("member").configure_cert(member)
    async with guarded(ssl_cert_reqs="2", **files) as client:
        assert (await client.get("/live", ssl=member)).status == 200
        with pytest.raises(ClientConnectionError):
            await client.get("/live", ssl=stranger)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"api_key": ("",)}, "--api-key is empty"),
        ({"allowed_origins": ("chat.example",)}, "whole origins"),
        ({"ssl_keyfile": "key"}, "needs --ssl-certfile"),
        ({"ssl_certfile": "missing"}, "--ssl-certfile missing cannot be read"),
        ({"ssl_certfile": "cert"}, "no certificate with its private key"),
        ({"ssl_certfile": "cert", "ssl_keyfile": "other"}, "is not the key of the certificate"),
        ({"ssl_certfile": "cert", "ssl_keyfile": "key", "ssl_cert_reqs": "2"}, "needs --ssl-ca-certs"),
    ],
)
def test_bad_settings_end_the_start_with_their_cause(settings, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("cert")
    certificate.private_key_pem.write_to_path("key")
    authority.private_key_pem.write_to_path("other")
    with pytest.raises(StartupError, match=words):
        Access(AccessSettings(**settings))


def test_a_passphrase_that_was_split_into_short_keys_is_warned_about(caplog):
    Access(AccessSettings(api_key=("0123456789abcdef",)))
    assert not caplog.text
    Access(read(AccessSettings, {"BATON_API_KEY": "correct horse battery"}))
    assert "3 of 3 API keys have under 16 characters" in caplog.text and "horse" not in caplog.text
