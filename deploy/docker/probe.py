"""A container's health check: `probe.py PATH [PORT]` succeeds if this container answers 200 there."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection  # which, unlike urllib, ignore HTTP_PROXY


def is_healthy(connection: HTTPConnection) -> bool:
    connection.request("GET", sys.argv[1])
    response = connection.getresponse()
    print(response.read().decode())
    return response.status == 200


port = int(sys.argv[2] if len(sys.argv) > 2 else os.environ.get("BATON_PORT") or os.environ.get("PORT") or 8000)
try:
    try:
        sys.exit(not is_healthy(HTTPConnection("127.0.0.1", port, timeout=8)))
    except (ConnectionResetError, HTTPException):
        # A port that speaks TLS hangs up. Its certificate is for another name than 127.0.0.1, so it goes unchecked.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        sys.exit(not is_healthy(HTTPSConnection("127.0.0.1", port, timeout=8, context=tls)))
except (OSError, HTTPException) as error:
    sys.exit(str(error))
