"""Runs the relay. Its standard input is a socket to its client, and its argument is that pid."""

import os
import socket
import sys
import threading
import traceback

import torch

from fp4serve_client._bound import commands
from fp4serve_client._relay.controller import Controller
from fp4serve_client._relay.forwarder import Forwarder


def _exit_on_error(failure: threading.ExceptHookArgs) -> None:
    """The client notices an exit, but would wait for a thread that had died."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    torch.set_num_threads(1)
    threading.excepthook = _exit_on_error
    client = socket.socket(fileno=sys.stdin.fileno())
    config, _ = commands.receive(client)
    controller = Controller(config)
    threading.Thread(target=controller.serve, args=[client], daemon=True).start()
    Forwarder(controller).run(caller=int(sys.argv[1]))
    os._exit(0)


if __name__ == "__main__":
    main()
