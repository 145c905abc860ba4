"""Every route obeys the keys and their limits, tells the workers whose work it is, and leaves its line in the log."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from baton_api.access import Level
from baton_api.dialects import DIALECTS
from baton_api.generation.loader import LoadableModel, ModelLoader
from baton_shared.messages.engine import Embed, Generate
from baton_shared.messages.preprocess import Prepare
from baton_shared.messages.supervisor import Offer
from baton_shared.model.folder import ModelFolder
from baton_shared.model.pooling import PoolingConfig
from baton_shared.settings.access import AccessSettings
from tests.api.stand_ins import stand_in_api, until

KEYS = {
    "team": {"weight": 3, "tokens_per_minute": 100_000},
    "spent": {"requests_per_minute": 1},
    "elsewhere": {"models": ["other"]},
    "boss": {"admin": True},
}
POSTS = {
    route.path
    for dialect in DIALECTS
    for route in dialect.routes
    if route.method == "POST" and route.level == Level.USER and not route.is_polled and "{" not in route.path
}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
PAIR = {"query": "q", "documents": ["hi"]}
# For each task of a model: the routes that reach its engine, each with a body.
ROUTES = {
    None: {
        "/v1/completions": {"prompt": "hi", "max_tokens": 2},
        "/v1/chat/completions": CHAT | {"max_tokens": 2, "stream": True},
        "/v1/messages": CHAT | {"max_tokens": 2},
        "/v1/responses": {"input": "hi", "max_output_tokens": 2},
        "/generate": {"inputs": "hi", "parameters": {"max_new_tokens": 2}},
        "/api/chat": CHAT | {"options": {"num_predict": 2}},
        "/api/generate": {"prompt": "hi", "raw": True, "stream": False, "options": {"num_predict": 2}},
    },
    "embed": {
        "/v1/embeddings": {"input": "hi"},
        "/embed": {"inputs": "hi"},
        "/api/embed": {"input": "hi"},
        "/api/embeddings": {"prompt": "hi"},
    },
    "classify": {
        "/classify": {"input": "hi"},
        "/predict": {"inputs": "hi"},
        "/v1/rerank": PAIR,
        "/v2/rerank": PAIR,
        "/score": {"text_1": "q", "text_2": "hi"},
    },
}


@pytest.fixture
def lines(caplog):
    caplog.set_level("INFO", "baton_api")
    return lambda: [record.fields for record in caplog.records if record.name == "baton_api.request_log"]


@pytest.fixture
def keyed_api(tmp_path, monkeypatch):
    """Each key's text is its name."""
    file = tmp_path / "keys.yaml"
    file.write_text(json.dumps({"keys": [{"name": name, "key": name} | more for name, more in KEYS.items()]}))

    def start(task=None, **settings):
        if task:
            pooling = PoolingConfig(task, ("mean",), "none", labels=("score",) if task == "classify" else ())
            monkeypatch.setattr(ModelFolder, "pooling", property(lambda _: pooling))
        return stand_in_api(access=AccessSettings(keys_file=str(file)), **settings)

    return start


async def post(api, path, key, **body):
    async with api.post(path, key, **body) as response:
        await response.read()
    await until(api.server.admission.idle.is_set)
    return response


async def test_no_post_gets_past_a_missing_key_or_a_limit_and_each_refusal_is_logged(keyed_api, lines):
    async with keyed_api() as api:
        await api.text(key="spent")
        for path in POSTS:
            assert (await post(api, path, None)).status == 401
            refused = await post(api, path, "spent")
            assert refused.status == 429 and {"Retry-After", "x-ratelimit-reset-requests"} <= set(refused.headers)
            logged = [(line["route"], line["status"], line["caller"]) for line in lines()[-2:]]
            assert logged == [(path, 401, None), (path, 429, "spent")]


@pytest.mark.parametrize("task", ROUTES)
async def test_work_is_done_only_with_a_keys_models_and_counts_as_that_keys(keyed_api, lines, task):
    async with keyed_api(task) as api:
        usage = api.server.admission.usage["team"]
        for path, body in ROUTES[task].items():
            assert (await post(api, path, "elsewhere", **body)).status == 403, path
            before = usage.prompt_tokens + usage.generated_tokens
            response, line = await post(api, path, "team", **body), lines()[-1]
            assert (response.status, response.headers["x-ratelimit-limit-tokens"]) == (200, "100000"), path
            work = api.engine.messages(Embed | Generate)[-1]
            assert (work.tenant.key, work.tenant.weight, work.cache_salt) == ("team", 3, "key team\n")
            assert api.preprocess.messages(Prepare)[-1].tenant == work.tenant
            assert (line["route"], line["caller"], line["model"], line["engine"]) == (path, "team", "stand-in", "0")
            assert line["request_id"] == response.headers["X-Request-Id"] and line["prefill_seconds"] > 0
            tokens = line["prompt_tokens"] + line["completion_tokens"]
            assert usage.prompt_tokens + usage.generated_tokens - before == tokens == (2 if task else 4)


async def test_an_embedding_has_a_priority_and_its_wait_for_a_dead_engine_is_not_taken_for_prefill(keyed_api, lines):
    async with keyed_api("embed", scheduling_policy="priority") as api:
        await asyncio.to_thread(api.engine.stop)
        await until(lambda: not api.fleet.engines.ready)
        waiting = asyncio.create_task(post(api, "/v1/embeddings", "team", input="hi", priority=-3))
        await until(lambda: api.fleet.engines.num_waiting)
        api.engine.start()
        assert (await waiting).status == 200 and api.engine.messages(Embed)[0].tenant.priority == -3
    assert lines()[0]["queue_seconds"] >= lines()[0]["no_engine_seconds"] > 0


def load_on_demand(api):
    @asynccontextmanager
    async def launch():
        yield asyncio.get_running_loop().create_future()

    loader = api.server.catalog.loader = ModelLoader(None)
    model = api.server.default_deployment.loadable = LoadableModel("stand-in", Offer({}), launch)
    loader.models[model.name] = model
    return model


async def test_only_an_admin_decides_how_long_a_model_stays_and_loading_one_counts(keyed_api, lines):
    async with keyed_api() as api:
        model = load_on_demand(api)
        await api.http.get("/info", headers={"x-api-key": "spent"})
        assert (await post(api, "/api/chat", "spent")).status == 429 and lines()[0]["no_engine_seconds"] > 0
        answered = await post(api, "/api/chat", "team", keep_alive=0, **ROUTES[None]["/api/chat"])
        assert (answered.status, answered.headers["X-Ignored-Fields"]) == (200, "keep_alive")
        assert (await post(api, "/api/chat", "team", keep_alive=0)).status == 403 and model.state == "loaded"
        assert (await post(api, "/api/chat", "boss", keep_alive=0)).status == 200
        await until(lambda: model.state == "unloaded")
