"""An engine that cannot see the API's copy of an adapter never answers with other weights under its name."""

import shutil

from msgspec.structs import replace

from baton_shared.model.adapter import open_adapter
from tests.support.adapters import peft_adapter
from tests.support.engines import Engine, ask


def test_an_evicted_adapter_whose_folder_has_changed_fails_its_own_requests_only(tiny_model, tmp_path):
    def request(name):
        adapter = replace(open_adapter(str(tmp_path / name)), kept_copy=str(tmp_path / "on another host"))
        return replace(ask([1, 2, 3], logprobs=0), adapter=adapter)

    for seed, name in enumerate("ab"):
        peft_adapter(tiny_model, tmp_path / name, seed=seed)
    engine, a, b = Engine(tiny_model).restart(max_loras=1), request("a"), request("b")
    first_a, first_b = engine.run(a, b)
    assert first_a.logprobs != first_b.logprobs

    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    overwritten, second_b = engine.run(a, b)
    shutil.rmtree(tmp_path / "a")
    (deleted,) = engine.run(a)
    assert second_b == first_b
    assert all("Load the adapter again" in answer.error and not answer.token_ids for answer in (overwritten, deleted))
