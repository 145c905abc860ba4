"""Connects the step loop to the links: requests come in between steps, and their outputs go to each API.

Each message wakes an API, a detok and a client. Where those take their time from the kernels' cores, the outputs of
several quick steps share one message.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from baton_engine.core import EngineCore
from baton_engine.intake import accept, accept_call
from baton_engine.running.adapters import can_read_copies, read_adapter
from baton_engine.scheduling.pooling import EmbedCall, PoolingSequence
from baton_engine.scheduling.scheduler import SequenceUpdate
from baton_engine.scheduling.sequence import Sequence
from baton_shared.errors import RequestError
from baton_shared.messages.engine import AdapterFits, CheckAdapter, Embed, Embedded, EngineInfo, Generate, Output, Step
from baton_shared.messages.session import Cancel, Failure
from baton_shared.worker import Session, Worker

IDLE_SECONDS = 0.25  # how often an idle loop looks whether it should exit
INBOX_SECONDS = 0.05  # between two steps; a burst of requests that takes longer is taken in over several
MAX_STEPS_IN_MESSAGE = 12


@dataclass
class ApiState:
    """What the engine holds for one API replica."""

    sequences: dict[int, Sequence] = field(default_factory=dict)
    calls: dict[int, EmbedCall] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)  # not yet sent
    last_id: int = -1  # of its latest request
    last_step: Step | None = None


class EngineServer:
    """The `on_` methods run on the link thread and only post to the inbox; all else belongs to the thread in `run`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._background = ThreadPoolExecutor(2, "background")  # for work that must not hold up the steps
        self._apis: dict[Session, ApiState] = {}
        self._num_sequences = 0
        self._unsent_steps = 0
        self._send_by = 0.0  # when the outputs that are held back must be on their way, by `time.monotonic`
        self._info_lock = threading.Lock()
        self._awaiting_info: list[Session] | None = []  # sessions opened while the model loads; then None

    @property
    def pending(self) -> int:
        return self._num_sequences + self._inbox.qsize()

    def on_session_start(self, session: Session) -> None:
        with self._info_lock:
            if self._awaiting_info is None:
                self._worker.send(session, self._info)
            else:
                self._awaiting_info.append(session)
        self._inbox.put(partial(self._open, session))

    def on_message(
        self, session: Session, message: Generate | Embed | Cancel | CheckAdapter, frames: list[bytes]
    ) -> None:
        if isinstance(message, Generate):
            self._inbox.put(partial(self._add, session, message, frames))
        elif isinstance(message, Embed):
            self._inbox.put(partial(self._add_call, session, message))
        elif isinstance(message, Cancel):
            self._inbox.put(partial(self._cancel, session, message.ids))
        else:
            self._inbox.put(partial(self._check_adapter, session, message))

    def on_session_end(self, session: Session) -> None:
        self._inbox.put(partial(self._close, session))

    def run(self, core: EngineCore, info: EngineInfo, output_interval: float = 0.0) -> None:
        """Serve until the worker has drained. No output is held back for more than `output_interval` seconds."""
        self._core, self._info, self._output_interval = core, info, output_interval
        core.announce_isolation = lambda sequence: self._worker.isolating(sequence.session, sequence.request.id)
        with self._info_lock:
            for session in self._awaiting_info or ():
                self._worker.send(session, info)
            self._awaiting_info = None
        self._worker.ready()
        while not self._worker.drained.is_set():
            if self._process_inbox(wait=not core.has_work):
                started = time.monotonic()
                self._deliver(core.step(), started)
                self._worker.note_progress()
        self._background.shutdown(wait=False, cancel_futures=True)

    def _process_inbox(self, wait: bool) -> bool:
        """Do what the link thread has posted. False if it waited and nothing came."""
        if wait:
            try:
                self._inbox.get(timeout=IDLE_SECONDS)()
            except Empty:
                return False
        deadline = time.monotonic() + INBOX_SECONDS
        while not self._inbox.empty() and time.monotonic() < deadline:
            self._send_now()  # The next step may be a long one.
            self._inbox.get()()
        return True

    def _open(self, session: Session) -> None:
        self._apis[session] = ApiState()
        scheduler = self._core.scheduler
        self._worker.send(session, Step(scheduler.load, stored=scheduler.pool.digests.joined()))

    def _close(self, session: Session) -> None:
        self._cancel(session, [*self._apis[session].sequences, *self._apis[session].calls])
        del self._apis[session]

    def _add(self, session: Session, request: Generate, frames: list[bytes]) -> None:
        self._cancel(session, [request.id])
        api, config = self._apis[session], self._core.scheduler.config
        api.last_id = request.id
        try:
            sequence = accept(request, self._info, config, frames, session)
        except Exception as error:
            self._fail(session, request.id, error)
            return
        if isinstance(sequence, Output):  # A resumed answer that already fills the context.
            api.outputs.append(sequence)
            return
        api.sequences[request.id] = sequence
        self._num_sequences += 1
        self._core.scheduler.add(sequence)

    def _add_call(self, session: Session, request: Embed) -> None:
        self._cancel(session, [request.id])
        try:
            call = self._apis[session].calls[request.id] = accept_call(request, self._info, session)
        except RequestError as error:
            self._fail(session, request.id, error)
            return
        self._num_sequences += 1
        self._core.scheduler.embed_queue.add(call)

    def _answer_if_complete(self, call: EmbedCall) -> None:
        calls = self._apis[call.session].calls
        if not call.num_missing and call.request.id in calls:
            del calls[call.request.id]
            self._num_sequences -= 1
            self._worker.send(call.session, Embedded(call.request.id, call.queue_seconds), call.outputs)

    def _check_adapter(self, session: Session, check: CheckAdapter) -> None:
        def answer() -> None:
            try:
                read_adapter(check.adapter, self._core.executor.check_adapter)
                self._worker.send(session, AdapterFits(check.id, can_read_copies(check.adapter)))
            except Exception as error:
                self._worker.send(session, Failure.of(check.id, error))

        self._background.submit(answer)

    def _fail(self, session: Session, request_id: int, error: BaseException) -> None:
        self._send_now()  # The tokens before a failure go out before it.
        self._cancel(session, [request_id])
        self._worker.send(session, Failure.of(request_id, error))

    def _cancel(self, session: Session, ids: list[int]) -> None:
        for request_id in ids:
            if sequence := self._apis[session].sequences.pop(request_id, None):
                self._num_sequences -= 1
                self._core.scheduler.remove(sequence)
            elif call := self._apis[session].calls.pop(request_id, None):
                self._num_sequences -= 1
                self._core.scheduler.remove_call(call)

    def _deliver(self, updates: list[SequenceUpdate], started: float) -> None:
        """Take in a step's outputs, and send them unless another step as long as this one can join them in time."""
        for sequence, outcome in updates:
            if isinstance(outcome, RequestError):
                self._fail(sequence.session, sequence.request.id, outcome)
                continue
            if isinstance(sequence, PoolingSequence):
                self._answer_if_complete(sequence.call)
                continue
            self._apis[sequence.session].outputs.append(outcome)
            if outcome.finish_reason:
                self._cancel(sequence.session, [outcome.id])
            # The API tells by a resumed sequence's progress whether that is what kills engines, so it is not held back.
            if outcome.finish_reason or outcome.started or sequence.request.output_ids or sequence.request.isolate:
                self._send_by = 0.0
        self._unsent_steps += 1
        now = time.monotonic()
        if now + (now - started) > self._send_by or self._unsent_steps >= MAX_STEPS_IN_MESSAGE or not updates:
            self._send_steps()

    def _send_now(self) -> None:
        """Send what is held back, and have the next step's outputs sent at once too."""
        if self._unsent_steps:
            self._send_steps()
        self._send_by = 0.0

    def _send_steps(self) -> None:
        """Send each API its own outputs, with the engine's load and the changes to its prefix cache."""
        scheduler = self._core.scheduler
        load, (stored, evicted) = scheduler.load, scheduler.pool.digests.take_changes()
        for session, api in self._apis.items():
            step = Step(load, api.outputs, stored, evicted, api.last_id, self._unsent_steps)
            if step != api.last_step:  # The loop also turns while every sequence waits for another thread.
                self._worker.send(session, step)
            api.outputs, api.last_step = [], step
        self._unsent_steps = 0
        # While a prompt waits, the next step may be a long one.
        self._send_by = 0.0 if load.queued_tokens or not load.running else time.monotonic() + self._output_interval
        self._worker.gauges = {
            "running": load.running,
            "waiting": load.waiting,
            "queued_tokens": load.queued_tokens,
            "kv_cache_usage": load.used_blocks / self._info.num_blocks,
        }
