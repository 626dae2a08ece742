"""Finds the manual's examples, and runs them in a shell."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.server import free_address

ROOT = Path(__file__).parents[2]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(
        r"^ *```(\S*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


def example(page, fragment):
    """Return the only block with the fragment. Pass literals, which test_pages.py searches for."""
    (text,) = (text for _, text in blocks(page) if fragment in text)
    return text


def examples(page, language):
    """Return all blocks in a language. Pass literals, as for `example`."""
    found = [text for given, text in blocks(page) if given == language]
    assert found
    return found


class Terminal:
    """Runs scripts in its own folder, with free ports in place of the default ones.

    `swaps` maps any other text to its replacement. `fp4serve` and `python` come from the
    `programs` folder, or from the source tree if there is none.
    """

    def __init__(self, folder, device, programs=None):
        self.folder, self.address, metrics = folder, free_address(), free_address()
        self.swaps = {"127.0.0.1:50051": self.address, "127.0.0.1:8451": metrics}
        self.variables = os.environ | {
            "FP4SERVE_DEVICE": device,
            "FP4SERVE_LISTEN": self.address,
            "FP4SERVE_METRICS": metrics,
            "PATH": f"{programs or self._stand_ins()}{os.pathsep}{os.environ['PATH']}",
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        }
        if programs:
            del self.variables["PYTHONPATH"]

    def run(self, script):
        """Run the script and return its stdout."""
        done = subprocess.run(**self._shell(script), capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, code):
        (self.folder / "example.py").write_text(self._swapped(code))
        return self.run("python example.py")

    @contextlib.contextmanager
    def running(self, script):
        """Start the script, and stop its processes when the block ends."""
        with subprocess.Popen(**self._shell(script), stdout=subprocess.PIPE, process_group=0) as it:
            try:
                yield it
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(it.pid, signal.SIGTERM)
                it.stdout.read()  # This returns once every process has exited.

    @contextlib.contextmanager
    def serving(self, script, servers=1):
        """Start the script, and yield its servers' addresses."""
        with self.running(script) as shell:
            ready = (re.match(r"Serving on (\S+)", line) for line in shell.stdout)
            found = [each[1] for _, each in zip(range(servers), filter(None, ready), strict=False)]
            assert len(found) == servers, "a server did not start"
            yield found

    def _shell(self, script):
        command = ["bash", "-e", "-o", "pipefail", "-c", self._swapped(script)]
        return {"args": command, "cwd": self.folder, "env": self.variables, "text": True}

    def _swapped(self, text):
        return re.sub("|".join(map(re.escape, self.swaps)), lambda it: str(self.swaps[it[0]]), text)

    def _stand_ins(self):
        (programs := self.folder / "bin").mkdir()
        for name, arguments in {"python": "", "fp4serve": "-m fp4serve_server"}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
            (programs / name).chmod(0o755)
        return programs
