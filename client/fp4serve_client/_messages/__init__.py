"""Conversions between a caller's objects and the protocol's messages."""

from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._messages.responses import Response
from fp4serve_client._messages.uploads import ControlRequest

__all__ = ["ControlRequest", "Error", "Request", "Response"]
