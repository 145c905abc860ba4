"""A detok worker. It answers a small call on the link thread, and a large or isolated one on another thread."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from baton_detok.detokenizer import Detokenizer
from baton_shared.messages.detok import Detokenize, Detokenized, Job, Result, ToDetok
from baton_shared.messages.session import Cancel, Failure
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer
from baton_shared.worker import Session, Worker

log = logging.getLogger(__name__)

INLINE_COST = 4096  # as `_cost` counts it; a call of this size takes a few milliseconds


def run() -> None:
    """Serve until the worker has drained."""
    folder = open_model(read(ModelSettings))
    worker = Worker("detok", ToDetok, folder)
    service = DetokService(worker)
    with worker.serving(service):
        service.start(Detokenizer(load_tokenizer(folder).vocabulary))
        worker.drained.wait()


class DetokService:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._detokenizer: Detokenizer | None = None
        self._background = ThreadPoolExecutor(1, thread_name_prefix="detok")
        self._queued: set[tuple[Session, int]] = set()
        # Held throughout an isolated call, and by the link thread while it works.
        self._isolation_lock = threading.Lock()

    def start(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._worker.ready()

    @property
    def pending(self) -> int:
        return len(self._queued)

    def on_session_start(self, session: Session) -> None:
        pass

    def on_session_end(self, session: Session) -> None:
        self._queued.difference_update([key for key in self._queued.copy() if key[0] == session])

    def on_message(self, session: Session, message: Detokenize | Cancel, frames: list[bytes]) -> None:
        if isinstance(message, Cancel):
            self._queued.difference_update((session, call_id) for call_id in message.ids)
        elif self._detokenizer is None:
            self._worker.send(session, Failure(message.id, "The tokenizer is still loading.", status=503))
        elif not message.isolate and _cost(message) <= INLINE_COST and self._isolation_lock.acquire(blocking=False):
            try:
                self._worker.send(session, self._answer(message))
            finally:
                self._isolation_lock.release()
        else:
            self._queued.add((session, message.id))
            self._background.submit(self._answer_later, session, message)

    def _answer_later(self, session: Session, call: Detokenize) -> None:
        if (session, call.id) not in self._queued:
            return
        with (
            self._isolation_lock if call.isolate else nullcontext(),
            self._worker.isolating(session, call.id) if call.isolate else nullcontext(),
        ):
            answer = self._answer(call)
        self._worker.send(session, answer)
        self._queued.discard((session, call.id))

    def _answer(self, call: Detokenize) -> Detokenized:
        return Detokenized(call.id, [self._run(job) for job in call.jobs])

    def _run(self, job: Job) -> Result:
        assert self._detokenizer is not None
        self._worker.note_progress()
        try:
            return self._detokenizer.run(job)
        except Exception as error:
            log.exception("A job failed")
            return Result([], job.state, error=f"The answer could not be turned into text ({type(error).__name__}).")


def _cost(call: Detokenize) -> int:
    """In tokens, weighted by the stop strings to look for and the top tokens to report."""
    return sum(len(job.token_ids) * (1 + len(job.options.stop) // 4) + sum(map(len, job.top_ids)) for job in call.jobs)
