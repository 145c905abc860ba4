"""What every request to an API replica shares: who gets in, how much is admitted, and the models on offer."""

from collections.abc import Sequence

from baton_api.access import Access
from baton_api.admission import Admission
from baton_api.generation.deployment import Deployment, ServedModel
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.session import State
from baton_shared.settings.api import ApiSettings

PLACEHOLDER_NAMES = ("tgi", "dummy")  # TGI's clients and huggingface_hub send these when they mean the default model.


class Server:
    def __init__(self, settings: ApiSettings, access: Access, deployments: Sequence[Deployment]) -> None:
        self.settings = settings
        self.access = access
        self.admission = Admission(
            max_requests=settings.max_concurrent_requests,
            max_sequences=settings.max_concurrent_sequences,
            max_bytes=settings.max_held_bytes,
        )
        self.deployments = deployments
        self.draining = False

    @property
    def default_deployment(self) -> Deployment:
        """It answers the requests that name no model."""
        return self.deployments[0]

    @property
    def state(self) -> State:
        if self.draining:
            return "draining"
        return "ready" if all(deployment.is_ready for deployment in self.deployments) else "loading"

    async def find_model(self, name: str | None) -> ServedModel:
        """What a client means by its `model` field."""
        default = self.default_deployment.base_model
        if not name:
            return default
        for deployment in self.deployments:
            if model := await deployment.find_model(name):
                return model
        if name in PLACEHOLDER_NAMES:
            return default
        raise RequestError(
            f"The model `{shorten(name)}` does not exist. This server has `{default.name}`; GET /v1/models lists all.",
            param="model",
            status=404,
            code="model_not_found",
        )
