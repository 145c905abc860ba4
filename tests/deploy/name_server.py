"""A DNS server that gives each name all of its addresses, as Docker's and Kubernetes' do."""

import socket
import socketserver
import struct
import threading

TYPE_A = b"\0\1"
NO_SUCH_NAME = 3


class _Answer(socketserver.BaseRequestHandler):
    def handle(self):
        query, sender = self.request
        end = query.index(0, 12) + 5  # of the question: a name, its type and its class
        known = self.server.names.get(query[13 : end - 5].decode(errors="replace"))
        addresses = list(known or ()) if query[end - 4 : end - 2] == TYPE_A else []
        header = query[:2] + struct.pack("!5H", 0x8580 | (0 if known else NO_SUCH_NAME), 1, len(addresses), 0, 0)
        records = (struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(each) for each in addresses)
        sender.sendto(header + query[12:end] + b"".join(records), self.client_address)


def serve_names(address, names):
    """`names` maps one-label names to addresses, and may go on changing."""
    server = socketserver.UDPServer((address, 53), _Answer)
    server.names = names
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
