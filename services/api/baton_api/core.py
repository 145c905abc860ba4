"""Everything that an API replica's requests share."""

import time

from baton_api.adapters import Adapters
from baton_api.generation.admission import Admission
from baton_api.generation.request import ServedModel
from baton_api.generation.sampling import SamplingDefaults
from baton_api.metrics import Metrics
from baton_api.replicas.fleet import Fleet
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.session import State
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings

PLACEHOLDER_NAMES = ("tgi", "dummy")  # what TGI's clients and huggingface_hub send when they mean the one model


class Core:
    def __init__(
        self,
        settings: ApiSettings,
        model: ModelFolder,
        fleet: Fleet,
        adapters: AdapterSettings,
        download_dir: str | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.fleet = fleet
        self.names = settings.served_model_name or (model.name,)  # of the base model; answers give the first
        self.adapters = Adapters(adapters, self.names, fleet.engines, download_dir)
        self.sampling_defaults = SamplingDefaults(model, settings)
        self.admission = Admission(
            settings.max_concurrent_requests, settings.max_concurrent_sequences, settings.max_held_bytes
        )
        self.metrics = Metrics(self.names[0], fleet, self.admission, adapters.max_loras)
        self.started_at = int(time.time())
        self.draining = False

    @property
    def state(self) -> State:
        if self.draining:
            return "draining"
        return "ready" if self.adapters.checked and not self.fleet.missing else "loading"

    async def find_model(self, name: str | None) -> ServedModel:
        """What a client means by its `model` field."""
        if not name or name in self.names:
            return ServedModel(self.names[0])
        if adapter := await self.adapters.find(name):
            return ServedModel(name, adapter)
        if name in PLACEHOLDER_NAMES:
            return ServedModel(self.names[0])
        raise RequestError(
            f"The model `{shorten(name)}` does not exist. This server has `{self.names[0]}`; GET /v1/models lists all.",
            param="model",
            status=404,
            code="model_not_found",
        )
