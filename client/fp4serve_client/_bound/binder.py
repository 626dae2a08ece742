"""Checks the arguments of `bind`, and binds layers to a client's mailboxes."""

import operator
import threading
import weakref
from numbers import Real
from typing import NamedTuple, Self, get_args

import torch

from fp4serve_client._bound import commands
from fp4serve_client._bound.commands import Bind, RelayConfig, ServedLayer
from fp4serve_client._bound.mailbox import Mailbox
from fp4serve_client._bound.memory import Capacity
from fp4serve_client._bound.relay import Memory, Relay
from fp4serve_client._messages import errors
from fp4serve_client._transport import channel
from fp4serve_client._transport.base import LONGEST_TIMEOUT
from fp4serve_kernels.runtime import MAX_EXTENT, describe
from fp4serve_proto.wire.mailbox import MAX_TOKENS


class BindOptions(NamedTuple):
    layer: str
    max_tokens: int
    device: torch.device
    memory: Memory
    call_timeout: float

    @classmethod
    def checked(
        cls, layer: str, max_tokens: int, device: object, memory: Memory, timeout: float | None
    ) -> Self:
        if not isinstance(layer, str):
            raise errors.invalid(f"layer must be a name, not {describe(layer)}")
        with errors.argument("max_tokens"):
            if not 0 < operator.index(max_tokens) < MAX_TOKENS:
                raise ValueError(f"it is {max_tokens}, and must be from 1 to {MAX_TOKENS - 1}")
        if memory not in get_args(Memory):
            raise errors.invalid(f"memory is {memory!r}, not one of {get_args(Memory)}")
        timeout = LONGEST_TIMEOUT if timeout is None else timeout
        if not (isinstance(timeout, float | Real) and timeout > 0):
            raise errors.invalid(f"call_timeout is {timeout!r}: give a number of seconds above 0")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            placed = torch.empty(0, device=device).device  # type: ignore[call-overload]
        except (AssertionError, RuntimeError, TypeError) as error:
            raise errors.invalid(f"device is {device!r}: {error}") from None
        if placed.type not in ("cpu", "cuda"):
            raise errors.invalid(f"device is {placed}: a bound layer runs on a CPU or a CUDA GPU")
        return cls(layer, operator.index(max_tokens), placed, memory, min(timeout, LONGEST_TIMEOUT))


class Route(NamedTuple):
    mailbox: Mailbox
    binding: Bind
    is_direct: bool  # Servers took the mailbox, so the relay does not have to forward the calls.


class Binder:
    """It starts nothing until the first layer is bound. Bound layers keep it alive."""

    def __init__(self, config: RelayConfig) -> None:
        self._config = config
        self._process = channel.process_id
        self._lock = threading.Lock()
        self._relay: Relay | None = None
        self._is_closed = False

    def find(self, layer: str, version: str, timeout: float | None) -> ServedLayer:
        with self._lock:
            found: ServedLayer = self._open_relay().request(commands.Find(layer, version, timeout))
        return found

    def bind(self, layer: ServedLayer, options: BindOptions) -> Route:
        if options.max_tokens * layer.hidden > MAX_EXTENT:
            raise errors.invalid(
                f"max_tokens is {options.max_tokens}: x must have under 2**31 values"
            )
        with self._lock:
            relay = self._open_relay()
            needed = Capacity.needed_by(layer, options.max_tokens)
            mailbox = relay.mailbox_for(needed, options.device, options.memory)
            timeout = options.call_timeout
            same = (
                it for it in mailbox.bindings.values() if (it.layer, it.timeout) == (layer, timeout)
            )
            binding = next(same, Bind(mailbox.number, len(mailbox.bindings), layer, timeout))
            mailbox.bindings[binding.id] = binding
            return Route(mailbox, binding, relay.request(binding))

    def check_process(self) -> None:
        if self._process != channel.process_id:  # The child would write in its parent's slots.
            raise errors.forked()

    def check(self) -> None:
        if self._relay and (error := self._relay.error()):
            raise error

    def close(self) -> None:
        self._is_closed = True
        if self._relay:
            self._relay.close()

    def _open_relay(self) -> Relay:
        self.check()
        if not (self._relay or self._is_closed):
            self._relay = Relay(self._config)
            weakref.finalize(self, self._relay.close_when_safe)
        if not self._relay or self._is_closed:
            self.close()
            raise errors.closed()
        return self._relay
