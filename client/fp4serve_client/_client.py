"""Each call of the public API as a generator of `Steps`, and the client that blocks on them."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from numbers import Real
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, get_args

import torch
from torch import Tensor

from fp4serve_client._bound.binder import Binder, BindOptions
from fp4serve_client._bound.commands import RelayConfig
from fp4serve_client._bound.layer import BoundLayer
from fp4serve_client._bound.relay import Memory
from fp4serve_client._cluster import addresses
from fp4serve_client._cluster.connection import connect
from fp4serve_client._messages import ControlRequest, Request, requests, types, uploads
from fp4serve_client._messages.errors import (
    Error,
    argument,
    expired,
    forked,
    invalid,
    is_version_mismatch,
)
from fp4serve_client._messages.requests import Activations, Matrix, OutDtype, Weights
from fp4serve_client._messages.types import WeightsInfo
from fp4serve_client._pins import Pins, as_version, versions_by_result
from fp4serve_client._retry import pause_after
from fp4serve_client._transport import channel
from fp4serve_client._transport.base import LONGEST_TIMEOUT, Job, PendingCall, Steps, T, run
from fp4serve_client._transport.channel import Credentials, Settings, Transport
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_kernels.runtime import describe
from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS

P = ParamSpec("P")
Method = Callable[Concatenate["BaseClient", P], Steps[T]]
Timeout = float | None

TIMEOUT = 60.0


class BaseClient:
    _may_block: ClassVar[bool]

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        transport: Transport = "auto",
        on_report: Callable[[types.Report], object] | None = None,
        credentials: Credentials | None = None,
        retry_seconds: float = 60.0,
    ) -> None:
        if credentials is None:
            credentials = Credentials.from_environment()
        if transport not in get_args(Transport):
            raise ValueError(f"transport is {transport!r}, not one of {get_args(Transport)}")
        if not (on_report is None or callable(on_report)):
            raise TypeError(f"on_report must be a function, not {describe(on_report)}")
        if not isinstance(credentials, Credentials):
            hint = "a token goes in Credentials(token=...)"
            raise TypeError(f"credentials must be Credentials, not {describe(credentials)}: {hint}")
        if not isinstance(retry_seconds, float | Real):
            raise TypeError(f"retry_seconds must be a number, not {describe(retry_seconds)}")
        if not retry_seconds >= 0:
            raise ValueError(f"retry_seconds is {retry_seconds}: it must be 0 or more")
        self._on_report = on_report
        self._retry_seconds = retry_seconds
        self._process = channel.process_id
        self._specs = requests.SpecCache()
        self._pins = Pins()
        self._connection = connect(address, Settings(transport, credentials, self._may_block))
        relayed = RelayConfig(addresses.parse(address), transport, credentials)
        self._binder = Binder(relayed)

    def check(self) -> None:
        """Raise `Error` if a call to a bound layer has failed. It does not wait for any call."""
        self._binder.check()

    def _close(self) -> None:
        self._binder.close()
        self._connection.close()

    def _call(self, request: Request | ControlRequest, timeout: Timeout) -> Steps[Any]:
        """Make a call, and retry it while its server is overloaded or unreachable."""
        if self._process != channel.process_id:  # The child would take its parent's responses.
            raise forked()
        if timeout is not None and not (isinstance(timeout, float) and timeout < LONGEST_TIMEOUT):
            with argument("timeout"):
                if math.isnan(timeout):
                    raise ValueError("it is NaN")
                timeout = min(timeout, LONGEST_TIMEOUT)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        attempt, may_recover = self._connection.attempts(request)
        give_up_at = math.inf
        for retries in itertools.count():
            try:
                outcome = yield from attempt(deadline)
                break
            except Error as error:
                now = time.monotonic()
                give_up_at = min(give_up_at, now + self._retry_seconds)
                pause = pause_after(error, retries, may_recover(), deadline - now)
                if pause is None or now + pause >= give_up_at:
                    raise
            yield PendingCall(), now + pause
        if isinstance(request, ControlRequest):
            return outcome
        if self._on_report:
            for response in outcome:
                self._on_report(types.report(response))
        return outcome[0].tensors  # The first response holds the results of the whole call.

    def _call_layer(
        self, layer: str, request: Request, version: str | None, timeout: Timeout
    ) -> Steps[Tensor]:
        pins = self._pins
        if version is not None:
            request.require((as_version(version),))
        if layer not in pins.known:
            timeout = yield from self._update_pins(timeout)
        if pinned := pins.for_call(layer, version):
            request.require((pinned.version,))
        began = time.monotonic()
        try:
            results: list[Tensor] = yield from self._call(request, timeout)
        except Error as error:
            if not (pinned and is_version_mismatch(error)):
                raise
            if not pinned.read_only:
                timeout = yield from self._update_pins(_less_elapsed(timeout, began))
            pins.check_replaced(pinned, error)
            request.require(())  # Otherwise, a run of replacements could starve the call.
            results = yield from self._call(request, timeout)
        return results[0]

    def _update_pins(self, timeout: Timeout) -> Steps[Timeout]:
        """List the weights, and return what is left of the timeout."""
        began = time.monotonic()
        self._pins.learn((yield from self._call(uploads.LIST_COMPLETE_WEIGHTS, timeout)).weights)
        return _less_elapsed(timeout, began)


def _less_elapsed(timeout: Timeout, began: float) -> Timeout:
    return None if timeout is None else timeout - (time.monotonic() - began)


def info(self: BaseClient, *, timeout: Timeout = TIMEOUT) -> Steps[types.ServerInfo]:
    began = time.monotonic()
    described = types.server_info((yield from self._call(uploads.INFO, timeout)))
    # Whoever checks the model expects to keep it.
    if described.model and not self._pins.model_layers():
        yield from self._update_pins(_less_elapsed(timeout, began))
    return described


def list_weights(self: BaseClient, *, timeout: Timeout = TIMEOUT) -> Steps[list[WeightsInfo]]:
    response = yield from self._call(uploads.LIST_WEIGHTS, timeout)
    self._pins.learn(response.weights)
    return [types.weights_info(weights) for weights in response.weights]


def put_weights(
    self: BaseClient,
    name: str,
    weights: NVFP4Tensor | MoELayer,
    *,
    bias: Tensor | None = None,
    revision: str | None = None,
    timeout: Timeout = None,
) -> Steps[WeightsInfo]:
    """Store a layer, or [E, N, K] weights and a bias [E, N], replacing any of that name.

    A client of several servers splits a layer between them, and copies other weights to each.
    Pieces that you upload separately are summed only if they have the same `revision`.
    """
    request = uploads.put(uploads.Upload(name, weights, bias, revision))
    response = yield from self._call(request, timeout)
    self._pins.note(response.weights)
    return types.weights_info(response.weights)


def delete_weights(self: BaseClient, name: str, *, timeout: Timeout = TIMEOUT) -> Steps[None]:
    yield from self._call(uploads.delete(name), timeout)
    self._pins.forget_upload(name)


def grouped_gemm(
    self: BaseClient,
    a: Activations,
    weights: Weights,
    group_sizes: Sequence[int] | Tensor,
    *,
    version: str | None = None,
    out_dtype: OutDtype = None,
    out: Tensor | None = None,
    timeout: Timeout = TIMEOUT,
) -> Steps[Tensor]:
    """Multiply each group of rows of `a` [rows, K] by its expert's weights, transposed.

    `weights` is a resident name, or [E, N, K] to send along. The [rows, N] result goes into
    `out`, which may be strided and on any device, or into a new tensor beside `a`. By default
    its dtype is that of `out`, then that of `a`, and bfloat16 for NVFP4. With `version`, the
    call is refused unless the resident weights have that version.
    """
    request = requests.grouped_gemm(a, weights, group_sizes, out_dtype, out, self._specs)
    if version is not None:
        if not isinstance(weights, str):
            raise invalid("version is set, but inline weights have none")
        request.require((as_version(version),))
    results: list[Tensor] = yield from self._call(request, timeout)
    return results[0]


def gemm_batch(
    self: BaseClient,
    pairs: Sequence[tuple[Activations, Matrix]],
    *,
    versions: Mapping[str, str] | None = None,
    out_dtype: OutDtype = None,
    timeout: Timeout = TIMEOUT,
) -> Steps[list[Tensor]]:
    """Compute a @ b.T for pairs that each have their own M, N and K, in one call.

    Each b is a matrix [N, K] to send, (name, expert), or the name of a single matrix. `versions`
    gives the version that is required of any of the names.
    """
    request = requests.gemm_batch(pairs, out_dtype)
    if versions is not None:
        request.require(versions_by_result(request, versions))
    return (yield from self._call(request, timeout)) if request.parts else []


def moe(
    self: BaseClient,
    layer: str,
    x: Activations,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    version: str | None = None,
    out_dtype: OutDtype = None,
    out: Tensor | None = None,
    timeout: Timeout = TIMEOUT,
) -> Steps[Tensor]:
    """For each token of `x` [T, H], add up its experts' outputs in a resident layer.

    `topk_ids` and `topk_weights` are [T, k]. An id of -1 is padding, and the weights are not
    normalised. The result is [T, H], and `version`, `out` and `out_dtype` work as in
    `grouped_gemm`. By default, a layer must keep its version until an upload replaces it.
    """
    request = requests.moe(layer, x, topk_ids, topk_weights, out_dtype, out, self._specs)
    return self._call_layer(layer, request, version, timeout)


def bind(
    self: BaseClient,
    layer: str,
    *,
    max_tokens: int = 256,
    version: str | None = None,
    device: torch.device | str | None = None,
    memory: Memory = "auto",
    call_timeout: Timeout = TIMEOUT,
    timeout: Timeout = TIMEOUT,
) -> Steps[BoundLayer]:
    """Return a layer whose calls are stream-ordered, so that a CUDA graph can hold them.

    Args:
        max_tokens: A longer input goes in slices of this many tokens.
        version: The default is the one that the client has pinned, or else the one being served.
        device: It is where x will be. The default is the current GPU, if there is one.
        memory: "auto" keeps payloads on that GPU if the servers can reach it. "host" never does.
        call_timeout: A call that has not been answered after so many seconds gives NaN.
    """
    options = BindOptions.checked(layer, max_tokens, device, memory, call_timeout)
    if version is not None:
        as_version(version)
    timeout = yield from self._update_pins(timeout)
    if (pinned := self._pins.for_call(layer, version)) and pinned.read_only:
        version = pinned.version
    job = Job(lambda: BoundLayer(self._binder, options, version or "", timeout))
    yield job, math.inf if timeout is None else time.monotonic() + timeout
    if job.outcome is None:
        raise expired()
    return job.result()


def _blocking(call: Method[P, T]) -> Callable[Concatenate[BaseClient, P], T]:
    @wraps(call)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = call(self, *args, **kwargs)
        try:
            return run(steps)
        except Error:
            raise
        except BaseException:
            self._connection.reset()
            steps.close()
            raise

    return method


class Client(BaseClient):
    """A connection to a server, or to shards, which threads may share. A failure raises `Error`.

    Timeouts are in seconds, and None waits for ever. The first call connects.

    Args:
        address: Give "host:port". For shards and replicas give several, or a DNS name for them all.
        transport: "auto" is "shared" if the server offers that on this host, and else "stream".
        on_report: Before a compute call returns, this gets a `Report` from each server in it.
        credentials: The default is `Credentials.from_environment()`.
        retry_seconds: For this long, a call is retried while its server is overloaded, or has
            answered before and is unreachable.
    """

    _may_block = True

    info = _blocking(info)
    list_weights = _blocking(list_weights)
    put_weights = _blocking(put_weights)
    delete_weights = _blocking(delete_weights)
    grouped_gemm = _blocking(grouped_gemm)
    gemm_batch = _blocking(gemm_batch)
    moe = _blocking(moe)
    bind = _blocking(bind)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
