"""What every request to an API replica shares: who gets in, how much is admitted, and the models on offer."""

import re
from collections.abc import Callable, Sequence

from baton_api.access import Access
from baton_api.admission import Admission
from baton_api.catalog import ModelCatalog
from baton_api.generation.deployment import Deployment, ServedModel
from baton_api.store.records import RecordStore
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.session import State
from baton_shared.settings.api import ApiSettings

PLACEHOLDER_NAMES = ("tgi", "dummy")  # TGI's clients and huggingface_hub send these when they mean the default model.
OLLAMA_AFFIXES = re.compile(r"^(hf|huggingface)\.co/|:latest$", re.IGNORECASE)
SHOWN_NAMES = 10


class Server:
    def __init__(
        self, settings: ApiSettings, access: Access, catalog: ModelCatalog, store: RecordStore | None = None
    ) -> None:
        self.settings = settings
        self.access = access
        self.admission = Admission(
            max_requests=settings.max_concurrent_requests,
            max_sequences=settings.max_concurrent_sequences,
            max_bytes=settings.max_held_bytes,
        )
        self.catalog = catalog
        self.store = store
        self.deployments = catalog.deployments
        self.has_preloaded = False
        self.draining = False
        self.is_accepting = False  # new connections

    @property
    def default_deployment(self) -> Deployment:
        """Its metrics count what belongs to no model."""
        return self.deployments[0]

    @property
    def state(self) -> State:
        """One model's trouble must not make a load balancer cut off the others."""
        if self.draining:
            return "draining"
        is_ready = self.has_preloaded if self.catalog.loader else any(each.is_ready for each in self.deployments)
        return "ready" if is_ready else "loading"

    @property
    def takes_new_work(self) -> bool:
        return self.is_accepting and self.state == "ready"

    def find_deployment(self, name: str) -> Deployment | None:
        """By an exact name, or else as Ollama's clients spell it, or by the name of its GGUF file."""
        if exact := next((each for each in self.deployments if name in each.names), None):
            return exact
        loose = _loose(name)
        if found := next((each for each in self.deployments if loose in map(_loose, each.names)), None):
            return found
        file = f"/{loose.removesuffix('.gguf')}.gguf"
        files = [each for each in self.deployments if f"/{each.names[0].lower()}".endswith(file)]
        return files[0] if len(files) == 1 else None

    async def find_model(self, name: str | None, may_use: Callable[[Sequence[str]], bool]) -> ServedModel:
        """What a client means by its `model` field. Naming none means the first.

        An error tells only of the models whose names pass `may_use`.
        """
        name = name or self.catalog.default_name
        spellings = list(dict.fromkeys([name, plain_name(name)]))
        if not any(name in deployment.names for deployment in self.deployments):
            self._refuse_if_broken([each for each in spellings if may_use([each])])
            for deployment in self.deployments:
                for spelling in spellings:
                    if model := await deployment.find_model(spelling):
                        return model
        if found := self.find_deployment(name):
            return found.base_model
        if name in PLACEHOLDER_NAMES and name != self.catalog.default_name:
            return await self.find_model(None, may_use)
        raise _not_found(name, [each.names[0] for each in self.deployments if may_use(each.names)])

    def _refuse_if_broken(self, spellings: list[str]) -> None:
        for name in spellings:
            if problem := self.catalog.problems.get(name):
                raise RequestError(f"{name} cannot be loaded. {problem}", status=500, code="model_load_failed")


def _not_found(name: str, others: list[str]) -> RequestError:
    known = ", ".join(f"`{other}`" for other in others[:SHOWN_NAMES])
    advice = f"This server has {known}; GET /v1/models lists all" if known else "GET /v1/models lists those that do"
    return RequestError(
        f"The model `{shorten(name)}` does not exist. {advice}.", param="model", status=404, code="model_not_found"
    )


def plain_name(name: str) -> str:
    """Without the Hub's host and the default tag, which Ollama's clients add."""
    return OLLAMA_AFFIXES.sub("", name)


def _loose(name: str) -> str:
    return plain_name(name).lower()
