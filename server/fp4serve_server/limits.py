"""The most that a server accepts, and how it spends memory and time on being quick."""

import sys
from dataclasses import dataclass

MAX_PROBLEMS = 1024
MAX_NAME_LENGTH = 256
MAX_NAMES = 16_384
MAX_CONNECTIONS = 1024
MAX_RPCS = 128  # of one connection; gRPC clients hold further ones back
MAX_REGIONS = 64  # later clients on this host use the stream
MAX_OPEN_CALLS = 1024  # of one stream or socket, which is not read while it has that many
GPU_HANG_SECONDS = 60.0
LANES = 3  # batches on a GPU at once: one copying in, one computing, and one copying out


@dataclass(frozen=True)
class Limits:
    max_message_bytes: int = 64 << 20  # of a unary request, and of its results
    max_call_bytes: int = 1 << 30  # the same, on the stream and the same-host path
    max_upload_bytes: int = 16 << 30  # of one upload, and of all that are in progress
    workspace_bytes: int = 2 << 30  # a call of a layer that would need more runs in slices
    batch_rows: int = 8192
    batch_bytes: int = 128 << 20  # of rows and their results
    max_inflight_bytes: int = 4 << 30
    max_resident_bytes: int = sys.maxsize  # `serve` works it out, unless it is told
    max_streams: int = 256
    max_uploads: int = 4
    stall_seconds: float = 30.0

    def batch_holds(self, rows: int, nbytes: int) -> bool:
        return rows <= self.batch_rows and nbytes <= self.batch_bytes


@dataclass(frozen=True)
class Tuning:
    """Times are in seconds."""

    batching: bool = True
    max_wait: float = 0.0
    busy_poll: float = 0.0
    graphs: bool = True
    pinned_bytes: int = 256 << 20
    region_bytes: int = 128 << 20
    hang_seconds: float = 0.0  # 0 lets a batch take any time
