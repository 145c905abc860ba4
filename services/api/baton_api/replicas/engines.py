"""The pool of engines: their limits and loads, which one gets a sequence, and which sequence gets each output."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from baton_api.replicas.gate import Gate
from baton_api.replicas.pool import Pool
from baton_api.replicas.replica import Replica, Work
from baton_api.replicas.retries import RetryState
from baton_api.replicas.router import Router
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, CheckAdapter, EngineInfo, EngineLoad, FromEngine, Generate, Step
from baton_shared.messages.session import Profile
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.links import LinkSettings


class EnginePool(Pool):
    service = "engine"
    inbound = FromEngine

    def __init__(
        self, addresses: Sequence[str], model: ModelFolder, links: LinkSettings, failover_timeout: float
    ) -> None:
        super().__init__(addresses, model, links, failover_timeout)
        self.infos: dict[Replica, EngineInfo] = {}
        self.loads: dict[Replica, EngineLoad] = {}
        self.limits: EngineInfo | None = None  # of the ready engine with the shortest context, or the last such
        self.prompt_tokens = self.generated_tokens = 0  # for this API's requests
        self.num_without_engine = 0  # this API's sequences and calls that wait for any engine to be ready
        self.observe_step_tokens: Callable[[float], None] = lambda tokens: None
        self.gate = Gate()
        self._router = Router()

    @property
    def num_waiting(self) -> int:
        return self.num_without_engine + sum(load.waiting for load in self.loads.values())

    async def until_ready(self, retries: RetryState | None = None) -> None:
        is_request = int(retries is not None)  # The server's own start waits too.
        self.num_without_engine += is_request
        try:
            await super().until_ready(retries)
        finally:
            self.num_without_engine -= is_request

    async def wait_for_limits(self) -> EngineInfo:
        """What every engine can take, so that a sequence can move to any. Waits only for the very first engine."""
        while self.limits is None:
            await self.until_ready(RetryState())
        return self.limits

    def able_to_resume(self, length: int, profile: Profile | None) -> list[Replica]:
        """The ready engines whose context exceeds `length`. Those with `profile` win: they give the same bits."""
        fitting = [replica for replica in self.ready if length < self.infos[replica].max_model_len]
        return [replica for replica in fitting if replica.profile == profile] or fitting

    def submit(
        self,
        candidates: list[Replica],
        work: Work,
        message: Generate,
        frames: Sequence[bytes],
        hash_prompt: Callable[[], list[bytes]],
    ) -> Replica:
        """Set `message.id`, and send the message to the best of `candidates`."""
        ready = {replica.address: replica for replica in candidates}
        digests = hash_prompt() if len(ready) > 1 else []
        tokens = len(message.prompt.token_ids) + len(message.output_ids)
        replica = ready[self._router.choose(list(ready), digests, tokens)]
        message.id = replica.add(work)
        self._router.note_sent(replica.address, message.id, digests, tokens)
        replica.send(message, frames)
        return replica

    async def check_adapter(self, adapter: Adapter) -> bool:
        """Raises if it does not fit the model. Returns whether the engine could read a copy of it."""

        def message(call_id: int, isolate: bool) -> CheckAdapter:
            if isolate:  # A check cannot be isolated, and must not go on killing engines.
                raise RequestError("Two engines died while this adapter was being checked.", status=500)
            return CheckAdapter(call_id, adapter)

        answer, _ = await self.call(message)
        return bool(answer.can_read_copies)

    def kv_usage(self, replica: Replica) -> float:
        info = self.infos.get(replica)
        return self.loads[replica].used_blocks / max(1, info.num_blocks) if info else 0.0

    def describe(self, replica: Replica) -> dict[str, Any]:
        info = self.infos.get(replica)
        return (
            super().describe(replica)
            | (msgspec.structs.asdict(info) if info else {"backend": None, "fallbacks": []})
            | msgspec.structs.asdict(self.loads.get(replica, EngineLoad()))
            | {"kv_cache_usage": self.kv_usage(replica)}
        )

    def on_message(self, replica: Replica, message: Any, frames: list[bytes]) -> None:
        if isinstance(message, Step):
            self._on_step(replica, message, frames)
        elif isinstance(message, EngineInfo):
            self.infos[replica] = message
        else:
            super().on_message(replica, message, frames)

    def on_state_change(self, replica: Replica) -> None:
        super().on_state_change(replica)
        if replica.state == "loading":
            self._router.add(replica.address)
            self.loads[replica] = EngineLoad()
        elif replica.state == "draining":
            replica.reassign_work()
        elif replica.state == "down":
            self._router.remove(replica.address)
            self.infos.pop(replica, None)
            # Its counters stay as they were until the next boot starts them again.
            idle = {"running": 0, "waiting": 0, "queued_tokens": 0, "used_blocks": 0}
            self.loads[replica] = msgspec.structs.replace(self.loads[replica], **idle)
        infos = (self.infos[each] for each in self.ready)
        self.limits = min(infos, key=lambda info: info.max_model_len, default=self.limits)

    def _on_step(self, replica: Replica, step: Step, frames: list[bytes]) -> None:
        self.loads[replica] = step.load
        self._router.observe(replica.address, step)
        work, tokens_before = replica.work, self.prompt_tokens + self.generated_tokens
        for output in step.outputs:
            sequence = work.pop(output.id, None) if output.finish_reason else work.get(output.id)
            if sequence:  # None if it has been cancelled
                self.generated_tokens += len(output.token_ids)
                sequence.deliver(output, frames)
        for _ in range(step.num_steps if step.outputs else 0):
            self.observe_step_tokens((self.prompt_tokens + self.generated_tokens - tokens_before) / step.num_steps)

    def _forget(self, replica: Replica) -> None:
        super()._forget(replica)
        self.loads.pop(replica, None)
