"""Encrypts and authenticates a link with CURVE, from one shared secret."""

from functools import cache
from hashlib import scrypt

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from baton_shared.errors import StartupError
from baton_shared.links.sockets import Socket

MIN_KEY_LENGTH = 16


@cache
def key_pair(cluster_key: str, role: str) -> tuple[bytes, bytes]:
    """(public, secret). Every API has the one pair, and every worker the other."""
    if len(cluster_key) < MIN_KEY_LENGTH:
        raise StartupError(
            f"BATON_CLUSTER_KEY needs at least {MIN_KEY_LENGTH} characters. Make one with `openssl rand -hex 32`."
        )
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
