"""One tiny Mistral, of which each test gets a copy to rewrite or damage."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import logits_of, random_ids, transformers_model
from tests.support.rewrites import copy_of


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original"), "mistral")


@pytest.fixture(scope="package")
def expected(original):
    """Its logits for `random_ids()`."""
    return logits_of(transformers_model(original), random_ids())


@pytest.fixture
def path(original, tmp_path):
    return copy_of(original, tmp_path / "model")
