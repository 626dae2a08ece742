"""What the two clients have in common."""

from collections.abc import Callable, Sequence

from fp4serve_client._backoff import RETRY_SECONDS
from fp4serve_client._connection import Settings
from fp4serve_client._links.choice import Transport
from fp4serve_client._links.credentials import Credentials
from fp4serve_client._messages.records import Report
from fp4serve_client._shards.fleet import connect
from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        transport: Transport = "auto",
        on_report: Callable[[Report], object] | None = None,
        credentials: Credentials | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        if credentials is None:
            credentials = Credentials.from_environment()
        settings = Settings(transport, on_report, credentials, retry_seconds)
        self._connection = connect(address, settings)
