"""The errors whose text is meant for a person: each says what happened, where, and what to do."""

STARTUP_EXIT_CODE = 78  # sysexits' EX_CONFIG: starting again would fail again


class StartupError(Exception):
    """A service cannot start. The command prints the sentence, with no traceback, and is not retried."""


class RequestError(Exception):
    """One request cannot be served. `param` names the field at fault, and `status` is the HTTP status."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
