"""Encrypts and authenticates a link with CURVE, from one shared secret."""

import logging
import os
import secrets
from contextlib import suppress
from functools import cache
from hashlib import scrypt
from pathlib import Path
from tempfile import NamedTemporaryFile

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from baton_shared.errors import StartupError
from baton_shared.links.sockets import Socket
from baton_shared.model.text import open_text
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

MIN_KEY_LENGTH = 16


def find_cluster_key(settings: LinkSettings) -> str | None:
    key, source = settings.cluster_key, "BATON_CLUSTER_KEY"
    if not key and settings.cluster_key_file:
        key, source = _stored_key(Path(settings.cluster_key_file)), f"The cluster key in {settings.cluster_key_file}"
    if key is not None and len(key) < MIN_KEY_LENGTH:
        raise StartupError(
            f"{source} needs at least {MIN_KEY_LENGTH} characters. Make one with `openssl rand -hex 32`."
        )
    return key


@cache
def _stored_key(path: Path) -> str:
    try:
        if not path.exists():
            # A hard link appears whole and replaces nothing, so services that start together all get one key.
            with NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, path)
                log.warning("There was no cluster key in %s, so a new one was made. Every service needs it.", path)
    except OSError as error:
        raise StartupError(f"--cluster-key-file {path} can be neither read nor made: {error.strerror}.") from None
    with open_text(path, errors="replace") as file:  # A key of random bytes is as good as any.
        return file.read().strip()


@cache
def key_pair(cluster_key: str, role: str) -> tuple[bytes, bytes]:
    """(public, secret). Every API has the one pair, and every worker the other."""
    secret = z85.encode(scrypt(cluster_key.encode(), salt=f"baton {role}".encode(), n=1 << 13, r=8, p=1, dklen=32))
    return zmq.curve_public(secret), secret


class _AllowList:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


def secure_listener(socket: Socket, cluster_key: str) -> ThreadAuthenticator:
    """Without the allow-list, CURVE would accept any client key. The caller stops the returned thread."""
    socket.curve_publickey, socket.curve_secretkey = key_pair(cluster_key, "worker")
    socket.curve_server = True
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    authenticator.configure_curve_callback(credentials_provider=_AllowList(key_pair(cluster_key, "api")[0]))
    return authenticator


def secure_connection(socket: Socket, cluster_key: str) -> None:
    socket.curve_publickey, socket.curve_secretkey = key_pair(cluster_key, "api")
    socket.curve_serverkey = key_pair(cluster_key, "worker")[0]
