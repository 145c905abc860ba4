"""Ollama's clients are told what the server does with a model now, not only what its files hold."""

from dataclasses import replace

import pytest
from gguf import LlamaFileType

from baton_api.dialects.ollama.cards import PICTURE_MODEL_TYPES
from baton_preprocess.media.processors import PROCESSORS
from baton_shared.model.gguf.header import FILE_TYPES
from baton_shared.settings.model import ModelSettings
from tests.api.stand_ins import stand_in_api, stand_in_model


async def card(api):
    async with api.http.get("/api/tags") as response:
        return (await response.json())["models"][0]


async def test_the_digest_follows_a_trainers_weights(tmp_path):
    async with stand_in_api() as api:
        before = await card(api)
        api.fleet.engines.model = stand_in_model(tmp_path, step=2)
        assert (await card(api))["digest"] != before["digest"]


@pytest.mark.parametrize(
    ("model_type", "settings", "has_vision"),
    [
        ("gemma3", {}, True),
        ("llava", {}, False),
        ("gemma3", {"model_impl": "transformers"}, False),
        ("gemma3", {"language_model_only": True}, False),
    ],
)
async def test_vision_is_claimed_only_where_the_tower_runs(tmp_path, model_type, settings, has_vision):
    model = stand_in_model(tmp_path, model_type=model_type, vision_config={})
    async with stand_in_api() as api:
        api.server.default_deployment.folder = replace(model, settings=ModelSettings(**settings))
        assert ("vision" in (await card(api))["capabilities"]) == has_vision


def test_the_types_that_claim_vision_are_those_whose_pictures_preprocess_reads():
    assert {name for name, processor in PROCESSORS.items() if processor.kind == "image"} == PICTURE_MODEL_TYPES


async def test_a_gguf_file_answers_to_its_own_name():
    async with stand_in_api(served_model_name=("/models/Tiny-Q4_0.gguf",)) as api:
        names = ("Tiny-Q4_0.gguf", "tiny-q4_0:latest", "Q4_0", "models")
        assert [(await api.complete(model=name, max_tokens=1))[0] for name in names] == [200, 200, 404, 404]


def test_the_names_of_file_types_are_llama_cpps():
    assert all(LlamaFileType(number).name.partition("_")[2] == name for number, name in FILE_TYPES.items())
