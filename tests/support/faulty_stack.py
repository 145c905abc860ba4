"""A real server whose workers a test may slow down, break and kill."""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.faults import sitecustomize as faults
from tests.support.stack import Stack, wait_for


class FaultyWorkers:
    """The variables that give a server's workers the faults of `faults/sitecustomize.py`."""

    def __init__(self):
        self._marks = tempfile.TemporaryDirectory(prefix="marks-")
        path = os.pathsep.join(filter(None, [str(Path(faults.__file__).parent), os.environ.get("PYTHONPATH")]))
        self.variables = {"PYTHONPATH": path, "FAULT_MARKS": self._marks.name}

    def close(self):
        self._marks.cleanup()

    def slowed(self):
        """Each engine step waits a little, so that a tiny model's answer lasts long enough to be disturbed."""
        return self.marked(faults.SLOW_STEPS_MARK)

    @contextmanager
    def marked(self, name):
        mark = Path(self._marks.name, name)
        mark.touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)


class FaultyStack(Stack):
    """A worker that falls silent is soon given up.

    A service's restart is put off longer after each death in a row, so more than four deaths cost seconds each.
    """

    def __init__(self, model, *flags, env=None):
        self._workers = FaultyWorkers()
        self.slowed, self.marked = self._workers.slowed, self._workers.marked
        super().__init__(model, "--silence-timeout", 2, *flags, env=self._workers.variables | (env or {}))

    def stop(self):
        with closing(self._workers):
            super().stop()

    @property
    def resumes(self):
        return self.replicas("api")[0]["resumes"]

    def wait_until_replaced(self, pids):
        def replaced():
            replicas = self.request("/status")[1]["replicas"]
            return all(replica["state"] == "ready" and replica["pid"] not in pids for replica in replicas)

        wait_for(replaced, "every worker to be replaced")
