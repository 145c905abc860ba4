"""Tells the operator what was passed over in a request that a coding agent could not do without."""

import logging
from functools import lru_cache

from baton_api.validation import shorten

log = logging.getLogger(__name__)


def note_skipped(what: str, why: str) -> None:
    """Once for each thing, since an agent sends the same with every turn."""
    _log_once(shorten(what), why)


@lru_cache(maxsize=256)
def _log_once(what: str, why: str) -> None:
    log.warning("Skipping %s in requests: %s", what, why)
