"""One real preprocess or detok process, and a link to it with no API in between."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory

from baton_shared.links.connection import Connection
from baton_shared.messages.detok import FromDetok
from baton_shared.messages.preprocess import FromPreprocess
from baton_shared.messages.session import Report
from baton_shared.settings.links import LinkSettings
from tests.support.stack import clean_environment

# The exit code also says whether the service kept clear of the two slow imports.
PROGRAM = "import sys, baton_{}.main as m; m.run(); sys.exit(9 * bool({{'torch', 'transformers'}} & set(sys.modules)))"


class LoneWorker:
    def __init__(self, process):
        self.process, self.heard, self.link = process, asyncio.Queue(), None

    async def connect(self, address, inbound):
        while self.link is None or self.link.closed:
            assert self.process.poll() is None
            self.link = Connection(address, inbound, LinkSettings(), self._hear, lambda _: None)
            while not self.link.closed and self.heard.empty():
                await asyncio.sleep(0.05)
        # A `Hello` may already say "ready", but the worker describes itself between that and its first `Report`.
        while (await self.next(Report)).state != "ready":
            pass

    def _hear(self, message, frames):
        self.heard.put_nowait(message)

    async def next(self, kind=None):
        """The next message of a kind; by default, the next that is not a report."""
        while True:
            message = await asyncio.wait_for(self.heard.get(), 120)
            if isinstance(message, kind) if kind else not isinstance(message, Report):
                return message

    async def ask(self, message):
        self.link.send(message)
        return await self.next()


@asynccontextmanager
async def lone_worker(service, model, **variables):
    with TemporaryDirectory(dir="/tmp") as folder:
        variables |= {"BATON_MODEL": str(model), "BATON_LISTEN": f"ipc://{folder}/link"}
        process = subprocess.Popen([sys.executable, "-c", PROGRAM.format(service)], env=clean_environment(**variables))
        worker = LoneWorker(process)
        try:
            await worker.connect(variables["BATON_LISTEN"], FromDetok if service == "detok" else FromPreprocess)
            yield worker
            process.terminate()
            assert await asyncio.to_thread(process.wait, 60) == 0
        finally:
            process.kill()
            process.wait()
            if worker.link:
                worker.link.close()
