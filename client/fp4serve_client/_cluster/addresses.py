"""Parses addresses, and finds the servers that a name stands for."""

import re
import socket
from collections.abc import Sequence

from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS, HOST_AND_PORT, LARGEST_PORT

Addresses = str | Sequence[str]

# An IP, localhost and gRPC's own forms, such as dns:///NAME:PORT, each stand for one server.
_NAME = re.compile(r"(?!localhost:|[0-9.]+:)([\w.-]+):([0-9]{1,5})", re.IGNORECASE)
_GRPC_TARGET = re.compile(r"(dns|ipv4|ipv6|unix|unix-abstract|vsock|xds):.+")


def parse(given: Addresses) -> list[str]:
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
        raise TypeError(f"address is {given!r}: give HOST:PORT, or a list of them")
    addresses = list(dict.fromkeys(part.strip() for part in parts))
    if not addresses or "" in addresses:
        raise ValueError(f"address is {given!r}: give HOST:PORT for each server, and none empty")
    for address in addresses:
        if not _is_well_formed(address):
            raise ValueError(f"address is {address!r}: give HOST:PORT, such as {DEFAULT_ADDRESS}")
    return addresses


def is_name(address: str) -> bool:
    return bool(_NAME.fullmatch(address))


def is_one_server(addresses: Sequence[str]) -> bool:
    return len(addresses) == 1 and not is_name(addresses[0])


def resolve(name: str) -> list[str]:
    """Look a name up. A failure raises OSError, or UnicodeError if the name is malformed."""
    host, _, port = name.rpartition(":")
    found = {str(each[-1][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in sorted(found)]


def _is_well_formed(address: str) -> bool:
    """gRPC would take a URL for a host's name, and a missing port for 443."""
    if plain := HOST_AND_PORT.fullmatch(address):
        return "/" not in address and 0 < int(plain[3]) <= LARGEST_PORT
    return bool(_GRPC_TARGET.fullmatch(address))
