"""The most that a server accepts, and the settings that trade memory and time for speed."""

import sys
from dataclasses import dataclass

MAX_PROBLEMS = 1024
MAX_NAMES = 16_384
MAX_CONNECTIONS = 1024
MAX_RPCS = 128  # A gRPC client holds back any more than this on one connection.
MAX_REGIONS = 64  # Any more clients on this host use the stream. Mailboxes have as many again.
MAX_IN_PLACE_REQUESTS = 1024  # A batch with a mailbox's call has a GPU thread for each request.
MAX_OPEN_CALLS = 1024  # A stream or socket is not read while it has this many.
GPU_HANG_SECONDS = 60.0
GPU_BATCH_BUFFERS = 3  # One batch copies in, one computes, and one copies out.


@dataclass(frozen=True)
class Limits:
    """The protocol's Limits message describes each of these."""

    max_message_bytes: int = 64 << 20
    max_call_bytes: int = 1 << 30
    max_upload_bytes: int = 16 << 30
    workspace_bytes: int = 2 << 30
    batch_rows: int = 8192
    batch_bytes: int = 128 << 20
    max_inflight_bytes: int = 4 << 30
    max_resident_bytes: int = sys.maxsize  # `serve` works it out, unless it is given.
    max_streams: int = 256
    max_uploads: int = 4
    stall_seconds: float = 30.0

    def batch_holds(self, rows: int, nbytes: int) -> bool:
        return rows <= self.batch_rows and nbytes <= self.batch_bytes


@dataclass(frozen=True)
class Tuning:
    """Its times are in seconds."""

    batching: bool = True
    max_wait: float = 0.0
    busy_poll: float = 0.0
    graphs: bool = True
    pinned_bytes: int = 256 << 20
    region_bytes: int = 128 << 20
    hang_seconds: float = 0.0  # 0 lets a batch take any time.
