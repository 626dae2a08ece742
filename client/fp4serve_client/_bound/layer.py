"""A bound layer and its pending results, eagerly and under torch.compile."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fp4serve_client._bound.binder import Binder, BindOptions
from fp4serve_client._bound.mailbox import Mailbox, Transfer
from fp4serve_client._messages import errors
from fp4serve_kernels.runtime import check_moe_call, describe, disable_dynamo, register_op

# Ops take only tensors, so a tiny one stands for each layer, and for each compiled call in flight.
# A number would not do for a layer, since Dynamo would compile a block again for each one.
_layers: "weakref.WeakValueDictionary[int, BoundLayer]" = weakref.WeakValueDictionary()
_calls: dict[int, tuple[Callable[[], Tensor], "weakref.finalize[Any, Any]"]] = {}


class PendingResult:
    """A call that has been sent."""

    def __init__(self, finish: Callable[[], Tensor]) -> None:
        self._finish = finish

    def wait(self) -> Tensor:
        """Return the result. On a GPU it is the current stream that waits, and not this thread."""
        return self._finish()


class _CompiledResult(PendingResult):
    def __init__(self, ticket: Tensor, shape: torch.Size) -> None:
        self._ticket = ticket
        self._tokens, self._hidden = shape
        self._result: Tensor | None = None

    def wait(self) -> Tensor:
        if self._result is None:
            self._result = torch.ops.fp4serve.wait(self._ticket, self._tokens, self._hidden)
        return self._result


class BoundLayer:
    """A served layer, as `Client.bind` returns it. Threads may share one.

    With GPU tensors, a call is queued on the current stream and never synchronises. So it cannot
    raise when it fails. Its result is then NaN, and the client's `check` raises.
    """

    def __init__(
        self, binder: Binder, options: BindOptions, version: str, timeout: float | None
    ) -> None:
        self._binder = binder
        self._options = options
        self._layer = binder.find(options.layer, version, timeout)
        self._routes = {options.device: binder.bind(self._layer, options)}
        # A parameter keeps its address when Inductor records a CUDA graph.
        self._handle = torch.nn.Parameter(
            torch.empty(1, device=options.device), requires_grad=False
        )
        _layers[self._handle.data_ptr()] = self

    @property
    def version(self) -> str:
        return self._layer.version

    @property
    def path(self) -> Literal["device", "host", "relay"]:
        """Say where the servers read payloads, or that the relay forwards them, as of binding."""
        mailbox, _, is_direct = self._routes[self._options.device]
        if not is_direct:
            return "relay"
        return "device" if mailbox.memory.is_on_gpu else "host"

    def __repr__(self) -> str:
        return f"BoundLayer({self._layer.name!r}, path={self.path!r})"

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Return what `Client.moe` would, for float16 or bfloat16 `x` [T, H]."""
        return self.send(x, topk_ids, topk_weights).wait()

    def send(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> PendingResult:
        """Start a call. Later work may overwrite the arguments."""
        if torch.compiler.is_compiling():
            given = x.detach(), topk_ids, topk_weights.detach()
            return _CompiledResult(torch.ops.fp4serve.send(*given, self._handle), x.shape)
        return PendingResult(self._send(x, topk_ids, topk_weights))

    @disable_dynamo
    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        self._binder.check_process()
        with errors.argument(self._layer.name):
            if not isinstance(x, Tensor):
                raise TypeError(f"x must be a float16 or bfloat16 tensor, not {describe(x)}")
            check_moe_call(self._layer.hidden, x, ids, weights, None)
            if not x.device == ids.device == weights.device:
                raise ValueError(
                    f"x is on {x.device}, topk_ids on {ids.device} and topk_weights on "
                    f"{weights.device}: they must be on one device"
                )
        if x.device not in self._routes:
            self._bind_on(x.device)
        mailbox, binding, _ = self._routes[x.device]
        transfer = mailbox.send(binding, self._options.max_tokens, x, ids, weights)
        return partial(_wait_for, self, mailbox, transfer)

    def _bind_on(self, device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise errors.precondition(
                f"x is on {device}, but the layer was bound for {self._options.device}, and that "
                "cannot change during a capture: pass device= to bind()"
            )
        layer, max_tokens, _, memory, call_timeout = self._options
        options = BindOptions.checked(layer, max_tokens, device, memory, call_timeout)
        self._routes[device] = self._binder.bind(self._layer, options)


@disable_dynamo
def _wait_for(layer: BoundLayer, mailbox: Mailbox, transfer: Transfer) -> Tensor:
    """A pending call holds its layer, so that the client's relay outlives it."""
    layer._binder.check_process()
    return mailbox.wait(transfer)


def _send(x: Tensor, ids: Tensor, weights: Tensor, handle: Tensor) -> Tensor:
    if not (layer := _layers.get(handle.data_ptr())):
        raise errors.precondition("this compiled code calls a bound layer that does not exist here")
    finish, ticket = layer._send(x, ids, weights), x.new_empty(1)
    key = ticket.data_ptr()
    _calls[key] = finish, weakref.finalize(ticket.untyped_storage(), _calls.pop, key, None)
    return ticket


def _wait(ticket: Tensor, tokens: int, hidden: int) -> Tensor:
    finish, on_drop = _calls.pop(ticket.data_ptr())
    on_drop.detach()
    return finish()


def _send_shape(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(1)


def _wait_shape(ticket: Tensor, tokens: int, hidden: int) -> Tensor:
    return ticket.new_empty((tokens, hidden))


register_op("send", _send, _send_shape)
register_op("wait", _wait, _wait_shape)
