"""Starts engine.py in vLLM's environment, and drives it one token at a time."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.integrations.models import PROMPT

PYTHON = os.environ.get("VLLM_PYTHON")
MARKS = [
    pytest.mark.vllm,
    pytest.mark.skipif(not PYTHON, reason="needs vLLM: run `make test-vllm`"),
    pytest.mark.parametrize("device", ["cpu"], scope="session"),
    pytest.mark.usefixtures("device"),
]
ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "",  # With this, vLLM keeps a Triton that has found no GPU.
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
TOKENS = 6


def is_older_than(minor):
    installed = Path(PYTHON).parents[1].glob("lib/*/site-packages/vllm-*-info") if PYTHON else []
    return any(int(folder.name.split(".")[1]) < minor for folder in installed)


class EngineError(Exception):
    pass


class Engine(contextlib.AbstractContextManager):
    def __init__(self, log, variables):
        self._log = log
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile()
        with theirs, log.open("w") as output:
            self._process = subprocess.Popen(
                [PYTHON, "-u", Path(__file__).with_name("engine.py"), str(theirs.fileno())],
                env=os.environ | ON_A_CPU | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def send(self, command, **arguments):
        self._socket.sendall(f"{json.dumps([command, arguments], default=str)}\n".encode())

    def receive(self):
        reply = json.loads(self._replies.readline() or '{"error": "The engine has exited."}')
        if "error" in reply:
            raise EngineError(reply["error"])
        return reply["result"]

    def call(self, command, **arguments):
        self.send(command, **arguments)
        return self.receive()

    def probe(self, name, *arguments):
        """Returns what a method in probes.py does on each rank."""
        return self.call("probe", name=name, arguments=arguments)

    def add(self, prompt=PROMPT[0]):
        self.call("add", prompt=prompt.tolist(), max_tokens=TOKENS)

    def next_token(self):
        return self.call("next_token")

    def finish(self):
        return list(iter(self.next_token, None))[-1]

    def generate(self, prompt=PROMPT[0]):
        self.add(prompt)
        return self.finish()

    def log(self):
        return self._log.read_text()

    def __exit__(self, *exception):
        """An engine that exits by itself removes its shared memory."""
        self._replies.close()
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        print(self.log())  # pytest shows it if the test has failed.
