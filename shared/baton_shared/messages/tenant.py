"""Whose work a message is, so that a worker can share its time fairly."""

from msgspec import Struct


class Tenant(Struct, frozen=True, omit_defaults=True, gc=False):
    """A worker shares between keys by their weights, and then each key's part equally between its requests."""

    request: int = 0  # the same in all messages of one HTTP request; with 0, a message is a request of its own
    key: str = ""  # a name from --keys-file; all other callers count as one key with no name
    weight: float = 1.0
    priority: int = 0  # among the requests of one key, lower goes first


ANYONE = Tenant()
