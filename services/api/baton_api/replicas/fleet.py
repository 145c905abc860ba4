"""The three pools of workers that an API replica uses."""

from collections.abc import Iterator

from baton_api.replicas.detok import DetokPool
from baton_api.replicas.engines import EnginePool
from baton_api.replicas.pool import Pool, PreprocessPool
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.api import WorkerAddresses
from baton_shared.settings.links import LinkSettings


class Fleet:
    def __init__(
        self, addresses: WorkerAddresses, model: ModelFolder, links: LinkSettings, failover_timeout: float
    ) -> None:
        self.preprocess = PreprocessPool(addresses.preprocess_addresses, model, links, failover_timeout)
        self.engines = EnginePool(addresses.engine_addresses, model, links, failover_timeout)
        self.detok = DetokPool(addresses.detok_addresses, model, links, failover_timeout)

    def __iter__(self) -> Iterator[Pool]:
        return iter((self.preprocess, self.engines, self.detok))

    @property
    def missing(self) -> list[str]:
        """The services that have no ready replica."""
        return [pool.service for pool in self if not pool.ready]

    async def until_ready(self) -> None:
        while self.missing:
            for pool in self:
                await pool.until_ready()
