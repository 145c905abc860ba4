"""The servers that tests share, and the settings that keep property tests seeded and quick."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.stack import Stack

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# The suite means the same on every machine. Tests in tests/gpu name their device.
os.environ["BATON_DEVICE"] = "cpu"
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
def smol_stack():
    """The real SmolLM2-135M-Instruct with default flags. Tests leave it as they found it."""
    from tests.support.checkpoints import SMOL

    with Stack(SMOL) as stack:
        yield stack
