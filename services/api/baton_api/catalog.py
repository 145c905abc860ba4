"""Opens a deployment for each model that an API offers, whether its workers run elsewhere or are loaded on demand."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import partial

from baton_api.generation.deployment import Deployment
from baton_api.generation.loader import LoadableModel, ModelLoader
from baton_api.replicas.fleet import Fleet
from baton_api.replicas.supervisor import SupervisorLink
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.supervisor import Catalog, Offer
from baton_shared.model.folder import open_model
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.catalog import names_in
from baton_shared.settings.declare import read
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)

NO_WORKERS = WorkerAddresses((), (), ())


class ModelCatalog:
    """The models in their order. One whose files cannot be opened has no deployment, and fails only its requests."""

    def __init__(self, deployments: Sequence[Deployment] = ()) -> None:
        self.deployments = list(deployments)
        self.problems: dict[str, str] = {}  # by each name of a model that has no deployment
        self.added: asyncio.Queue[Deployment] = asyncio.Queue()  # those that came after the start
        self.loader: ModelLoader | None = None
        self.default_name = deployments[0].names[0] if deployments else ""

    async def pull(self, name: str) -> None:
        """Download a model and offer it."""
        raise RequestError(
            "This server downloads no models for its clients. Its operator can add one with `baton pull` and a restart,"
            " or allow downloads with `baton serve --allow-pull`.",
            status=403,
        )

    async def preload(self) -> None:
        """Return once the models that are loaded at the start have been."""

    def _note_problem(self, variables: Mapping[str, str], problem: str) -> None:
        names = names_in(variables)
        log.error("%s cannot be loaded. %s", names[0], problem)
        self.problems |= dict.fromkeys(names, problem)

    def _require_a_deployment(self) -> None:
        if not self.deployments:
            raise StartupError(" ".join(f"{name}: {problem}" for name, problem in self.problems.items()))


class StackCatalog(ModelCatalog):
    """Something else runs the workers. Models may share addresses, since a worker's hello names its model."""

    def __init__(self, environments: Sequence[Mapping[str, str]], links: LinkSettings) -> None:
        super().__init__()
        if not environments:
            raise StartupError("Name a model, as in `baton api HuggingFaceTB/SmolLM2-360M-Instruct`.")
        self.default_name = names_in(environments[0])[0]
        sources = {read(ModelSettings, each).model for each in environments}
        for variables in environments:
            addresses = read(WorkerAddresses, variables)
            try:
                deployment = _open_deployment(variables, addresses, links)
            except StartupError as error:
                if len(environments) == 1:
                    raise
                self._note_problem(variables, str(error))
                continue
            if len(environments) > 1:
                deployment.fleet.set_neighbours(deployment.names[0], sources - {deployment.folder.name})
            self.deployments.append(deployment)
        self._require_a_deployment()


class OnDemandCatalog(ModelCatalog):
    """A supervisor runs a model's workers for as long as the loader wants them."""

    loader: ModelLoader

    def __init__(self, supervisor: SupervisorLink, catalog: Catalog, links: LinkSettings) -> None:
        super().__init__()
        self.loader = ModelLoader(catalog.max_loaded)
        self.default_name = names_in(catalog.offers[0].variables)[0]
        self._supervisor = supervisor
        self._catalog = catalog
        self._links = links
        for offer in catalog.offers:
            try:
                self._add(offer, self._open(offer))
            except StartupError as error:
                self._note_problem(offer.variables, str(error))
        self._require_a_deployment()

    async def pull(self, name: str) -> None:
        if not self._catalog.allow_pull:
            await super().pull(name)
        try:
            offer = await self._supervisor.pull(name)
            deployment = await asyncio.to_thread(self._open, offer)
        except StartupError as error:
            raise RequestError(str(error), param="model") from None
        if deployment.names[0] not in self.loader.models:  # Two clients may pull it together.
            self._add(offer, deployment)
            self.problems.pop(deployment.names[0], None)
            self.added.put_nowait(deployment)

    async def preload(self) -> None:
        if self._catalog.preload:
            await self.loader.preload()

    def _open(self, offer: Offer) -> Deployment:
        if offer.problem:
            raise StartupError(offer.problem)
        return _open_deployment(offer.variables, NO_WORKERS, self._links)

    def _add(self, offer: Offer, deployment: Deployment) -> None:
        name, fleet = deployment.names[0], deployment.fleet
        fleet.set_neighbours(name, set())
        launch = partial(self._supervisor.loaded, name, fleet, deployment.adapters.check_given)
        deployment.loadable = self.loader.models[name] = LoadableModel(name, offer, launch)
        self.deployments.append(deployment)


def _open_deployment(variables: Mapping[str, str], addresses: WorkerAddresses, links: LinkSettings) -> Deployment:
    settings, folder = read(ApiSettings, variables), open_model(read(ModelSettings, variables))
    fleet = Fleet(addresses, folder, links, settings.failover_timeout)
    return Deployment(folder, fleet, settings, read(AdapterSettings, variables))
