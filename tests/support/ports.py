"""Finds ports for the servers that tests start."""

import socket


def free_port():
    """A port that the system gives to nobody else for the next minute.

    It is left in TIME_WAIT, in which only a server that names it, with SO_REUSEADDR, can bind it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        accepted, _ = server.accept()
        accepted.close()  # The end that closes first is the one that waits.
        return server.getsockname()[1]
