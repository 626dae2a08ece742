"""Models whose routed experts run on a server. Each subpackage needs its own framework."""
