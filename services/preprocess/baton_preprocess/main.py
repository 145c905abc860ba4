"""A preprocess worker. It gives each `Prepare` a task on the event loop, and sends its answer."""

import asyncio
from functools import partial
from hashlib import sha256

import uvloop

from baton_preprocess.inspection import PreprocessConfig, inspect
from baton_preprocess.preparer import Preparer
from baton_preprocess.threads import Threads
from baton_shared.messages.preprocess import Prepare, ToPreprocess
from baton_shared.messages.session import Cancel, Failure, Profile
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.worker import Session, Worker

TICK_SECONDS = 0.1


def run() -> None:
    """Serve until the worker has drained."""
    folder = open_model(read(ModelSettings))
    worker = Worker("preprocess", ToPreprocess, folder)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = PreprocessService(worker, runner.get_loop())
        with worker.serving(service):
            settings = PreprocessConfig()
            preparer = inspect(folder, settings)
            worker.add_description(preparer.tokenizer_info)
            worker.add_description(
                Profile.of(
                    chat_template=sha256((preparer.tokenizer_info.chat_template or "").encode()).hexdigest()[:16],
                    tokenizer_mode=folder.settings.tokenizer_mode,
                    mm_processor_kwargs=settings.media.mm_processor_kwargs,
                    **vars(settings.markup),
                )
            )
            runner.run(service.serve(preparer))


class PreprocessService:
    """The `on_` methods are called on the link thread, and hand everything to the loop."""

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
        self._worker = worker
        self._loop = loop
        self._threads = Threads()
        self._preparer: asyncio.Future[Preparer] = loop.create_future()
        self._tasks: dict[tuple[Session, int], asyncio.Task[None]] = {}

    async def serve(self, preparer: Preparer) -> None:
        self._preparer.set_result(preparer)
        self._worker.ready()
        while not self._worker.drained.is_set():
            # A long call into a tokenizer or a download cannot report progress, so this loop reports it for them.
            if self._threads.on_time:
                self._worker.note_progress()
            await asyncio.sleep(TICK_SECONDS)
        self._threads.close()

    @property
    def pending(self) -> int:
        return len(self._tasks) or self._threads.running  # a cancelled request's step may still run

    def on_session_start(self, session: Session) -> None:
        pass

    def on_message(self, session: Session, message: Prepare | Cancel, frames: list[bytes]) -> None:
        if isinstance(message, Cancel):
            self._loop.call_soon_threadsafe(self._cancel, session, message.ids)
        else:
            self._loop.call_soon_threadsafe(self._begin, session, message)

    def on_session_end(self, session: Session) -> None:
        self._loop.call_soon_threadsafe(self._cancel, session, None)

    def _begin(self, session: Session, request: Prepare) -> None:
        task = self._tasks[session, request.id] = self._loop.create_task(self._answer(session, request))
        task.add_done_callback(lambda _: self._tasks.pop((session, request.id), None))

    def _cancel(self, session: Session, ids: list[int] | None) -> None:
        for request_id in ids if ids is not None else [key[1] for key in self._tasks if key[0] == session]:
            if task := self._tasks.get((session, request_id)):
                task.cancel()

    async def _answer(self, session: Session, request: Prepare) -> None:
        isolation = partial(self._worker.isolating, session, request.id) if request.isolate else None
        try:
            preparer = await self._preparer
            run = partial(self._threads.run, isolation=isolation, tenant=request.tenant)
            prepared, frames = await preparer.prepare(request, run)
            self._worker.send(session, prepared, frames)
        except BaseException as error:
            # A panic in a Rust library is no `Exception`. Unanswered, its request would wait for ever.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._worker.send(session, Failure.of(request.id, error))
