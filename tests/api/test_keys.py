"""Named keys: their file, their rights and limits, and what the operator sees of each."""

import asyncio
import re
from contextlib import asynccontextmanager
from hashlib import sha256
from types import SimpleNamespace

import openai
import pytest

from baton_api import access, usage
from baton_api.access import Access
from baton_api.keys import KeysFile
from baton_shared.errors import StartupError
from baton_shared.messages.engine import Generate
from baton_shared.messages.preprocess import Prepare
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.adapters import AdapterSettings
from tests.api.stand_ins import stand_in_api, until


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(usage, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def write(file, **keys):
    """Each key's text is its name."""
    file.write_text("keys:\n" + "".join(f"  - {{name: {name}, key: {name}, {more}}}\n" for name, more in keys.items()))


@asynccontextmanager
async def api_with(file, settings=None, **keys):
    write(file, **keys)
    async with stand_in_api(access=AccessSettings(keys_file=str(file)), **settings or {}) as api:
        yield api


async def status(api, key, **fields):
    return (await api.complete(key=key, **{"max_tokens": 2} | fields))[0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_values_are_read_as_they_were_typed_however_the_file_was_saved(file, encoding, newline):
    digest = sha256(b"secret").hexdigest()
    text = (
        "keys:\n  - name: 007  # a comment\n    key: 0123\n    admin: Yes\n    weight: 2.5\n    models: [3.10]\n"
        f"  - {{name: zoe\u0308, key_sha256: {digest.upper()}, requests_per_minute: '600'}}\n"
    )
    file.write_text(text, encoding, newline=newline)
    first, second = KeysFile(str(file)).read_if_changed()
    assert (first.name, first.key_sha256) == ("007", sha256(b"0123").hexdigest())
    assert (first.admin, first.weight, first.models) == (True, 2.5, {"3.10"})
    assert (second.name, second.requests_per_minute, second.admin) == ("zoë", 600, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must hold a list"),
        ("keys: hunter2", "must hold a list"),
        ("- {name: a, key: hunter2}", "must hold a list"),
        ("keys: [hunter2]", "line 1 must have fields"),
        ("keys: [{name: a, key: hunter2", "is not YAML"),
        ("keys:\n\t- {name: a, key: hunter2}", "line 2 has a tab"),
        ("keys: [{name: a, key: *hunter2}]", "is not YAML"),
        ("keys: [{name: a, key:hunter2}]", "unknown field"),
        ("keys: [{name: a, key: hunter2, request_per_minute: 1}]", "Write requests_per_minute"),
        ("keys: [{name: a, key: hunter2, tokens_per_minute: 0}]", "tokens_per_minute in line 1 must be a whole"),
        ("keys: [{name: a, key: hunter2, weight: .nan}]", "weight in line 1"),
        ("keys: [{name: a, key: hunter2, models: one}]", "must be a list"),
        ("keys: [{name: a, key: hunter2, admin: perhaps}]", "true or false"),
        ("keys: [{name: a b, key: hunter2}]", "name in line 1"),
        ("keys: [{name: a, key: null}]", "key in line 1"),
        ("keys: [{name: a, key: '${hunter2}'}]", "not expanded"),
        ("keys: [{name: a, key_sha256: hunter2}]", "64 hexadecimal digits"),
        ("keys: [{name: a}]", "either key or key_sha256"),
        ("keys:\n- name: a\n  key: hunter2\n  name: b", "line 4 sets name a second time"),
        ("keys:\n- {name: a, key: hunter2}\n- {name: b, key: hunter2}", "lines 2 and 3 have the same key"),
        ("keys:\n- {name: a, key: one}\n- {name: a, key: two}", "the same name"),
        ("keys: [{name: a, key: from-the-flag}]", "a key in --api-key"),
        ("version: 2\nkeys: []", "only version 1"),
        (None, "cannot be read"),
    ],
)
def test_a_broken_file_ends_the_start_with_its_cause_and_shows_no_key(file, text, words):
    if text is not None:
        file.write_text(text)
    with pytest.raises(StartupError, match=words) as refusal:
        Access(AccessSettings(api_key=("from-the-flag",), keys_file=str(file)))
    assert "hunter2" not in str(refusal.value)


async def test_an_edit_takes_effect_and_a_broken_one_keeps_the_last_good_keys(file, monkeypatch, caplog):
    monkeypatch.setattr(access, "KEYS_FILE_SECONDS", 0.01)
    caplog.set_level("INFO", "baton_api")

    async def after(words, edit):
        caplog.clear()
        edit()
        await until(lambda: words in caplog.text)
        return [await status(api, key) for key in ("old", "new", None)]

    async with api_with(file, old="") as api:
        assert await after("Read 1 keys", lambda: write(file, new="")) == [401, 200, 401]
        assert await after("is not YAML", lambda: file.write_text("keys: [")) == [401, 200, 401]
        assert await after("cannot be read", file.unlink) == [401, 200, 401]
        assert caplog.text.count("Keeping the last good keys") == 1
        assert await after("Read 0 keys", lambda: file.write_text("keys: []")) == [401, 401, 401]
        assert await after("Read 1 keys", lambda: write(file, new="")) == [401, 200, 401]
        assert await after("Read 0 keys", lambda: write(file)) == [401, 401, 401]


async def test_an_edit_that_is_not_in_effect_shows_to_an_admin_until_it_is_mended(file, monkeypatch):
    monkeypatch.setattr(access, "KEYS_FILE_SECONDS", 0.01)

    async def seen(key):
        status, metrics = [await api.http.get(path, headers={"x-api-key": key}) for path in ("/status", "/metrics")]
        (gauge,) = re.findall(r"^baton:keys_file_refused\S+ (.*)", await metrics.text(), re.MULTILINE)
        return "unknown field" in (await status.json())["replicas"][0].get("problem", ""), float(gauge)

    async with api_with(file, boss="admin: true", user="") as api:
        write(file, boss="admin: true, rpm: 1")
        await until(lambda: "unknown field" in (api.server.access.keys_problem or ""))
        await asyncio.sleep(5 * access.KEYS_FILE_SECONDS)
        assert [await seen("boss"), await seen("user")] == [(True, 1), (False, 1)]
        write(file, boss="admin: true")
        await until(lambda: not api.server.access.keys_problem)
        assert await seen("boss") == (False, 0)


async def test_only_an_admin_may_use_the_admin_routes(file):
    settings = {"adapters": AdapterSettings(allow_runtime_lora=True)}
    async with api_with(file, settings, user="", boss="admin: true") as api:
        refused, let_in = [await api.post("/v1/unload_lora_adapter", key, lora_name="a") for key in ("user", "boss")]
        assert (refused.status, let_in.status) == (403, 404)
        assert "admin: true" in (await refused.json())["error"]["message"]


async def test_a_key_sees_and_uses_only_its_models(file):
    settings = {"served_model_name": ("main", "alias")}
    async with api_with(file, settings, some="models: [alias]", other="models: [elsewhere]") as api:
        assert [await status(api, "some", model=name) for name in ("main", "alias", None)] == [200] * 3
        assert [await status(api, "other", model=name) for name in ("main", "tgi", None)] == [403] * 3
        assert (await api.post("/generate", "other", inputs="hi")).status == 403
        unknown = [await api.post("/v1/completions", key, model="none", prompt="hi") for key in ("some", "other")]
        assert ["`main`" in (await each.json())["error"]["message"] for each in unknown] == [True, False]
        assert (await (await api.http.get("/v1/models", headers={"x-api-key": "other"})).json())["data"] == []


async def test_past_its_requests_a_minute_a_key_gets_a_429_that_says_when_to_come_back(file, clock):
    async with api_with(file, slow="requests_per_minute: 2", free="") as api:
        client = api.client.with_options(api_key="slow").completions.with_raw_response
        answers = [await client.create(model="", prompt="hi", max_tokens=1) for _ in range(2)]
        assert [answer.headers["x-ratelimit-remaining-requests"] for answer in answers] == ["1", "0"]
        with pytest.raises(openai.RateLimitError, match="requests_per_minute") as refusal:
            await client.create(model="", prompt="hi")
        headers = refusal.value.response.headers
        assert (refusal.value.code, headers["Retry-After"]) == ("rate_limit_exceeded", "30")
        assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-reset-requests"]) == ("2", "60.000s")
        assert await status(api, "free") == 200
        clock.now += 30
        assert [await status(api, "slow") for _ in range(2)] == [200, 429]


async def test_prompts_and_answers_both_count_as_tokens_and_an_answer_is_never_cut(file, clock):
    async with api_with(file, a="tokens_per_minute: 60") as api:
        assert len(await api.text(key="a", prompt="x" * 30, max_tokens=50)) == 50
        async with api.post(key="a") as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (429, "21")
            assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
        clock.now += 3600  # An idle hour earns no more than a minute's worth, and a burst does not get around it.
        statuses = await asyncio.gather(*(status(api, "a", prompt="x" * 40) for _ in range(6)))
        assert sorted(statuses) == [200, 200, 429, 429, 429, 429]


async def test_a_key_has_only_so_many_requests_in_flight(file):
    async with api_with(file, a="max_concurrent_requests: 1") as api:
        async with api.post(key="a", stream=True, max_tokens=90_000):
            assert await status(api, "a") == 429
        await until(api.server.admission.idle.is_set)
        assert await status(api, "a") == 200


async def test_workers_hear_whose_work_it_is_and_only_a_cache_group_shares_prefixes(file):
    async with api_with(file, a="weight: 3", b="", c="cache_group: a", d="cache_group: a") as api:
        for key, salt in (("a", ""), ("b", ""), ("b", "key a\n"), ("c", ""), ("d", "")):
            await api.text(key=key, cache_salt=salt)
        sent = api.engine.messages(Generate)
        *apart, shared = [message.cache_salt for message in sent]
        assert len(set(apart)) == 4 and shared == apart[-1]
        assert (sent[0].tenant.key, sent[0].tenant.weight) == ("a", 3)
        assert [message.tenant for message in api.preprocess.messages(Prepare)[1:]] == [each.tenant for each in sent]


async def test_a_key_that_has_filled_the_server_shuts_out_only_itself(file):
    async with api_with(file, {"max_concurrent_requests": 16}, flood="", calm="") as api:
        api.engine.working.clear()
        flood = asyncio.gather(*(status(api, "flood") for _ in range(16)))
        await until(lambda: api.engine.pending == 16)
        calm = asyncio.gather(*(status(api, "calm") for _ in range(3)))
        await until(lambda: api.engine.pending == 19)
        assert await status(api, "flood") == 429
        api.engine.working.set()
        assert {*await flood, *await calm} == {200}


@pytest.mark.parametrize(("policy", "expected", "heard"), [("fcfs", 400, []), ("priority", 200, [-3])])
async def test_priority_reaches_the_engine_only_under_its_policy(policy, expected, heard):
    async with stand_in_api(scheduling_policy=policy) as api:
        assert await status(api, None, priority=-3) == expected
        assert [message.tenant.priority for message in api.engine.messages(Generate)] == heard


async def test_the_metrics_have_each_keys_usage(file):
    async with api_with(file, a="", b="metrics: true", c="models: [elsewhere]") as api:
        assert [await status(api, "a", n=2), await status(api, "b", n=0), await status(api, "wrong")] == [200, 400, 401]
        own, text, other = [await (await api.http.get("/metrics", headers={"x-api-key": k})).text() for k in "abc"]
    assert set(re.findall('key="(.*?)"', own)) == {"a"} and "model_name" in own and "model_name" not in other
    for line in (
        'key_prompt_tokens_total{key="a"} 2.0',
        'key_generation_tokens_total{key="a"} 4.0',
        'key_requests_total{key="b",status="400"} 1.0',
        'key_requests_total{key="(none)",status="401"} 1.0',
    ):
        assert f"baton:{line}" in text
