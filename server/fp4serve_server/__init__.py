"""The program behind the `fp4serve` command. Nothing in it is for other code to import.

A call goes through transports/, intake/ and batches/ to the kernels, and its answer comes back.
"""

__version__ = "0.1.0"
