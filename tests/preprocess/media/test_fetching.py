"""The fetcher against a real origin and proxy. Names are resolved here, and only ever to the loopback address."""

import asyncio
import base64
import os
import socket
import ssl
from urllib.parse import quote

import pytest
import trustme
from yarl import URL

from baton_preprocess.media.budget import ByteBudget
from baton_preprocess.media.fetching.download import Downloader
from baton_preprocess.media.fetching.guards import is_private, literal_address
from baton_preprocess.media.fetching.local import LocalReader
from baton_preprocess.media.fetching.proxies import choose_proxy
from baton_shared.errors import RequestError, StartupError
from baton_shared.settings.media import MediaSettings
from tests.support.media_servers import Origin, Proxy

CONTENT = bytes(range(256)) * 40 + b"!"
LOCAL_NAMES = {"inner.test", "other.test"}


async def resolver(name):
    if name == "silent.test":
        await asyncio.Event().wait()
    if name not in LOCAL_NAMES:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return ["127.0.0.1"]


async def fetch(url, environment=None, resolver=resolver, **settings):
    with ByteBudget().reserve() as reservation:
        content = await Downloader(MediaSettings(**settings), environment or {}, resolver).download(url, reservation)
        assert reservation.used == len(content)  # whatever the retries and redirects
    return content


async def refusal(*arguments, **settings):
    with pytest.raises(RequestError) as caught:
        await fetch(*arguments, **settings)
    assert 400 <= caught.value.status < 500
    return caught.value.message


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("baton_preprocess.media.fetching.download.RETRY_PAUSES", (0, 0))


@pytest.fixture
def origin():
    with Origin() as origin:
        origin.serve("a.png", CONTENT)
        yield origin


@pytest.fixture
def proxy(origin):
    with Proxy(origin) as proxy:
        yield proxy


async def test_redirects_are_followed_but_not_for_ever(origin):
    for to in ("/a.png", "a.png", f"//inner.test:{origin.port}/a.png", f"{origin.url}/b?to=/a.png"):
        assert await fetch(f"{origin.url}/b?to={quote(to)}", allow_private_media=True) == CONTENT
    assert "redirects more than" in await refusal(f"{origin.url}/a.png?fault=loop", allow_private_media=True)
    assert "not a valid http" in await refusal(f"{origin.url}/b?to=file:///a.png", allow_private_media=True)


async def test_a_signed_url_is_sent_as_it_is_and_a_sloppy_one_is_encoded(origin):
    origin.files |= {"a%2Fb%7E.png": CONTENT, "caf%C3%A9%201.png": CONTENT}
    for path in ("a%2Fb%7E.png?sig=a%2Fb%3D+%3a#part", "café 1.png"):
        assert await fetch(f"HTTP://Inner.Test:{origin.port}/{path}", allow_private_media=True) == CONTENT
    assert origin.requests[0][1] == "/a%2Fb%7E.png?sig=a%2Fb%3D+%3a"


@pytest.mark.parametrize("fault", ["503", "429", "drop", "half"])
async def test_a_passing_fault_is_retried(origin, fault):
    assert await fetch(f"{origin.url}/a.png?fault={fault}&times=2", allow_private_media=True) == CONTENT


@pytest.mark.parametrize(
    ("fault", "words", "tries"),
    [
        ("404", "while waiting for an answer (no proxy in use): the answer was HTTP 404", 1),
        ("500", "HTTP 500", 3),
        ("half", "while downloading (no proxy in use): the file was cut short", 3),
        ("hang", "while waiting for an answer (no proxy in use): it timed out after 1 s (--media-timeout)", 1),
        ("stall", "while downloading (no proxy in use): it timed out", 1),
        ("endless", "larger than 100000 bytes (--max-media-bytes)", 1),
    ],
)
async def test_a_failure_names_the_host_the_phase_and_the_route(origin, fault, words, tries):
    limits = {"max_media_bytes": 100_000, "media_timeout": 1 if fault in ("hang", "stall") else 60}
    url = f"http://me:secret@inner.test:{origin.port}/a.png?fault={fault}&key=secret"
    message = await refusal(url, allow_private_media=True, **limits)
    assert "from inner.test" in message and words in message and "secret" not in message
    assert len(origin.requests) == tries


async def test_a_host_that_cannot_be_reached_suggests_a_proxy():
    message = await refusal("https://unknown.test/a.png")
    assert "looking up the name" in message and "HTTPS_PROXY" in message
    assert "timed out" in await refusal("http://silent.test/a.png", media_timeout=0.05)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "connecting (no proxy" in await refusal(f"http://{address}/", allow_private_media=True)
        message = await refusal("http://far.test/", {"HTTP_PROXY": f"http://me:secret@{address}"})
        assert f"connecting (through the proxy {address} of HTTP_PROXY)" in message and "secret" not in message


async def test_a_compressed_body_counts_at_its_full_size(origin):
    assert await fetch(f"{origin.url}/a.png?fault=gzip", allow_private_media=True) == CONTENT
    url = origin.serve("zeros", bytes(20 << 20)) + "?fault=gzip"
    assert "--max-media-bytes" in await refusal(url, allow_private_media=True, max_media_bytes=1 << 20)


@pytest.mark.parametrize(
    "url", ["http://", "http:///a", "http://[::1", "http://far.test:99999/", "http://" + "a" * 20_000]
)
async def test_a_malformed_url_is_refused(url):
    assert "the URL" in await refusal(url)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy"])
@pytest.mark.parametrize("prefix", ["http://", "", "me:pass@"])
async def test_the_proxy_fetches_names_that_only_it_knows(proxy, variable, prefix):
    assert await fetch("http://far.test/a.png", {variable: f"{prefix}127.0.0.1:{proxy.port}"}) == CONTENT
    ((_, target, headers),) = proxy.requests
    assert target == "http://far.test/a.png" and ("Proxy-Authorization" in headers) == ("@" in prefix)


async def test_local_dns_that_never_answers_does_not_stop_a_fetch_through_the_proxy(proxy, monkeypatch):
    monkeypatch.setattr("baton_preprocess.media.fetching.download.LOOKUP_SECONDS_WITH_PROXY", 0.01)
    assert await fetch("http://silent.test/a.png", {"HTTP_PROXY": proxy.url}) == CONTENT


async def test_no_proxy_goes_around_the_proxy(origin, proxy):
    environment = {"HTTP_PROXY": proxy.url, "no_proxy": "inner.test"}
    for name in ("inner.test", "other.test"):
        assert await fetch(f"http://{name}:{origin.port}/a.png", environment, allow_private_media=True) == CONTENT
    assert [URL(target).host for _, target, _ in proxy.requests] == ["other.test"]


@pytest.mark.parametrize(
    ("entries", "url", "excluded"),
    [
        ("*", "http://a.test", True),
        ("b.test, .A.test", "http://x.a.test", True),
        ("*.a.test", "http://a.test", True),
        ("a.test", "http://aa.test", False),
        ("a.test:81", "http://a.test:81", True),
        ("a.test:81", "http://a.test", False),
        ("10.0.0.0/8", "http://10.1.2.3", True),
        ("10.0.0.0/8", "http://11.1.2.3", False),
        ("::1", "http://[::1]:81", True),
    ],
)
def test_the_forms_of_no_proxy(entries, url, excluded):
    assert (choose_proxy(URL(url), {"HTTP_PROXY": "proxy.test:1", "NO_PROXY": entries}) is None) == excluded


@pytest.mark.parametrize("value", ["socks5://me:secret@proxy.test:1", "http://proxy.test:port", "http://", "a b"])
async def test_a_bad_proxy_value_is_named(value):
    message = await refusal("http://far.test/a.png", {"HTTP_PROXY": value})
    assert f"HTTP_PROXY is {value.replace('me:secret', '***')!r}" in message


async def test_https_trusts_the_bundle_directly_and_through_a_tunnel(tmp_path):
    authority, tls, bundle = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), str(tmp_path / "ca.pem")
    authority.issue_cert("inner.test", "far.test").configure_cert(tls)
    authority.cert_pem.write_to_path(bundle)
    with Origin(tls) as origin, Proxy(origin) as proxy:
        origin.serve("a.png", CONTENT)
        url, trusting = f"https://inner.test:{origin.port}/a.png", {"media_ca_bundle": bundle}
        assert "--media-ca-bundle" in await refusal(url, allow_private_media=True)
        assert await fetch(url, allow_private_media=True, **trusting) == CONTENT
        assert "certificate" in await refusal(url.replace("inner", "other"), allow_private_media=True, **trusting)
        assert await fetch("https://far.test/a.png", {"https_proxy": proxy.url}, **trusting) == CONTENT
        assert proxy.requests[0][:2] == ("CONNECT", "far.test:443")
    with pytest.raises(StartupError, match="--media-ca-bundle"):
        Downloader(MediaSettings(media_ca_bundle=str(tmp_path / "missing.pem")))


def test_which_addresses_are_private():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 255.255.255.255"
    private += (
        " :: ::1 fe80::1%1 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"
    )
    assert [each for each in private.split() if not is_private(each)] == []
    assert not any(map(is_private, ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]))
    assert {literal_address(each) for each in ("2130706433", "0x7f.1", "0177.0.0.1", "127.1")} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "inner.test", "inner.test.", "2130706433", "[::ffff:127.0.0.1]", "a.localhost"]
)
async def test_a_private_target_is_refused_directly_through_the_proxy_and_after_a_redirect(origin, proxy, host):
    url, environment = f"http://{host}:{origin.port}/a.png", {"HTTP_PROXY": proxy.url}
    assert "--allow-private-media" in await refusal(url)
    assert "--allow-private-media" in await refusal(url, environment)
    assert not origin.requests and not proxy.requests
    assert "--allow-private-media" in await refusal(f"http://far.test/b?to={quote(url)}", environment)
    assert len(origin.requests) == 1


async def test_the_address_that_is_dialled_is_that_of_the_one_lookup(origin):
    lookups = []

    async def counting(name):
        lookups.append(name)
        return await resolver(name)

    assert await fetch(f"http://inner.test:{origin.port}/a.png", {}, counting, allow_private_media=True) == CONTENT
    assert lookups == ["inner.test"]


async def test_with_allowed_domains_only_those_are_fetched_on_any_hop(origin, proxy):
    inner, other = (f"http://{name}.test:{origin.port}" for name in ("inner", "other"))
    only = {"allowed_media_domains": ("Inner.test",)}
    assert await fetch(f"{inner}/a.png", **only) == CONTENT
    for url in (other, f"{inner}/b?to={other}/a.png", f"http://inner.test@other.test:{origin.port}/a.png"):
        assert "--allowed-media-domains" in await refusal(url, allow_private_media=True, **only)
    assert "--allowed-media-domains" in await refusal("http://far.test/a.png", {"HTTP_PROXY": proxy.url}, **only)
    for given in ("https://inner.test", "*.test", "inner.test:80"):
        with pytest.raises(StartupError, match="whole host names"):
            Downloader(MediaSettings(allowed_media_domains=(given,)))


def test_every_spelling_of_a_data_url_is_read():
    read, text = LocalReader(MediaSettings()).read, base64.b64encode(CONTENT).decode()
    labels = ["data:image/png;name=a;base64,", "DATA:image/jpg;BASE64,", " data:;base64,", "data:image/png,", ""]
    payloads = [
        base64.encodebytes(CONTENT).decode(),
        text.rstrip("="),
        quote(text),
        base64.urlsafe_b64encode(CONTENT).decode(),
    ]
    urls = [label + text for label in labels] + [f"data:image/png;base64,{payload}" for payload in payloads]
    assert {read(url) for url in [*urls, f"data:image/png,{quote(CONTENT)}"]} == {CONTENT}
    bad = {
        f"data:image/png;base64{text}": "no comma",
        "data:;base64,é!": "not valid base64",
        "/home/a.png": "not an http",
    }
    for url, words in (bad | {"ftp://far.test/a": "not an http"}).items():
        with pytest.raises(RequestError, match=words):
            read(url)
    with pytest.raises(RequestError, match="--max-media-bytes"):
        LocalReader(MediaSettings(max_media_bytes=100)).read(urls[0])


def test_files_are_read_only_within_the_allowed_folder(tmp_path):
    (root := tmp_path / "media").mkdir()
    for path in (root / "a b.png", tmp_path / "media-private.png"):
        path.write_bytes(CONTENT)
    (root / "link.png").symlink_to(tmp_path / "media-private.png")
    os.mkfifo(root / "pipe")
    with pytest.raises(RequestError, match="need --allowed-local-media-path"):
        LocalReader(MediaSettings()).read((root / "a b.png").as_uri())
    read = LocalReader(MediaSettings(allowed_local_media_path=str(root))).read
    assert read((root / "a b.png").as_uri()) == read(f"file:{root}/a b.png") == CONTENT
    outside = dict.fromkeys(
        ["/link.png", "/../media-private.png", "/%2e%2e/missing", "-private.png", "/%00"], "not within"
    )
    for tail, words in (outside | {"/pipe": "regular file", "/missing": "No such file"}).items():
        with pytest.raises(RequestError, match=words):
            read(f"file://{root}{tail}")


def test_held_bytes_are_bounded_for_a_request_and_for_the_worker():
    budget = ByteBudget(request_bytes=10)

    def status(reservation, size):
        try:
            return reservation.add(size)
        except RequestError as error:
            return error.status

    with budget.reserve() as first, budget.reserve() as late:
        assert (status(first, 10), status(first, 1)) == (None, 413)
        with budget.reserve() as second:
            assert (status(second, 10), status(late, 1)) == (None, 429)
        assert status(late, 10) is None
    assert budget.used == 0
