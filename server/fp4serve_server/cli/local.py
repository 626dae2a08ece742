"""A server in a child process, on free loopback ports."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import AbstractContextManager

from fp4serve_client import Client, Credentials
from fp4serve_server.cli.options import PREFIX
from fp4serve_server.errors import StartupError

NO_CREDENTIALS = Credentials()  # Those in the environment are meant for another server.

_STOP_SECONDS = 15
_LOOPBACK = "127.0.0.1:0"


class LocalServer(AbstractContextManager["LocalServer"]):
    """It is ready when the constructor returns, and stops when its `with` block ends.

    It has no store unless `flags` or `variables` give it one, so even a kill leaves nothing behind.
    """

    def __init__(
        self, device: str, kernel: str | None = None, *flags: str, **variables: str
    ) -> None:
        command = [sys.executable, "-m", "fp4serve_server", "serve", *flags]
        environment = _environment(device, kernel) | variables
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=environment
        )
        try:
            self.address, self.metrics_url = self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise

    def client(self) -> Client:
        return Client(self.address, credentials=NO_CREDENTIALS)

    def log(self) -> str:
        """Read without seeking, because the server shares the file's offset."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def scrape(self) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url) as response:
            return str(response.read(), "utf-8")

    def __exit__(self, *exception: object) -> None:
        with self._log, self.process:
            self.process.terminate()
            try:
                self.process.wait(_STOP_SECONDS)
            finally:
                self.process.kill()

    def _wait_until_ready(self) -> tuple[str, str]:
        for line in self.process.stdout or ():
            if ready := re.fullmatch(r"Serving on (\S+) .* metrics at (\S+)\n", line):
                return ready[1], ready[2]
        raise StartupError(f"the server did not start:\n{self.log()}")


def _environment(device: str, kernel: str | None) -> dict[str, str]:
    """Replace the settings that are meant for another server with ours, which flags override."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(PREFIX) or name == "FP4SERVE_CACHE_DIR"
    }
    ours = {
        "DEVICE": device,
        "KERNEL": kernel,
        "LISTEN": _LOOPBACK,
        "METRICS": _LOOPBACK,
        "NO_STORE": "true",
    }
    return inherited | {PREFIX + name: value for name, value in ours.items() if value}
