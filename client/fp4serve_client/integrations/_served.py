"""Experts on servers, called through bound layers."""

import logging
import math
import time
import weakref

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_client._bound.layer import BoundLayer, PendingResult
from fp4serve_client._client import Client
from fp4serve_client._cluster.addresses import Addresses, parse
from fp4serve_client._messages import Error
from fp4serve_client._messages.types import Limits, WeightsInfo
from fp4serve_client._transport.channel import Credentials
from fp4serve_client.integrations._checks import Module, check_served
from fp4serve_client.integrations._experts import WHOLE, ExpertModel, Experts, Share
from fp4serve_client.integrations._settings import wait_seconds
from fp4serve_kernels.runtime import disable_dynamo
from fp4serve_proto.checkpoints.identity import Identity

_NOT_READY = StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED
_PROBE_SECONDS, _PAUSE_SECONDS, _REMINDER_SECONDS = 10.0, 0.5, 30.0
_ROUTING_BYTES = 256  # This covers a token's ids and router weights.
# A mailbox takes four times the bytes of its longest call, and eight engines should get one each.
_CALLS_IN_FLIGHT = 32

_log = logging.getLogger(__name__)


class ServedModel(ExpertModel):
    is_local = False

    def __init__(
        self,
        address: Addresses,
        checkpoint: Identity,
        max_tokens: int,
        credentials: Credentials | None,
    ) -> None:
        super().__init__(checkpoint)
        self._address = address
        self._max_tokens = max_tokens
        self._credentials = credentials
        self._wait_seconds = wait_seconds()
        self._placed = weakref.WeakKeyDictionary[_ServedExperts, torch.device]()
        self._has_warned = False
        self._limits, listing = self._wait_for_servers()
        self._available = self._served = {each.name: each for each in listing}
        if not self._served.keys() & self._quantised.keys():
            raise ValueError(
                f"{self._server} holds no layer of this checkpoint, such as "
                f"{min(self._quantised)}: start it with --model and the same checkpoint, and with "
                "--quantize if the experts are 16-bit"
            )
        self._client = Client(address, credentials=credentials)

    def __str__(self) -> str:
        return f"on {self._server}"

    def bind(self, module: Module, name: str, share: Share = WHOLE) -> Experts:
        """One rank calls for all, since a call from each would read the experts again and again."""
        if share.rank:
            return _Zeros(name)
        check_served(self._served[name], module, self._checkpoint, f"{name} {self}")
        return _ServedExperts(self._served[name], self)

    def check(self) -> None:
        try:
            self._client.check()
        except Error:
            self.has_failed = True
            raise

    @disable_dynamo
    def recover(self) -> None:
        self._wait_for_servers()
        self._client.close()
        self._client = Client(self._address, credentials=self._credentials)
        for experts, device in list(self._placed.items()):
            experts.place(device)
        self.has_failed = False

    def open_layer(self, experts: "_ServedExperts", device: torch.device) -> BoundLayer:
        """Bind the version that was checked."""
        held = experts.held
        layer = self._client.bind(
            held.name,
            max_tokens=min(self._max_tokens, _longest_call(self._limits, held.shape[-1])),
            version=held.version,
            device=device,
            call_timeout=self._wait_seconds,
        )
        self._placed[experts] = device
        if layer.path == "relay" and device.type == "cuda" and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "fp4serve: calls to %s go over gRPC, which adds over a millisecond to each layer. "
                "A server on this host avoids that if it has --socket",
                self._server,
            )
        return layer

    @property
    def _server(self) -> str:
        return f"the server at {', '.join(parse(self._address))}"

    def _wait_for_servers(self) -> tuple[Limits, list[WeightsInfo]]:
        """Shards are ready once their layers have no gap, even if a replica is still missing."""
        deadline, reminded_at = time.monotonic() + self._wait_seconds, -math.inf
        while True:
            with Client(self._address, credentials=self._credentials, retry_seconds=0) as probe:
                try:
                    listing = probe.list_weights(timeout=_PROBE_SECONDS)
                    return probe.info(timeout=_PROBE_SECONDS).limits, listing
                except Error as error:
                    now = time.monotonic()
                    if error.code not in _NOT_READY or now >= deadline:
                        raise
                    if now >= reminded_at + _REMINDER_SECONDS:
                        reminded_at = now
                        _log.warning(
                            "fp4serve: waiting up to %.0f s (FP4SERVE_WAIT_SECONDS) for %s: %s",
                            deadline - now,
                            self._server,
                            error.message,
                        )
            time.sleep(_PAUSE_SECONDS)

    def _check_may_stay(self, name: str) -> None:
        if self._quantised[name]:
            raise ValueError(
                f"{self._server} does not hold {name}, which is quantised and cannot stay in the "
                "engine: give the address of every shard, or start it without --layers"
            )


class _ServedExperts(Experts):
    def __init__(self, held: WeightsInfo, model: ServedModel) -> None:
        super().__init__(held.name)
        self.held = held
        self._model = model

    def place(self, device: torch.device) -> None:
        self._layer = self._model.open_layer(self, device)

    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> PendingResult:
        return self._layer.send(x, ids, weights)


class _Zeros(Experts):
    def place(self, device: torch.device) -> None:
        pass

    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> PendingResult:
        return PendingResult(lambda: torch.zeros_like(x))


def _longest_call(limits: Limits, hidden: int) -> int:
    """Return a power of two, since engines' batches are, and a short last slice wastes a launch."""
    row_bytes = hidden * torch.float32.itemsize  # Shards answer in float32.
    tokens = min(
        limits.batch_rows,
        limits.max_call_bytes // (row_bytes + _ROUTING_BYTES),
        limits.max_inflight_bytes // (_CALLS_IN_FLIGHT * row_bytes),
    )
    return 1 << max(0, tokens.bit_length() - 1)
