"""A signal ends a command, whatever becomes of the exception that it raises."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import os, threading
from fp4serve_server import cli

def interrupted():
    try:
        os.kill(os.getpid(), {number})
        threading.Event().wait()
    except BaseException:
        {mishap}

cli.app.command()(interrupted)
cli.main()
"""
MISHAPS = {
    "a lock stays held": (signal.SIGTERM, "threading.Event().wait()"),
    "a thread never ends": (
        signal.SIGINT,
        "threading.Thread(target=threading.Event().wait).start(); raise",
    ),
    "another error follows": (signal.SIGINT, "threading.Lock().release()"),
}


@pytest.mark.parametrize(("number", "mishap"), MISHAPS.values(), ids=MISHAPS)
def test_the_status_is_the_signals(number, mishap):
    program = PROGRAM.format(number=int(number), mishap=mishap)
    command = [sys.executable, "-c", program, "interrupted"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr.strip()) == (128 + number, "")
