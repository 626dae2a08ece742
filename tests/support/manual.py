"""The manual's examples, and a terminal to type them in."""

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
    """The language and the text of each fenced block."""
    return re.findall(
        r"^ *```(\S*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


def example(page, fragment):
    """The page's one block that has the fragment. Give literals: test_pages.py looks for them."""
    (text,) = (text for _, text in blocks(page) if fragment in text)
    return text


def examples(page, language):
    """All of the page's blocks in a language. The same goes for its arguments."""
    found = [text for given, text in blocks(page) if given == language]
    assert found
    return found


class Terminal:
    """It works in a folder of its own, with free ports in place of the default ones.

    `swaps` has whatever else is to be replaced in what is typed. Without an environment's
    `programs`, `fp4serve` and `python` are those of the source tree.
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
        """Returns what it printed."""
        done = subprocess.run(**self._shell(script), capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, code):
        (self.folder / "example.py").write_text(self._swapped(code))
        return self.run("python example.py")

    @contextlib.contextmanager
    def running(self, script):
        """Whatever it starts is stopped when the block ends."""
        with subprocess.Popen(**self._shell(script), stdout=subprocess.PIPE, process_group=0) as it:
            try:
                yield it
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(it.pid, signal.SIGTERM)
                it.stdout.read()  # which ends when the last of them has

    @contextlib.contextmanager
    def serving(self, script, servers=1):
        """Yields the servers' addresses."""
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
