"""One checkpoint as the API serves it: its files, workers, defaults, adapters and metrics."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from baton_api.adapters import Adapters
from baton_api.generation.events import Token
from baton_api.generation.loader import Lease, LoadableModel
from baton_api.generation.sampling import SamplingDefaults
from baton_api.generation.tokens import detokenize
from baton_api.generation.training import TrainingControl
from baton_api.metrics import RequestMetrics
from baton_api.replicas.fleet import Fleet
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, EngineInfo
from baton_shared.messages.pooling import PoolingInputs
from baton_shared.messages.preprocess import Chat, Constraint, Prepare, Prepared, Text
from baton_shared.messages.tenant import ANYONE, Tenant
from baton_shared.messages.transcription import Recording
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings


class Deployment:
    def __init__(
        self, folder: ModelFolder, fleet: Fleet, settings: ApiSettings, adapter_settings: AdapterSettings
    ) -> None:
        self.folder = folder
        self.fleet = fleet
        self.settings = settings
        self.names = settings.served_model_name or (folder.name,)
        self.base_model = ServedModel(self, self.names[0])
        self.adapters = Adapters(adapter_settings, self.names, fleet.engines, folder.settings.download_dir)
        self.adapter_settings = adapter_settings
        self.training = TrainingControl(folder, fleet.engines)
        self.sampling_defaults = SamplingDefaults(folder, settings)
        self.metrics = RequestMetrics(self.names[0])
        fleet.engines.observe_step_tokens = self.metrics.iteration_tokens.observe
        self.created_at = int(time.time())
        self.loadable: LoadableModel | None = None  # if it is loaded on demand

    @property
    def state(self) -> str:
        """ready, loading, unloading, unloaded or failed."""
        loadable = self.loadable
        if loadable is None or loadable.state == "loaded":
            return "ready" if self.is_ready else "loading"
        return "failed" if loadable.problem else loadable.state

    @property
    def task(self) -> str:
        """generate, embed or classify."""
        return self.folder.pooling.task if self.folder.pooling else "generate"

    @property
    def is_ready(self) -> bool:
        return self.adapters.checked and not self.fleet.missing

    @property
    def max_model_len(self) -> int | None:
        """Until an engine has reported it, the supervisor's estimate or None."""
        if limits := self.fleet.engines.limits:
            return limits.max_model_len
        return self.loadable.offer.context if self.loadable else None

    async def find_model(self, name: str) -> "ServedModel | None":
        """The base model answers under its first name, whichever of its names was asked for."""
        if name in self.names:
            return self.base_model
        adapter = await self.adapters.find(name)
        return ServedModel(self, name, adapter) if adapter else None

    async def list_models(self) -> list["ServedModel"]:
        """One for each name that a request may give."""
        adapters = await self.adapters.list_all()
        return [ServedModel(self, name, adapters.get(name)) for name in (*self.names, *adapters)]


@dataclass(frozen=True)
class ServedModel:
    """A deployment as a request names it: the base model, or the base model with one of its adapters."""

    deployment: Deployment
    name: str  # Answers carry this name.
    adapter: Adapter | None = None
    tenant: Tenant = ANYONE  # whose work is sent to it
    cache_group: str = ""
    lease: Lease | None = None  # the request's hold on a model that is loaded on demand

    @property
    def key_names(self) -> Sequence[str]:
        """A key that lists any of a base model's names may use it under all. An adapter must be listed itself."""
        return [self.name] if self.adapter else self.deployment.names

    def cache_salt(self, own: str) -> str:
        """A request's `cache_salt` as engines get it. No group's name has a line break, so no salt reaches another."""
        return f"{self.cache_group}\n{own}" if self.cache_group else own

    async def until_loaded(self) -> None:
        """Await this before any use of its workers."""
        if self.lease:
            await self.lease.wait()

    def with_priority(self, priority: int) -> "ServedModel":
        if not priority:
            return self
        if self.deployment.settings.scheduling_policy != "priority":
            problem = "priority is not supported without --scheduling-policy priority. Leave it out, or send 0."
            raise RequestError(problem, param="priority", code="unsupported_parameter")
        return replace(self, tenant=msgspec.structs.replace(self.tenant, priority=priority))

    async def limits(self) -> EngineInfo:
        await self.until_loaded()
        return await self.deployment.fleet.engines.wait_for_limits()

    @property
    def was_trained_on_pictures(self) -> bool:
        """True even if no tower is loaded, so that a picture is then refused instead of being read as text."""
        return "vision_config" in self.deployment.folder.config

    async def preprocess(
        self,
        source: Chat | Text | Recording | PoolingInputs,
        *,
        describe_tokens: bool = False,
        constraint: Constraint | None = None,
        max_model_len: int | None = None,
        bad_words: Sequence[str] = (),
        thinking_budget: int | None = None,
    ) -> tuple[Prepared, list[bytes]]:
        """Apply the chat template, tokenize and load media. The tensors of the media come back as raw frames."""
        await self.until_loaded()
        return await self.deployment.fleet.preprocess.call(
            lambda call_id, isolate: Prepare(
                call_id,
                source,
                describe_tokens=describe_tokens,
                isolate=isolate,
                constraint=constraint,
                max_model_len=max_model_len,
                bad_words=list(bad_words),
                thinking_budget=thinking_budget,
                adapter_templates=self.adapter.chat_templates if self.adapter else None,
                tenant=self.tenant,
            )
        )

    async def tokenize(self, source: Chat | Text) -> list[int]:
        prepared, _ = await self.preprocess(source)
        return prepared.prompt.token_ids

    async def token_bytes(self, token_ids: list[int]) -> list[bytes]:
        """Each token's exact bytes, which may be part of a character."""
        await self.until_loaded()
        tokens = await detokenize(self.deployment.fleet.detok, token_ids, [None] * len(token_ids))
        return [token.logprobs.chosen.utf8 for token in tokens if token.logprobs]

    async def detokenize(self, token_ids: list[int]) -> list[Token]:
        await self.until_loaded()
        return await detokenize(self.deployment.fleet.detok, token_ids)
