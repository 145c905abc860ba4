"""A container's health check: `probe.py PATH [PORT]` succeeds if this container answers 200 there."""

import os
import sys
from http.client import HTTPConnection  # which, unlike urllib, never goes through HTTP_PROXY

port = sys.argv[2] if len(sys.argv) > 2 else os.environ.get("BATON_PORT") or os.environ.get("PORT") or 8000
try:
    connection = HTTPConnection("127.0.0.1", int(port), timeout=8)
    connection.request("GET", sys.argv[1])
    response = connection.getresponse()
    print(response.read().decode())
except OSError as error:
    sys.exit(str(error))
sys.exit(response.status != 200)
