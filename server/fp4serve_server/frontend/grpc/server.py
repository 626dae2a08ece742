"""The gRPC server, with its options."""

import logging

import grpc

from fp4serve_server.address import Address
from fp4serve_server.limits import MAX_CONNECTIONS, MAX_RPCS, Limits

_MAX_PENDING_RPCS = 8192
_OPTIONS = {
    "grpc.so_reuseport": 0,  # Two servers would otherwise share a port, and split its calls.
    "grpc.compression_enabled_algorithms_bitset": 1,  # With none, no message can inflate.
    "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
    "grpc.max_connection_idle_ms": 60_000,  # Idle clients must not use up the connections.
    "grpc.max_concurrent_streams": MAX_RPCS,
    "grpc.server_handshake_timeout_ms": 10_000,
    # A peer that has vanished or frozen would keep all that its calls hold.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.max_ping_strikes": 0,  # Clients ping us for the same reason.
    # Beyond these, gRPC cancels calls that no handler has seen, and that we could have refused.
    "grpc.server.max_pending_requests": _MAX_PENDING_RPCS,
    "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_RPCS,
}
# gRPC logs a traceback when a client goes while its status is being sent. It also logs any metadata
# that is not UTF-8, even a token.
_CLIENT_ERRORS = ("ExecuteBatchError", "UnicodeDecodeError")


def bind_server(
    address: Address,
    tls: grpc.ServerCredentials | None,
    services: list[grpc.GenericRpcHandler],
    limits: Limits,
) -> grpc.aio.Server:
    """Return a server that has yet to be started."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_client_error)
    options = _OPTIONS | {"grpc.max_receive_message_length": limits.max_message_bytes}
    server = grpc.aio.server(handlers=services, options=list(options.items()))
    try:
        if tls:
            server.add_secure_port(str(address), tls)
        else:
            server.add_insecure_port(str(address))
    except RuntimeError as error:
        address.check_free()
        raise address.listen_error(error) from None
    return server


def _is_not_client_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and type(record.exc_info[1]).__name__ in _CLIENT_ERRORS)
