"""The three pools of workers that serve one model."""

from collections.abc import Iterator
from typing import Any

from baton_api.replicas.detok import DetokPool
from baton_api.replicas.engines import EnginePool
from baton_api.replicas.pool import Pool
from baton_api.replicas.replica import Replica
from baton_api.replicas.retries import RetryState
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import FromPreprocess, TokenizerInfo
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.api import WorkerAddresses
from baton_shared.settings.links import LinkSettings


class PreprocessPool(Pool):
    service = "preprocess"
    inbound = FromPreprocess

    _tokenizer_info: TokenizerInfo | None = None  # from the latest worker to connect

    async def wait_for_tokenizer_info(self) -> TokenizerInfo:
        await self.until_ready(RetryState())
        assert self._tokenizer_info is not None
        return self._tokenizer_info

    def on_message(self, replica: Replica, message: Any, frames: list[bytes]) -> None:
        if isinstance(message, TokenizerInfo):
            self._tokenizer_info = message
        else:
            super().on_message(replica, message, frames)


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

    def set_neighbours(self, name: str, other_models: set[str]) -> None:
        """For one of several models: its name for the logs, and those that the others' workers give in their hello."""
        for pool in self:
            pool.log_name, pool.other_models = name, other_models

    def detach(self, error: RequestError) -> None:
        for pool in self:
            pool.detach(error)

    async def until_ready(self) -> None:
        while self.missing:
            for pool in self:
                await pool.until_ready()
