"""Everything that an API replica's requests share."""

import time

from baton_api.generation.admission import Admission
from baton_api.generation.sampling import SamplingDefaults
from baton_api.metrics import Metrics
from baton_api.replicas.fleet import Fleet
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter
from baton_shared.messages.session import State
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.api import ApiSettings


class Core:
    def __init__(self, settings: ApiSettings, model: ModelFolder, fleet: Fleet) -> None:
        self.settings = settings
        self.model = model
        self.fleet = fleet
        self.names = settings.served_model_name or (model.name,)  # of the base model; answers give the first
        self.sampling_defaults = SamplingDefaults(model)
        self.admission = Admission(
            settings.max_concurrent_requests, settings.max_concurrent_sequences, settings.max_held_bytes
        )
        self.metrics = Metrics(self.names[0], fleet, self.admission)
        self.started_at = int(time.time())
        self.draining = False

    @property
    def state(self) -> State:
        return "draining" if self.draining else "loading" if self.fleet.missing else "ready"

    async def find_model(self, name: str | None) -> tuple[str, Adapter | None]:
        """The name to answer under and the adapter to use, for the model that a client asked for."""
        if not name or name in self.names:
            return self.names[0], None
        raise RequestError(
            f"The model `{shorten(name)}` does not exist. This server has `{self.names[0]}`; GET /v1/models lists all.",
            param="model",
            status=404,
            code="model_not_found",
        )
