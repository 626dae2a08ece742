"""The most that a server accepts, and how it spends memory and time on being quick."""

from dataclasses import dataclass

MAX_PROBLEMS = 1024
MAX_NAME_LENGTH = 256
MAX_REGIONS = 64  # later clients on this host use the stream
MAX_OPEN_CALLS = 1024  # of one stream or socket, which is not read while it has that many
LANES = 3  # batches on a GPU at once: one copying in, one computing, and one copying out


@dataclass(frozen=True)
class Limits:
    max_message_bytes: int = 64 << 20  # of a unary request, and of its results
    max_call_bytes: int = 1 << 30  # the same, on the stream and the same-host path
    max_upload_bytes: int = 16 << 30
    workspace_bytes: int = 2 << 30  # a call of a layer that would need more runs in slices
    batch_rows: int = 8192
    batch_bytes: int = 128 << 20  # of rows and their results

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
