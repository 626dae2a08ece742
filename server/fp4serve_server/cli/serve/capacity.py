"""The flags of `serve` that bound what it accepts, and trade memory and cores for speed."""

from dataclasses import asdict, dataclass
from typing import Annotated, ClassVar

from fp4serve_proto.wire import MAX_MESSAGE_BYTES
from fp4serve_server.cli.options import LARGEST, BatchBytes, WorkspaceBytes, flag, seconds, size
from fp4serve_server.limits import GPU_BATCH_BUFFERS, GPU_HANG_SECONDS, Limits, Tuning

_MESSAGE_BYTES = 2 << 20, MAX_MESSAGE_BYTES  # The minimum has room for one chunk of a stream.
_MICROSECONDS = {"min": 0, "max": 1_000_000}
_COUNT = {"min": 1, "max": 1 << 20}


@dataclass(frozen=True)
class LimitArgs:
    title: ClassVar = "Limits"

    max_message_bytes: Annotated[
        int, size("Limit a unary request, and its results.", *_MESSAGE_BYTES)
    ] = Limits.max_message_bytes
    max_call_bytes: Annotated[int, size("Limit any other call's payload, and its results.")] = (
        Limits.max_call_bytes
    )
    max_inflight_bytes: Annotated[int, size("Limit the memory of all calls in flight.")] = (
        Limits.max_inflight_bytes
    )
    max_upload_bytes: Annotated[int, size("Limit the total size of uploads in progress.", 0)] = (
        Limits.max_upload_bytes
    )
    max_resident_bytes: Annotated[
        int | None, size("Limit the total size of weights. The default is what fits.", 0)
    ] = None
    max_streams: Annotated[int, flag("Limit the number of open streams.", **_COUNT)] = (
        Limits.max_streams
    )
    max_uploads: Annotated[int, flag("Limit concurrent uploads.", **_COUNT)] = Limits.max_uploads
    stall_seconds: Annotated[
        float, seconds("Drop a client that stalls this long in mid-request.", 0.1)
    ] = Limits.stall_seconds
    batch_rows: Annotated[int, flag("Limit the rows or tokens in a batch.", **_COUNT)] = (
        Limits.batch_rows
    )
    batch_bytes: BatchBytes = Limits.batch_bytes
    workspace_bytes: WorkspaceBytes = Limits.workspace_bytes

    def limits(self, free_bytes: int | None) -> Limits:
        """By default weights get what calls leave free, and on a small device at least half."""
        given = asdict(self)
        if self.max_resident_bytes is None:
            for_calls = self.workspace_bytes + GPU_BATCH_BUFFERS * self.batch_bytes
            room = LARGEST if free_bytes is None else max(free_bytes // 2, free_bytes - for_calls)
            given["max_resident_bytes"] = room
        return Limits(**given)


@dataclass(frozen=True)
class TuningArgs:
    title: ClassVar = "Tuning"

    no_batching: Annotated[bool, flag("Launch each call by itself.")] = False
    max_wait_us: Annotated[int, flag("Wait this long for a fuller batch.", **_MICROSECONDS)] = 0
    busy_poll_us: Annotated[int, flag("Poll this long before sleeping.", **_MICROSECONDS)] = 0
    no_graphs: Annotated[bool, flag("Do not use CUDA graphs.")] = False
    pinned_bytes: Annotated[int, size("Pin this much memory for calls over gRPC.", 0)] = (
        Tuning.pinned_bytes
    )
    region_bytes: Annotated[int, size("Share this much memory with each client on --socket.")] = (
        Tuning.region_bytes
    )
    hang_seconds: Annotated[
        float | None,
        seconds("Exit if a batch is stuck this long. The default is 60 on a GPU; 0 is never.", 0),
    ] = None

    def tuning(self, on_gpu: bool) -> Tuning:
        hang_seconds = GPU_HANG_SECONDS if on_gpu else 0  # A CPU's batch can really take minutes.
        return Tuning(
            batching=not self.no_batching,
            max_wait=self.max_wait_us / 1e6,
            busy_poll=self.busy_poll_us / 1e6,
            graphs=not self.no_graphs,
            pinned_bytes=self.pinned_bytes,
            region_bytes=self.region_bytes,
            hang_seconds=hang_seconds if self.hang_seconds is None else self.hang_seconds,
        )
