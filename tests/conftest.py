"""The servers that tests share, how tests are dealt out to pytest-xdist's workers, and settings for the whole suite."""

import atexit
import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.faulty_stack import FaultyStack
from tests.support.stack import DEFAULT_VARIABLES, Stack

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# The suite means the same on every machine. Tests in tests/gpu name their device.
os.environ["BATON_DEVICE"] = "cpu"
# Other tests use the other cores, and a team of threads that has to share a core spends its time spinning.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
DEFAULT_VARIABLES["BATON_THREADS"] = "1"
# Hundreds of processes import the same source, and only the first should have to compile it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The slow folders go first, so that the quick files are left to even out the workers at the end.
SLOW_FOLDERS = ["stack", "deploy", "web", "engine", "cli"]
# The files that use one of these fixtures go to one worker. `tiny_stack` is too common for that, so each has its own.
SHARED_FIXTURES = {"smol_stack", "disposable_stack", "skip_what_needs_a_gpu"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and transformers, whose millions of objects the garbage collector need never walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


def pytest_collection_modifyitems(config, items):
    """A file runs whole on one worker, so that its fixtures are set up once."""

    def turn(item):
        folder = item.path.relative_to(config.rootpath).parts[1]
        return SLOW_FOLDERS.index(folder) if folder in SLOW_FOLDERS else len(SLOW_FOLDERS)

    items.sort(key=turn)
    groups = {item.path: name for item in items for name in sorted(SHARED_FIXTURES.intersection(item.fixturenames))}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path, str(item.path))))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_stack(tiny_model):
    """A random Llama with default flags. Tests leave it as they found it."""
    with Stack(tiny_model) as stack:
        yield stack


@pytest.fixture(scope="session")
def disposable_stack(tiny_model):
    """The same model, on workers that tests may kill. A test waits until they have been replaced."""
    with FaultyStack(tiny_model) as stack:
        yield stack


@pytest.fixture(scope="session")
def smol_stack():
    """The real SmolLM2-135M-Instruct with default flags. Tests leave it as they found it."""
    from tests.support.checkpoints import SMOL

    with Stack(SMOL) as stack:
        yield stack
