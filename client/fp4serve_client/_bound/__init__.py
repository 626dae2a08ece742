"""Bound layers, whose calls go through a mailbox. fp4serve_proto.wire.mailbox has the protocol."""
