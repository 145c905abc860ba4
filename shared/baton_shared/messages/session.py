"""The messages that open a session and keep it informed, the same for every kind of worker."""

import logging
from importlib.metadata import version
from typing import Literal, TypeAlias

from msgspec import Struct

from baton_shared.errors import RequestError

log = logging.getLogger(__name__)

VERSION = version("baton-llm")
PROTOCOL_VERSION = 2

Service: TypeAlias = Literal["preprocess", "engine", "detok"]
State: TypeAlias = Literal["loading", "ready", "draining", "down"]


class Message(Struct, tag=True, omit_defaults=True):
    """Frame 0 on a link. Tensors follow it as raw frames."""


class Connect(Message):
    """The API's first message. The worker answers with `Hello`, then sends a `Report`."""

    protocol: int


class Hello(Message):
    """Who the worker is. It only gains fields with defaults, so a version mismatch can always be read and reported."""

    protocol: int
    service: str
    boot_id: str
    model: str
    fingerprint: str  # of the model's config and vocabulary
    state: str
    host: str
    pid: int
    version: str = ""


class Profile(Message):
    """What decides a worker's answers beside the model that its `Hello` names. It precedes "ready"."""

    settings: dict[str, str]  # by flag; replicas that differ in one are used, with a warning

    @classmethod
    def of(cls, **settings: object) -> "Profile":
        """From settings by their names. Those that are unset are left out."""
        return cls({f"--{name}".replace("_", "-"): str(value) for name, value in settings.items() if value is not None})


class WeightsVersion(Message):
    """Which weights an engine has loaded. It precedes "ready", and no other worker sends it."""

    fingerprints: list[str]  # Each stands for the same files: as a Hub commit, or as a folder.


class Report(Message):
    """Sent about once a second and at each change of state, by a thread that does none of the work."""

    state: State
    progress: int  # rises as long as work advances, within a long step too
    pending: int  # requests or calls that the worker holds, from all sessions


class GiveUp(Message):
    """The API has seen no progress for `--stall-timeout`: the worker is to exit, so that it gets replaced."""


class Isolating(Message):
    """The worker will work on this request alone, until it sends None. A death meanwhile is the request's fault."""

    id: int | None


class IsolatingAck(Message):
    """The answer to `Isolating`. The worker waits for it, since a crash would take unsent messages with it."""


class Goodbye(Message):
    """The worker has ended the session and dropped its work."""

    reason: str


class Cancel(Message):
    """Nobody waits for these any more. Unknown ids are ignored."""

    ids: list[int]


class Failure(Message):
    """The end of a request or call that could not be served: a `RequestError` on the wire."""

    id: int
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    @classmethod
    def of(cls, id: int, error: BaseException) -> "Failure":
        """Any error but a `RequestError` is Baton's own fault, and its details go to the log alone."""
        if isinstance(error, RequestError):
            return cls(id, error.message, error.param, error.status, error.code)
        log.error("A request failed unexpectedly", exc_info=error)
        return cls(id, f"A worker failed on this request ({type(error).__name__}); its log has more.", status=500)


AlwaysToWorker: TypeAlias = Connect | GiveUp | IsolatingAck | Cancel
AlwaysFromWorker: TypeAlias = Hello | Profile | WeightsVersion | Report | Isolating | Goodbye | Failure
