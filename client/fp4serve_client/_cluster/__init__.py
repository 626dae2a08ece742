"""Calls to shards and replicas."""
