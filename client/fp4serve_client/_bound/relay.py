"""Starts and ends a client's relay process, and opens mailboxes with it."""

import contextlib
import copy
import itertools
import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal

import torch
from grpc import StatusCode

from fp4serve_client._bound import commands
from fp4serve_client._bound.commands import RelayConfig
from fp4serve_client._bound.deadlines import OpenCall, fail
from fp4serve_client._bound.mailbox import Mailbox
from fp4serve_client._bound.memory import Capacity
from fp4serve_client._messages import Error, errors
from fp4serve_client._transport import channel
from fp4serve_kernels import DeviceError
from fp4serve_proto.wire.mailbox import MAX_BINDINGS

Memory = Literal["auto", "host"]

_WATCH_SECONDS = 0.1
_SLOW_SECONDS, _REMINDER_SECONDS = 3.0, 30.0  # A call that is this slow is logged, this often.

_log = logging.getLogger(__name__)

_abandoned: list["Relay"] = []  # Their clients have gone, at a moment when they could not close.


class Relay:
    """The client's end of the relay. Its thread ends the GPU's waits if the relay cannot."""

    def __init__(self, config: RelayConfig) -> None:
        while _abandoned:
            _abandoned.pop().close()
        self._owner = channel.process_id
        self._addresses = config.addresses
        self._mailboxes: dict[Mailbox, Memory] = {}
        self._numbers = itertools.count()
        self._closing = threading.Lock()
        self._stopped = threading.Event()
        self._final_error: Error | None = None
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        commands.send(self._socket, config)
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "CUDA_VISIBLE_DEVICES": "",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fp4serve_client._relay", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is for the caller to handle.
            )
        self._thread = threading.Thread(target=self._watch, name="fp4serve-watch", daemon=True)
        self._thread.start()

    def request(self, command: object, descriptors: Sequence[int] = ()) -> Any:
        try:
            commands.send(self._socket, command, descriptors)
            reply, _ = commands.receive(self._socket)
        except OSError:
            raise self._exit_error() from None
        if isinstance(reply, Error):
            raise reply
        return reply

    def mailbox_for(self, needed: Capacity, device: torch.device, memory: Memory) -> Mailbox:
        for mailbox, asked in self._mailboxes.items():
            has_room = (
                mailbox.memory.capacity.holds(needed) and len(mailbox.bindings) < MAX_BINDINGS
            )
            if has_room and (mailbox.device, asked) == (device, memory):
                return mailbox
        if self._mailboxes:  # Bindings that keep growing then open only a few.
            needed = needed.rounded_up()
        opened = None
        if device.type == "cuda" and memory == "auto" and needed.lanes:
            with contextlib.suppress(DeviceError):  # Not every driver lets processes share memory.
                opened = self._open(device, needed, on_gpu=True)
        try:
            opened = opened or self._open(device, needed, on_gpu=False)
        except (DeviceError, OSError) as error:
            message = f"cannot make a mailbox: {error}"
            raise Error(StatusCode.RESOURCE_EXHAUSTED, message) from None
        assert opened
        self._mailboxes = {**self._mailboxes, opened: memory}
        return opened

    def error(self) -> Error | None:
        if self._stopped.is_set():
            return copy.copy(self._final_error)
        return next(filter(None, map(Mailbox.error, self._mailboxes)), None)

    def close(self) -> None:
        if self._owner != channel.process_id or not self._closing.acquire(blocking=False):
            return
        try:
            for mailbox in self._mailboxes:
                mailbox.finish_calls()
        finally:
            self._final_error = self.error()
            self._stopped.set()
            self._thread.join()
            for mailbox in self._mailboxes:
                fail(mailbox.memory.page, errors.closed())
            self._process.kill()
            self._process.wait()
            self._socket.close()
        for mailbox in self._mailboxes:
            mailbox.close()
        self._mailboxes = {}

    def close_when_safe(self) -> None:
        """Closing synchronises, which would spoil a capture that the collector has interrupted."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing or threading.current_thread() is self._thread:
            _abandoned.append(self)
        else:
            self.close()

    def _open(self, device: torch.device, capacity: Capacity, on_gpu: bool) -> Mailbox | None:
        mailbox = Mailbox(next(self._numbers), device, capacity, on_gpu)
        with contextlib.ExitStack() as undo:
            undo.callback(mailbox.close)
            if not self.request(*mailbox.memory.describe(mailbox.number)):
                return None
            undo.pop_all()
        return mailbox

    def _watch(self) -> None:
        reminded_at = -math.inf
        while not self._stopped.wait(_WATCH_SECONDS):
            has_exited, now = self._process.poll() is not None, time.monotonic()
            for mailbox in self._mailboxes:
                if has_exited:
                    fail(mailbox.memory.page, self._exit_error())
                for call in mailbox.watch.look(now):
                    if now > max(call.seen_at + _SLOW_SECONDS, reminded_at + _REMINDER_SECONDS):
                        reminded_at = now
                        self._say_waiting(call, now)

    def _say_waiting(self, call: OpenCall, now: float) -> None:
        _log.warning(
            "fp4serve: waiting up to %.0f s for the server at %s, which has not answered a call to "
            "%s in %.0f s",
            max(0, call.deadline - now),
            ", ".join(self._addresses),
            call.binding.layer.name,
            now - call.seen_at,
        )

    def _exit_error(self) -> Error:
        if self._stopped.is_set():
            return errors.closed()
        return Error(StatusCode.UNAVAILABLE, "the client's relay has exited")
