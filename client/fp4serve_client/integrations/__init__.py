"""Engines whose routed experts run on our kernels. Each subpackage needs its own framework."""
