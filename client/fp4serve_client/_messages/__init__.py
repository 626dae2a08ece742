"""Conversions between a caller's objects and the protocol's messages."""
