"""The image's health check, which exits with 0 if the server at FP4SERVE_METRICS is ready.

It runs every few seconds, so it must not import torch.
"""

import os
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from fp4serve_server.address import DEFAULT_METRICS, Address

_TIMEOUT_SECONDS = 4
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> str | None:
    host, port = address = Address.parse(os.environ.get("FP4SERVE_METRICS") or DEFAULT_METRICS)
    connection = HTTPConnection(_LOOPBACK_FOR.get(host, host), port, _TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/readyz")
        status = connection.getresponse().status
    except (HTTPException, OSError) as error:
        return f"nothing answers at {address}: {error}"
    return None if status == HTTPStatus.OK else f"not ready: /readyz answers {status}"


if __name__ == "__main__":
    sys.exit(main())
